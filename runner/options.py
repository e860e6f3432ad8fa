"""How a model is loaded and its engine is sized."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from runner.errors import InvalidRequestError

DType = Literal["auto", "bfloat16", "float16", "float32"]
Quantization = Literal["none", "int8", "int4", "nf4"]
# vLLM's names for its own 8-bit caches mean int8 here.
KVCacheDType = Literal[
    "auto", "int8", "int8_per_token_head", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla", "fp8_per_token_head"
]
Switch = Literal["auto", "off"]
Vision = Literal["auto", "on", "off"]

_LONGEST_ADAPTER_NAME = 256
_CHOICES = {
    "dtype": DType,
    "quantization": Quantization,
    "kv_cache_dtype": KVCacheDType,
    "native_kernels": Switch,
    "speculation": Switch,
    "vision": Vision,
}
_POSITIVE = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "kv_cache_bytes",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "block_size",
    "threads",
    "min_tokens_per_second",
    "step_timeout_seconds",
    "max_grammar_bytes",
    "max_grammar_seconds",
    "max_images",
    "max_image_pixels",
    "max_image_seconds",
    "max_loras",
    "max_lora_rank",
)


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The keyword arguments of `LLMPipeline`. Where the default is None, the machine and model decide."""

    model_dir: str | Path | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    chat_template: str | Path | None = None  # a Jinja file to use in place of the model's
    dtype: DType = "auto"
    quantization: Quantization = "none"
    vision: Vision = "auto"  # whether to load a vision tower; "auto" does if there is room

    # Bytes, by GPU index or "cpu". One number holds for each GPU, or for the CPU if there is none.
    max_memory: Mapping[int | str, int] | int | None = None
    gpu_memory_utilization: float | None = None
    tensor_parallel_size: int = 1  # the ranks that each compute a shard of every layer
    pipeline_parallel_size: int = 1  # the fewest GPUs to split the layers over
    device_map: Mapping[str, int | str] | None = None  # accelerate's form; replaces the planned one
    kv_cache_bytes: int | None = None
    kv_cache_dtype: KVCacheDType = "auto"  # that of the arithmetic

    max_model_len: int | None = None
    max_num_seqs: int = 128
    max_num_batched_tokens: int | None = None
    block_size: int = 16

    threads: int | None = None
    native_kernels: Switch = "auto"
    speculation: Switch = "auto"  # prompt lookup
    draft_model: str | Path | None = None  # a small model with the same vocabulary
    min_tokens_per_second: float | None = None

    step_timeout_seconds: float = 120.0
    max_grammar_bytes: int = 256 * 1024
    max_grammar_seconds: float = 5.0
    max_images: int = 128  # in a request
    max_image_pixels: int = 2**26  # a little over 64 megapixels
    max_image_seconds: float = 10.0  # of processor time, to decode one

    hf_overrides: Mapping[str, Any] | None = None  # changes to config.json, such as its `rope_scaling`

    lora_modules: Mapping[str, str | Path] | None = None  # adapters that requests choose among, by name
    enable_lora: bool = False  # makes room for `load_adapter`
    max_loras: int | None = None
    max_lora_rank: int | None = None

    @property
    def quantises_cache(self) -> bool:
        return self.kv_cache_dtype != "auto"

    def __post_init__(self) -> None:
        for name, kind in _CHOICES.items():
            value = getattr(self, name)
            if value not in get_args(kind):
                raise ValueError(f"{name} must be one of {', '.join(get_args(kind))}, not {value!r}")
        for name in _POSITIVE:
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise ValueError(f"{name} must be above 0, not {value!r}")
        share = self.gpu_memory_utilization
        if share is not None and not 0 < share <= 1:
            raise ValueError(f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}")
        if not isinstance(self.lora_modules, Mapping | None):
            raise ValueError("lora_modules must map each adapter's name to its folder or hub id")
        for name in self.lora_modules or ():
            require_adapter_name(name)


def require_adapter_name(name: object) -> None:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_ADAPTER_NAME):
        rule = f"have 1 to {_LONGEST_ADAPTER_NAME} printable characters"
        raise InvalidRequestError(f"an adapter's name must {rule}, not {name!r:.40}", "name")
