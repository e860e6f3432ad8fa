"""Contexts, slots and the saved-state file."""
