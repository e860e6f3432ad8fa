"""The errors that the library raises on purpose."""


class RunnerError(Exception):
    """The base of every error below."""


class InvalidRequestError(RunnerError, ValueError):
    """A prompt or setting cannot be served. `field` names it; the message is safe to show a client."""

    def __init__(self, message: str, field: str | None = None, *, code: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.code = code  # "context_length_exceeded", "model_not_found" for an adapter, or None


class ModelLoadError(RunnerError):
    """The model could not be found, read or placed. The message says what to do."""


class OverloadedError(RunnerError):
    """Admitting the request would break the promised speed. Try again in `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class GenerationError(RunnerError):
    """One request failed after it was admitted; others go on. The message is safe to show a client."""


class EngineError(GenerationError):
    """The engine is closed or dead, and will serve nothing more."""


class ContextBusyError(RunnerError):
    """A context was used while another call or an open stream still had it."""


class StateError(RunnerError, ValueError):
    """A saved state is damaged, or belongs to another model."""


def summary(error: BaseException) -> str:
    """The first line of a library's error, which is often a page long."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
