"""Checks each format of weights on files that its usual tool wrote."""
