"""Decides what each forward pass holds. No tensors live here."""
