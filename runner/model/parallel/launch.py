"""Brings the ranks together: as children of rank 0, or as the processes that torchrun has started."""

import logging
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from runner.engine.loop import fulfil
from runner.errors import ModelLoadError
from runner.model.parallel.link import START_SECONDS, Link, dist
from runner.options import LoadOptions

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_START = timedelta(seconds=START_SECONDS)


@dataclass(frozen=True)
class Seat:
    """A rank's number among all, and among those on its machine."""

    rank: int
    size: int
    local_rank: int
    local_size: int

    @classmethod
    def on_one_machine(cls, rank: int, size: int) -> "Seat":
        return cls(rank, size, rank, size)


def torchrun_seat() -> Seat | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    variables = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    seat = Seat(*(int(os.environ[name]) for name in variables))
    return seat if seat.size > 1 else None


def torchrun_link(seat: Seat) -> Link:
    store, *_ = next(dist.rendezvous("env://", timeout=_START))
    # torchrun's store outlives a restart, and a process may load one model after another.
    store = dist.PrefixStore(f"llm-runner/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    load_number = store.add(f"loads/{seat.rank}", 1)
    store = dist.PrefixStore(str(load_number), store)
    address = None if "GLOO_SOCKET_IFNAME" in os.environ else _own_address()
    return Link(store, seat.rank, seat.size, address)


def child_link(port: int, seat: Seat) -> Link:
    store = dist.TCPStore(_LOOPBACK, port, timeout=_START)
    store.add("started", 1)
    return Link(store, seat.rank, seat.size, _LOOPBACK)


@contextmanager
def child_ranks(model: str | Path, options: LoadOptions) -> Iterator[Link]:
    """Run the other ranks within the block, and yield rank 0's link to them."""
    size = options.tensor_parallel_size
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    listener = socket.create_server((_LOOPBACK, 0))  # torch's own would listen on every interface
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        _LOOPBACK,
        port,
        is_master=True,
        timeout=_START,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    with ExitStack() as stack:
        children = {}
        for rank in range(1, size):
            children[rank] = stack.enter_context(_child(rank, task=(port, rank, size, model, options)))
        _wait_until_started(store, children)
        link = stack.enter_context(closing(Link(store, 0, size, _LOOPBACK)))
        for child in children.values():
            link.ended.add_done_callback(partial(_kill, child))
        yield link


def _wait_until_started(store: Any, children: dict[int, subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while store.add("started", 0) < len(children):
        for rank, child in children.items():
            if child.poll() is not None:
                raise ModelLoadError(f"rank {rank} exited with status {child.returncode}")
        if time.monotonic() > deadline:
            raise ModelLoadError(f"the ranks have not started in {START_SECONDS:g} seconds")
        time.sleep(0.05)


@contextmanager
def _child(rank: int, task: object) -> Iterator[subprocess.Popen[bytes]]:
    start: Any = partial(
        subprocess.Popen,
        [sys.executable, "-P", "-m", __package__, str(os.getpid())],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # Ctrl-C is for rank 0, which needs the others while it drains.
    )
    started: Future[subprocess.Popen[bytes]] = Future()

    def parent() -> None:
        """Linux kills the child when the thread that started it ends, so this one stays."""
        fulfil(started, start)
        if started.exception():
            return
        with started.result() as child:
            assert child.stdin
            assert child.stdout
            with suppress(BrokenPipeError), child.stdin:  # If it has died, its status is reported.
                pickle.dump(task, child.stdin)
            for line in child.stdout:
                logger.warning("Rank %d: %s", rank, line.decode(errors="replace").rstrip())

    threading.Thread(target=parent, name=f"llm-rank-{rank}", daemon=True).start()
    child = started.result()
    try:
        yield child
    finally:
        child.kill()
        child.wait()


def _kill(child: subprocess.Popen[bytes], _: object) -> None:
    child.kill()


def _own_address() -> str:
    """On the network that leads to rank 0. Gloo would take the host name's, which is often loopback."""
    family, *_, master = socket.getaddrinfo(os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(master)  # which sends nothing
        return str(route.getsockname()[0])
