"""Joins the page's files into one document, which needs no further asset from anywhere."""

import base64
import hashlib
from importlib.resources import files


def _read(*names: str) -> str:
    return "\n".join(files("app.page").joinpath(name).read_text(encoding="utf-8") for name in names)


def _allow(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


_STYLE = _read("page.css")
_SCRIPT = _read("worker.js", "status.js", "chat.js")

HTML = (
    _read("index.html").replace("</style>", f"{_STYLE}</style>").replace("</script>", f"{_SCRIPT}</script>")
)
CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; script-src {_allow(_SCRIPT)}; style-src {_allow(_STYLE)}; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
)
