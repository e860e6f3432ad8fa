"""A quantised matrix that is still in its file, and how a format's tensors are gathered into one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from runner.checkpoint.storage.tensors import Stored
from runner.kernels.weights import Weights

# Makes a matrix from its tensors, keyed by the suffixes of their names, and its number of inputs.
# It raises KeyError if one is missing, and ValueError if they do not fit together.
# Given meta tensors, it must describe what it would make of real ones.
Decode = Callable[[Mapping[str, Tensor], int], Weights]
_Header = tuple[str, tuple[int, ...], torch.dtype]  # a tensor's suffix, shape and type


@dataclass(frozen=True, eq=False)
class Coded:
    """One matrix, or one for each expert. Packed codes hide its number of inputs, so the caller gives it."""

    read: Callable[[int, torch.device], Iterator[Weights]]  # decoded on that device, which a GPU does faster
    outline: Callable[[int], list[Weights]]  # the same in meta tensors, from the headers alone
    nbytes: int
    transposed: "Coded | None" = None  # Fused experts may be stored either way round. This is the other.

    def map(self, change: Callable[[Weights], Weights]) -> "Coded":
        return Coded(
            lambda inputs, device: map(change, self.read(inputs, device)),
            lambda inputs: [change(weights) for weights in self.outline(inputs)],
            self.nbytes,
        )


Source = Stored | Coded
DECODING_ERRORS = (ArithmeticError, LookupError, RuntimeError, ValueError)  # torch's for shapes included


def single(parts: Mapping[str, Stored], decode: Decode) -> Coded:
    """One matrix."""
    headers = tuple((suffix, part.shape, part.dtype) for suffix, part in parts.items())

    def read(inputs: int, device: torch.device) -> Iterator[Weights]:
        tensors = {suffix: part.read().to(device) for suffix, part in parts.items()}
        yield decode(tensors, inputs).to(device)

    def outline(inputs: int) -> list[Weights]:
        return [_outline(decode, headers, inputs)]

    return Coded(read, outline, sum(part.nbytes for part in parts.values()))


def fused(parts: Mapping[str, Stored], decode: Decode) -> Coded:
    """A matrix for each expert. Every tensor's first dimension counts them, unless it is a scalar for all."""
    count = next(iter(parts.values())).shape[0]
    headers = tuple((suffix, part.shape[1:], part.dtype) for suffix, part in parts.items())

    def read(inputs: int, device: torch.device) -> Iterator[Weights]:
        whole = {suffix: part.read() for suffix, part in parts.items()}
        whole = {suffix: tensor.expand(count, *tensor.shape[1:]) for suffix, tensor in whole.items()}
        for expert in range(count):
            tensors = {suffix: tensor[expert].to(device) for suffix, tensor in whole.items()}
            yield decode(tensors, inputs).to(device)

    def outline(inputs: int) -> list[Weights]:
        for suffix, part in parts.items():
            if part.shape not in ((), (1,)) and part.shape[0] != count:
                raise ValueError(f"it has {count} experts, but its {suffix} has {part.shape[0]}")
        return [_outline(decode, headers, inputs)] * count

    return Coded(read, outline, sum(part.nbytes for part in parts.values()))


def as_coded(source: Source) -> Coded:
    """A plain matrix in the same guise, so that it can be stacked or joined with others."""
    if isinstance(source, Coded):
        return source
    make = fused if len(source.shape) == 3 else single
    return make({"": source}, _decode_plain)


def gather(
    tensors: dict[str, Source], suffixes: Sequence[str], decode: Decode, into: str = ".weight"
) -> None:
    """Replace each set of tensors whose names differ only in `suffixes` with one matrix, or fused experts.

    The first suffix is the codes', and the second is the scales'. The result's name ends in `into`.
    """
    codes_suffix, scales_suffix = suffixes[:2]
    # Codes that are named like a plain weight can be told from one only by their scales.
    telling = scales_suffix if codes_suffix == into else codes_suffix
    stems = [name.removesuffix(telling) for name in tensors if name.endswith(telling)]
    for stem in stems:
        codes = tensors.get(stem + codes_suffix)
        if not isinstance(codes, Stored) or len(codes.shape) < 2:
            continue
        found = {suffix: tensors.pop(stem + suffix, None) for suffix in suffixes}
        parts = {suffix: part for suffix, part in found.items() if isinstance(part, Stored)}
        if len(codes.shape) == 2:
            tensors[stem + into] = single(parts, decode)
        else:
            transposed = fused(parts, partial(_decode_transposed, decode))
            tensors[stem + into] = replace(fused(parts, decode), transposed=transposed)


@lru_cache(maxsize=64)
def _outline(decode: Decode, headers: tuple[_Header, ...], inputs: int) -> Weights:
    """Cached, since meta tensors are slow and a model may have 50,000 matrices of a few shapes."""
    parts = {suffix: torch.empty(shape, dtype=dtype, device="meta") for suffix, shape, dtype in headers}
    return decode(parts, inputs)


def _decode_plain(parts: Mapping[str, Tensor], inputs: int) -> Weights:
    return Weights(parts[""])


def _decode_transposed(decode: Decode, parts: Mapping[str, Tensor], inputs: int) -> Weights:
    return decode({suffix: part.mT if part.ndim == 2 else part for suffix, part in parts.items()}, inputs)
