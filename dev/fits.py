"""Print docs/models.md's table of the contexts that popular models get on consumer cards.

The planner is given each model's configuration and its files' headers, so nothing is downloaded.
"""

import argparse
import logging
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoConfig

from dev.bench.shapes import AWQ, SHAPES, decoder_config, stored_shapes
from dev.card import Card, simulated
from runner import LoadOptions
from runner.checkpoint.contents import Checkpoint
from runner.checkpoint.formats import awq, mxfp4
from runner.checkpoint.formats.schemes import Scheme
from runner.checkpoint.pretrained import build_skeleton
from runner.checkpoint.storage.tensors import Stored
from runner.model.memory.plan import LoadPlan, plan_load

GIB = 2**30
CARDS = (12, 16, 24)  # GiB
_DRIVER_BYTES = GIB // 2  # of a card, that the driver and CUDA's context take
_HOST_BYTES = 92 * GIB  # what is free of 96
_MXFP4_GROUP = 32
_FRUGAL: dict[str, Any] = {"kv_cache_dtype": "int8", "max_num_seqs": 8}

_AWQ = Scheme("awq", awq, AWQ)
_MXFP4 = Scheme("mxfp4", mxfp4, {})
_LONG = {"max_position_embeddings": 131_072}
_QWEN3 = {"head_dim": 128, "vocab_size": 151_936, "max_position_embeddings": 40_960}
_MISTRAL = {"head_dim": 128, "vocab_size": 131_072, "sliding_window": None}
_GEMMA = {"head_dim": 128, "vocab_size": 262_208, "sliding_window": 1024}

MODELS: dict[str, dict[str, Any]] = {
    "Llama-3.1-8B": SHAPES["llama-8b"] | _LONG,
    "Qwen3-14B": decoder_config("qwen3", 40, 5120, 40, 8, intermediate_size=17_408, **_QWEN3),
    "Mistral-Small-24B": decoder_config(
        "mistral", 40, 5120, 32, 8, intermediate_size=32_768, **_MISTRAL, **_LONG
    ),
    "Gemma-3-27B": decoder_config(
        "gemma3_text", 62, 5376, 32, 16, intermediate_size=21_504, **_GEMMA, **_LONG
    ),
    "Qwen3-32B": decoder_config("qwen3", 64, 5120, 64, 8, intermediate_size=25_600, **_QWEN3),
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "Qwen3-30B-A3B": SHAPES["qwen3-30b-a3b-awq"] | _QWEN3,
    "gpt-oss-120b": {"model_type": "gpt_oss", "num_hidden_layers": 36, "num_local_experts": 128},
}


def checkpoint_of(name: str) -> Checkpoint:
    """In AWQ, or gpt-oss's own MXFP4. Its tensors have only headers."""
    settings = {key: value for key, value in MODELS[name].items() if key != "quantization_config"}
    scheme = _MXFP4 if settings["model_type"] == "gpt_oss" else _AWQ
    skeleton = build_skeleton(AutoConfig.for_model(**settings), False)
    headers = _mxfp4_headers(skeleton) if scheme is _MXFP4 else _awq_headers(skeleton)
    return Checkpoint(skeleton, scheme.read(dict(headers)), scheme, stated_dtype=torch.bfloat16)


def plan_on_card(checkpoint: Checkpoint, gib: int, **options: Any) -> LoadPlan:
    card = Card(gib * GIB, taken=_DRIVER_BYTES)
    with simulated(card), patch("runner.model.memory.budgets.free_memory", return_value=_HOST_BYTES):
        return plan_load(checkpoint, LoadOptions(**options))


def _awq_headers(skeleton: Any) -> Iterator[tuple[str, Stored]]:
    for name, shape in stored_shapes(skeleton):
        if not name.endswith("_proj.weight"):
            yield name, _header(torch.bfloat16, *shape)
            continue
        module = name.removesuffix(".weight")
        outputs, inputs = shape
        groups = inputs // AWQ["group_size"]
        yield f"{module}.qweight", _header(torch.int32, inputs, outputs // 8)
        yield f"{module}.qzeros", _header(torch.int32, groups, outputs // 8)
        yield f"{module}.scales", _header(torch.float16, groups, outputs)


def _mxfp4_headers(skeleton: Any) -> Iterator[tuple[str, Stored]]:
    for name, parameter in skeleton.named_parameters():
        if parameter.ndim != 3:
            yield name, _header(torch.bfloat16, *parameter.shape)
            continue
        experts, inputs, outputs = parameter.shape
        groups = inputs // _MXFP4_GROUP
        yield f"{name}_blocks", _header(torch.uint8, experts, outputs, groups, _MXFP4_GROUP // 2)
        yield f"{name}_scales", _header(torch.uint8, experts, outputs, groups)


def _header(dtype: torch.dtype, *shape: int) -> Stored:
    return Stored(shape, dtype, lambda: torch.empty(shape, dtype=dtype, device="meta"))


def _cell(checkpoint: Checkpoint, gib: int) -> str:
    """The contexts by default and with frugal settings, and the default's GiB of experts in host memory."""
    default, frugal = plan_on_card(checkpoint, gib), plan_on_card(checkpoint, gib, **_FRUGAL)
    if default.offloaded and frugal.offloaded:
        return "no"
    cell = f"{_context(default)}, {_context(frugal)}"
    if default.host_experts:
        cell += f" (+{default.forecast.weights[torch.device('cpu')] / GIB:.0f})"
    return cell


def _context(plan: LoadPlan) -> str:
    return "no" if plan.offloaded else f"{plan.expected_context() // 1000}k"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    logging.disable(logging.WARNING)  # The table says which models would offload layers.

    print("| Model |", " | ".join(f"{gib} GB" for gib in CARDS), "|")
    print("|---" * (1 + len(CARDS)) + "|")
    for name in MODELS:
        checkpoint = checkpoint_of(name)
        cells = [_cell(checkpoint, gib) for gib in CARDS]
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
