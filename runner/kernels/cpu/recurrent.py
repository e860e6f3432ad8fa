"""The convolution and the scan on the CPU."""

import torch
from torch import Tensor

from runner.kernels.cpu import abi
from runner.kernels.recurrent import StateBatch
from runner.kernels.states import ScanShape


class NativeRecurrences:
    """Serves inputs of any precision and size."""

    name = "native"

    def __init__(self, library: abi.Library) -> None:
        self._library = library

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        states: Tensor,
        batch: StateBatch,
        *,
        activate: bool,
    ) -> Tensor:
        channels, taps = weight.shape
        _expect(x, (len(x), channels))
        _expect(bias, (channels,))
        _expect(states, (len(states), taps - 1, channels))
        inputs, weights, bias = _plain(x), _plain(weight.T), _plain(bias)
        output = torch.empty(x.shape, dtype=torch.float32)
        self._library.run_convolution(
            abi.Convolution(*map(abi.address, (states, weights, bias)), channels, taps, activate),
            native_states(batch, len(x)),
            abi.address(inputs),
            abi.address(output),
            torch.get_num_threads(),
        )
        return output.to(x.dtype)

    def scan(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta: Tensor | None,
        states: Tensor,
        batch: StateBatch,
    ) -> Tensor:
        shape, tokens = ScanShape.of(key, value, log_decay, beta), len(value)
        if shape.heads % shape.key_heads or shape.decay_dim not in (1, shape.key_dim):
            raise ValueError(f"the native recurrences cannot run {shape}")
        _expect(query, (tokens, shape.key_heads, shape.key_dim))
        _expect(log_decay, (tokens, shape.heads, shape.decay_dim))
        _expect(beta, (tokens, shape.heads))
        rows = _plain(torch.cat([query.flatten(1), key.flatten(1), value.flatten(1)], dim=1))
        decay, beta = _plain(log_decay.float().exp()), _plain(beta)
        output = torch.empty(value.shape, dtype=torch.float32)
        self._library.run_scan(
            native_scan(shape, states),
            native_states(batch, tokens),
            *map(abi.address, (rows, decay, beta, output)),
            torch.get_num_threads(),
        )
        return output.to(value.dtype)


def native_scan(shape: ScanShape, states: Tensor | None = None) -> abi.Scan:
    """Without `states`, the caller fills in their address and their slots for each step."""
    slots = 0 if states is None else len(states)
    _expect(states, shape.memory(slots))
    return abi.Scan(
        states=abi.address(states),
        heads=shape.heads,
        key_heads=shape.key_heads,
        key_dim=shape.key_dim,
        value_dim=shape.value_dim,
        decay_dim=shape.decay_dim,
        slots=slots,
        head_floats=shape.head_floats,
    )


def native_states(batch: StateBatch, tokens: int) -> abi.States:
    _expect(batch.targets, (tokens,))
    _expect(batch.query_starts, (len(batch.sources) + 1,))
    tables = (batch.query_starts, batch.sources, batch.targets)
    return abi.States(*(abi.address(table, torch.int32) for table in tables), tokens, len(batch.sources))


def _plain(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float().contiguous()


def _expect(tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"the native recurrences need a tensor of {shape} here, not {tuple(tensor.shape)}")
