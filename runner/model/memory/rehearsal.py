"""Runs the largest step on the GPUs, to learn how much of their budgets is left for the cache."""

import logging
from collections.abc import Mapping

import torch

from runner.engine.layout import CacheLayout
from runner.engine.pacing import MAX_SCORED_ROWS
from runner.engine.plan import Plan, Span
from runner.errors import ModelLoadError
from runner.kernels.transfer import Mark
from runner.model.interface import Executor
from runner.model.memory.budgets import Budgets, gpus_of
from runner.model.probe import spread
from runner.model.resources import size_text
from runner.model.step_limits import StepLimits
from runner.params import SamplingParams
from runner.sampling.logprobs import logprob_table
from runner.sampling.rules import TokenRules
from runner.sampling.sampler import Draws, Pick
from runner.sampling.state import SamplingState

logger = logging.getLogger(__name__)

_COSTLIEST = SamplingParams(top_p=0.9, top_k=50, typical_p=0.9, repetition_penalty=1.1, logprobs=20)
# Stays free on a card, for what CUDA takes outside torch as graphs are recorded and kernels are first used.
_DRIVER_BYTES = 256 * 2**20
_DRIVER_SHARE = 0.02  # of a card so small that this is less


class GpuAccount:
    """Charges each GPU's budget with what torch has reserved there since this was made.

    A card's free memory is no measure of that, since other processes change it too.
    """

    def __init__(self, budgets: Budgets) -> None:
        self.gpus = gpus_of(budgets)
        self._budgets = budgets
        if self.gpus:
            torch.cuda.empty_cache()
        self._reserved_before = {gpu: torch.cuda.memory_reserved(gpu) for gpu in self.gpus}

    def held(self, gpu: int) -> int:
        return torch.cuda.memory_reserved(gpu) - self._reserved_before[gpu]

    def rooms(self) -> dict[int, int]:
        """What is left of each budget, as far as the card still has it."""
        torch.cuda.empty_cache()
        rooms = {}
        for gpu in self.gpus:
            free, total = torch.cuda.mem_get_info(gpu)
            usable = free - min(_DRIVER_BYTES, int(_DRIVER_SHARE * total))
            rooms[gpu] = min(self._budgets[gpu] - self.held(gpu), usable)
        return rooms


def cache_rooms(executor: Executor, plan: Plan, account: GpuAccount) -> dict[torch.device, int]:
    """Run `plan`, and return what each GPU has left at that step's peak. Graphs count as held."""
    for gpu in account.gpus:
        torch.cuda.reset_peak_memory_stats(gpu)
    try:
        logits_device, logits_bytes = _rehearse(executor, plan)
    except torch.OutOfMemoryError as error:
        raise ModelLoadError(
            "the weights leave no room for a full step; "
            "lower MAX_NUM_BATCHED_TOKENS, MAX_NUM_SEQS or MAX_MODEL_LEN"
        ) from error
    for span in plan.spans:
        executor.private.forget(span.key)

    rooms = {}
    for gpu, room in account.rooms().items():
        step = torch.cuda.max_memory_allocated(gpu) - torch.cuda.memory_allocated(gpu)
        if logits_device.index == gpu:
            step += logits_bytes  # the step before's, which are still held
        rooms[torch.device("cuda", gpu)] = room - step
        held = size_text(account.held(gpu))
        logger.info(
            "cuda:%d holds %s of weights and graphs, and a full step takes %s", gpu, held, size_text(step)
        )
    return rooms


def most_cached(costs: Mapping[torch.device, int]) -> int:
    """The tokens that all the GPUs' free memory would hold: no context can be longer."""
    torch.cuda.empty_cache()
    tokens = []
    for device, cost in costs.items():
        if device.type == "cuda":
            free, _ = torch.cuda.mem_get_info(device)
            tokens.append(free // cost + 1)
    return min(tokens, default=1)


def largest_plan(limits: StepLimits, context: int, layout: CacheLayout, *, resumes: bool = True) -> Plan:
    """A step with the most tokens, sequences and logits, in the first blocks.

    If it `resumes`, its first span ends the longest context, of which nothing has been computed.
    """
    tokens = [0] * context
    blocks = [0] * layout.blocks_for(context)
    spans: list[Span] = []
    tokens_left, scored_left = limits.tokens, MAX_SCORED_ROWS
    for key in range(limits.sequences):
        later_sequences = limits.sequences - key - 1
        width = min(context, tokens_left - later_sequences)
        stop = context if resumes and key == 0 else width
        outputs = min(width, 1 + scored_left)
        spans.append(spread(Span.of(key, tokens, stop - width, stop, blocks, outputs), layout))
        tokens_left -= width
        scored_left -= outputs - 1
    return Plan(spans)


@torch.inference_mode()
def _rehearse(executor: Executor, plan: Plan) -> tuple[torch.device, int]:
    """Run a step, score its prompt and draw in the costliest way. Returns its logits' device and size."""
    logits = executor.forward(plan).logits.nan_to_num_()
    scored = logits[:MAX_SCORED_ROWS]
    logprob_table(scored, scored.argmax(1), _COSTLIEST.logprobs or 0)
    rules = TokenRules(_COSTLIEST, prompt=(0,), end_tokens=frozenset(), token_limit=logits.shape[1])
    rows = reversed(range(len(plan.spans)))  # out of order, so that they are gathered first
    Draws(logits, [Pick(SamplingState(rules, seed=0, index=0), row) for row in rows])
    Mark(logits.device).wait()
    return logits.device, logits.nbytes
