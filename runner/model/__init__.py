"""Loads a transformers model and runs planned steps on it."""
