"""Puts off the norms and rotation of queries and keys, so that the cache write can do them."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

from runner.kernels.paged import RmsNorm, Rotation
from runner.model.layers.lazy_tensor import LazyTensor, plain

_UNCHANGED = tuple(getattr(Tensor, name).__get__ for name in ("dtype", "device", "shape"))

Rotate = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class Deferred(LazyTensor):
    """Stands for `raw` after its `rms_norm` and its `rotation`."""

    raw: Tensor
    rms_norm: RmsNorm | None
    rotation: Rotation | None
    compute: Callable[[], Tensor]

    @classmethod
    def of(
        cls,
        raw: Tensor,
        compute: Callable[[], Tensor],
        norm: RmsNorm | None,
        rotation: Rotation | None = None,
    ) -> "Deferred":
        deferred: Deferred = raw.as_subclass(cls)
        deferred.raw, deferred.rms_norm, deferred.rotation = raw, norm, rotation
        deferred.compute = compute
        return deferred

    def computed(self) -> Tensor:
        if self.rms_norm is not None or self.rotation is not None:
            self.raw, self.rms_norm, self.rotation = self.compute(), None, None
        return self.raw

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _UNCHANGED:
            return func(args[0].raw)
        if func is Tensor.transpose and args[1:] == (1, 2) and args[0].rms_norm and not args[0].rotation:
            heads = args[0]
            return cls.of(heads.raw.transpose(1, 2), lambda: heads.computed().transpose(1, 2), heads.rms_norm)
        return super().__torch_function__(func, types, args, kwargs)


def normalise_later(norm: RmsNorm, normalise: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`normalise(x)`. Only a norm over each head, whose input has four dimensions, is put off."""
    x = plain(x)
    if x.ndim != 4:
        return normalise(x)
    return Deferred.of(x, lambda: normalise(x), norm)


def rotate_later(
    rotate: Rotate, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """`rotate(query, key, cos, sin)`. Heads are [1, heads, tokens, dim], and angles [1, tokens, dim]."""
    rotated = cache(lambda: rotate(plain(query), plain(key), cos, sin))
    (raw_query, query_norm), (raw_key, key_norm) = _before_norm(query), _before_norm(key)
    _, _, tokens, dim = raw_query.shape
    if cos.shape[:2] != (1, tokens) or cos.shape[2] > dim:
        return rotated()
    rotation = Rotation(cos[0], sin[0], query_norm, key_norm)
    return (
        Deferred.of(raw_query, lambda: rotated()[0], query_norm, rotation),
        Deferred.of(raw_key, lambda: rotated()[1], key_norm, rotation),
    )


def take_rotation(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor, Rotation | None]:
    """Plain tensors for an attention kernel, and what it must still do to them."""
    if (
        isinstance(query, Deferred)
        and isinstance(key, Deferred)
        and query.rotation is key.rotation is not None
    ):
        return query.raw, key.raw, query.rotation
    return plain(query), plain(key), None


def _before_norm(heads: Tensor) -> tuple[Tensor, RmsNorm | None]:
    if isinstance(heads, Deferred) and heads.rotation is None:
        return heads.raw, heads.rms_norm
    return plain(heads), None
