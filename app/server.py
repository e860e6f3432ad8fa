"""`llm-runner serve`: the application on a socket of our own."""

import errno
import logging
import os
import signal
import socket
import sys
from typing import NoReturn

import uvicorn
from fastapi import FastAPI

from app.api import create_app
from app.connection import Connection
from app.logs import configure_logging
from app.settings import Settings, SettingsError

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


def make_server(app: FastAPI, settings: Settings) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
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
    return uvicorn.Server(config)


def serve(settings: Settings) -> NoReturn:
    """Serve until a stop signal or a failed load, then end the process."""
    configure_logging(settings)
    app = create_app(settings)
    listener = listen(settings)
    host = f"[{settings.host.strip('[]')}]" if listener.family == socket.AF_INET6 else settings.host
    logger.info("Listening on http://%s:%d", host, listener.getsockname()[1])
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)  # uvicorn raises the signal again once it has stopped
    make_server(app, settings).run([listener])

    worker = app.state.worker
    status = 1 if worker.load_failed else 0
    if worker.llm is None or worker.failure:
        # The interpreter cannot be torn down safely while another thread is loading, or stuck in a step.
        logging.shutdown()
        os._exit(status)
    sys.exit(status)
