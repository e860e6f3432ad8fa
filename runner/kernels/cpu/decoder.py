"""Runs a stack of decoder layers in one native call."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from math import inf

import torch
from torch import Tensor

from runner.kernels.cpu import abi
from runner.kernels.cpu.attention import native_batch
from runner.kernels.cpu.decoder_layer import Caches, DecoderLayer, FusedAttention, require_equal
from runner.kernels.cpu.lora import native_lora
from runner.kernels.cpu.matrix import PackedMatrix
from runner.kernels.cpu.recurrent import native_states
from runner.kernels.lora import LoraStack

# From the hidden states before and after one rank's shard of half a layer, those after every rank's.
AllReduceResidual = Callable[[Tensor, Tensor], Tensor]


class NativeDecoder:
    """One call for all layers: the engine gives up the GIL, and waits to get it back, once a step."""

    def __init__(
        self, layers: Sequence[DecoderLayer], all_reduce_residual: AllReduceResidual | None = None
    ) -> None:
        """With `all_reduce_residual`, each half of a layer is a call of its own."""
        self._all_reduce_residual = all_reduce_residual
        self._layers = tuple(layers)  # They own the memory that the structs point to.
        self._library = layers[0].mixer.output.library
        self._hidden_size = layers[0].mixer.output.outputs
        self._mixers = [layer.mixer.native() for layer in layers]
        structs = [
            layer.native(mixer, self._hidden_size) for layer, mixer in zip(layers, self._mixers, strict=True)
        ]
        self._native = (abi.Layer * len(layers))(*structs)
        self._halves = [half for struct in self._native for half in _halves(struct)]
        head_dims = [layer.mixer.head_dim for layer in layers if isinstance(layer.mixer, FusedAttention)]
        self._widest_rotation = min(head_dims, default=inf)

    @property
    def matrices(self) -> list[PackedMatrix]:
        return [matrix for layer in self._layers for matrix in layer.matrices]

    def with_adapters(self, stacks: Mapping[PackedMatrix, LoraStack]) -> "NativeDecoder":
        """One that adds these adapters' products. The caller keeps the stacks alive."""
        for matrix, stack in stacks.items():
            require_equal((matrix.inputs, matrix.outputs), (stack.inputs, stack.outputs))
            matrix.native.lora = ctypes.pointer(native_lora(stack))
        return NativeDecoder(self._layers, self._all_reduce_residual)  # Its structs hold copies of theirs.

    @cached_property
    def first_and_rest(self) -> tuple["NativeDecoder", "NativeDecoder | None"]:
        """The same layers as two calls, for a step that must do something after the first."""
        first, *others = self._layers
        rest = NativeDecoder(others, self._all_reduce_residual) if others else None
        return NativeDecoder([first], self._all_reduce_residual), rest

    def __call__(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, caches: Caches, wanted: Tensor | None = None
    ) -> Tensor:
        """`hidden` and the result are [1, tokens, hidden]. `cos` and `sin` are [1, tokens, rotary_dim].

        Given `wanted`, token numbers in ascending order, the result's other rows are left unfinished.
        """
        self._check_inputs(hidden, cos, sin)
        for layer, mixer in zip(self._layers, self._mixers, strict=True):
            layer.mixer.bind(mixer, caches)  # type: ignore[arg-type]
        hidden = hidden.clone(memory_format=torch.contiguous_format)  # Native code updates it in place.
        cos, sin = cos.contiguous(), sin.contiguous()
        step = _activations(hidden, cos, sin, caches)
        if self._all_reduce_residual:
            return self._run_by_halves(hidden, step, self._all_reduce_residual)

        tokens = hidden.shape[1]
        if wanted is not None and len(wanted) < tokens:
            if any(earlier >= later for earlier, later in pairwise([-1, *wanted.tolist(), tokens])):
                raise ValueError(f"the wanted tokens must ascend and lie below {tokens}")
            step.wanted = abi.address(wanted, torch.int64)
            step.wanted_count = len(wanted)
        self._library.run_decoder(self._native, len(self._native), step, torch.get_num_threads())
        return hidden

    def _check_inputs(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> None:
        tokens, rotary_dim = hidden.shape[1], cos.shape[-1]
        angles_fit = cos.shape == sin.shape == (1, tokens, rotary_dim) and rotary_dim <= self._widest_rotation
        if hidden.shape != (1, tokens, self._hidden_size) or not angles_fit:
            raise ValueError(f"the layers cannot take {tuple(hidden.shape)} with angles {tuple(cos.shape)}")

    def _run_by_halves(self, hidden: Tensor, step: abi.Activations, all_reduce: AllReduceResidual) -> Tensor:
        for half in self._halves:
            residual = hidden.clone()
            step.hidden = abi.address(hidden)
            self._library.run_decoder(half, 1, step, torch.get_num_threads())
            hidden = all_reduce(residual, hidden)
        return hidden


def _activations(hidden: Tensor, cos: Tensor, sin: Tensor, caches: Caches) -> abi.Activations:
    """With every token wanted. The caller keeps the tensors alive."""
    tokens = hidden.shape[1]
    batches = [native_batch(batch, tokens) for batch in caches.batches]
    step = abi.Activations(
        hidden=abi.address(hidden),
        cos=abi.address(cos),
        sin=abi.address(sin),
        batches=(abi.Batch * len(batches))(*batches),
        rotary_dim=cos.shape[-1],
        wanted_count=tokens,
    )
    if caches.adapter_indices is not None:
        require_equal(caches.adapter_indices.shape, (tokens,))
        step.adapters = abi.address(caches.adapter_indices, torch.int64)
    if caches.state_batch is not None:
        step.states = ctypes.pointer(native_states(caches.state_batch, tokens))
    return step


def _halves(layer: abi.Layer) -> tuple[abi.Layer, abi.Layer]:
    """The layer with only its mixer, and with only its feed-forward network."""
    mixer_half = abi.Layer.from_buffer_copy(layer)
    mixer_half.feed = None
    feed_half = abi.Layer.from_buffer_copy(layer)
    feed_half.attention = feed_half.delta = None
    return mixer_half, feed_half
