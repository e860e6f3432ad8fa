"""The application on a socket of our own: for `llm-runner serve`, or for one command's own use."""

import asyncio
import errno
import logging
import os
import signal
import socket
import ssl
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NoReturn

import uvicorn
from fastapi import FastAPI
from pydantic import SecretStr

import runner
from app.api import create_app
from app.connection import Connection
from app.logs import configure_logging
from app.settings import LivepeerSettings, ServerSettings, Settings, SettingsError

logger = logging.getLogger(__name__)

_SEND_BUFFER_BYTES = 256 * 1024  # the kernel's default would hide megabytes that a client has not read


def listen(settings: Settings) -> socket.socket:
    host = settings.host.strip("[]")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, settings.port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            reason = f"port {settings.port} is in use; stop what is using it, or choose another with --port"
        else:
            reason = f"cannot listen on {host}:{settings.port}: {error.strerror}; check HOST and PORT"
        raise SettingsError(reason) from None
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # both pass to accepted sockets
    return listener


def _url_of(listener: socket.socket, settings: Settings) -> str:
    scheme = "https" if settings.ssl_certfile else "http"
    host = f"[{settings.host.strip('[]')}]" if listener.family == socket.AF_INET6 else settings.host
    return f"{scheme}://{host}:{listener.getsockname()[1]}"


def _tls(settings: Settings) -> ssl.SSLContext | None:
    if settings.ssl_certfile is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")  # never a prompt
    except OSError as error:
        reason = error.strerror
        if isinstance(error, ssl.SSLError):
            reason = "expected a PEM certificate, and its matching key with no password"
        raise SettingsError(f"SSL_CERTFILE or SSL_KEYFILE cannot be used: {reason}") from None
    return context


class _Server(uvicorn.Server):
    """uvicorn has no option for the time that a TLS handshake may take, so this opens the sockets itself."""

    def __init__(self, config: uvicorn.Config, handshake_seconds: float) -> None:
        super().__init__(config)
        self._handshake_seconds = handshake_seconds

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        tls_seconds = self._handshake_seconds if self.config.ssl else None
        for listener in sockets or ():
            server = await asyncio.get_running_loop().create_server(
                partial(Connection, self.config, self.server_state, self.lifespan.state),
                sock=listener,
                backlog=self.config.backlog,
                ssl=self.config.ssl,
                ssl_handshake_timeout=tls_seconds,
            )
            self.servers.append(server)


def make_server(app: FastAPI, settings: Settings) -> uvicorn.Server:
    tls = _tls(settings)
    config = uvicorn.Config(
        app,
        ssl_context_factory=(lambda *_: tls) if tls else None,
        http=Connection,
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=settings.keep_alive_seconds,
        timeout_graceful_shutdown=1,  # the drain is over by then
    )
    return _Server(config, settings.receive_timeout_seconds)


def serve(settings: Settings, needless_flags: Sequence[str] = ()) -> NoReturn:
    """Serve until a stop signal or a failed load, then end the process."""
    configure_logging(settings)
    is_later_rank = "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["RANK"]) > 0
    if is_later_rank and settings.tensor_parallel_size > 1:
        _serve_rank(settings)
    _raise_open_file_limit()
    app = create_app(settings)
    server = make_server(app, settings)
    listener = listen(settings)
    logger.info("Listening on %s", _url_of(listener, settings))
    if needless_flags:
        logger.info("These flags are not needed here, and have no effect: %s", ", ".join(needless_flags))
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)  # uvicorn raises the signal again once it has stopped
    server.run([listener])

    worker = app.state.worker
    status = 1 if worker.load_failed else 0
    if worker.llm is None or worker.failure:
        # The interpreter cannot be torn down safely while another thread is loading, or stuck in a step.
        logging.shutdown()
        os._exit(status)
    sys.exit(status)


def _raise_open_file_limit() -> None:
    """Each client holds a descriptor while it waits, and a shell's usual limit is 1,024."""
    if sys.platform == "win32":
        return
    import resource

    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports a hard limit that it does not allow
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _serve_rank(settings: Settings) -> NoReturn:
    """Under torchrun only rank 0 has a server. The others end when it does, so that it can drain."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    status = 0
    try:
        runner.run_rank(settings.model_id, **settings.load_options())
    except runner.RunnerError as error:
        logger.error("%s", error)
        status = 1
    logging.shutdown()
    os._exit(status)


@contextmanager
def private_worker(settings: Settings, token: str, capacity: int) -> Iterator[str]:
    """Serve within the block, to whoever has `token`, and yield the URL once the model is ready.

    It runs in this process, so that no kill can leave it behind with the GPU's memory.
    """
    configure_logging(settings)
    logging.getLogger("app.requests").setLevel(logging.WARNING)
    # The same .env may hold a public worker's address, tokens and registration, which are not for this one.
    public_fields = ServerSettings.model_fields | LivepeerSettings.model_fields
    changes = {name: field.default for name, field in public_fields.items()}
    changes |= {"port": 0, "auth_token": SecretStr(token), "capacity": capacity}
    settings = settings.model_copy(update=changes)

    app = create_app(settings)
    worker = app.state.worker
    server = make_server(app, settings)
    listener = listen(settings)
    url = _url_of(listener, settings)
    thread = threading.Thread(target=server.run, args=([listener],), name="server", daemon=True)
    thread.start()
    try:
        while worker.phase == "loading":
            time.sleep(0.05)
        if worker.failure:
            raise runner.ModelLoadError(f"{settings.model_id} could not be loaded")
        yield url
    finally:
        server.should_exit = True
        thread.join()
        if worker.llm is None and not worker.load_failed:  # Ctrl-C while loading; see `serve`
            os._exit(128 + signal.SIGINT)
