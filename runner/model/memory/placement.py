"""Choose the cards, and plan a device map that leaves room for the cache."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby

from runner.errors import ModelLoadError
from runner.model.memory.budgets import Budgets, Device, describe_budgets, device_name, gpus_of
from runner.model.memory.footprint import Footprint, LayerFootprint
from runner.model.resources import size_text

_GIB = 2**30
# A step's own tensors, until they are measured: activations and graphs, and some 1,400 rows as wide as the
# vocabulary, in float32. A small budget keeps only a share.
_STEP_BYTES, _STEP_WORD_BYTES, _STEP_SHARE = _GIB // 2, 5600, 0.25
_MOST_TOKENS = 2**32


def fewest_gpus(footprint: Footprint, budgets: Budgets, tokens: int, at_least: int = 1) -> Budgets:
    """`budgets` with only as many GPUs, the largest, as hold the weights and a cache of `tokens`."""
    # Twice a step's room: a card left idle must not cost context if the measured step is larger.
    rooms = _rooms(footprint, budgets, steps=2)
    by_size = sorted(rooms, key=lambda gpu: -round(rooms[gpu] / _GIB))
    for count in range(at_least, len(rooms)):
        chosen = {gpu: rooms[gpu] for gpu in sorted(by_size[:count])}
        if _fill(footprint, chosen, len(footprint.layers), tokens):
            return {device: size for device, size in budgets.items() if device in (*chosen, "cpu")}
    return budgets


def fits_on_gpus(footprint: Footprint, budgets: Budgets, tokens: int) -> bool:
    return bool(
        gpus_of(budgets) and _fill(footprint, _rooms(footprint, budgets), len(footprint.layers), tokens)
    )


def plan_device_map(
    footprint: Footprint, budgets: Budgets, least_tokens: int, advice: str
) -> dict[str, Device]:
    """Spread the layers over the GPUs so that the cache holds the most tokens.

    Layers go to the CPU only if the cache would otherwise hold fewer than `least_tokens`.
    `advice` ends the error for a model that does not fit at all.
    """
    rooms = _rooms(footprint, budgets)
    needed = footprint.weight_bytes + least_tokens * footprint.token_bytes * len(footprint.layers)
    if not rooms and needed <= budgets["cpu"]:
        return {"": "cpu"}
    for kept in range(len(footprint.layers), -1, -1) if rooms else ():
        if sum(layer.size for layer in footprint.layers[kept:]) > budgets["cpu"]:
            break
        if _fill(footprint, rooms, kept, least_tokens):
            device_map = _roomiest(footprint, rooms, kept)
            devices = set(device_map.values())
            return device_map if len(devices) > 1 else {"": devices.pop()}
    raise ModelLoadError(
        f"the model needs {size_text(needed)} ({size_text(footprint.weight_bytes)} of weights, and a cache "
        f"of {least_tokens:,} tokens) but the budget is {describe_budgets(budgets)}; "
        f"raise MAX_MEMORY, or {advice}"
    )


def describe_map(device_map: Mapping[str, Device], footprint: Footprint) -> dict[str, str]:
    """Each device's share, such as "embed_tokens, layers 0-15"."""

    def device_of(name: str) -> str:
        owners = [key for key in device_map if not key or f"{name}.".startswith(f"{key}.")]
        inner = (key for key in device_map if key.startswith(f"{name}."))
        key = max(owners, key=len) if owners else next(inner, next(iter(device_map)))
        return device_name(device_map[key])

    shares: dict[str, list[str]] = defaultdict(list)

    def add(parts: Mapping[str, int]) -> None:
        for name in filter(parts.get, parts):
            shares[device_of(name)].append(name.rpartition(".")[2])

    add(footprint.first)
    for device, run in groupby(range(len(footprint.layers)), lambda i: device_of(footprint.layers[i].name)):
        start, *rest = run
        shares[device].append(f"layers {start}-{rest[-1]}" if rest else f"layer {start}")
    add(footprint.last)
    return {device: ", ".join(names) for device, names in shares.items()}


def _rooms(footprint: Footprint, budgets: Budgets, steps: int = 1) -> dict[int, int]:
    step = _STEP_BYTES + _STEP_WORD_BYTES * footprint.vocab_size
    sizes = {gpu: budgets[gpu] for gpu in gpus_of(budgets)}
    return {gpu: size - steps * min(int(size * _STEP_SHARE), step) for gpu, size in sizes.items()}


def _roomiest(footprint: Footprint, rooms: Mapping[int, int], kept: int) -> dict[str, Device]:
    too_many = bisect_left(
        range(_MOST_TOKENS), True, key=lambda tokens: not _fill(footprint, rooms, kept, tokens)
    )
    return _fill(footprint, rooms, kept, too_many - 1)


def _fill(footprint: Footprint, rooms: Mapping[int, int], kept: int, tokens: int) -> dict[str, Device]:
    """Fill the GPUs in order with the first `kept` layers and their cache. Empty if they do not fit."""
    gpus, left = list(rooms), dict(rooms)
    cache = tokens * footprint.token_bytes
    offloaded: Sequence[LayerFootprint] = footprint.layers[kept:]
    # An offloaded layer still executes on the first GPU: its cache is there, and its weights visit.
    visitor = max((layer.size for layer in offloaded), default=0)
    left[gpus[0]] -= sum(footprint.first.values()) + len(offloaded) * cache + visitor
    left[gpus[0]] -= footprint.tower_bytes
    left[gpus[-1]] -= sum(footprint.last.values())
    if min(left.values()) < 0:
        return {}

    device_map: dict[str, Device] = dict.fromkeys(footprint.first, gpus[0])
    device_map.update(dict.fromkeys(footprint.last, gpus[-1]))
    for layer in footprint.layers[:kept]:
        while gpus and left[gpus[0]] < layer.size + cache:
            gpus.pop(0)
        if not gpus:
            return {}
        left[gpus[0]] -= layer.size + cache
        device_map[layer.name] = gpus[0]
    return device_map | {layer.name: "cpu" for layer in offloaded}
