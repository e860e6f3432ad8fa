import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from app.http.errors import RefusedError
from app.http.record import RequestRecord
from app.serving.worker import Worker
from app.settings import Settings
from tests.app.server import CHAT, ENDLESS, HELLO, metric, post_unread, serving
from tests.e2e.worker import wait_until

SHORT = {"messages": HELLO, "max_tokens": 2}
ADMIN = "Authorization: Bearer admin\r\n"
GATED = {
    CHAT: SHORT | {"stream": True},
    "/v1/completions": {"prompt": ["a", "b"], "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/v1/messages": SHORT,
    "/llm": SHORT,
    "/slots/0?action=erase": {},
}


class Visitors:
    """Requests at a worker with no model. Each holds its places until it is told to leave."""

    def __init__(self, **settings):
        self.worker = Worker(Settings(**{"capacity": 3, "queue_seconds": 600} | settings))
        self.admitted, self.tasks = [], {}

    async def come(self, name, count=1, slot_id=None, size=0):
        async def visit():
            async with self.worker.admit(RequestRecord(name, parsed_bytes=size), count, slot_id):
                self.admitted.append(name)
                await asyncio.Event().wait()

        self.tasks[name] = asyncio.create_task(visit())
        await settle()

    async def leave(self, *names):
        for name in names:
            self.tasks[name].cancel()
        await settle()


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


def test_small_requests_do_not_overtake_one_that_needs_several_places():
    async def run():
        visitors = Visitors()
        for name, count in (("a", 1), ("b", 1), ("large", 3), ("c", 1), ("d", 1)):
            await visitors.come(name, count)
        await visitors.leave("a")
        assert (visitors.admitted, visitors.worker.queued) == (["a", "b"], 3)
        await visitors.leave("b")
        assert visitors.admitted == ["a", "b", "large"]
        await visitors.leave("large")
        assert visitors.admitted == ["a", "b", "large", "c", "d"]

    asyncio.run(run())


def test_when_the_first_in_line_leaves_the_next_takes_the_free_place():
    async def run():
        visitors = Visitors()
        for name, count in (("a", 2), ("large", 2), ("small", 1)):
            await visitors.come(name, count)
        await visitors.leave("large")
        assert visitors.admitted == ["a", "small"]

    asyncio.run(run())


def test_waiting_for_a_busy_slot_holds_up_nobody_and_keeps_its_turn():
    async def run():
        visitors = Visitors(capacity=2)
        for name, slot_id in (("a", 0), ("same slot", 0), ("b", None), ("c", None)):
            await visitors.come(name, slot_id=slot_id)
        await visitors.leave("a")
        assert visitors.admitted == ["a", "b", "same slot"]

    asyncio.run(run())


@pytest.mark.parametrize("order", [("a", "b"), ("b", "a")])
def test_leaving_at_the_moment_of_admission_loses_no_place(order):
    async def run():
        visitors = Visitors(capacity=1)
        await visitors.come("a")
        await visitors.come("b", size=5)
        await visitors.leave(*order)
        load = visitors.worker.load()
        assert (load.in_flight, load.queued, load.queued_bytes) == (0, 0, 0)

    asyncio.run(run())


@pytest.mark.parametrize(("name", "limit"), [("MAX_QUEUED_REQUESTS", 2), ("MAX_QUEUED_BYTES", 250)])
def test_a_full_queue_refuses_at_once_and_names_its_limit(name, limit):
    async def run():
        visitors = Visitors(capacity=1, **{name.lower(): limit})
        await visitors.come("large, but it need not wait", size=1000)
        for each in "abc":
            await visitors.come(each, size=100)
        with pytest.raises(RefusedError, match=name):
            visitors.tasks["c"].result()
        assert visitors.worker.queued == 2

    asyncio.run(run())


def test_a_drain_refuses_those_that_wait_and_leaves_the_admitted():
    async def run():
        visitors = Visitors(capacity=1)
        for name in "abc":
            await visitors.come(name)
        drain = asyncio.create_task(visitors.worker.drain())
        await settle()
        assert [visitors.tasks[name].exception().reason for name in "bc"] == ["draining"] * 2
        assert not visitors.tasks["a"].done()
        await visitors.leave("a")
        await drain

    asyncio.run(run())


@pytest.fixture(scope="module")
def shared_patient(long_model):
    settings = {"capacity": 4, "max_model_len": 32_768, "queue_seconds": 600, "admin_token": "admin"}
    with serving(long_model, **settings) as server:
        server.http.headers["Authorization"] = "Bearer admin"
        yield server


@pytest.fixture
def patient(shared_patient):
    yield shared_patient
    shared_patient.wait_idle()


def wait_queued(server, count):
    wait_until(lambda: server.http.get("/capacity").json()["queued"] == count, f"{count} wait")


def test_every_route_behind_the_gate_waits_untokenised_and_is_then_served(patient, monkeypatch):
    prepared, prepare = [], patient.worker.llm.prepare
    monkeypatch.setattr(patient.worker.llm, "prepare", lambda *a, **k: prepared.append(a) or prepare(*a, **k))
    waits = metric(patient, "gate_seconds_count")
    with ThreadPoolExecutor(len(GATED)) as pool:
        with post_unread(patient, CHAT, ENDLESS | {"n": 4}):
            wait_until(lambda: patient.worker.streams, "it is submitted")
            replies = [pool.submit(patient.http.post, path, json=body) for path, body in GATED.items()]
            wait_queued(patient, len(GATED))
            assert metric(patient, "queued") == len(GATED)
            assert len(prepared) == 1
            assert patient.http.post(CHAT, json=SHORT | {"n": 5}).status_code == 400  # it could never fit
        assert [reply.result().status_code for reply in replies] == [200] * len(GATED)
    wait_until(lambda: metric(patient, "gate_seconds_count") == waits + len(GATED), "each wait is counted")


def test_on_every_route_a_client_that_hangs_up_leaves_the_queue(patient):
    with post_unread(patient, CHAT, ENDLESS | {"n": 4}):
        patient.wait_in_flight(4)
        with ExitStack() as clients:
            for path, body in GATED.items():
                clients.enter_context(post_unread(patient, path, body, ADMIN))
            wait_queued(patient, len(GATED))
        wait_queued(patient, 0)
        assert metric(patient, "queued_bytes") == 0


def test_a_body_of_many_small_values_counts_for_what_it_takes_when_parsed(patient):
    body = {"prompt": [1] * 10_000, "n": 2}
    with post_unread(patient, CHAT, ENDLESS | {"n": 3}):
        patient.wait_in_flight(3)
        with post_unread(patient, "/v1/completions", body):
            wait_queued(patient, 1)
            assert metric(patient, "queued_bytes") > 10 * len(json.dumps(body))
            assert patient.http.get("/capacity").json()["free"] == 0  # the fourth place is spoken for


def test_a_burst_from_openais_client_all_succeeds(patient):
    async def burst():
        async with openai.AsyncOpenAI(base_url=f"{patient.url}/v1", api_key="-", max_retries=0) as client:
            asks = (client.chat.completions.create(model="", **SHORT) for _ in range(60))
            return await asyncio.gather(*asks)

    assert len({reply.id for reply in asyncio.run(burst())}) == 60


def test_after_its_wait_a_request_gets_the_usual_refusal(long_model):
    settings = {"capacity": 1, "max_model_len": 32_768, "queue_seconds": 0.1}
    with serving(long_model, **settings) as server, post_unread(server, CHAT, ENDLESS):
        server.wait_in_flight(1)
        refused = server.http.post(CHAT, json=SHORT | {"stream": True})
        assert (refused.status_code, "retry-after" in refused.headers) == (503, True)
        assert "1 of 1 places" in refused.text
        assert "waited for QUEUE_SECONDS (0.1)" in refused.text
        wait_until(lambda: metric(server, 'refusals_total{reason="capacity"}') == 1, "it is counted")


def test_requests_wait_for_the_speed_promise_too_and_are_tokenised_once(long_model, monkeypatch):
    with serving(long_model, min_tokens_per_second=1e6, queue_seconds=600) as server:
        llm, prepared = server.worker.llm, []
        prepare = llm.prepare
        monkeypatch.setattr(llm, "prepare", lambda *a, **k: prepared.append(a) or prepare(*a, **k))
        with ThreadPoolExecutor(5) as pool:
            with post_unread(server, CHAT, ENDLESS):
                wait_until(lambda: server.worker.streams, "it is submitted")
                replies = [pool.submit(server.http.post, CHAT, json=SHORT) for _ in range(5)]
                wait_queued(server, 5)
                assert len(server.worker.streams) == 1
            assert [reply.result().status_code for reply in replies] == [200] * 5
        assert len(prepared) == 6
