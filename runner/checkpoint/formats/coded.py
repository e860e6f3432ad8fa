"""A quantised matrix that is still in its file, and what the formats that store one have in common."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from runner.checkpoint.storage.tensors import Stored
from runner.kernels.weights import GROUP_STEP, Weights

# From a matrix's stored parts, by the ends of their names, and its number of inputs. It raises ValueError
# if they do not fit together. Given meta tensors, it must describe what it would make of real ones.
Decode = Callable[[Mapping[str, Tensor], int], Weights]


@dataclass(frozen=True, eq=False)
class Coded:
    """One matrix, or one for each expert. Packed codes hide its number of inputs, so the model gives it."""

    read: Callable[[int, torch.device], Iterator[Weights]]  # decoded on that device, which a GPU does faster
    outline: Callable[[int], list[Weights]]  # the same in meta tensors, from the headers alone
    nbytes: int

    def map(self, change: Callable[[Weights], Weights]) -> "Coded":
        return Coded(
            lambda inputs, device: map(change, self.read(inputs, device)),
            lambda inputs: [change(weights) for weights in self.outline(inputs)],
            self.nbytes,
        )


Source = Stored | Coded


def coded(parts: Mapping[str, Stored], decode: Decode, *, stacked: bool = False) -> Coded:
    """With `stacked`, the first dimension of every part counts experts."""
    count = next(iter(parts.values())).shape[0] if stacked else 1
    headers = tuple((name, part.shape[stacked:], part.dtype) for name, part in parts.items())

    def read(inputs: int, device: torch.device) -> Iterator[Weights]:
        tensors = {name: part.read() if stacked else part.read()[None] for name, part in parts.items()}
        for index in range(count):
            yield decode({name: it[index].to(device) for name, it in tensors.items()}, inputs).to(device)

    nbytes = sum(part.nbytes for part in parts.values())
    return Coded(read, lambda inputs: [_outline(decode, headers, inputs)] * count, nbytes)


def as_coded(source: Source) -> Coded:
    if isinstance(source, Coded):
        return source
    return coded({"": source}, _plain, stacked=len(source.shape) == 3)


def fold(tensors: dict[str, Source], ends: Sequence[str], decode: Decode, becomes: str = ".weight") -> None:
    """Replace each set of tensors whose names differ only in `ends` with one matrix, or a stack of them.

    A set has at least the first two: the codes and the scales.
    """
    for stem in [name.removesuffix(ends[1]) for name in tensors if name.endswith(ends[1])]:
        if isinstance(codes := tensors.get(stem + ends[0]), Stored):
            found = {end: tensors.pop(stem + end, None) for end in ends}
            parts = {end: part for end, part in found.items() if isinstance(part, Stored)}
            tensors[stem + becomes] = coded(parts, decode, stacked=len(codes.shape) > 2)


def stack(experts: Sequence[Coded]) -> Coded:
    return Coded(
        lambda inputs, device: (weights for expert in experts for weights in expert.read(inputs, device)),
        lambda inputs: [weights for expert in experts for weights in expert.outline(inputs)],
        sum(expert.nbytes for expert in experts),
    )


def join(parts: Sequence[Coded], *, interleaved: bool = False) -> Coded:
    """The outputs of each part in turn, or one from each in turn, such as a gate's and an up projection's."""
    one = partial(_join, interleaved=interleaved)

    def outline(inputs: int) -> list[Weights]:
        experts = list(zip(*(part.outline(inputs) for part in parts), strict=True))
        return [one(experts[0])] * len(experts)

    return Coded(
        lambda inputs, device: map(one, zip(*(part.read(inputs, device) for part in parts), strict=True)),
        outline,
        sum(part.nbytes for part in parts),
    )


def unpack(packed: Tensor, bits: int) -> Tensor:
    """Codes of 4 or 8 bits, one a byte, from rows of little-endian words that hold the first lowest."""
    if bits not in (4, 8):
        raise ValueError(f"codes of {bits} bits are not supported")
    octets = packed.contiguous().view(torch.uint8)
    if bits == 8:
        return octets
    pairs = octets.short()  # Several times faster than stacking the halves.
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)


def group_size(inputs: int, groups: int, stated: Iterable[int]) -> int:
    """The stated size that makes so many groups of a row, or else the one that divides it."""
    if size := next((size for size in stated if size > 0 and -(-inputs // size) == groups), None):
        return size
    if inputs % groups:
        raise ValueError(f"{groups} scales for a row of {inputs} weights")
    return inputs // groups


def is_usable_group(size: int | None) -> bool:
    return size is None or size <= 0 or size % GROUP_STEP == 0


def with_zero_points(weights: Weights, zeros: Tensor) -> Weights:
    """`zeros` has the code that stands for zero in each group."""
    assert weights.scales is not None
    return replace(weights, offsets=(2 ** (weights.bits - 1) - zeros.float()) * weights.scales.float())


def with_group_index(weights: Weights, index: Tensor) -> Weights:
    """Activation order: `index` has each input's group. Sorting by it brings each group together."""
    usual = torch.arange(weights.inputs, device=index.device) // weights.group
    groups, order = index.long().where(index >= 0, usual).sort(stable=True)  # -1 where none was worked out
    if not index.is_meta and not groups.equal(usual):
        raise ValueError("its group index does not give each group the same number of inputs")
    return replace(weights, values=weights.values.gather(1, order.expand(weights.outputs, -1)), order=order)


@lru_cache(maxsize=64)
def _outline(
    decode: Decode, headers: tuple[tuple[str, tuple[int, ...], torch.dtype], ...], inputs: int
) -> Weights:
    """Remembered, since meta tensors are slow and a model may have 50,000 matrices of a few shapes."""
    parts = {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape, dtype in headers}
    return decode(parts, inputs)


def _plain(parts: Mapping[str, Tensor], inputs: int) -> Weights:
    return Weights(parts[""])


def _join(parts: Sequence[Weights], interleaved: bool) -> Weights:
    if len({part.kind for part in parts}) > 1:
        parts = [Weights(part.dense().half()) for part in parts]
    whole = Weights.join(parts)
    if not interleaved:
        return whole
    return whole.take_outputs(torch.arange(whole.outputs).view(len(parts), -1).T.flatten())
