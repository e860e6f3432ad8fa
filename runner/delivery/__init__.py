"""The request's own half: a thread that turns its tokens into chunks, and follows its grammar."""
