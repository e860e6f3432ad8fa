"""Runs a stack of decoder layers in one native call. `native/decoder.h` says what each part computes."""

import ctypes
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from runner.kernels.cpu import abi
from runner.kernels.cpu.attention import bind_cache, native_batch
from runner.kernels.cpu.lora import native_lora
from runner.kernels.cpu.matrix import PackedMatrix
from runner.kernels.cpu.recurrent import native_scan, native_states
from runner.kernels.lora import LoraStack
from runner.kernels.paged import AttentionBatch, LayerCache
from runner.kernels.recurrent import StateBatch
from runner.kernels.states import ScanShape

# From the hidden states before and after one rank's shard of half a layer, those after every rank's.
AllReduceResidual = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class DecoderNorm:
    weight: Tensor
    epsilon: float


@dataclass(frozen=True)
class Caches:
    """A step's batches, and what each mixer keeps, by the mixer's `index`."""

    batches: Sequence[AttentionBatch]
    attention: Mapping[int, LayerCache]
    groups: Mapping[int, int]  # which of the batches
    state_batch: StateBatch | None
    states: Mapping[int, Tensor]
    adapter_indices: Tensor | None = None  # [tokens], if any token has an adapter


@dataclass(frozen=True, kw_only=True)
class FusedAttention:
    index: int
    query: PackedMatrix  # twice as wide as `output`'s input if each head has a gate
    key: PackedMatrix
    value: PackedMatrix
    output: PackedMatrix
    query_norm: DecoderNorm | None = None  # over each head, before the rotation
    key_norm: DecoderNorm | None = None
    head_dim: int
    rotates: bool = True
    scale: float
    window: int | None = None
    chunked: bool = False
    softcap: float | None = None

    def native(self) -> abi.AttentionMixer:
        size, gated = self.head_dim, self.query.outputs > self.output.inputs
        _agree(
            {self.output.outputs, self.query.inputs, self.key.inputs, self.value.inputs},
            {size, *(norm.weight.numel() for norm in (self.query_norm, self.key_norm) if norm)},
            {self.key.outputs, self.value.outputs},
            {self.query.outputs, self.output.inputs * (1 + gated)},
            {0, self.key.outputs % size, self.output.inputs % self.key.outputs},
        )
        heads = (self.output.inputs // size, self.key.outputs // size)
        attention = abi.Attention(None, None, None, *heads, size, size, self.window or 0, self.chunked, gated)
        attention.scale, attention.softcap = self.scale, self.softcap or 0
        matrices = map(_matrix, (self.query, self.key, self.value))
        return abi.AttentionMixer(
            *matrices, _norm(self.query_norm), _norm(self.key_norm), attention, self.rotates
        )

    def bind(self, native: abi.AttentionMixer, caches: Caches) -> None:
        bind_cache(native.attention, caches.attention[self.index])
        native.group = caches.groups[self.index]


@dataclass(frozen=True, kw_only=True)
class FusedDelta:
    index: int  # of the convolution; the scan's is the next
    inputs: PackedMatrix
    gate: PackedMatrix
    beta: PackedMatrix
    step: PackedMatrix
    output: PackedMatrix
    taps: Tensor  # [taps, channels]
    rates: Tensor
    step_bias: Tensor
    norm: DecoderNorm
    key_dim: int

    def native(self) -> abi.DeltaMixer:
        matrices = (self.inputs, self.gate, self.beta, self.step)
        heads, value_dim, (taps, channels) = len(self.rates), self.norm.weight.numel(), self.taps.shape
        key_heads = max(1, (channels - self.gate.outputs) // (2 * self.key_dim))
        _agree(
            {self.output.outputs, *(matrix.inputs for matrix in matrices)},
            {heads, len(self.step_bias), self.beta.outputs, self.step.outputs},
            {heads * value_dim, self.gate.outputs, self.output.inputs},
            {channels, self.inputs.outputs, 2 * key_heads * self.key_dim + heads * value_dim},
            {0, heads % key_heads},
        )
        return abi.DeltaMixer(
            *map(_matrix, matrices),
            *map(abi.address, (self.rates, self.step_bias)),
            _norm(self.norm),
            abi.Convolution(None, abi.address(self.taps), None, channels, taps, True),
            native_scan(
                ScanShape(heads, key_heads, self.key_dim, value_dim, decay_dim=1, is_delta_rule=True)
            ),
        )

    def bind(self, native: abi.DeltaMixer, caches: Caches) -> None:
        convolution, scan = native.convolution, native.scan
        inputs, states = caches.states[self.index], caches.states[self.index + 1]
        _agree(
            {inputs.shape[1:], (convolution.taps - 1, convolution.channels)},
            {states.shape[1:], (scan.heads, scan.head_floats)},
            {False, caches.state_batch is None},
        )
        convolution.states, scan.states = abi.address(inputs), abi.address(states)
        scan.slots = len(states)


@dataclass(frozen=True, kw_only=True)
class FusedFeed:
    mlp: tuple[PackedMatrix, PackedMatrix, PackedMatrix] | None = None  # gate, up, down
    share: PackedMatrix | None = None
    experts: tuple[PackedMatrix, PackedMatrix, PackedMatrix] | None = None  # router, up, down
    top_k: int = 0
    renormalise: bool = False

    def native(self, size: int) -> abi.FeedForward:
        feed = abi.FeedForward(renormalise=self.renormalise)
        if self.mlp:
            gate, up, down = self.mlp
            _agree({size, gate.inputs, up.inputs, down.outputs}, {gate.outputs, up.outputs, down.inputs})
            feed.gate, feed.up, feed.down = map(_matrix, self.mlp)
        if self.share:
            _agree({(1, size), (self.share.outputs, self.share.inputs)})
            feed.share = _matrix(self.share)
        if self.experts:
            router, up, down = self.experts
            _agree(
                {size, router.inputs, up.inputs, down.outputs},
                {router.outputs, up.count, down.count, max(up.count, self.top_k)},
                {up.outputs, 2 * down.inputs},
            )
            feed.router, feed.experts = (
                _matrix(router),
                abi.Experts(up.stack, down.stack, up.count, self.top_k),
            )
        return feed


@dataclass(frozen=True)
class DecoderLayer:
    mixer_norm: DecoderNorm
    mixer: FusedAttention | FusedDelta
    feed_norm: DecoderNorm
    feed: FusedFeed

    @property
    def matrices(self) -> list[PackedMatrix]:
        """Those that every token goes through, and so adapters can add to."""
        parts = [*vars(self.mixer).values(), *(self.feed.mlp or ()), self.feed.share]
        return [part for part in parts if isinstance(part, PackedMatrix)]


class NativeDecoder:
    """One call for all layers: the engine gives up the GIL, and waits to get it back, once a step."""

    def __init__(
        self, layers: Sequence[DecoderLayer], all_reduce_residual: AllReduceResidual | None = None
    ) -> None:
        """With `all_reduce_residual`, each half of a layer is a call of its own."""
        self._all_reduce_residual = all_reduce_residual
        self._layers = tuple(layers)  # They own the memory that the structs point to.
        self._library, self._size = layers[0].mixer.output.library, layers[0].mixer.output.outputs
        self._mixers = [layer.mixer.native() for layer in layers]
        self._native = (abi.Layer * len(layers))()
        for layer, mixer, native in zip(layers, self._mixers, self._native, strict=True):
            norms, output = (layer.mixer_norm, layer.feed_norm), layer.mixer.output
            _agree({self._size, output.outputs, *(norm.weight.numel() for norm in norms)})
            native.mixer_norm, native.feed_norm = map(_norm, norms)
            native.output, native.feed = _matrix(output), ctypes.pointer(layer.feed.native(self._size))
            setattr(
                native, "delta" if isinstance(mixer, abi.DeltaMixer) else "attention", ctypes.pointer(mixer)
            )
        self._halves = [half for native in self._native for half in _halves(native)]
        rotating = (layer.mixer for layer in layers if isinstance(layer.mixer, FusedAttention))
        self._widest_rotation = min((mixer.head_dim for mixer in rotating), default=2**31)

    @property
    def matrices(self) -> list[PackedMatrix]:
        return [matrix for layer in self._layers for matrix in layer.matrices]

    def with_adapters(self, stacks: Mapping[PackedMatrix, LoraStack]) -> "NativeDecoder":
        """One that adds these adapters' products. The caller keeps the stacks alive."""
        for matrix, stack in stacks.items():
            _agree({(matrix.inputs, matrix.outputs), (stack.inputs, stack.outputs)})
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
        """`hidden` and the result are [1, tokens, size]. `cos` and `sin` are [1, tokens, rotary_dim].

        Given `wanted`, token numbers in ascending order, the result's other rows are left unfinished.
        """
        tokens, rotary_dim = hidden.shape[1], cos.shape[-1]
        angles_fit = cos.shape == sin.shape == (1, tokens, rotary_dim) and rotary_dim <= self._widest_rotation
        if hidden.shape != (1, tokens, self._size) or not angles_fit:
            raise ValueError(f"the layers cannot take {tuple(hidden.shape)} with angles {tuple(cos.shape)}")
        for layer, native in zip(self._layers, self._mixers, strict=True):
            layer.mixer.bind(native, caches)  # type: ignore[arg-type]
        hidden = hidden.clone(memory_format=torch.contiguous_format)
        cos, sin = cos.contiguous(), sin.contiguous()
        batches = (abi.Batch * len(caches.batches))(
            *(native_batch(batch, tokens) for batch in caches.batches)
        )
        step = abi.Activations(*map(abi.address, (hidden, cos, sin)), batches, None, None, rotary_dim, tokens)
        if caches.adapter_indices is not None:
            _agree({(tokens,), caches.adapter_indices.shape})
            step.adapters = abi.address(caches.adapter_indices, torch.int64)
        if caches.state_batch is not None:
            step.states = ctypes.pointer(native_states(caches.state_batch, tokens))
        if self._all_reduce_residual:
            for half in self._halves:
                before, step.hidden = hidden.clone(), abi.address(hidden)
                self._library.run_decoder(half, 1, step, torch.get_num_threads())
                hidden = self._all_reduce_residual(before, hidden)
            return hidden
        if wanted is not None and len(wanted) < tokens:
            if any(a >= b for a, b in pairwise([-1, *wanted.tolist(), tokens])):
                raise ValueError(f"the wanted tokens must ascend and lie below {tokens}")
            step.wanted, step.wanted_count = abi.address(wanted, torch.int64), len(wanted)
        self._library.run_decoder(self._native, len(self._native), step, torch.get_num_threads())
        return hidden


def _halves(layer: abi.Layer) -> tuple[abi.Layer, abi.Layer]:
    first, second = (abi.Layer.from_buffer_copy(layer) for _ in range(2))
    first.feed = second.attention = second.delta = None
    return first, second


def _agree(*sizes: Collection[object]) -> None:
    if any(len(each) > 1 for each in sizes):
        raise ValueError("the sizes of its parts do not fit together")


def _matrix(matrix: PackedMatrix) -> abi.MatrixStruct:
    return matrix.native


def _norm(norm: DecoderNorm | None) -> abi.Norm:
    return abi.Norm(abi.address(norm.weight), norm.epsilon) if norm else abi.Norm()
