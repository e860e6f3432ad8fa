"""Loading and unloading LoRA adapters while the worker serves, with vLLM's routes and replies."""

import asyncio
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field

import runner
from app.http.auth import Authenticated
from app.http.body import read_body
from app.http.errors import ApiError, OpenAIError, documented
from app.http.openapi import request_body
from app.routes.fields import example
from app.serving.worker import CurrentWorker

_DONE: dict[int | str, dict[str, Any]] = {
    200: {"description": "It is done.", "content": {"text/plain": {"schema": {"type": "string"}}}}
}

router = APIRouter(
    prefix="/v1",
    tags=["Adapters"],
    default_response_class=Response,
    responses=_DONE | documented(400, 401, 403, 408, 413, 500, 503, shape=OpenAIError),
)


class LoadAdapterRequest(BaseModel):
    model_config = example({"lora_name": "sql", "lora_path": "/adapters/sql"})

    lora_name: str = Field(description="What clients will give as `model`.")
    lora_path: str = Field(min_length=1, max_length=4096, description="A folder on the worker, or a hub id.")
    load_inplace: bool | None = Field(False, description="Replace a loaded adapter of that name.")


class UnloadAdapterRequest(BaseModel):
    model_config = example({"lora_name": "sql"})

    lora_name: str


@router.post(
    "/load_lora_adapter", operation_id="loadLoraAdapter", openapi_extra=request_body(LoadAdapterRequest)
)
async def load_adapter(request: Request, worker: CurrentWorker, caller: Authenticated) -> Response:
    """Needs ADMIN_TOKEN, and ENABLE_LORA or LORA_MODULES. It answers once the adapter can be asked for."""
    caller.require_admin("loading an adapter")
    body = await read_body(request, worker.settings)
    asked = await body.as_json(LoadAdapterRequest)
    if worker.settings.names_base_model(asked.lora_name):
        message = f"lora_name: {asked.lora_name!r:.100} stands for the base model; choose another name"
        raise ApiError(400, message, field="lora_name")
    llm = await worker.pipeline()
    name = worker.adapter_named(asked.lora_name) or asked.lora_name.strip()
    load = partial(llm.load_adapter, name, asked.lora_path, replace=bool(asked.load_inplace))
    try:
        await asyncio.get_running_loop().run_in_executor(worker.adapter_thread, load)
    except runner.InvalidRequestError as error:
        raise ApiError(400, f"lora_name: {error}", field="lora_name") from None
    except runner.ModelLoadError as error:
        raise ApiError(400, str(error)) from None
    return PlainTextResponse(f"Success: LoRA adapter {name!r} added successfully.")


@router.post(
    "/unload_lora_adapter",
    operation_id="unloadLoraAdapter",
    openapi_extra=request_body(UnloadAdapterRequest),
    responses=documented(404, shape=OpenAIError),
)
async def unload_adapter(request: Request, worker: CurrentWorker, caller: Authenticated) -> Response:
    """Needs ADMIN_TOKEN. Requests that have started finish with the adapter."""
    caller.require_admin("unloading an adapter")
    body = await read_body(request, worker.settings)
    asked = await body.as_json(UnloadAdapterRequest)
    llm = await worker.pipeline()
    name = worker.adapter_named(asked.lora_name)
    if name is None:
        message = f"lora_name: no adapter named {asked.lora_name!r:.100} is loaded"
        raise ApiError(404, message, field="lora_name", code="model_not_found")
    llm.unload_adapter(name)
    return PlainTextResponse(f"Success: LoRA adapter {name!r} removed successfully.")
