"""Simulated NVIDIA cards for the CPU build of torch, so that tests run the code that a GPU would.

    with simulated(Card(), Card(memory=12 * 2**30)) as machine:
        llm = LLMPipeline(folder)

A card's tensors are plain tensors of device `cuda:N` whose data lies in host memory. The CPU does a launch's
arithmetic at once, but the launch ends later, on the card's clock, and the host may use its results only
after it has waited for them. Using them sooner is a `CardFault`, however long ago the launch ended.
"""

from contextlib import suppress

from dev.card.api import simulated
from dev.card.machine import CardFault, Machine
from dev.card.memory import Card

# These register stand-ins for kernels that an earlier commit, such as dev.host_cost's, does not have.
with suppress(ImportError):
    from dev.card import attention, experts, lora, products, recurrences, top_filter  # noqa: F401

__all__ = ["Card", "CardFault", "Machine", "simulated"]
