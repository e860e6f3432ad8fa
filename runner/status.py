"""What a pipeline reports about itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Task = Literal["generate", "embed", "rerank"]


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """How the model was loaded. Fixed for the pipeline's life."""

    model_id: str
    dtype: str  # of the arithmetic
    quantization: str
    device_map: Mapping[str, str]  # device → the modules on it, such as "layers 0-15"
    kernels: tuple[str, ...]  # the paths that passed the load-time probe
    paged: bool  # False: padded batches with the model's own cache
    vocab_size: int  # the width of the logits
    weight_bytes: int
    cache_bytes: int
    cache_tokens: int
    kv_cache_dtype: str = "auto"  # "int8" if any layer's is; otherwise it has the type of the arithmetic
    block_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)  # that the model's files advise
    tool_call_format: str = ""  # one call as the model writes it, with «slots»
    reasoning_format: str | None = None  # likewise, a thought
    draft_model: str | None = None  # the one in use
    tasks: tuple[Task, ...] = ("generate",)  # A decoder that embeds or reranks may generate too.
    embedding_dimensions: int | None = None
    vision: bool = False  # whether it takes images


@dataclass(frozen=True, kw_only=True)
class EngineStats:
    """The engine at one moment. The counts from `steps` on run from its start."""

    running: int = 0
    waiting: int = 0
    batch_size: int = 0  # sequences in the latest step; 0 when idle
    blocks_total: int = 0
    blocks_used: int = 0  # held by sequences and contexts; cached prefixes that nobody holds are free

    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    preemptions: int = 0
    guessed_tokens: int = 0
    accepted_guesses: int = 0
