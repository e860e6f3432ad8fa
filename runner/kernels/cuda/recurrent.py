"""The convolution and the scan on a GPU. A CUDA graph can replay them with any step of the same bounds."""

from typing import Any

import torch
import triton
from torch import Tensor

from runner.kernels.cuda.chunked_scan_programs import prepare_chunks, scan_chunks
from runner.kernels.cuda.launch import describe_card, on_card_of
from runner.kernels.cuda.recurrent_programs import convolve_tokens, scan_tokens
from runner.kernels.recurrent import UNIT_EPSILON, StateBatch
from runner.kernels.states import ScanShape

_CHANNELS = 512  # in one program of the convolution
_TOKEN_STATE_FLOATS = 1024  # in one program of `scan_tokens`: one warp's, so that no sum needs a barrier
_LEAST_TILE = 16  # tl.dot sums over no fewer
_LEAST_CHUNKED = 8  # a sequence with fewer tokens in the step takes them one by one
_CHUNKED_AT_ONCE = 4  # sequences; with their heads and rows, that many fill a card


class TritonRecurrences:
    """Decodes are scanned token by token in float32, and prompts in chunks on the tensor cores."""

    name = "triton"

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        states: Tensor,
        batch: StateBatch,
        *,
        activate: bool,
    ) -> Tensor:
        channels, taps = weight.shape
        x, output = _dense_rows(x), x.new_empty(x.shape)
        with on_card_of(x, weight, bias, states):
            convolve_tokens[len(x), triton.cdiv(channels, _CHANNELS)](
                x, weight.contiguous(), bias, states, output,
                batch.query_starts, batch.sources, batch.targets, len(batch.sources), x.stride(0),
                CHANNELS=channels, TAPS=taps, PART=_CHANNELS, ACTIVATE=activate,
            )  # fmt: skip
        return output

    def scan(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta: Tensor | None,
        states: Tensor,
        batch: StateBatch,
    ) -> Tensor:
        """Each of the two ways finds its own sequences on the card, since the host may not know them."""
        shape = ScanShape.of(key, value, log_decay, beta)
        if states.shape != shape.memory(len(states)):
            raise ValueError(f"states of {tuple(states.shape)} are not those of {shape}")
        query, key, value = _dense_rows(query), _dense_rows(key), _dense_rows(value)
        beta = None if beta is None else beta.contiguous()
        output = value.new_empty(value.shape)
        arguments = {
            "query": query,
            "key": key,
            "value": value,
            "log_decay": log_decay.contiguous(),
            "beta": beta,
            "states": states,
            "output": output,
            "query_starts": batch.query_starts,
            "sources": batch.sources,
            "targets": batch.targets,
            "sequences": len(batch.sources),
            "slots": len(states),
            "q_stride": query.stride(0),
            "k_stride": key.stride(0),
            "v_stride": value.stride(0),
            "HEADS": shape.heads,
            "KEY_HEADS": shape.key_heads,
            "KEY_DIM": shape.key_dim,
            "VALUE_DIM": shape.value_dim,
            "DECAY_DIM": shape.decay_dim,
            "HEAD_FLOATS": shape.head_floats,
            "PADDED_DIM": _tile(shape.key_dim),
            "LEAST_CHUNKED": _LEAST_CHUNKED,
            "EPSILON": UNIT_EPSILON,
        }
        with on_card_of(query, key, value, log_decay, beta, states):
            _scan_short_sequences(shape, arguments)
            if batch.max_query_len >= _LEAST_CHUNKED:
                _scan_long_sequences(shape, arguments)
        return output


def _scan_short_sequences(shape: ScanShape, arguments: dict[str, Any]) -> None:
    rows = min(max(1, _TOKEN_STATE_FLOATS // _tile(shape.key_dim)), _tile(shape.value_dim))
    grid = (triton.cdiv(shape.value_dim, rows), shape.heads, arguments["sequences"])
    _launch(scan_tokens, grid, arguments | {"ROWS": rows}, num_warps=1)


def _scan_long_sequences(shape: ScanShape, arguments: dict[str, Any]) -> None:
    key = arguments["key"]
    chunk = _chunk_tile(shape, key)
    rows = min(chunk, _tile(shape.value_dim))

    def workspace(width: int) -> Tensor:
        return torch.empty((len(key), shape.heads, width), dtype=torch.float32, device=key.device)

    arguments = arguments | {
        "scores": workspace(chunk),
        "weights": workspace(chunk) if shape.is_delta_rule else None,
        "scales": workspace(2) if shape.is_delta_rule else None,
        "ROWS": rows,
        "CHUNK": chunk,
        "LEVELS": chunk.bit_length() - 1,
        # TF32 has float16's precision and float32's range, which a state may need.
        "PRECISION": "tf32x3" if key.dtype == torch.float32 else "tf32",
    }
    _launch(prepare_chunks, (triton.cdiv(len(key), chunk), shape.heads), arguments, num_warps=4)
    grid = (triton.cdiv(shape.value_dim, rows), shape.heads, min(arguments["sequences"], _CHUNKED_AT_ONCE))
    _launch(scan_chunks, grid, arguments, num_warps=4, num_stages=2)


def _chunk_tile(shape: ScanShape, key: Tensor) -> int:
    """The tokens in a chunk, and the rows of a state in one program: 32 wherever that stays in registers."""
    _, capability = describe_card(key.device)
    has_fast_products = capability >= 80 and key.dtype != torch.float32
    return 32 if has_fast_products and shape.decay_dim == 1 and shape.key_dim <= 128 else _LEAST_TILE


def _launch(program: Any, grid: tuple[int, ...], arguments: dict[str, Any], **options: int) -> None:
    """With those of the `arguments` that it takes."""
    program[grid](**{name: arguments[name] for name in program.arg_names}, **options)


def _tile(size: int) -> int:
    padded: int = triton.next_power_of_2(size)
    return max(_LEAST_TILE, padded)


def _dense_rows(x: Tensor) -> Tensor:
    """With each token's values side by side. Models pass slices of wider rows, which need no copy."""
    return x if x[0].is_contiguous() else x.contiguous()
