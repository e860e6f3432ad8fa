"""Estimates what the rehearsal will measure on a GPU: the largest step's tensors, and the graphs'."""

import torch

from runner.engine.pacing import MAX_SCORED_ROWS
from runner.model.graphs.buckets import DRAFT_OUTPUTS, MIXED_TOKENS
from runner.model.graphs.recording import FEWEST_TOKENS, ROOM_SHARE
from runner.model.memory.footprint import Footprint
from runner.model.step_limits import StepLimits
from runner.sampling.device import SCORES_AT_ONCE

_FLOAT32 = torch.float32.itemsize
_FILTER_BYTES = 50  # of scratch memory for each score that is being filtered


def step_bytes(footprint: Footprint, limits: StepLimits, *, has_logits: bool) -> int:
    activations = limits.tokens * footprint.activation_bytes
    if not has_logits:
        return activations
    vocab = footprint.vocab_size
    rows = min(limits.tokens, limits.sequences + MAX_SCORED_ROWS)
    logits = rows * vocab * _FLOAT32
    scoring = min(rows, MAX_SCORED_ROWS) * vocab * _FLOAT32
    scores = limits.sequences * vocab
    sampling = 2 * scores * _FLOAT32 + min(scores, SCORES_AT_ONCE) * _FILTER_BYTES  # gathered, then edited
    peak = max(activations, logits + max(scoring, sampling))
    return logits + peak  # The step before's logits are still held.


def graph_bytes(footprint: Footprint, limits: StepLimits, room: int, *, has_logits: bool) -> int:
    """The most that they take. `room` is what the weights leave, of which `graph_limits` allows a share."""
    least = min(limits.tokens, FEWEST_TOKENS) * footprint.activation_bytes
    most = min(limits.tokens, MIXED_TOKENS[-1]) * footprint.activation_bytes
    activations = min(max(int(ROOM_SHARE * room), least), most)
    if not has_logits:
        return activations
    logits = max(limits.sequences, DRAFT_OUTPUTS) * footprint.vocab_size * footprint.arithmetic.itemsize
    return logits + max(activations, logits)  # the fixed output, and the graphs' pool
