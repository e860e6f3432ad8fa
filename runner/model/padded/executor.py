"""Run steps as left-padded batches with the model's own cache, for models that cannot use the paged one."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.engine.cache.private import PrivateCaches
from runner.engine.cost import Meter, Work
from runner.engine.layout import Held
from runner.engine.plan import Plan, Span
from runner.model.interface import StepOutput
from runner.model.padded.cache import cache_row, join_caches
from runner.model.padded.snapshots import Snapshots
from runner.model.passes import callers_own, computing, filled_in, input_device

# What models call their cache, in their output and their arguments alike.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
# A batch may hold as much padding as real tokens, and this much more.
_FREE_PADDING = 512


class PaddedMeter(Meter):
    """Divides a step into passes, and counts each of them and its padding."""

    def __init__(self, *, batches: bool, chunks: bool) -> None:
        self.batches = batches  # whether the model ignores left padding
        self.chunks = chunks  # whether it can add several tokens to a cache at once
        self.prefill_overhead = Work(steps=1)

    def passes(self, spans: Sequence[Span]) -> Iterator[list[Span]]:
        """New sequences share passes, and so do those that add one token; the longest of each comes first."""
        new: list[Span] = []
        decoding: list[Span] = []
        for span in sorted(spans, key=lambda span: -span.end):
            is_later_chunk = span.start > 0 and span.width > 1
            if is_later_chunk or not self.batches:
                yield [span]
                continue
            batch = decoding if span.start else new
            if _is_mostly_padding([*batch, span]):
                yield batch.copy()
                batch.clear()
            batch.append(span)
        yield from filter(None, (new, decoding))

    def step(self, spans: Sequence[Span]) -> Work:
        batches = list(self.passes(spans))
        as_long_as_the_longest = [batch[0] for batch in batches for _ in batch]
        passes = sum(1 + self._further_passes(batch[0].start, batch[0].width) for batch in batches)
        outputs = sum(span.outputs for span in spans)
        return super().step(as_long_as_the_longest)._replace(steps=passes, outputs=outputs)

    def decode(self, sequences: int, context: int) -> Work:
        return super().decode(sequences, context)._replace(steps=1 if self.batches else sequences)

    def chunk(self, start: int, width: int, outputs: int = 0, beside: int = 0) -> Work:
        return super().chunk(start, width, outputs)._replace(steps=self._further_passes(start, width))

    def _further_passes(self, start: int, width: int) -> int:
        return width - 1 if start and not self.chunks else 0


def _is_mostly_padding(batch: list[Span]) -> bool:
    real_tokens = sum(span.end for span in batch)
    return len(batch) * batch[0].end > 2 * real_tokens + _FREE_PADDING


class PaddedExecutor:
    """The `Executor` for any causal model. It keeps a cache for each sequence, and joins them for a step."""

    def __init__(self, model: Any, threads: int, *, batches: bool = True, chunks: bool = True) -> None:
        self._padding = PaddedMeter(batches=batches, chunks=chunks)
        self._snapshots = Snapshots()
        self.meter: Meter = self._padding
        self.private: PrivateCaches = self._snapshots
        self._model = model
        self._threads = threads
        self._arguments = set(inspect.signature(model.forward).parameters)
        self._cache_name = _CACHE_NAMES[0]

    def forward(self, plan: Plan, drawn: Tensor | None = None) -> StepOutput:
        if any(span.request_inputs or span.wants_hidden_states for span in plan.spans):
            raise ValueError("only the paged backend takes a request's own inputs, or returns hidden states")
        logits: dict[int, Tensor] = {}
        with computing(self._threads):
            for group in self._padding.passes(plan.spans):
                for span, own in zip(group, self._run(group, drawn), strict=True):
                    logits[span.key] = own[len(own) - span.outputs :]
        return StepOutput(callers_own(torch.cat([logits[span.key] for span in plan.spans])))

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        """Blocks are only counted here, and never shared."""

    def read_cache(self, held: Held) -> dict[str, Tensor]:
        return {}

    def write_cache(self, held: Held, tensors: dict[str, Tensor]) -> bool:
        return False

    def close(self) -> None:
        self._model = None
        self._snapshots.clear()
        torch.cuda.empty_cache()

    def _run(self, spans: list[Span], drawn: Tensor | None) -> Tensor:  # [spans, last positions, vocab]
        longest, device = spans[0], input_device(self._model)
        start, width = longest.start, longest.width
        cache = self._joined_cache(spans)
        ids = torch.tensor([(0,) * (width - span.width) + span.inputs for span in spans], device=device)
        ids = filled_in(ids, drawn)
        padding = torch.tensor([[longest.end - span.end] for span in spans], device=device)
        positions = torch.arange(longest.end, device=device) - padding  # negative in the padding

        logits = []
        keep = max(1, *(span.outputs for span in spans))
        at_once = width if self._padding.chunks or not start else 1
        for done in range(at_once, width + 1, at_once):
            part, cache = self._pass(ids[:, done - at_once : done], positions[:, : start + done], cache, keep)
            logits.append(part[:, -keep:])
        for row, span in enumerate(spans):
            own_cache = cache_row(cache, row, span.end) if len(spans) > 1 else cache
            self._snapshots.add(span.key, span.end, own_cache)
        return torch.cat(logits, dim=1)

    def _joined_cache(self, spans: list[Span]) -> Any:
        """A copy, since the model changes its cache in place and a pass may have to be run again."""
        caches = [self._snapshots.at(span.key, span.start) for span in spans]
        if len(spans) > 1 and spans[0].start:
            return join_caches(caches, spans[0].start)
        return copy.deepcopy(caches[0])

    def _pass(self, ids: Tensor, positions: Tensor, cache: Any, keep: int) -> tuple[Tensor, Any]:
        """`positions` covers the cache's tokens too."""
        if isinstance(cache, Tensor):  # the model keeps no cache, so its tokens stand for one
            ids, cache = torch.cat([cache, ids], dim=1), None
        optional = {"position_ids": positions[:, -ids.shape[1] :].clamp(min=0), "logits_to_keep": keep}
        inputs = {name: value for name, value in optional.items() if name in self._arguments}
        if len(ids) > 1:
            inputs["attention_mask"] = (positions >= 0).long()
        if cache is not None:
            inputs[self._cache_name] = cache
        output = self._model(input_ids=ids, **inputs, use_cache=True)
        self._cache_name = next((name for name in _CACHE_NAMES if name in output), self._cache_name)
        return output.logits, output.get(self._cache_name, ids)
