"""Runs a stack of decoder layers in one native call."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from runner.kernels.cpu import abi
from runner.kernels.cpu.attention import bind_cache, native_batch
from runner.kernels.cpu.matrix import PackedMatrix
from runner.kernels.paged import PagedStep


@dataclass(frozen=True)
class RmsNorm:
    weight: Tensor
    epsilon: float


@dataclass(frozen=True, kw_only=True)
class DecoderLayer:
    """Pre-norm rotary attention, then a pre-norm gated SiLU MLP, each added to its input."""

    attention_norm: RmsNorm
    query: PackedMatrix
    key: PackedMatrix
    value: PackedMatrix
    query_norm: RmsNorm | None  # over each head, before the rotation
    key_norm: RmsNorm | None
    output: PackedMatrix
    mlp_norm: RmsNorm
    gate: PackedMatrix
    up: PackedMatrix
    down: PackedMatrix
    cache_index: int
    head_dim: int
    scale: float
    window: int | None
    softcap: float | None

    def __post_init__(self) -> None:
        size = self.query.inputs
        agreements = (
            {size, self.key.inputs, self.value.inputs, self.gate.inputs, self.up.inputs},
            {size, self.output.outputs, self.down.outputs},
            {size, self.attention_norm.weight.numel(), self.mlp_norm.weight.numel()},
            {self.head_dim, *(norm.weight.numel() for norm in (self.query_norm, self.key_norm) if norm)},
            {self.key.outputs, self.value.outputs},
            {self.query.outputs, self.output.inputs},
            {self.gate.outputs, self.up.outputs, self.down.inputs},
            {0, self.key.outputs % self.head_dim, self.query.outputs % self.key.outputs},
        )
        if any(len(sizes) > 1 for sizes in agreements):
            raise ValueError("the sizes of its projections and norms do not fit together")

    def native(self) -> abi.Layer:
        matrices = (self.query, self.key, self.value, self.output, self.gate, self.up, self.down)
        norms = (self.attention_norm, self.mlp_norm, self.query_norm, self.key_norm)
        heads = (self.query.outputs // self.head_dim, self.key.outputs // self.head_dim)
        return abi.Layer(
            *(matrix.native for matrix in matrices),
            *(abi.Norm(abi.address(norm.weight), norm.epsilon) if norm else abi.Norm() for norm in norms),
            abi.Attention(None, *heads, self.head_dim, 0, self.window or 0, self.scale, self.softcap or 0),
        )


class NativeDecoder:
    """One call for all layers: the engine gives up the GIL, and waits to get it back, once a step."""

    def __init__(self, layers: Sequence[DecoderLayer]) -> None:
        self._layers = tuple(layers)  # They own the memory that the structs point to.
        self._library = layers[0].query.library
        self._native = (abi.Layer * len(layers))(*(layer.native() for layer in layers))
        self._attentions = [(self._native[i].attention, layer.cache_index) for i, layer in enumerate(layers)]
        self._sizes = {layer.query.inputs for layer in layers}
        self._head_dim = min(layer.head_dim for layer in layers)
        # Floats for each token in normed, query, key, value, attended and gated.
        widths = [
            (it.query.inputs, *(m.outputs for m in (it.query, it.key, it.value, it.query, it.gate)))
            for it in layers
        ]
        self._widths = [max(column) for column in zip(*widths, strict=True)]
        self._workspace = torch.empty(0, dtype=torch.float32)

    def __call__(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, step: PagedStep, wanted: Tensor | None = None
    ) -> Tensor:
        """`hidden` and the result are [1, tokens, size]. `cos` and `sin` are [1, tokens, rotary_dim].

        Given `wanted`, token numbers in ascending order, the result's other rows are left unfinished.
        """
        _, tokens, size = hidden.shape
        rotary_dim = cos.shape[-1]
        angles_fit = cos.shape == sin.shape == (1, tokens, rotary_dim) and rotary_dim <= self._head_dim
        if self._sizes != {size} or len(hidden) != 1 or not angles_fit:
            raise ValueError(f"the layers cannot take {tuple(hidden.shape)} with angles {tuple(cos.shape)}")
        for attention, index in self._attentions:
            bind_cache(attention, step.caches[index])
        hidden = hidden.clone(memory_format=torch.contiguous_format)
        cos, sin = cos.contiguous(), sin.contiguous()
        activations = abi.Activations(
            abi.address(hidden), *self._buffers(tokens), abi.address(cos), abi.address(sin), rotary_dim
        )
        if wanted is not None and len(wanted) < tokens:
            if any(a >= b for a, b in pairwise([-1, *wanted.tolist(), tokens])):
                raise ValueError(f"the wanted tokens must ascend and lie below {tokens}")
            activations.trim, activations.wanted_count = True, len(wanted)
            activations.wanted = abi.address(wanted, torch.int64)
        batch = native_batch(step.batch, tokens)
        self._library.run_decoder(
            self._native, len(self._native), batch, activations, torch.get_num_threads()
        )
        return hidden

    def _buffers(self, tokens: int) -> list[int]:
        if self._workspace.numel() < (needed := tokens * sum(self._widths)):
            self._workspace = self._workspace.new_empty(needed)
        addresses = [self._workspace.data_ptr()]
        for width in self._widths[:-1]:
            addresses.append(addresses[-1] + tokens * width * torch.float32.itemsize)
        return addresses
