"""Lets pipelines on the same model and options share one runtime, which goes with the last of them."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields
from pathlib import Path

from runner.model.loading import load_model
from runner.options import LoadOptions
from runner.runtime.runtime import Runtime
from runner.text.prompt.template import read_template


@dataclass
class _SharedRuntime:
    users: int = 0
    runtime: Runtime | None = None
    loading: threading.Lock = field(default_factory=threading.Lock)

    @property
    def has_failed(self) -> bool:
        return self.runtime is not None and self.runtime.engine.loop.failure is not None


_runtimes: dict[tuple[object, ...], _SharedRuntime] = {}
_lock = threading.RLock()  # the garbage collector may release a pipeline at any point
_is_fork = False


def acquire(model: str | Path, options: LoadOptions) -> tuple[Runtime, Callable[[], None]]:
    """Return the runtime, loaded if need be, and the function to call once when done with it."""
    key = _key(model, options)
    with _lock:
        shared = _runtimes.get(key)
        if shared is None or shared.has_failed:
            shared = _runtimes[key] = _SharedRuntime()
        shared.users += 1

    def release() -> None:
        with _lock:
            shared.users -= 1
            if shared.users:
                return
            if _runtimes.get(key) is shared:
                del _runtimes[key]
        if shared.runtime is not None:
            shared.runtime.close()

    try:
        with shared.loading:
            if shared.runtime is None:
                shared.runtime = _start(model, options)
    except BaseException:
        release()
        raise
    return shared.runtime, release


def _start(model: str | Path, options: LoadOptions) -> Runtime:
    def start() -> Runtime:
        template = None if options.chat_template is None else read_template(options.chat_template)
        return Runtime(load_model(model, options), options, template)

    is_child = multiprocessing.parent_process() and multiprocessing.get_start_method(True) == "fork"
    if not (_is_fork or is_child):
        return start()
    # A thread that ran torch before a fork waits for ever for its OpenMP workers. A new one gets its own.
    with ThreadPoolExecutor(1, "llm-load") as thread:
        return thread.submit(start).result()


def _forget_parent() -> None:
    global _lock, _is_fork
    _runtimes.clear()
    _lock, _is_fork = threading.RLock(), True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)


def _key(model: str | Path, options: LoadOptions) -> tuple[object, ...]:
    def comparable(value: object) -> object:
        if isinstance(value, Mapping):
            return frozenset((name, comparable(inner)) for name, inner in value.items())
        if isinstance(value, list):
            return tuple(map(comparable, value))
        return str(value) if isinstance(value, Path) else value

    name = str(Path(model).resolve()) if os.path.isdir(model) else str(model)  # noqa: PTH112 (never raises)
    return (name, *(comparable(getattr(options, option.name)) for option in fields(options)))
