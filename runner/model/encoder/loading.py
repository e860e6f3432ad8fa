"""Makes an encoder ready for steps, once its weights have been read."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from runner.checkpoint.contents import Checkpoint
from runner.engine.layout import CacheLayout
from runner.model.encoder.executor import EncoderExecutor
from runner.model.encoder.probe import batching_fault, rehearse
from runner.model.interface import ServedModel
from runner.model.layers.packer import Packer
from runner.model.memory.budgets import gpus_of
from runner.model.memory.plan import LoadPlan
from runner.model.probe import tolerance_for
from runner.model.step_limits import step_limits
from runner.model.swaps.cpu import PACKED
from runner.model.weights.network import resident_bytes
from runner.options import LoadOptions
from runner.status import ModelInfo

logger = logging.getLogger(__name__)

# The tokens of padding that take about as long as starting another forward pass does.
_MOST_PADDING_ON_CPU, _MOST_PADDING_ON_GPU = 32, 1024


def serve_encoder(
    model: str | Path,
    network: Any,
    checkpoint: Checkpoint,
    load_plan: LoadPlan,
    options: LoadOptions,
    threads: int,
) -> ServedModel:
    """Raises ModelLoadError."""
    assert checkpoint.pooler is not None
    on_gpu = bool(gpus_of(load_plan.budgets))
    context, vocab_size = load_plan.context, load_plan.footprint.vocab_size
    limits = step_limits(options, on_gpu=on_gpu, is_encoder=True)

    make_executor = partial(EncoderExecutor, network, checkpoint.pooler.modes, threads)
    executor = make_executor(most_padding=_MOST_PADDING_ON_GPU if on_gpu else _MOST_PADDING_ON_CPU)
    alone = make_executor(most_padding=None)
    tolerance = tolerance_for(load_plan.precision, load_plan.native_cpu)
    with Packer(load_plan.precision.arithmetic, native=load_plan.native_cpu).exact():
        fault = batching_fault(executor, alone, vocab_size=vocab_size, context=context, tolerance=tolerance)
    if fault:
        logger.info("Falling back to one text at a time: in a padded batch %s", fault)
        executor = alone
    if on_gpu:
        rehearse(executor, limits, context, vocab_size)

    kernels = ["one text at a time" if fault else "batches sorted by length"]
    if load_plan.native_cpu:
        kernels.append(PACKED)
    info = ModelInfo(
        model_id=str(model),
        dtype=str(load_plan.precision.arithmetic).removeprefix("torch."),
        quantization=load_plan.precision.quantization,
        device_map=load_plan.shares,
        kernels=tuple(kernels),
        paged=False,
        vocab_size=vocab_size,
        weight_bytes=resident_bytes(network),
        cache_bytes=0,
        cache_tokens=0,
        block_size=options.block_size,
        max_model_len=context,
        max_num_seqs=limits.sequences,
        max_num_batched_tokens=limits.tokens,
    )
    # The scheduler counts blocks, though they hold nothing here: one for each text, and a spare.
    layout = CacheLayout(blocks=2 * limits.sequences, block_size=context)
    return ServedModel(executor, checkpoint.tokenizer, info, layout, frozenset(), checkpoint.files)
