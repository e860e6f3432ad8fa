"""The small layers between a pooled vector and the result. They run on the CPU, in float32."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from runner.checkpoint.storage.files import read_json, weight_files
from runner.checkpoint.storage.tensors import Stored, open_tensors


class Dense(nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        settings, weights = read_json(folder / "config.json"), open_tensors(weight_files(folder))
        self.linear = Projection(weights, "linear")
        self.activation = named_activation(settings.get("activation_function", "torch.nn.Tanh"))
        self.residual: nn.Module | None = None
        if settings.get("use_residual"):
            self.residual = Projection(weights, "residual") if "residual.weight" in weights else nn.Identity()

    def forward(self, vectors: Tensor) -> Tensor:
        output: Tensor = self.activation(self.linear(vectors))
        if self.residual is not None:
            output = output + self.residual(vectors)
        return output


class Projection(nn.Module):
    """The linear layer that `weights` holds under `name`."""

    def __init__(self, weights: Mapping[str, Stored], name: str) -> None:
        super().__init__()
        self.weight = _read(weights, f"{name}.weight")
        self.bias = _read(weights, f"{name}.bias") if f"{name}.bias" in weights else None

    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.linear(vectors, self.weight, self.bias)


class VectorNorm(nn.Module):
    """sentence-transformers' `LayerNorm`."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        weights = open_tensors(weight_files(folder))
        self.weight = _read(weights, "norm.weight")
        self.bias = _read(weights, "norm.bias")

    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.layer_norm(vectors, self.weight.shape, self.weight, self.bias)


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=1)


class LogitScore(nn.Module):
    """How much a language model prefers one answer, such as "yes", to another, such as "no"."""

    def __init__(self, true_token: int, false_token: int | None) -> None:
        super().__init__()
        self._true_token = true_token
        self._false_token = false_token

    def forward(self, logits: Tensor) -> Tensor:
        scores = logits[:, self._true_token]
        if self._false_token is not None:
            scores = scores - logits[:, self._false_token]
        return scores[:, None]


def named_activation(path: str) -> nn.Module:
    """From a name such as `torch.nn.modules.activation.Tanh`. A model's files may not import other code."""
    name = path.rpartition(".")[2]
    is_activation = name == "Identity" or name in nn.modules.activation.__all__
    if not (path.startswith("torch.nn.") and is_activation):
        raise ValueError(f"its activation, {path:.80}, is not one of torch.nn's")
    activation: nn.Module = getattr(nn, name)()
    return activation


def _read(weights: Mapping[str, Stored], name: str) -> Tensor:
    if name not in weights or weights[name].dtype.itemsize == 1 or not weights[name].dtype.is_floating_point:
        raise ValueError(f"{name} is missing, or is quantised")
    return weights[name].read().to(torch.float32, copy=True)
