"""A row of the input as a request, and its answer as a line of the output, in OpenAI's batch format."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from app.client.events import error_message, reply_text
from app.client.prompt_file import Entry, EntryError
from app.client.records import Body
from app.client.session import Answer, Client

ID_PREFIX = "batch_req_"
_RETRIEVAL_ROUTES = ("/v1/embeddings", "/rerank", "/v1/rerank", "/v2/rerank")
_ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/llm",
    *_RETRIEVAL_ROUTES,
)
_NOT_SENT = ("custom_id", "id", "stream", "stream_options")


@dataclass(frozen=True, kw_only=True)
class RowOptions:
    """What the command line says about every row."""

    model: str | None = None  # replaces a row's own
    has_adapters: bool = False  # Then a plain row's `model` chooses one.
    system: str | None = None  # for a prompt that has none
    task: str = "generate"  # what the worker's model does with a row that names no route
    defaults: Body = field(default_factory=dict)
    overrides: Body = field(default_factory=dict)


@dataclass(frozen=True)
class Row:
    number: int
    entry: Entry

    @cached_property
    def id(self) -> str:
        """A hash of the row, so that a result shows whether the input has changed since."""
        content = json.dumps([self.number, self.entry.value], sort_keys=True)
        return ID_PREFIX + hashlib.sha256(content.encode()).hexdigest()[:24]

    def request(self, client: Client, options: RowOptions) -> tuple[str, Body]:
        """The path and the body. Raises `EntryError`."""
        fields = self.entry.fields()
        is_openai_request = "body" in fields and fields.keys().isdisjoint(("messages", "prompt", "text"))
        if is_openai_request:
            path, given = _batch_request(fields)
        elif options.task == "generate" or "messages" in fields:
            path, given = f"/{client.endpoint.path}", self._chat_body(options)
        else:
            path, given = _retrieval_request(fields, options.task)
        body = {} if path in _RETRIEVAL_ROUTES else dict(options.defaults)
        if path == "/v1/responses" and "max_tokens" in body:
            body["max_output_tokens"] = body.pop("max_tokens")
        body |= {name: value for name, value in given.items() if name not in _NOT_SENT}
        body["model"] = options.model or body.get("model") or client.model
        return path, body | options.overrides

    def answered(self, answer: Answer) -> Body:
        try:
            body = json.loads(answer.text)
        except (ValueError, RecursionError):
            body = None
        response = {"status_code": answer.status, "request_id": answer.request_id, "body": body}
        if answer.status == 200 and isinstance(body, dict):
            is_retrieval = "data" in body or "results" in body
            return self._result(text=None if is_retrieval else reply_text(body), response=response)
        message = error_message(answer.text) or "the reply is empty"
        return self.failed(f"http_{answer.status}", message) | {"response": response}

    def failed(self, code: str, message: str) -> Body:
        return self._result(error={"code": code, "message": message})

    def _chat_body(self, options: RowOptions) -> Body:
        body, system = self.entry.request(), options.system
        if not options.has_adapters:
            body.pop("model", None)  # in a data set, this names what wrote the row
        if system and body["messages"][0]["role"] not in ("system", "developer"):
            body["messages"] = [{"role": "system", "content": system}, *body["messages"]]
        return body

    def _result(self, **outcome: Any) -> Body:
        fields = self.entry.fields() if isinstance(self.entry.value, dict) else {}
        name = fields.get("custom_id", fields.get("id"))
        head = {"id": self.id, "row": self.number, "custom_id": name if isinstance(name, str | int) else None}
        return head | {"text": None, "error": None, "response": None} | outcome


def _retrieval_request(fields: Body, task: str) -> tuple[str, Body]:
    """The worker says what a row lacks."""
    body = {name: value for name, value in fields.items() if name not in ("model", "prompt", "text")}
    if task == "rerank":
        return "/v1/rerank", body
    return "/v1/embeddings", {"input": fields.get("prompt", fields.get("text")), **body}


def _batch_request(fields: Body) -> tuple[str, Body]:
    path = "/" + str(fields.get("url", _ROUTES[0])).strip().strip("/")
    if path not in _ROUTES:
        raise EntryError(f"url must be one of {', '.join(_ROUTES)}, not {fields['url']!r:.80}")
    if str(fields.get("method", "POST")).strip().upper() != "POST":
        raise EntryError(f"method must be POST, not {fields['method']!r:.40}")
    if not isinstance(fields["body"], dict):
        raise EntryError("body must be a JSON object")
    return path, {name: value for name, value in fields["body"].items() if value is not None}
