"""A stand-in for humming-kernels 0.1.21 on simulated cards, which refuses what the real library refuses.

    with simulated(Card()) as machine, installed(machine) as humming:
        llm = LLMPipeline(folder, quantization="int4")

`python -m dev.checks.humming` compares it with the real library.
"""

from dev.card.humming.library import Humming, installed

__all__ = ["Humming", "installed"]
