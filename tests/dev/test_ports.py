import socket
import subprocess
import sys

from dev.ports import free_port
from tests.e2e.worker import ROOT


def test_a_port_goes_to_no_other_process_and_no_other_socket():
    mine = {free_port() for _ in range(600)}
    script = "from dev.ports import free_port\nfor _ in range(600): print(free_port())"
    theirs = set(map(int, subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).split()))
    for _ in range(600):
        with socket.create_server(("127.0.0.1", 0)) as server:
            theirs.add(server.getsockname()[1])
    assert len(mine) > 100
    assert mine.isdisjoint(theirs)


def test_a_port_in_use_is_passed_over():
    with socket.create_server(("127.0.0.1", port := free_port())):
        assert port not in {free_port() for _ in range(600)}
