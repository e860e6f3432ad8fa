"""Streams from /llm that a test holds open while it does something else."""

import json
import threading

import httpx

CONTEXT = 131072
# Flags for a worker on `long_model`. One thread each, since several workers share the machine.
LONG_CONTEXT = {"MAX_MODEL_LEN": CONTEXT, "KV_CACHE_BYTES": "256MiB", "THREADS": 1}

_HTTP = httpx.Client(timeout=60, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def chat(content="Hello", **fields):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 8, "ignore_eos": True, **fields}


def post(url, body, headers=None):
    return _HTTP.post(url, json=body, headers=headers)


class OpenStream:
    """Reads on a thread of its own. By default the reply is endless; leaving the block hangs up."""

    def __init__(self, url, max_tokens=CONTEXT, headers=None):
        body = chat(max_tokens=max_tokens, stream=True)
        self.response = _HTTP.send(
            _HTTP.build_request("POST", f"{url}/llm", json=body, headers=headers), stream=True
        )
        self.lines, self.error = [], None
        self._leaving = False
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.hang_up()

    def hang_up(self):
        self._leaving = True
        self._reader.join()

    def wait(self):
        self._reader.join()
        return self

    def finish_reason(self):
        """That of a stream which ended properly, and otherwise None."""
        if self.error or self.lines[-1:] != ["data: [DONE]"]:
            return None
        return json.loads(self.lines[-2].removeprefix("data: "))["choices"][0]["finish_reason"]

    def _read(self):
        try:
            for line in filter(None, self.response.iter_lines()):
                self.lines.append(line)
                if self._leaving:
                    break
        except httpx.TransportError as error:
            self.error = error
        finally:
            self.response.close()
