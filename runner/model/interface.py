"""What the rest of the library sees of a loaded model."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from runner.checkpoint.pooling.pooler import Pooler
from runner.checkpoint.storage.held import HeldFile
from runner.engine.cache.private import PrivateCaches
from runner.engine.cost import Meter
from runner.engine.layout import CacheLayout, Held
from runner.engine.plan import Plan
from runner.kernels.top_filter import TopFilter, reference_top_filter
from runner.model.layers.lora_slots import LoraLayers
from runner.model.vision.tower import Tower
from runner.status import ModelInfo


class StepOutput(NamedTuple):
    """A row for each of the spans' outputs, in float32. The tensors are the caller's to keep."""

    logits: Tensor  # [outputs, vocab]
    hidden_states: Tensor | None = None  # [outputs, hidden], as the output layer reads them, if wanted

    def rows(self, start: int, stop: int) -> "StepOutput":
        hidden_states = None if self.hidden_states is None else self.hidden_states[start:stop]
        return StepOutput(self.logits[start:stop], hidden_states)


class Executor(Protocol):
    """Runs steps, over a paged cache or in padded batches. Only the engine's thread calls it."""

    meter: Meter  # says what a span will cost
    private: PrivateCaches

    def forward(self, plan: Plan, drawn: Tensor | None = None) -> StepOutput:
        """Run one forward pass, or on a GPU queue it.

        `drawn` holds the ids that the plan's placeholders stand for.
        A plan that raised may be run again, whole or in parts.
        """

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        """Copy each (source, target) block in every layer. Called once, before the step's `forward`."""

    def read_cache(self, held: Held) -> dict[str, Tensor]:
        """Copy it to the CPU, as the tensors that docs/state.md lists; none without a paged cache."""

    def write_cache(self, held: Held, tensors: dict[str, Tensor]) -> bool:
        """Undo `read_cache`, or write nothing: False for a sound cache that is of no use here.

        Raises ValueError if names or shapes are not this model's.
        """

    def close(self) -> None:
        """Free the weights and the cache."""


class ExecutorWrapper:
    """The base of an `Executor` that changes only another's `forward`."""

    def __init__(self, executor: Executor) -> None:
        self.meter, self.private = executor.meter, executor.private
        self._executor = executor

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        self._executor.copy_blocks(copies)

    def read_cache(self, held: Held) -> dict[str, Tensor]:
        return self._executor.read_cache(held)

    def write_cache(self, held: Held, tensors: dict[str, Tensor]) -> bool:
        return self._executor.write_cache(held, tensors)

    def close(self) -> None:
        self._executor.close()


@dataclass(frozen=True)
class ServedModel:
    """A model that has passed its probe and is ready for steps."""

    executor: Executor
    tokenizer: Any  # transformers', backed by the tokenizers library
    info: ModelInfo
    layout: CacheLayout
    eos_token_ids: frozenset[int]
    weight_files: tuple[HeldFile, ...]  # with config.json; what a saved state's fingerprint covers
    # LongRoPE: a sequence longer than this rotates all its keys with other frequencies.
    rope_switch: int | None = None
    top_filter: TopFilter = reference_top_filter  # for top-k and top-p on a device
    lost: Future[str | None] | None = None  # Gets a reason if the executor dies, even between steps.
    draft: "ServedModel | None" = None
    tower: Tower | None = None  # if it takes images
    lora: LoraLayers | None = None  # if it has room for adapters
    pooler: Pooler | None = None  # if it embeds or reranks

    @property
    def can_rewind(self) -> bool:
        """Whether it can go back to before a draft token that is rejected, as a recurrent state cannot."""
        return self.info.paged and not self.layout.state_slots

    @cached_property
    def token_limit(self) -> int:
        """Ids from here up only pad the logits; the tokenizer has no text for them."""
        return min(self.info.vocab_size, int(max(self.tokenizer.get_vocab().values())) + 1)
