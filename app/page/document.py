"""Joins the page's files into one document, which needs no further asset from anywhere."""

import base64
import hashlib
from importlib.resources import files
from string import Template


def _read(*names: str) -> str:
    return "\n".join(files("app.page").joinpath(name).read_text(encoding="utf-8") for name in names)


def _allow(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


_STYLE = _read("page.css")
_SCRIPT = _read("worker.js", "status.js", "token.js", "markdown.js", "images.js", "turns.js", "chat.js")
_LIBRARY = _read("vendor/markdown-it.umd.min.js").partition("//# sourceMappingURL")[0]

HTML = Template(_read("index.html")).substitute(style=_STYLE, library=_LIBRARY, script=_SCRIPT)
CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; script-src {_allow(_LIBRARY)} {_allow(_SCRIPT)}; style-src {_allow(_STYLE)}; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
)
