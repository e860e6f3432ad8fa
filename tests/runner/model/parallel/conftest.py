"""One process plays rank 1 for all these tests, since starting a rank takes several seconds."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch.distributed as dist

from runner import LLMPipeline

ROOT = Path(__file__).parents[4]

RANK_1 = """
import contextlib, gc, json, sys, runner
from unittest.mock import patch
run_rank = runner.run_rank
gc.freeze()
for line in sys.stdin:
    model, options, prelude = json.loads(line)
    with contextlib.ExitStack() as undo, contextlib.suppress(runner.EngineError):
        exec(prelude)
        run_rank(model, **options)
"""


@pytest.fixture(scope="session")
def two_ranks():
    """`with two_ranks(model, **options) as llm`, as under torchrun.

    Rank 1 first runs `prelude`, which may use `undo` and `patch`. `theirs` changes its options or model.
    Its process is `two_ranks.rank_1`.
    """
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    torchrun = {
        "TORCHELASTIC_RUN_ID": "test",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
    }

    @contextmanager
    def seated(rank):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (torchrun | {"RANK": rank, "LOCAL_RANK": rank}).items():
                patch.setenv(name, value)
            yield

    @contextmanager
    def opened(model, prelude="", theirs=None, **options):
        options = {"tensor_parallel_size": 2, "threads": 1, "max_memory": {"cpu": 2**30}, **options}
        own = {"model": model, **options, **(theirs or {})}
        if not started or started[-1].poll() is not None:
            with seated("1"):
                command = [sys.executable, "-c", RANK_1]
                started.append(subprocess.Popen(command, stdin=subprocess.PIPE, text=True, cwd=ROOT))
        opened.rank_1 = started[-1]
        print(json.dumps([str(own.pop("model")), own, prelude]), file=started[-1].stdin, flush=True)
        with seated("0"):
            llm = LLMPipeline(model, **options)
        with llm:
            yield llm

    started = []
    yield opened
    for process in started:
        with process:
            process.kill()
