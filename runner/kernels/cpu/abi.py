"""The native library's functions and structs, field for field as `native/` declares them."""

import ctypes
from ctypes import POINTER, Structure, c_bool, c_float, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.kernels.cpu.struct_layout import check_layout


class _Mirror(Structure):
    """Mirrors the C++ struct of its name, less any "Struct" at the end."""


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Lora(_Mirror):
    _fields_ = _fields(c_void_p, "down up ranks") + _fields(c_int64, "adapters max_rank inputs outputs")


class MatrixStruct(_Mirror):
    _fields_ = (
        *_fields(c_void_p, "panels bias"),
        *_fields(c_int64, "outputs inputs panel_bytes format"),
        *_fields(c_void_p, "factors order levels table"),
        *_fields(c_int64, "centre has_offsets group span"),
        ("lora", POINTER(Lora)),
    )


class Source(_Mirror):
    _fields_ = (
        ("values", c_void_p),
        *_fields(c_int64, "row_stride column_stride"),
        *_fields(c_void_p, "scales offsets"),
    )


class Groups(_Mirror):
    _fields_ = _fields(c_int64, "scheme size") + _fields(c_void_p, "values bounds codes scales offsets")


class Batch(_Mirror):
    _fields_ = (
        *_fields(c_void_p, "slot_mapping query_starts context_lens block_tables last_seen"),
        *_fields(c_int64, "tokens sequences table_width"),
    )


class Attention(_Mirror):
    _fields_ = (
        *_fields(c_void_p, "cache scales sinks"),
        *_fields(c_int64, "heads kv_heads key_dim value_dim window chunked gated"),
        *_fields(c_int64, "latent block_size block_stride"),
        *_fields(c_float, "scale softcap"),
    )


class States(_Mirror):
    _fields_ = _fields(c_void_p, "query_starts sources targets") + _fields(c_int64, "tokens sequences")


class Convolution(_Mirror):
    _fields_ = _fields(c_void_p, "states weights bias") + _fields(c_int64, "channels taps activate")


class Scan(_Mirror):
    _fields_ = (
        ("states", c_void_p),
        *_fields(c_int64, "heads key_heads key_dim value_dim decay_dim slots head_floats"),
    )


class Norm(_Mirror):
    _fields_ = (("weight", c_void_p), ("epsilon", c_float))


class AttentionMixer(_Mirror):
    _fields_ = (
        *_fields(MatrixStruct, "query key value"),
        *_fields(Norm, "query_norm key_norm"),
        ("attention", Attention),
        *_fields(c_int64, "rotates group"),
    )


class DeltaMixer(_Mirror):
    _fields_ = (
        *_fields(MatrixStruct, "inputs gate beta step"),
        *_fields(c_void_p, "rates step_bias"),
        ("norm", Norm),
        ("convolution", Convolution),
        ("scan", Scan),
    )


class Experts(_Mirror):
    _fields_ = _fields(POINTER(MatrixStruct), "up down") + _fields(c_int64, "count top_k")


class FeedForward(_Mirror):
    _fields_ = (
        *_fields(MatrixStruct, "gate up down share router"),
        ("experts", Experts),
        ("renormalise", c_int64),
    )


class Layer(_Mirror):
    _fields_ = (
        *_fields(Norm, "mixer_norm feed_norm"),
        ("attention", POINTER(AttentionMixer)),
        ("delta", POINTER(DeltaMixer)),
        ("output", MatrixStruct),
        ("feed", POINTER(FeedForward)),
    )


class Activations(_Mirror):
    _fields_ = (
        *_fields(c_void_p, "hidden cos sin"),
        ("batches", POINTER(Batch)),
        ("states", POINTER(States)),
        ("wanted", c_void_p),
        *_fields(c_int64, "rotary_dim wanted_count"),
        ("adapters", c_void_p),
    )


STRUCTS = tuple(_Mirror.__subclasses__())


class Library:
    """One build of the kernels. ctypes releases the GIL for the length of each call."""

    def __init__(self, path: Path) -> None:
        native = ctypes.CDLL(str(path))
        check_layout(native, STRUCTS)
        self.lanes: int = native.vector_lanes()

        def function(name: str, *argument_types: Any) -> Any:
            exported = getattr(native, name)
            exported.argtypes = argument_types
            return exported

        # exports.cpp names the arguments.
        array, count, threads, matrix = c_void_p, c_int64, c_int64, POINTER(MatrixStruct)
        self.set_exact = function("set_exact", c_bool)
        self.set_exact.restype = c_bool
        self.quantise_groups = function("quantise_groups", POINTER(Groups), count, threads)
        self.pack_matrix = function("pack_matrix", matrix, POINTER(Source), threads)
        self.read_rows = function("read_rows", matrix, array, count, array)
        self.run_linear = function("run_linear", matrix, array, count, array, threads)
        self.run_routed = function("run_routed", matrix, count, array, count, array, count, array, threads)
        self.run_lora = function("run_lora", POINTER(Lora), array, count, array, array, threads)
        self.run_attention = function(
            "run_attention", POINTER(Attention), POINTER(Batch), array, array, array, array, threads
        )
        self.run_convolution = function(
            "run_convolution", POINTER(Convolution), POINTER(States), array, array, threads
        )
        self.run_scan = function(
            "run_scan", POINTER(Scan), POINTER(States), array, array, array, array, threads
        )
        self.run_decoder = function("run_decoder", POINTER(Layer), count, POINTER(Activations), threads)


def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int | None:
    """Where a tensor's data begins. The caller keeps the tensor alive while native code uses it."""
    if tensor is None:
        return None
    if tensor.dtype != dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError(
            f"the CPU kernels need a contiguous {dtype} tensor on the CPU, "
            f"not {tensor.dtype} on {tensor.device} with strides {tensor.stride()}"
        )
    return tensor.data_ptr()
