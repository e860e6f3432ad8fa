"""torch's operators for CUDA tensors: each checks devices as CUDA's does, then runs the CPU's kernel."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from dev.card.copies import Copies, pinned
from dev.card.machine import Launch, Machine
from dev.card.memory import Card, block_of, on_host, spoil
from dev.card.stand_ins import STAND_INS

_CPU = torch.device("cpu")
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_KERNELS = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_UNMARKED_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift", "is_set_to"})
_ALLOCATORS = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})
_INDEXERS = frozenset({"index", "index_put", "index_put_", "_index_put_impl_"})
_READS_VALUES = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
_SPOILED_BYTES = 2**16  # larger new tensors are left untouched, so that they take no pages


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
            kernels[name] = partial(machine.simulate, _dispatch, machine, op)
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


def _dispatch(machine: Machine, op: Any, *args: Any, **kwargs: Any) -> Any:
    name = op.overloadpacket.__name__
    if name in _INDEXERS:
        args = _indices_beside(*args)
    if not (card := _card_of(machine, op, args, kwargs)):  # such as `zeros_like(on_a_card, device="cpu")`
        return op(*map(_to_host, args), **kwargs)
    result = _launch(machine, card, op, args, kwargs)
    if _reads_values(op, args, kwargs):
        machine.synchronize(machine.queue(card), name)
    return result


def _launch(machine: Machine, card: Card, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name, queue = op.overloadpacket.__name__, machine.queue(card)
    values = dict(zip(_names(op), args, strict=False)) | kwargs
    changed = [values[each] for each in _changed(op) if values.get(each) is not None]
    writes = [block_of(tensor) for tensor in _tensors(changed)]
    reads = [block_of(tensor) for tensor in _tensors(values.values()) if tensor.is_cuda]
    with torch._C._InferenceMode(True):
        hosted = {key: _to_host(value) for key, value in values.items()}
        keywords = {key: hosted[key] for key in kwargs} | ({"device": _CPU} if "device" in kwargs else {})
        positional = _with_tensors(op, list(hosted.values())[: len(args)])
        run = partial(STAND_INS.get(name, op), *positional, **keywords)
        # A capture runs nothing. Its own tensors are computed all the same, to learn their shapes.
        skipped = queue.capture and any(block.pool is not queue.capture.pool for block in writes)
        result: Any = None if skipped else _checked(machine, run)
        if name in _ALLOCATORS and result.nbytes <= _SPOILED_BYTES:
            spoil(result) if result.is_floating_point() else result.zero_()
    if changed:
        output = None if not op._schema.returns else changed[0] if len(changed) == 1 else tuple(changed)
        if any(values[key].shape != hosted[key].shape for key in _changed(op) if key in kwargs):
            raise NotImplementedError(f"the simulated card cannot resize the `out` of {name}")
    else:
        output = _map(lambda host: machine.allocate(host, card), result)
        writes = [block_of(tensor) for tensor in _tensors([output])]
        run = partial(_refill, list(_tensors([result])), run)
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


def _card_of(machine: Machine, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Card | None:
    """Where the operator runs. Only a CPU tensor of no dimensions may join a card's, as a number."""
    if device := kwargs.get("device"):
        return machine.card(device) if device.type == "cuda" else None
    tensors = list(_tensors([*args, *kwargs.values()]))
    first_is_changed = _names(op)[0] in _changed(op)
    devices = {t.device for t in tensors if t.ndim or not t.is_cpu or (first_is_changed and t is tensors[0])}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {found} (in {op})")
    return machine.card(devices.pop())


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


def _reads_values(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if op.overloadpacket.__name__ in _INDEXERS:
        masks = any(index is not None and index.dtype == torch.bool for index in args[1])
        return masks and not _is_masked_fill(args[1], args[2:])
    return not _READS_VALUES.isdisjoint(op.tags) and kwargs.get("output_size") is None


def _with_tensors(op: Any, args: list[Any]) -> list[Any]:
    """torch hands some tensors of no dimensions to Python as numbers, and most operators refuse those."""
    if not torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        for place, value in enumerate(args):
            if isinstance(value, int | float) and place in _tensor_places(op):
                args[place] = torch.tensor(value)
    return args


@cache
def _tensor_places(op: Any) -> set[int]:
    return {place for place, each in enumerate(op._schema.arguments) if str(each.type) == "Tensor"}


@cache
def _names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


@cache
def _changed(op: Any) -> list[str]:
    return [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]


def _to_host(value: Any) -> Any:
    return _map(lambda tensor: on_host(tensor) if tensor.is_cuda else tensor, value)


def _map(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_map(function, each) for each in value)
    return value


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
