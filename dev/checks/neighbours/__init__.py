"""What one costly request does to the stream beside it."""
