"""Checks of the worker against outside tools, and under long or odd use."""
