"""Which server to talk to, and how its requests are written."""

from dataclasses import dataclass, field
from enum import StrEnum
from urllib.parse import urlsplit

from app.client.errors import CommandError
from app.client.records import Body

DEFAULT_URL = "http://127.0.0.1:8000"
DEFAULT_TIMEOUT = 120.0


class Endpoint(StrEnum):
    CHAT = "chat"
    COMPLETIONS = "completions"
    LLM = "llm"

    @property
    def path(self) -> str:
        return {"chat": "v1/chat/completions", "completions": "v1/completions", "llm": "llm"}[self]

    def streaming_request(self, body: Body, model: str) -> Body:
        """Turn a body that holds `messages`, or a `prompt`, into this endpoint's streaming request."""
        request = {"model": model, "stream": True, **body}
        if self is not Endpoint.LLM:
            request.setdefault("stream_options", {"include_usage": True})
        if self is Endpoint.COMPLETIONS and "messages" in request:
            texts = (str(message.get("content") or "") for message in request.pop("messages"))
            request["prompt"] = "\n".join(texts)
        return request


@dataclass(frozen=True)
class Target:
    """A server. Where `endpoint` or `model` is None, `/v1/models` decides."""

    url: str
    endpoint: Endpoint | None = None
    model: str | None = None
    token: str | None = field(default=None, repr=False)
    timeout: float = DEFAULT_TIMEOUT  # seconds that a request may go without output

    def __post_init__(self) -> None:
        object.__setattr__(self, "url", _root(self.url))
        object.__setattr__(self, "token", (self.token or "").strip() or None)
        if self.token and not self.token.isprintable():
            raise CommandError("--auth-token holds a line break or another control character")
        if not 0 < self.timeout <= 86_400:
            raise CommandError(f"--timeout must be above 0 and at most 86400 seconds, not {self.timeout}")


def _root(url: str) -> str:
    """Accept what people paste: no scheme, a last slash, or an OpenAI client's base URL."""
    url = url.strip()
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise CommandError(f"--url must be a server's root, such as {DEFAULT_URL}, not {url!r}")
    if parts.username is not None:
        raise CommandError("--url must not hold a user name or password; pass --auth-token instead")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
