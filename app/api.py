"""The ASGI application, put together from its routes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from app.http.errors import handle_errors
from app.http.openapi import describe_bodies
from app.http.root_path import RootPathMiddleware
from app.network.heartbeats import registered
from app.network.messages import availability
from app.page import route as page
from app.routes import adapters, slots, system, tokens
from app.routes.anthropic import route as anthropic
from app.routes.livepeer import route as livepeer
from app.routes.openai import route as openai
from app.routes.responses import route as responses
from app.routes.retrieval import route as retrieval
from app.serving.middleware import RequestMiddleware
from app.serving.shutdown import Shutdown
from app.serving.slot_files import SlotFolder
from app.serving.worker import Worker
from app.settings import Settings


def create_app(settings: Settings) -> FastAPI:
    """The model starts to load when a server starts the application, not here."""
    app = FastAPI(
        title="llm-runner",
        summary="One language model behind Livepeer's /llm, and OpenAI's and Anthropic's APIs.",
        version=version("llm-runner"),
        lifespan=_lifespan,
        redirect_slashes=False,
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
    )
    app.state.worker = worker = Worker(settings)
    app.state.slot_folder = SlotFolder.from_settings(settings)
    app.add_middleware(RequestMiddleware, worker=worker)
    app.add_middleware(RootPathMiddleware, root_path=settings.root_path)
    if settings.allowed_origins:  # added last, so that it is outside the last resort for errors too
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=("Retry-After", "X-Request-Id", "X-Worker"),
        )
    handle_errors(app)
    for routes in (livepeer, openai, responses, anthropic, retrieval, tokens, adapters, slots, system, page):
        app.include_router(routes.router)
    describe_bodies(app)
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    worker: Worker = app.state.worker
    shutdown = Shutdown(worker)
    # An orchestrator that manages the container waits to be told ERROR; anyone else wants an exit.
    worker.start_loading(on_failure=None if worker.settings.pipeline else shutdown.begin)
    try:
        async with registered(worker.settings, lambda: availability(worker)):
            yield {"settings": worker.settings}
    finally:
        worker.close()
