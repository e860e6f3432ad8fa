"""Stand-ins for the functions through which transformers' recurrent layers reach their kernels.

The layers are run with no cache, as if every step were a new prompt, so they call only these.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.functional import softplus

from runner.model.paged.layers import NotPageableError
from runner.model.paged.step import Step


def _convolve(
    step: Step,
    hidden_states: Tensor,  # [1, channels, tokens], and so is the result
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    if activation not in (None, "silu", "swish") or dilation != 1:
        raise NotPageableError("its convolutions are dilated, or have an activation other than SiLU")
    output = step.convolve(hidden_states[0].T, weight, bias, activate=activation is not None)
    return output.T[None]


def _delta_rule(
    step: Step,
    query: Tensor,  # [1, tokens, key_heads, key_dim]
    key: Tensor,
    value: Tensor,  # [1, tokens, heads, value_dim], and so is the result
    g: Tensor,  # [1, tokens, heads], or with key_dim as well
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    if not use_qk_l2norm_in_kernel:
        raise NotPageableError("its delta rule does not normalise queries and keys")
    log_decay = g[0] if g.ndim == 4 else g[0, :, :, None]
    return step.scan(query[0], key[0], value[0], log_decay, beta[0])[None], None


def _state_space(
    step: Step,
    x: Tensor,  # [1, tokens, heads, value_dim], and so is the result
    dt: Tensor,  # [1, tokens, heads]
    rates: Tensor,  # [heads]
    key: Tensor,  # [1, tokens, groups, state_size]
    query: Tensor,
    **settings: Any,
) -> Tensor:
    bias, skip = settings.get("dt_bias"), settings.get("D")
    if bias is not None:
        dt = dt + bias.to(dt.dtype)
    if settings.get("dt_softplus"):
        dt = softplus(dt)
    if "dt_limit" in settings:
        dt = dt.clamp(*settings["dt_limit"])
    steps = dt[0, :, :, None].float()  # [tokens, heads, 1]
    output = step.scan(query[0], key[0], x[0] * steps, rates[:, None] * steps, None)[None]
    if skip is None:
        return output
    return output.addcmul(skip[:, None], x)


# The names that transformers gives these functions in every model that has them.
DELTA_RULES = ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention")
STATE_SPACE = "mamba2_chunk_scan"
STAND_INS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolve,
    **dict.fromkeys(DELTA_RULES, _delta_rule),
    STATE_SPACE: _state_space,
}
