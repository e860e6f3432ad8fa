"""Builds the model in memory from a checkpoint, packing each matrix as it is read."""
