"""Measures what the host adds to a GPU's steps, on a simulated card."""
