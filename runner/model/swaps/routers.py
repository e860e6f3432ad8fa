"""Swaps one Triton kernel in for what a router does with its logits: scores, top-k and normalising."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import linear

from runner.kernels import routing as reference
from runner.kernels.cuda.routing import choose_experts
from runner.kernels.routing import ExpertGroups, RoutingRule
from runner.model.layers.experts import has_packed_experts
from runner.model.layers.host_experts import HostExperts
from runner.model.layers.rebind import replace_forward

_TOKENS = 64  # enough that a limit on groups changes some token's choice
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class _FusedRouter:
    """Returns what transformers' routers do: the logits, the weights and the chosen experts."""

    router: Any
    rule: RoutingRule
    bias_name: str | None  # of the router's own bias for the choice, if it has one
    logits_dtype: torch.dtype
    weights_dtype: torch.dtype

    def __call__(self, hidden: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Some layers hold the bias for the choice, and pass it."""
        if self.bias_name:
            bias = getattr(self.router, self.bias_name)
        rows = hidden.reshape(-1, hidden.shape[-1]).to(self.logits_dtype)
        logits = linear(rows, self.router.weight.to(self.logits_dtype), getattr(self.router, "bias", None))
        return logits, *choose_experts(logits, self.rule, bias, self.weights_dtype)


def fuse_routers(model: nn.Module, undo: ExitStack) -> bool:
    fused_any = False
    for block in model.modules():
        if not any(has_packed_experts(it) or isinstance(it, HostExperts) for it in block.children()):
            continue
        for child in block.children():
            fused = _fused_router(child)
            if fused:
                replace_forward(child, fused, undo)
                fused_any = True
    return fused_any


@torch.inference_mode()
def _fused_router(router: nn.Module) -> _FusedRouter | None:
    weight = dict(router.named_parameters(recurse=False)).get("weight")
    if weight is None or weight.ndim != 2 or not weight.is_cuda or isinstance(router, nn.Linear):
        return None
    try:
        trial = _RouterTrial(router)
    except Exception:
        return None  # It takes or returns other things, so it computes something else.
    for rule, bias_name in product(_rules(router, trial.top_k), trial.bias_names):
        if trial.follows(rule, bias_name):
            return _FusedRouter(router, rule, bias_name, trial.logits_dtype, trial.weights_dtype)
    return None


class _RouterTrial:
    """What a router makes of random tensors, in float32 so that no two experts tie."""

    def __init__(self, router: Any) -> None:
        generator = torch.Generator().manual_seed(0)
        weight = router.weight
        experts, width = weight.shape

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(weight.device)

        hidden = random(_TOKENS, width)
        takes_bias = len(inspect.signature(type(router).forward).parameters) > 2
        passed = [random(experts) / 10] if takes_bias else []

        # Its own tensors are replaced too, since a bias of zeros would hide its use.
        names = [name for name, _ in (*router.named_parameters(), *router.named_buffers())]
        tensors = {name: random(experts) / 10 for name in names}
        tensors["weight"] = random(experts, width) / width**0.5
        _, weights, choices = functional_call(router, tensors, (hidden, *passed))
        self.top_k = choices.shape[1]
        self._logits = linear(hidden, tensors.pop("weight"), tensors.pop("bias", None)).cpu()
        self._expected = self._by_expert(weights.cpu(), choices.cpu())
        self._biases: dict[str | None, Tensor | None] = {None: passed[0].cpu() if passed else None}
        self._biases |= {name: bias.cpu() for name, bias in tensors.items() if "." not in name}
        self.bias_names = list(self._biases)

        # Some multiply in float32, and others only convert their rounded logits.
        logits, weights, _ = router(hidden.to(weight.dtype), *passed)
        is_rounded = logits.equal(logits.to(weight.dtype).to(logits.dtype))
        self.logits_dtype = weight.dtype if is_rounded else logits.dtype
        self.weights_dtype = weights.dtype

    def follows(self, rule: RoutingRule, bias_name: str | None) -> bool:
        actual = self._by_expert(*reference.choose_experts(self._logits, rule, self._biases[bias_name]))
        return bool((actual - self._expected).norm() <= _TOLERANCE * self._expected.norm())

    def _by_expert(self, weights: Tensor, choices: Tensor) -> Tensor:
        """[tokens, experts], which does not depend on the order of a token's choices."""
        return torch.zeros_like(self._logits).scatter(1, choices, weights)


def _rules(router: Any, top_k: int) -> Iterator[RoutingRule]:
    """Every rule that the router's settings could stand for."""
    scales = dict.fromkeys([1.0, float(getattr(router, "routed_scaling_factor", None) or 1)])
    for groups, scale in product(_groupings(router, top_k), scales):
        for is_sigmoid, normalises in product((False, True), (True, False)):
            yield RoutingRule(top_k, is_sigmoid, normalises, scale, groups)


def _groupings(router: Any, top_k: int) -> Iterator[ExpertGroups | None]:
    """Groups come first: a limit that seldom binds might not show in the trial."""
    count = getattr(router, "num_group", None) or getattr(router, "n_group", None) or 1
    kept = getattr(router, "topk_group", None) or count
    size, left_over = divmod(len(router.weight), count)
    if kept < count and not left_over and top_k <= kept * size:
        yield from (ExpertGroups(count, kept, ranked_by) for ranked_by in (2, 1) if ranked_by <= size)
    yield None
