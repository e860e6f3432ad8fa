"""Packed linear layers and experts, and how one module is swapped for another."""
