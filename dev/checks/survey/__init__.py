"""Serves every causal architecture in transformers, shrunk to tiny random weights."""
