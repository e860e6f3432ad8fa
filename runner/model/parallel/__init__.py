"""Tensor parallelism: several processes, the ranks, each compute a share of every layer."""
