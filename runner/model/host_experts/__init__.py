"""Chooses at load how experts in host memory run a long prompt, and tells the engine what they cost."""
