"""Loopback ports for servers that another process will open, often seconds later."""

import itertools
import socket
from collections.abc import Iterator
from contextlib import suppress

_SHARE = 500  # ports for one process
_FIRSTS = range(20_000, 32_000, _SHARE)  # below those that the system gives to `bind(0)` and to clients


def free_port() -> int:
    """A port that is free now, and that neither the system nor this function gives to anyone else."""
    for port in itertools.islice(_ports, _SHARE):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no port of this process's share is free")


def _own_ports() -> Iterator[int]:
    """A process claims its share by holding the first number as a UDP port, which no server here needs."""
    with socket.socket(type=socket.SOCK_DGRAM) as claim:
        for first in _FIRSTS:
            with suppress(OSError):
                claim.bind(("127.0.0.1", first))
                yield from itertools.cycle(range(first, first + _SHARE))


_ports = _own_ports()
