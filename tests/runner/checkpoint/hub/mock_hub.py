"""A stand-in for the Hugging Face hub on a loopback port."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "0123456789abcdef0123456789abcdef01234567"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # id → file name → bytes
        self.gated = set()
        self.down = False
        self.requests = []
        self.downloads = []  # of whole files
        self.takes_ranges = True
        self.bytes_sent = 0


@contextmanager
def running_hub():
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        owner, name, *rest = [*path.removeprefix("/api/models").strip("/").split("/"), ""]
        repository = f"{owner}/{name}"
        files = hub.repositories.get(repository)
        if hub.down:
            self._send(503)
        elif files is None:
            self._send(404, {"X-Error-Code": "RepoNotFound"})
        elif rest[0] and rest[1] not in ("main", COMMIT):
            self._send(404, {"X-Error-Code": "RevisionNotFound"})
        elif rest[0] == "tree":
            entries = [{"type": "file", "path": n, "size": len(b), "oid": _hash(b)} for n, b in files.items()]
            self._send(200, body=json.dumps(entries).encode())
        elif rest[0] != "resolve":
            info = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self._send(200, body=json.dumps(info).encode())
        elif repository in hub.gated:
            self._send(403, {"X-Error-Code": "GatedRepo"})
        else:
            file = "/".join(rest[2:-1])
            self._send_file(file, files[file])

    def _send_file(self, name, content):
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{_hash(content)}"'}
        if (wanted := self.headers["Range"]) and self.server.takes_ranges:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            self._send(206, headers, content[first : last + 1])
            return
        if self.command == "GET" and not wanted:
            self.server.downloads.append(name)
        self._send(200, headers, content)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass

    def _send(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.bytes_sent += len(body)
            with suppress(ConnectionError):  # A client may want only the start.
                self.wfile.write(body)


def _hash(content):
    return hashlib.sha1(content).hexdigest()
