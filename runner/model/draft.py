"""Checks a draft model against the model that it drafts for, and sets its memory aside."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runner.checkpoint.contents import Checkpoint, open_checkpoint
from runner.checkpoint.hub.download import resolve_model
from runner.errors import ModelLoadError
from runner.model.backends import native_attention
from runner.model.memory.budgets import Budgets, gpus_of, memory_budgets
from runner.model.memory.forecast import CacheGoal
from runner.model.memory.plan import plan_load
from runner.options import LoadOptions

_MOST_STREAMS = 32  # A larger batch gains nothing from drafts.
_STEP_TOKENS = 512
_CACHE_TOKENS = 16_384  # Streams that it has no room for go on without drafts.
_GPU_STEP_BYTES = 256 * 2**20  # for its graphs and logits


@dataclass(frozen=True)
class DraftPlan:
    model: str | Path
    options: LoadOptions  # that load it
    memory: Budgets  # that it will take


def plan_draft(
    target: Checkpoint, options: LoadOptions, find: Callable[[str | Path, LoadOptions], Path] = resolve_model
) -> DraftPlan | None:
    """It goes whole on the device with the most room. Raises ModelLoadError if it cannot be used."""
    if options.draft_model is None:
        return None
    budgets = memory_budgets(options)
    device = max(gpus_of(budgets), key=budgets.__getitem__, default="cpu")
    own = LoadOptions(
        model_dir=options.model_dir,
        trust_remote_code=options.trust_remote_code,
        dtype=options.dtype,
        vision="off",
        device_map={"": device},
        gpu_memory_utilization=1.0,
        kv_cache_dtype=options.kv_cache_dtype,
        max_num_seqs=min(options.max_num_seqs, _MOST_STREAMS),
        max_num_batched_tokens=_STEP_TOKENS,
        block_size=options.block_size,
        threads=options.threads,
        native_kernels=options.native_kernels,
    )
    try:
        draft = open_checkpoint(options.draft_model, own, find)
        _check_vocabulary(target, draft)
        if device == "cpu" and draft.scheme.name == "none" and native_attention("cpu", options):
            # Rounding a draft cannot change the output.
            own = replace(own, quantization="int8", dtype="auto")
        load_plan = plan_load(draft, own)
    except ModelLoadError as error:
        raise ModelLoadError(f"cannot use the draft model {options.draft_model}: {error}") from error
    context = min(load_plan.context, options.max_model_len or _CACHE_TOKENS, _CACHE_TOKENS)
    tokens = min(_CACHE_TOKENS, own.max_num_seqs * (context + options.block_size))
    forecast = replace(load_plan.forecast, context=context)
    cache = sum(forecast.cache_room(CacheGoal(context, tokens)).values())
    size = load_plan.footprint.weight_bytes + cache + (0 if device == "cpu" else _GPU_STEP_BYTES)
    own = replace(own, kv_cache_bytes=cache, max_model_len=context)
    return DraftPlan(options.draft_model, own, {device: size})


def _check_vocabulary(target: Checkpoint, draft: Checkpoint) -> None:
    """Models of one family may name their added tokens differently, and pad their logits to other widths."""
    added = {index for each in (target, draft) for index in each.tokenizer.added_tokens_decoder}
    ours, theirs = (_words(each.tokenizer, added) for each in (target, draft))
    differing = len({index for index, _ in ours ^ theirs})
    if differing:
        raise ModelLoadError(f"its vocabulary differs from the model's in {differing:,} tokens")
    target_size, draft_size = (each.skeleton.config.get_text_config().vocab_size for each in (target, draft))
    needed = min(target_size, max(target.tokenizer.get_vocab().values()) + 1)
    if draft_size < needed:
        raise ModelLoadError(f"its vocabulary has {draft_size:,} tokens, and the model's has {needed:,}")


def _words(tokenizer: Any, added: set[int]) -> set[tuple[int, str]]:
    return {(index, word) for word, index in tokenizer.get_vocab().items() if index not in added}
