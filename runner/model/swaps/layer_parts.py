"""Reads a decoder layer's modules as the parts of a native layer. What it computes is checked later."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from runner.kernels.cpu.abi import Library
from runner.kernels.cpu.decoder_layer import DecoderLayer, DecoderNorm, FusedAttention, FusedDelta, FusedFeed
from runner.kernels.cpu.matrix import PackedMatrix
from runner.kernels.cpu.memory import Arena
from runner.kernels.states import ScanShape
from runner.kernels.weights import Weights
from runner.model.layers.experts import GATE_METHOD
from runner.model.paged.layers import AttentionLayer, Layer, RecurrentLayer


class LayerParts:
    """Finds modules by transformers' usual names. Every method raises ValueError for what it lacks."""

    def __init__(self, layer: nn.Module, library: Library, arena: Arena) -> None:
        self._layer, self._library, self._arena = layer, library, arena
        self._held = {name: module for name, module in layer.named_modules() if _holds_tensors(module)}

    def read(self, index: int, cached: Sequence[Layer]) -> DecoderLayer:
        """`cached` is what it keeps in the cache, from `index` on. It may hold nothing but the parts."""
        mixer: FusedAttention | FusedDelta
        match cached:
            case [AttentionLayer(repeats=None) as attention]:
                mixer = self._attention(index, attention)
            case [RecurrentLayer(), RecurrentLayer(shape=ScanShape(key_dim=key_dim))]:
                mixer = self._delta(index, key_dim)
            case _:
                raise ValueError("a layer has neither attention nor the delta rule alone")
        norms = self._norm("input_layernorm"), self._norm("post_attention_layernorm")
        layer = DecoderLayer(norms[0], mixer, norms[1], self._feed_forward())
        if self._held:
            raise ValueError(f"a layer also holds {', '.join(self._held)}")
        return layer

    def _attention(self, index: int, layer: AttentionLayer) -> FusedAttention:
        query_norm, key_norm = (
            self._norm(name) if name in self._held else None
            for name in ("self_attn.q_norm", "self_attn.k_norm")
        )
        query, key, value, output = (self._matrix(f"self_attn.{letter}_proj") for letter in "qkvo")
        return FusedAttention(
            index=index,
            query=query,
            key=key,
            value=value,
            output=output,
            query_norm=query_norm,
            key_norm=key_norm,
            head_dim=layer.shape.key_dim,
            scale=layer.scale,
            window=layer.window.size if layer.window else None,
            chunked=layer.window.chunked if layer.window else False,
            softcap=layer.softcap,
        )

    def _delta(self, index: int, key_dim: int) -> FusedDelta:
        inputs, gate, beta, step = (
            self._matrix(f"linear_attn.in_proj_{end}") for end in ("qkv", "z", "b", "a")
        )
        mixer, norm = self._take("linear_attn"), self._take("linear_attn.norm")
        return FusedDelta(
            index=index,
            inputs=inputs,
            gate=gate,
            beta=beta,
            step=step,
            output=self._matrix("linear_attn.out_proj"),
            taps=_tensor(self._take("linear_attn.conv1d"), "weight").flatten(1).T.contiguous(),
            rates=-_tensor(mixer, "A_log").exp(),
            step_bias=_tensor(mixer, "dt_bias"),
            norm=DecoderNorm(_tensor(norm, "weight"), _epsilon(norm)),
            key_dim=key_dim,
        )

    def _feed_forward(self) -> FusedFeed:
        if "mlp.gate" not in self._held:
            return FusedFeed(mlp=self._mlp("mlp"))
        up, down = self._matrix("mlp.experts.up"), self._matrix("mlp.experts.down")
        if not _is_gated_by_silu(self._layer.get_submodule("mlp.experts"), up.outputs):
            raise ValueError("its experts are not gated by SiLU")
        router = self._take("mlp.gate")
        shared = "mlp.shared_expert_gate" in self._held
        scores = PackedMatrix(self._library, [Weights(_tensor(router, "weight"))], self._arena)
        return FusedFeed(
            mlp=self._mlp("mlp.shared_expert") if shared else None,
            share=self._matrix("mlp.shared_expert_gate") if shared else None,
            experts=(scores, up, down),
            top_k=getattr(router, "top_k", 1),
            renormalise=getattr(router, "norm_topk_prob", True),
        )

    def _mlp(self, name: str) -> tuple[PackedMatrix, PackedMatrix, PackedMatrix]:
        return (
            self._matrix(f"{name}.gate_proj"),
            self._matrix(f"{name}.up_proj"),
            self._matrix(f"{name}.down_proj"),
        )

    def _matrix(self, name: str) -> PackedMatrix:
        matrix = getattr(self._held.pop(name, None), "matrix", None)
        if not isinstance(matrix, PackedMatrix):
            raise ValueError(f"a layer has no packed {name}")
        return matrix

    def _norm(self, name: str) -> DecoderNorm:
        """Some norms store their gains less 1."""
        module = self._take(name)
        weight, epsilon = _tensor(module, "weight"), _epsilon(module)
        gains = module(torch.full((1, 1, *weight.shape), 1000.0))
        return DecoderNorm(weight + 1 if (gains - weight).mean() > 0.5 else weight, epsilon)

    def _take(self, name: str) -> nn.Module:
        if name not in self._held:
            raise ValueError(f"a layer has no {name}")
        module: nn.Module = self._held.pop(name)
        return module


def _is_gated_by_silu(experts: nn.Module, outputs: int) -> bool:
    """Tried on large inputs: some experts clamp their gates, which ordinary ones would not show."""
    large = torch.linspace(-200, 200, outputs).roll(outputs // 4)[None]
    gate, value = large.chunk(2, -1)
    apply_gate = getattr(experts, GATE_METHOD, None)
    return apply_gate is not None and bool(apply_gate(large).equal(silu(gate) * value))


def _holds_tensors(module: nn.Module) -> bool:
    return bool([*module.parameters(recurse=False), *module.buffers(recurse=False)])


def _tensor(module: Any, name: str) -> Tensor:
    tensor = getattr(module, name, None)
    if not isinstance(tensor, Tensor) or not tensor.is_cpu:
        raise ValueError(f"a layer's {type(module).__name__} has no {name} on the CPU")
    return tensor.detach().float()


def _epsilon(norm: nn.Module) -> float:
    epsilon = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    if epsilon is None:
        raise ValueError(f"a layer's {type(norm).__name__} is not an RMS norm")
    return float(epsilon)
