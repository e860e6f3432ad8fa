"""Against a scripted worker, in virtual time."""

import asyncio
from types import SimpleNamespace

import pytest

from app.batch.rows import Row, RowOptions
from app.batch.sender import Sender
from app.client.errors import CommandError
from app.client.prompt_file import Entry
from app.client.session import Answer, UnreachableError
from app.client.target import Endpoint, Target
from tests.app.bench.scripted import VirtualLoop


def run(status_at, rows=1):
    """`status_at(path, seconds)` is None for no connection. Returns each error, and each POST's time."""
    results, posts = [], []

    async def fetch(path, body=None):
        now = asyncio.get_running_loop().time()
        posts.extend([round(now)] if body else [])
        if (status := status_at(path, now) if path != "/capacity" else 404) is None:
            raise UnreachableError("no connection")
        return Answer(status, "{}", None, retry_after=7)

    client = SimpleNamespace(fetch=fetch, target=Target("localhost"), endpoint=Endpoint.CHAT, model="m")
    work = Sender(client, RowOptions(), print).run(
        [Row(n, Entry("", "Hi")) for n in range(rows)], None, results.append
    )
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(work)
    return [each["error"] and each["error"]["code"] for each in results], posts


def test_only_one_refused_row_asks_again_and_when_it_was_told_to():
    assert run(lambda _, now: 503 if now < 20 else 200, rows=3) == ([None] * 3, [0, 0, 0, 7, 14, 21, 21, 21])


@pytest.mark.parametrize("outage", [None, 500, 502])
def test_rows_outlast_a_workers_restart(outage):
    assert run(lambda _, now: outage if now < 100 else 200, rows=2) == ([None] * 2, [0, 0, 100, 100])


def test_a_row_that_a_healthy_worker_keeps_failing_is_recorded():
    assert run(lambda path, _: 200 if path == "/ready" else 500) == (["http_500"], [0, 1, 3])


@pytest.mark.parametrize(("status", "message"), [(None, "has not come back"), (401, "--auth-token")])
def test_what_would_fail_every_row_stops_the_run(status, message):
    with pytest.raises(CommandError, match=message):
        run(lambda *_: status)


def test_ctrl_c_during_a_refused_rows_next_attempt_leaves_no_request_behind():
    async def interrupt():
        attempts, asking_again = [], asyncio.Event()

        async def fetch(path, body=None):
            attempts.append(path)
            if len(attempts) == 3:  # after /capacity and the refusal
                asking_again.set()
                await asyncio.Event().wait()
            return Answer(503, "{}", None, retry_after=1)

        client = SimpleNamespace(fetch=fetch, target=Target("localhost"), endpoint=Endpoint.CHAT, model="m")
        rows = [Row(1, Entry("", "Hi"))]
        sending = asyncio.create_task(Sender(client, RowOptions(), print).run(rows, None, print))
        await asking_again.wait()
        sending.cancel()
        await asyncio.wait([sending])
        return asyncio.all_tasks() - {asyncio.current_task()}

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        assert runner.run(interrupt()) == set()
