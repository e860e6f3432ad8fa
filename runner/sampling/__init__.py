"""Turns logits into tokens, with separate state for each sequence."""
