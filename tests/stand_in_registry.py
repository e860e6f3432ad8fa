"""A stand-in for an orchestrator's registry of live runners, on a loopback port."""

import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "orchestrator-secret"


class Registry:
    """`runners` holds each runner's latest heartbeat, and `calls` every (path, authorization, status)."""

    def __init__(self, port=0, interval="50ms", tls=None):
        self.runners, self.calls, self.expired = {}, [], set()
        self.answer = None  # a (status, text) to give instead of the proper one
        self._interval, self._secrets, self._numbers = interval, {}, itertools.count(1)
        self._server = ThreadingHTTPServer(("127.0.0.1", port), _Handler)
        self._server.registry = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def statuses(self):
        return {runner_id: beat["status"] for runner_id, beat in self.runners.copy().items()}

    def post(self, path, authorization, body):
        if self.answer:
            return self.answer
        if path == "/runners/heartbeat":
            return self._heartbeat(authorization, json.loads(body))
        runner_id = path.removeprefix("/runners/").removesuffix("/unregister")
        if authorization != self._secrets.get(runner_id):
            return 401, "invalid authorization"
        del self.runners[runner_id]
        return 204, ""

    def _heartbeat(self, authorization, beat):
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
    def do_POST(self):
        registry, authorization = self.server.registry, self.headers["Authorization"]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, text = registry.post(self.path, authorization, body)
        registry.calls.append((self.path, authorization, status))
        self.send_response(status)
        self.send_header("Location", "/elsewhere")  # counts only when `answer` is a redirect
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
