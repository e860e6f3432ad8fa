"""Replays steps as CUDA graphs: one launch in place of the hundreds that a forward pass makes."""
