"""Tensor parallelism on the CPU: what two ranks gain, and whether they serve across a network."""
