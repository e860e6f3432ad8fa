"""Decides at load which steps are worth a graph, records them, and probes each."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from runner.engine.inputs import LoadedAdapter, RequestInputs
from runner.engine.plan import Plan, Span
from runner.kernels import timing
from runner.kernels.timing import Trial, raised, report
from runner.model.graphs.buckets import MIXED_TOKENS, Buckets, GraphLimits
from runner.model.graphs.executor import GraphExecutor
from runner.model.interface import StepOutput
from runner.model.layers.handover import has_accelerate_hooks
from runner.model.paged.collator import StepShape
from runner.model.paged.executor import PagedExecutor
from runner.model.probe import Probe, spread

logger = logging.getLogger(__name__)

GRAPHS = "CUDA graphs"
_PROMPT_GRAPHS = "CUDA graphs for prompts"
FEWEST_TOKENS = 256  # Steps up to this are replayed whatever a timing says: another process can spoil one.
_SPAN_TOKENS = 64  # of each prompt in a timed step: so short that attention costs little
_LAUNCHES_HIDDEN = 1.5  # A step that takes this many times its launches keeps the card busy without a graph.
ROOM_SHARE = 0.1  # of the memory that the weights leave; graphs keep their largest step's tensors for good


def graph_obstacle(eager: PagedExecutor, probe: Probe) -> str | None:
    """Why the model's steps cannot be recorded, where that is known without trying."""
    if has_accelerate_hooks(eager.model):
        return "its weights are offloaded, or accelerate moves tensors between its cards"
    if eager.cache.layout.blocks < probe.layout(eager.cache.layout.windows).blocks:
        return "the cache is too small to check them in"
    return None


def graph_limits(
    eager: PagedExecutor, step_tokens: int, context: int, rooms: Mapping[int, int]
) -> GraphLimits:
    """Time ever larger steps, until one hides its launches or needs too much of a GPU's `rooms` bytes."""
    if has_accelerate_hooks(eager.model):
        return GraphLimits(0)
    launch_seconds = _step_seconds(eager, 2, context)
    tokens = min(step_tokens, FEWEST_TOKENS)
    while tokens < min(step_tokens, MIXED_TOKENS[-1]):
        larger = min(2 * tokens, step_tokens)
        for gpu in rooms:
            torch.cuda.reset_peak_memory_stats(gpu)
        try:
            seconds = _step_seconds(eager, larger, context)
        except torch.OutOfMemoryError:
            break
        if any(_transient_bytes(gpu) > ROOM_SHARE * room for gpu, room in rooms.items()):
            break
        if seconds > _LAUNCHES_HIDDEN * launch_seconds:
            tokens = max(tokens, int(larger * _LAUNCHES_HIDDEN * launch_seconds / seconds))
            break
        tokens = larger

    kernels = eager.cache.attention_kernels.values()
    choices = [kernel.chunk_choice for kernel in kernels if kernel.chunk_choice]
    if not choices:
        return GraphLimits(tokens)
    # From here on, our attention alone takes as long as launching the whole step does.
    pairs = launch_seconds / sum(choice.paged_seconds_per_pair for choice in choices)
    return GraphLimits(tokens, min(choice.least_width for choice in choices), int(pairs))


def with_graphs(
    eager: PagedExecutor, probe: Probe, buckets: Buckets, all_ranks_pass: Callable[[bool], bool] = bool
) -> PagedExecutor:
    """A `GraphExecutor` over the same cache if its graphs pass the probe, or its decode graphs do.

    Ranks step down together, since the collectives in one's graphs must match those in another's.
    """
    obstacle = graph_obstacle(eager, probe)
    if obstacle:
        logger.info("Running without %s: %s", GRAPHS, obstacle)
        return eager
    attempts = {_PROMPT_GRAPHS: buckets} if buckets.mixed else {}
    attempts[GRAPHS] = buckets.without_prompts()
    for name, wanted in attempts.items():
        executor = _recorded(name, eager, probe, wanted)
        if all_ranks_pass(executor is not None):
            assert executor is not None
            return executor
        del executor  # and with it the graphs' memory
    return eager


def _recorded(name: str, eager: PagedExecutor, probe: Probe, buckets: Buckets) -> GraphExecutor | None:
    try:
        executor = GraphExecutor(eager, buckets)
        fault = _graph_fault(executor, probe)
    except Exception as error:
        fault = raised(error)
    return executor if report(Trial.judged(name, fault)) else None


def _graph_fault(executor: GraphExecutor, probe: Probe) -> str | None:
    fault = probe.fault(executor)
    replays: list[Callable[..., StepOutput]] = [GraphExecutor.replay]
    if executor.buckets.takes_adapters:
        replays.append(_replay_with_adapter)
    for replay in replays:
        for bucket in executor.buckets.decode:
            streams = bucket.tokens - bucket.tokens // 4  # and the rest is padding
            fault = fault or probe.streams_fault(executor, partial(replay, executor, bucket), streams)
        for bucket in executor.buckets.mixed:
            fault = fault or probe.prompt_fault(
                executor, partial(replay, executor, bucket), bucket.tokens - 1
            )
    return fault


def _replay_with_adapter(executor: GraphExecutor, bucket: StepShape, spans: Sequence[Span]) -> StepOutput:
    """None has been loaded yet, so the logits are the base model's."""
    inputs = RequestInputs(adapter=LoadedAdapter(0, b""))
    return executor.replay(bucket, [span._replace(request_inputs=inputs) for span in spans])


def _step_seconds(eager: PagedExecutor, tokens: int, context: int) -> float:
    """The time of a step of short prompts, launched from Python."""
    layout, width = eager.cache.layout, min(_SPAN_TOKENS, context)
    blocks = [0] * layout.blocks_for(width)
    token_ids = [position % eager.model.config.get_text_config().vocab_size for position in range(tokens)]
    spans = []
    for key, first in enumerate(range(0, tokens, width)):
        prompt = token_ids[first : first + width]  # varied, so that a mixture reads all of its experts
        spans.append(spread(Span.of(key, prompt, 0, len(prompt), blocks, outputs=1), layout))
    return timing.seconds(partial(eager.forward, Plan(spans)), eager.rows_device, eager.device)


def _transient_bytes(gpu: int) -> int:
    return torch.cuda.max_memory_allocated(gpu) - torch.cuda.memory_allocated(gpu)
