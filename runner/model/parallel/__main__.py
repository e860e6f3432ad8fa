"""A rank that rank 0 has started. Its argument is rank 0's process id, and its task comes on stdin."""

import contextlib
import ctypes
import logging
import os
import pickle
import signal
import sys

_PR_SET_PDEATHSIG = 1


def main() -> None:
    if sys.platform == "linux":  # Elsewhere it ends when it finds its link closed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(sys.argv[1]):
        return
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to all, and rank 0 has yet to drain
    logging.basicConfig(format="%(message)s")
    port, rank, size, model, options = pickle.load(sys.stdin.buffer)

    # Only now, since torch takes seconds to import.
    from runner.errors import EngineError, ModelLoadError
    from runner.model.parallel.launch import Seat, child_link
    from runner.model.parallel.ranks import serve_shard

    seat = Seat.on_one_machine(rank, size)
    with contextlib.suppress(EngineError, ModelLoadError):  # Rank 0 logs the reason.
        serve_shard(model, options, seat, child_link(port, seat))


if __name__ == "__main__":
    main()
    os._exit(0)
