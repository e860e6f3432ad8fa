"""A worker that an aiModels.json entry names, with a token and a capacity."""

import pytest
from livepeer_ai import Livepeer
from livepeer_ai.models.errors import HTTPError

from tests.e2e.operators.orchestrator import REQUEST, read_error, relay
from tests.e2e.operators.streams import LONG_CONTEXT, OpenStream, post
from tests.e2e.worker import Worker

TOKEN = "from-aiModels.json"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def worker(long_model):
    with Worker(
        long_model, LONG_CONTEXT | {"AUTH_TOKEN": TOKEN, "CAPACITY": 2, "OVERLOAD_STATUS": 500}
    ) as worker:
        yield worker


def test_livepeers_own_client_gets_a_reply(worker):
    with Livepeer(http_bearer=TOKEN, server_url=worker.url) as client:
        reply = client.generate.llm(request={"messages": REQUEST["messages"], "max_tokens": 8}).llm_response

    (choice,) = reply.choices
    assert (choice.message.role, reply.model) == ("assistant", "tiny")
    assert choice.finish_reason in ("stop", "length")
    assert 0 < reply.usage.completion_tokens <= 8


def test_livepeers_own_client_understands_a_refusal(worker):
    with (
        Livepeer(http_bearer="wrong", server_url=worker.url) as client,
        pytest.raises(HTTPError, match="token"),
    ):
        client.generate.llm(request={"messages": REQUEST["messages"]})


def test_requests_run_together_and_one_too_many_is_sent_elsewhere(worker):
    worker.wait_in_flight(0)
    with OpenStream(worker.url, headers=BEARER):
        beside = OpenStream(worker.url, max_tokens=8, headers=BEARER).wait()
        assert relay(beside.response, beside.lines).usage["completion_tokens"] == 8

        # The orchestrator counts the place as free once a stream has ended, and so must the worker.
        with OpenStream(worker.url, headers=BEARER) as second:
            assert second.response.status_code == 200
            assert "insufficient capacity" in read_error(post(f"{worker.url}/llm", REQUEST, BEARER))
