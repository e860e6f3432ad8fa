"""Tensor parallelism: several processes, the ranks, each compute a shard of every layer. See ranks.py."""
