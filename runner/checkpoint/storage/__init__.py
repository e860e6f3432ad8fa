"""A model's files on this machine: which they are, and the tensors that they store."""
