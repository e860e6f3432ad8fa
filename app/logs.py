"""How the log looks: plain lines, or a JSON object a line."""

import json
import logging
from datetime import UTC, datetime

from app.settings import Settings


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        pairs = (f" {name}={value}" for name, value in getattr(record, "fields", {}).items())
        return f"{self.formatTime(record)} {record.levelname} {record.message}{''.join(pairs)}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure_logging(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if settings.log_format == "json" else _TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    # Only our own: at DEBUG, other libraries log headers and bodies.
    for name in ("app", "runner"):
        logging.getLogger(name).setLevel(logging.DEBUG if settings.verbose_logging else logging.INFO)
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # its errors go to the client
    logging.getLogger("uvicorn.access").disabled = True  # each request has a fuller line of ours
