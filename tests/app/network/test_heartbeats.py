import contextlib
import logging
import re
import ssl
import subprocess

import pytest
from anyio.from_thread import start_blocking_portal

from app.network.heartbeats import registered
from app.settings import Settings
from dev.checks.livepeer.stand_in import SECRET, Registry
from dev.ports import free_port
from tests.e2e.worker import ROOT, wait_until
from tests.programs import require

HEARTBEAT = "/runners/heartbeat"


@pytest.fixture(autouse=True)
def _no_secret_is_logged(caplog):
    caplog.set_level(logging.DEBUG)
    yield
    logged = "\n".join(map(logging.Formatter().format, caplog.get_records("call")))
    assert "-secret" not in logged


@pytest.fixture
def registry():
    with Registry() as registry:
        yield registry


@contextlib.contextmanager
def runner(url, status=lambda: "ready", **changes):
    given = {
        "model_id": "org/model",
        "orchestrator_url": url,
        "orchestrator_secret": SECRET,
        "runner_url": "http://127.0.0.1:8000",
        "runner_price": 0.25,
    }
    registration = registered(Settings(**given | changes), lambda: {"status": status(), "capacity": 12})
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(registration):
        yield


def wait_for_beats(registry, count):
    target = len(registry.calls) + count
    wait_until(lambda: len(registry.calls) >= target, f"{count} more heartbeats have come")


def test_it_registers_then_beats_with_the_new_secret_then_unregisters(registry):
    with runner(registry.url + "/", runner_label="rack-1"):
        wait_for_beats(registry, 3)
        beat = registry.runners["runner_1"]

    assert registry.calls[:2] == [(HEARTBEAT, SECRET, 200), (HEARTBEAT, "heartbeat-secret-2", 200)]
    assert ("/runners/runner_1/unregister", "heartbeat-secret-2", 204) in registry.calls
    expected = {
        "label": "rack-1",
        "runner_url": "http://127.0.0.1:8000",
        "status": "ready",
        "mode": "single-shot",
        "app": "llm/org/model",
        "capacity": 12,
        "price_info": {"price": 0.25, "currency": "usd", "unit": "hour"},
    }
    assert {name: beat[name] for name in expected} == expected


def test_a_change_of_status_does_not_wait_for_the_next_heartbeat():
    statuses = ["loading"]
    with Registry(interval="1h0m0s") as registry, runner(registry.url, lambda: statuses[-1]):
        for status in ("loading", "ready", "draining"):
            statuses.append(status)
            wait_until(lambda: registry.statuses() == {"runner_1": statuses[-1]}, f"it is {status}")
        assert len(registry.calls) <= 3


def test_it_registers_once_an_absent_orchestrator_appears(caplog):
    port = free_port()
    with runner(f"http://127.0.0.1:{port}"):
        wait_until(lambda: "will be repeated" in caplog.text, "a heartbeat has failed")
        with Registry(port) as registry:
            wait_for_beats(registry, 2)
            assert registry.statuses() == {"runner_1": "ready"}


def test_it_keeps_its_id_when_the_orchestrator_restarts():
    with contextlib.ExitStack() as running:
        with Registry() as first:
            running.enter_context(runner(first.url))
            wait_for_beats(first, 2)
        with Registry(first.port) as second:
            wait_for_beats(second, 3)
            assert [status for *_, status in second.calls[:3]] == [401, 200, 200]
            assert second.runners["runner_1"]["runner_id"] == "runner_1"


def test_an_expired_runner_registers_again(registry):
    with runner(registry.url):
        wait_for_beats(registry, 2)
        registry.expired.add("runner_1")
        wait_for_beats(registry, 5)
        assert registry.statuses()["runner_3"] == "ready"


def test_a_wrong_secret_is_explained_once_and_tried_again(registry, caplog):
    with runner(registry.url, orchestrator_secret="wrong-secret"):
        wait_for_beats(registry, 3)
    assert caplog.text.count("ORCHESTRATOR_SECRET") == 1
    assert {path for path, *_ in registry.calls} == {HEARTBEAT}


@pytest.mark.parametrize(
    "answer", [(500, "busy"), (307, ""), (200, "<html>"), (200, '{"heartbeat_secret": "leaked-secret"}')]
)
def test_a_bad_answer_costs_neither_the_registration_nor_a_secret(registry, answer, caplog):
    with runner(registry.url):
        wait_for_beats(registry, 2)
        registry.answer = answer
        wait_for_beats(registry, 2)
        registry.answer = None
        wait_until(lambda: "reach the orchestrator again" in caplog.text, "it has recovered")
        assert {call[:2] for call in registry.calls[1:]} == {(HEARTBEAT, "heartbeat-secret-2")}


def test_leaving_after_the_orchestrator_has_gone_is_only_a_warning(caplog):
    with contextlib.ExitStack() as running, Registry() as registry:
        running.enter_context(runner(registry.url))
        wait_for_beats(registry, 2)
    assert "Could not unregister" in caplog.text


def test_a_self_signed_certificate_gets_the_secret_only_when_allowed(tmp_path, caplog):
    certificate = "req -x509 -newkey ed25519 -nodes -subj /CN=stand-in -keyout key -out cert"
    subprocess.run([require("openssl"), *certificate.split()], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")

    with Registry(tls=tls) as registry:
        with runner(registry.url):
            wait_until(lambda: "ORCHESTRATOR_VERIFY_TLS=false" in caplog.text, "the cure is logged")
        assert registry.calls == []
        example = re.search(r"ORCHESTRATOR_VERIFY_TLS=(\w+)", (ROOT / "docs/livepeer.md").read_text())
        with runner(registry.url, orchestrator_verify_tls=example[1]):
            wait_for_beats(registry, 2)
            assert registry.statuses() == {"runner_1": "ready"}
