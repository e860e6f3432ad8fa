"""The parts of a fused decoder layer, and their structs. `native/decoder.h` says what each computes."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from runner.kernels.cpu import abi
from runner.kernels.cpu.attention import bind_cache
from runner.kernels.cpu.matrix import PackedMatrix
from runner.kernels.cpu.recurrent import native_scan
from runner.kernels.paged import AttentionBatch, LayerCache
from runner.kernels.recurrent import StateBatch
from runner.kernels.states import ScanShape


@dataclass(frozen=True)
class DecoderNorm:
    weight: Tensor
    epsilon: float

    def native(self) -> abi.Norm:
        return abi.Norm(abi.address(self.weight), self.epsilon)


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
    """Self-attention, with its projections."""

    index: int  # of its cache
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
        is_gated = self.query.outputs > self.output.inputs
        heads, kv_heads = self.output.inputs // self.head_dim, self.key.outputs // self.head_dim
        require_equal(self.output.outputs, self.query.inputs, self.key.inputs, self.value.inputs)
        require_equal(self.key.outputs, self.value.outputs, kv_heads * self.head_dim)
        require_equal(self.query.outputs, self.output.inputs * (2 if is_gated else 1))
        require_equal(self.output.inputs % self.key.outputs, 0)
        attention = abi.Attention(
            heads=heads,
            kv_heads=kv_heads,
            key_dim=self.head_dim,
            value_dim=self.head_dim,
            window=self.window or 0,
            chunked=self.chunked,
            gated=is_gated,
            scale=self.scale,
            softcap=self.softcap or 0,
        )
        return abi.AttentionMixer(
            query=self.query.native,
            key=self.key.native,
            value=self.value.native,
            query_norm=self._head_norm(self.query_norm),
            key_norm=self._head_norm(self.key_norm),
            attention=attention,
            rotates=self.rotates,
        )

    def bind(self, native: abi.AttentionMixer, caches: Caches) -> None:
        bind_cache(native.attention, caches.attention[self.index])
        native.group = caches.groups[self.index]

    def _head_norm(self, norm: DecoderNorm | None) -> abi.Norm:
        if norm is None:
            return abi.Norm()
        require_equal(norm.weight.numel(), self.head_dim)
        return norm.native()


@dataclass(frozen=True, kw_only=True)
class FusedDelta:
    """A Gated DeltaNet mixer: a convolution, the delta rule, and a gated norm."""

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
        heads, value_dim = len(self.rates), self.norm.weight.numel()
        taps, channels = self.taps.shape
        key_heads = max(1, (channels - self.gate.outputs) // (2 * self.key_dim))
        hidden_size = self.output.outputs
        require_equal(hidden_size, self.inputs.inputs, self.gate.inputs, self.beta.inputs, self.step.inputs)
        require_equal(heads, len(self.step_bias), self.beta.outputs, self.step.outputs)
        require_equal(heads * value_dim, self.gate.outputs, self.output.inputs)
        require_equal(channels, self.inputs.outputs, 2 * key_heads * self.key_dim + heads * value_dim)
        require_equal(heads % key_heads, 0)
        convolution = abi.Convolution(
            weights=abi.address(self.taps), channels=channels, taps=taps, activate=True
        )
        scan_shape = ScanShape(heads, key_heads, self.key_dim, value_dim, decay_dim=1, is_delta_rule=True)
        return abi.DeltaMixer(
            inputs=self.inputs.native,
            gate=self.gate.native,
            beta=self.beta.native,
            step=self.step.native,
            rates=abi.address(self.rates),
            step_bias=abi.address(self.step_bias),
            norm=self.norm.native(),
            convolution=convolution,
            scan=native_scan(scan_shape),
        )

    def bind(self, native: abi.DeltaMixer, caches: Caches) -> None:
        if caches.state_batch is None:
            raise ValueError("a recurrent layer needs the step's batch of states")
        convolution, scan = native.convolution, native.scan
        convolution_states, scan_states = caches.states[self.index], caches.states[self.index + 1]
        require_equal(convolution_states.shape[1:], (convolution.taps - 1, convolution.channels))
        require_equal(scan_states.shape[1:], (scan.heads, scan.head_floats))
        convolution.states = abi.address(convolution_states)
        scan.states = abi.address(scan_states)
        scan.slots = len(scan_states)


@dataclass(frozen=True, kw_only=True)
class FusedFeed:
    """A gated MLP, or a mixture of experts, or both."""

    mlp: tuple[PackedMatrix, PackedMatrix, PackedMatrix] | None = None  # gate, up, down
    share: PackedMatrix | None = None  # beside experts, its sigmoid scales the MLP's result
    experts: tuple[PackedMatrix, PackedMatrix, PackedMatrix] | None = None  # router, up, down
    top_k: int = 0
    renormalise: bool = False

    def native(self, hidden_size: int) -> abi.FeedForward:
        feed = abi.FeedForward(renormalise=self.renormalise)
        if self.mlp:
            gate, up, down = self.mlp
            require_equal(hidden_size, gate.inputs, up.inputs, down.outputs)
            require_equal(gate.outputs, up.outputs, down.inputs)
            feed.gate, feed.up, feed.down = gate.native, up.native, down.native
        if self.share:
            require_equal((self.share.outputs, self.share.inputs), (1, hidden_size))
            feed.share = self.share.native
        if self.experts:
            router, up, down = self.experts
            require_equal(hidden_size, router.inputs, up.inputs, down.outputs)
            require_equal(router.outputs, up.count, down.count)
            require_equal(up.outputs, 2 * down.inputs)  # It holds the gates too.
            if self.top_k > up.count:
                raise ValueError(f"it chooses {self.top_k} of {up.count} experts")
            feed.router = router.native
            feed.experts = abi.Experts(up=up.stack, down=down.stack, count=up.count, top_k=self.top_k)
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

    def native(self, mixer: abi.AttentionMixer | abi.DeltaMixer, hidden_size: int) -> abi.Layer:
        """It points to `mixer`, the struct of its own mixer, which each step binds to a cache."""
        norm_sizes = (self.mixer_norm.weight.numel(), self.feed_norm.weight.numel())
        require_equal(hidden_size, self.mixer.output.outputs, *norm_sizes)
        layer = abi.Layer(
            mixer_norm=self.mixer_norm.native(),
            feed_norm=self.feed_norm.native(),
            output=self.mixer.output.native,
            feed=ctypes.pointer(self.feed.native(hidden_size)),
        )
        if isinstance(mixer, abi.DeltaMixer):
            layer.delta = ctypes.pointer(mixer)
        else:
            layer.attention = ctypes.pointer(mixer)
        return layer


def require_equal(*sizes: object) -> None:
    """Native code trusts the sizes that it is given."""
    if len(set(sizes)) > 1:
        raise ValueError("the sizes of its parts do not fit together")
