"""A real worker that registers itself with a stand-in orchestrator."""

from dev.checks.livepeer.stand_in import SECRET, Registry
from dev.ports import free_port
from tests.app.server import ENDLESS, post_unread
from tests.e2e.operators.streams import LONG_CONTEXT, OpenStream, chat, post
from tests.e2e.worker import Worker, wait_until

PROXY_HEADERS = {"Livepeer-Session-Id": "session_1", "Livepeer-Session-Token": "session-secret"}
PUBLIC_ROUTES = ("/", "/status", "/slots", "/capacity", "/metrics", "/health", "/v1/models", "/version")


def test_a_worker_is_listed_from_its_start_until_it_has_drained_and_keeps_every_secret(long_model):
    port = free_port()
    with Registry(interval="5s") as registry:
        environment = LONG_CONTEXT | {
            "ORCHESTRATOR_URL": registry.url,
            "ORCHESTRATOR_SECRET": SECRET,
            "RUNNER_URL": f"http://127.0.0.1:{port}",
            "RUNNER_PRICE": "0.5",
            "CAPACITY": 4,
            "DRAIN_SECONDS": 200,
            "VERBOSE_LOGGING": 1,
        }
        with Worker(long_model, environment, wait=False, port=port) as worker:
            for status in ("loading", "ready"):
                wait_until(lambda status=status: registry.statuses() == {"runner_1": status}, status)
            listing = registry.runners["runner_1"]
            assert (listing["app"], listing["capacity"]) == ("llm/tiny", 4)

            private = chat("prompt-secret", stop=["stop-secret"])
            assert post(f"{listing['runner_url']}/llm", private, PROXY_HEADERS).status_code == 200
            for route in PUBLIC_ROUTES:
                shown = worker.http.get(route).raise_for_status().text
                assert "-secret" not in shown
                assert str(long_model.parent) not in shown
            assert worker.http.post("/slots/0?action=erase").status_code in (401, 403)

            with OpenStream(worker.url):
                with post_unread(worker, "/llm", ENDLESS, "Livepeer-Session-Id: session_2\r\n"):
                    worker.wait_in_flight(2)
                    worker.process.terminate()
                    wait_until(lambda: worker.http.get("/ready").status_code == 503, "it drains")
                    wait_until(lambda: registry.runners["runner_1"]["capacity"] == 1, "it offers no room")
                    assert registry.statuses() == {
                        "runner_1": "ready"
                    }  # or the session could not be paid for
                wait_until(lambda: registry.statuses() == {"runner_1": "draining"}, "draining")
            assert worker.process.wait() == 0

    assert registry.runners == {}
    assert "-secret" not in worker.log()
