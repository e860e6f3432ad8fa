"""torch's operators for CUDA tensors: each checks devices as CUDA's does, then runs the CPU's kernel."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from dev.card.copies import Copies, pinned
from dev.card.machine import Launch, Machine
from dev.card.memory import Block, Card, block_of, on_host, spoil
from dev.card.stand_ins import STAND_INS

_CPU = torch.device("cpu")
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_KERNELS = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_UNMARKED_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift", "is_set_to"})
_ALLOCATORS = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})
_INDEXERS = frozenset({"index", "index_put", "index_put_", "_index_put_impl_"})
_READS_VALUES = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
_SPOILED_BYTES = 2**16  # larger new tensors are left untouched, so that they take no pages
_SEQUENCES = (list, tuple)


class _Operator:
    """What a launch needs of an operator's schema, which takes longer to read than most launches take."""

    def __init__(self, op: Any) -> None:
        arguments = dict(enumerate(op._schema.arguments))
        self.call, self.name, self.returns = op._op, op.overloadpacket.__name__, bool(op._schema.returns)
        self.reads_values = not _READS_VALUES.isdisjoint(op.tags)
        self.changed = {
            at: it.name for at, it in arguments.items() if it.alias_info and it.alias_info.is_write
        }
        # torch hands some tensors of no dimensions to Python as numbers, and most operators refuse those.
        takes_numbers = torch._C._should_allow_numbers_as_tensors(self.name)
        self.tensor_places = [
            at for at, it in arguments.items() if not takes_numbers and str(it.type) == "Tensor"
        ]


_described = cache(_Operator)


@contextmanager
def cuda_operators(machine: Machine, copies: Copies) -> Iterator[None]:
    """Register a CUDA kernel for every operator. Unlike a dispatch mode, this holds for all threads."""
    own: dict[str, Callable[..., Any]] = {
        "copy_": partial(machine.simulate, copies.copy),
        "_to_copy": partial(machine.simulate, _to_copy, machine, copies),
    }
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings(action="ignore"):  # one operator has a CUDA kernel even in this build
            for name, kernel in (_kernels(machine) | own).items():
                library.impl(name, kernel, "CUDA")
        yield
    finally:
        library._destroy()


def _kernels(machine: Machine) -> dict[str, Callable[..., Any]]:
    kernels: dict[str, Callable[..., Any]] = {}
    for name, op, keys in _operators():
        if op.is_view or torch.Tag.inplace_view in op.tags or name.partition(".")[0] in _UNMARKED_VIEWS:
            if "CPU" in keys:  # It touches no data, so the CPU's kernel serves as it is.
                kernels[name] = partial(op.redispatch, _CPU_KEYS)
        elif keys or op.overloadpacket.__name__ in STAND_INS:
            kernels[name] = partial(machine.simulate, _dispatch, machine, _described(op))
    return kernels


@cache
def _operators() -> list[tuple[str, Any, set[str]]]:
    found = []
    for full in torch._C._dispatch_get_all_op_names():
        space, _, name = full.partition("::")
        if space == "aten":
            packet, _, overload = name.partition(".")
            keys = {key for key in _KERNELS if torch._C._dispatch_has_kernel_for_dispatch_key(full, key)}
            found.append((name, getattr(getattr(torch.ops.aten, packet), overload or "default"), keys))
    return found


def _to_copy(
    machine: Machine, copies: Copies, source: Tensor, *, non_blocking: bool = False, **options: Any
) -> Tensor:
    device = options.get("device") or source.device
    settings = {name: options[name] for name in ("dtype", "memory_format") if options.get(name)}
    target = torch.empty_like(_to_host(source), **settings)
    if device.type == "cuda":
        target = machine.allocate(target, machine.card(device))
    return copies.copy(pinned(target) if non_blocking and target.is_cpu else target, source, non_blocking)


def _dispatch(machine: Machine, op: _Operator, *args: Any, **kwargs: Any) -> Any:
    if op.name in _INDEXERS:
        args = _indices_beside(*args)
    tensors = _tensors((*args, *kwargs.values()))
    if not (card := _card_of(machine, op, tensors, kwargs.get("device"))):  # `zeros_like(x, device="cpu")`
        return op.call(*map(_to_host, args), **kwargs)
    reads = [block_of(tensor) for tensor in tensors if tensor.is_cuda]
    result = _launch(machine, card, op, args, kwargs, reads)
    if _reads_values(op, args, kwargs):
        machine.synchronize(machine.queue(card), op.name)
    return result


