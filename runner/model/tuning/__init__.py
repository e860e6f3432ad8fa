"""Moves a loaded model onto the native CPU kernels, a stage at a time."""

from runner.model.tuning.stages import tune_for_cpu
from runner.model.tuning.weights import dequantised

__all__ = ["dequantised", "tune_for_cpu"]
