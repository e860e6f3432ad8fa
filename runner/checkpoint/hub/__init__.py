"""Finds a model in the local caches or on the hub, and downloads it."""