def _launch(
    machine: Machine,
    card: Card,
    op: _Operator,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    reads: list[Block],
) -> Any:
    name, queue = op.name, machine.queue(card)
    given = [args[place] if place < len(args) else kwargs.get(key) for place, key in op.changed.items()]
    changed = [value for value in given if value is not None]
    writes = [block_of(tensor) for tensor in _tensors(changed)]
    with torch._C._InferenceMode(True):
        positional = [_to_host(value) for value in args]
        for place in op.tensor_places:
            if place < len(args) and isinstance(args[place], int | float):
                positional[place] = torch.tensor(args[place])
        keywords: dict[str, Any] = {
            key: _CPU if key == "device" else _to_host(value) for key, value in kwargs.items()
        }
        run = partial(STAND_INS.get(name, op.call), *positional, **keywords)
        # A capture runs nothing. Its own tensors are computed all the same, to learn their shapes.
        skipped = queue.capture and any(block.pool is not queue.capture.pool for block in writes)
        result: Any = None if skipped else _checked(machine, run)
        if name in _ALLOCATORS and result.nbytes <= _SPOILED_BYTES:
            spoil(result) if result.is_floating_point() else result.zero_()
    if changed:
        output = None if not op.returns else changed[0] if len(changed) == 1 else tuple(changed)
        if any(kwargs[key].shape != keywords[key].shape for key in op.changed.values() if key in kwargs):
            raise NotImplementedError(f"the simulated card cannot resize the `out` of {name}")
    else:
        output = _map(partial(machine.allocate, card=card), result)
        writes = [block_of(tensor) for tensor in _tensors([output])]
        run = partial(_refill, _tensors([result]), run)
    if name not in _ALLOCATORS:
        machine.submit(queue, Launch(name, run, reads, writes, machine.duration(name, args)))
    return output


def _checked(machine: Machine, run: Callable[[], Any]) -> Any:
    try:
        return run()
    except (IndexError, RuntimeError) as error:
        if "out of bounds" in str(error) or "index out of range" in str(error):
            machine.fault(f"device-side assert triggered ({error})")
        raise


def _refill(outputs: list[Tensor], run: Callable[[], Any]) -> None:
    for output, value in zip(outputs, _tensors([run()]), strict=True):
        output.copy_(value)


def _card_of(machine: Machine, op: _Operator, tensors: list[Tensor], device: Any) -> Card | None:
    """Where the operator runs. Only a CPU tensor of no dimensions may join a card's, as a number."""
    if device:
        return machine.card(device) if device.type == "cuda" else None
    indices = {
        t.get_device() for t in tensors if t.is_cuda or t.ndim or (0 in op.changed and t is tensors[0])
    }
    if len(indices) > 1:
        found = " and ".join(sorted("cpu" if index < 0 else f"cuda:{index}" for index in indices))
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {found} (in {op.name})")
    return machine.card(indices.pop())


def _indices_beside(tensor: Tensor, indices: Sequence[Tensor | None], *rest: Any) -> tuple[Any, ...]:
    """torch takes indices, and a single value, from the CPU, at the cost of a blocking copy."""
    if not all(index is None or index.is_cpu or index.device == tensor.device for index in indices):
        raise RuntimeError(
            f"indices should be either on cpu or on the same device as the indexed tensor ({tensor.device})"
        )
    if rest and not rest[0].ndim and not _is_masked_fill(indices, rest):
        rest = (rest[0].to(tensor.device), *rest[1:])
    return (tensor, [index if index is None else index.to(tensor.device) for index in indices], *rest)


def _is_masked_fill(indices: Sequence[Tensor | None], rest: Sequence[Any]) -> bool:
    kinds = [index.dtype for index in indices if index is not None]
    return kinds == [torch.bool] and bool(rest) and rest[0].is_cpu and rest[0].numel() == 1


def _reads_values(op: _Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if op.name in _INDEXERS:
        masks = any(index is not None and index.dtype == torch.bool for index in args[1])
        return masks and not _is_masked_fill(args[1], args[2:])
    return op.reads_values and kwargs.get("output_size") is None


def _to_host(value: Any) -> Any:
    if isinstance(value, Tensor):
        return on_host(value) if value.is_cuda else value
    return _map(_to_host, value)


def _map(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, _SEQUENCES):
        return (list if isinstance(value, list) else tuple)([_map(function, each) for each in value])
    return value


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            found += _tensors(value)
    return found
