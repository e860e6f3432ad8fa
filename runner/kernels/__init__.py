"""Paged attention, linear layers and fused operations, each beside a torch reference."""
