"""A stand-in orchestrator on a loopback port: the registry of live runners, discovery and the proxy.

It follows go-livepeer's off-chain behaviour, so it asks for no payment.
"""

import itertools
import json
import ssl
import threading
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import urlsplit

SECRET = "orchestrator-secret"

Heartbeat = dict[str, Any]


class Registry(ThreadingHTTPServer):
    def __init__(self, port: int = 0, interval: str = "50ms", tls: ssl.SSLContext | None = None) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.port = self.server_port
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.runners: dict[str, Heartbeat] = {}  # each one's latest
        self.heartbeats: list[Heartbeat] = []  # all, the refused too
        self.calls: list[tuple[str, str, int]] = []  # the runners': path, authorization, status
        self.expired: set[str] = set()
        self.answer: tuple[int, str] | None = None  # a status and a text to give in place of the proper ones
        self._interval = interval
        self._secrets: dict[str, str] = {}
        self._numbers = itertools.count(1)

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def statuses(self) -> dict[str, str]:
        return {runner_id: beat["status"] for runner_id, beat in self.runners.copy().items()}

    def forget(self) -> None:
        """As a restart does."""
        self._secrets.clear()
        self.runners.clear()

    def discovery(self) -> list[dict[str, Any]]:
        ready = [
            {"url": f"{self.url}/apps/{runner_id}/app", "app": beat["app"], "mode": beat["mode"]}
            for runner_id, beat in self.runners.copy().items()
            if beat["status"] == "ready"
        ]
        return [{"address": self.url, "runners": ready}]

    def post(self, path: str, authorization: str, body: bytes) -> tuple[int, str]:
        if self.answer:
            return self.answer
        if path == "/runners/heartbeat":
            return self._heartbeat(authorization, json.loads(body))
        runner_id = path.removeprefix("/runners/").removesuffix("/unregister")
        if authorization != self._secrets.get(runner_id):
            return 401, "invalid authorization"
        del self.runners[runner_id]
        return 204, ""

    def _heartbeat(self, authorization: str, beat: Heartbeat) -> tuple[int, str]:
        self.heartbeats.append(beat)
        runner_id = beat.get("runner_id") or f"runner_{next(self._numbers)}"
        reply = {"runner_id": runner_id, "heartbeat_interval": self._interval, "session_ids": None}
        if runner_id in self.expired:
            return 404, "runner not found"
        if authorization != self._secrets.get(runner_id, SECRET):
            return 401, f"invalid authorization {authorization}"  # as a careless proxy might echo it
        if runner_id not in self._secrets:
            reply["heartbeat_secret"] = self._secrets[runner_id] = f"heartbeat-secret-{next(self._numbers)}"
        self.runners[runner_id] = beat
        return 200, json.dumps(reply)


class _Handler(BaseHTTPRequestHandler):
    server: Registry

    def do_GET(self) -> None:
        self._reply(200, json.dumps(self.server.discovery()))

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.startswith("/apps/"):
            self._relay(body)
            return
        authorization = self.headers["Authorization"]
        status, text = self.server.post(self.path, authorization, body)
        self.server.calls.append((self.path, authorization, status))
        self._reply(status, text)

    def log_message(self, *_: Any) -> None:
        pass

    def _reply(self, status: int, text: str) -> None:
        self.send_response(status)
        self.send_header("Location", "/elsewhere")  # counts only when `answer` is a redirect
        self.end_headers()
        self.wfile.write(text.encode())

    def _relay(self, body: bytes) -> None:
        """One single-shot session."""
        runner_id, _, path = self.path.removeprefix("/apps/").partition("/app")
        session = {
            "Livepeer-Runner-Route": runner_id,
            "Livepeer-Session-Id": f"session_{self.client_address[1]}",
            "Livepeer-Session-Token": "session-secret",
        }
        address = urlsplit(self.server.runners[runner_id]["runner_url"]).netloc
        with closing(HTTPConnection(address)) as runner:
            runner.request("POST", path, body, dict(self.headers) | session)
            reply = runner.getresponse()
            self.send_response(reply.status)
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.end_headers()
            while piece := reply.read1():
                self.wfile.write(piece)
