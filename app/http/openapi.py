"""What FastAPI cannot infer for the OpenAPI file, because routes read their bodies themselves."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from app.http import sse
from app.http.body import MULTIPART, URL_ENCODED

_REFERENCE = "#/components/schemas/{model}"
_EVENT = {
    "type": "object",
    "required": ["data"],
    "properties": {"data": {"type": "string", "description": "A JSON object, or [DONE] at the end."}},
}


def request_body(
    json: type[BaseModel], form: type[BaseModel] | None = None, *, required: bool = True
) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    models = {"application/json": json}
    if form:
        models |= {MULTIPART: form, URL_ENCODED: form}
    content = {
        kind: {"schema": model.model_json_schema(ref_template=_REFERENCE)} for kind, model in models.items()
    }
    return {"requestBody": {"required": required, "content": content}}


def streamed(description: str, example: str) -> dict[int | str, dict[str, Any]]:
    """The 200 reply of a route that can also stream."""
    content = {sse.MEDIA_TYPE: {"schema": _EVENT, "example": example}}
    return {200: {"description": description, "content": content}}


def describe_bodies(app: FastAPI) -> None:
    """Move the bodies' schemas among the named ones, and drop the 422 that no route sends."""
    inferred = app.openapi

    def openapi() -> dict[str, Any]:
        if app.openapi_schema:
            return app.openapi_schema
        document = inferred()
        schemas = document["components"]["schemas"]
        for operations in document["paths"].values():
            for operation in operations.values():
                operation["responses"].pop("422", None)
                for media in operation.get("requestBody", {}).get("content", {}).values():
                    _name_schema(media, schemas)
        for name in ("HTTPValidationError", "ValidationError"):
            schemas.pop(name, None)
        return document

    app.openapi = openapi  # type: ignore[method-assign]


def _name_schema(media: dict[str, Any], schemas: dict[str, Any]) -> None:
    """Move one body's schema, and those that it uses, into `schemas`, and leave a reference."""
    schema = media["schema"]
    schemas.update(schema.pop("$defs", {}))
    schemas[schema["title"]] = schema
    media["schema"] = {"$ref": _REFERENCE.format(model=schema["title"])}
    media["example"] = schema["examples"][0]
