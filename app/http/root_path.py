"""ROOT_PATH: the prefix under which a proxy publishes the worker."""

from starlette.types import ASGIApp, Receive, Scope, Send

_LINKING_PATHS = ("/docs", "/openapi.json")  # only their replies hold absolute links


class RootPathMiddleware:
    """Takes the prefix off a path, if the proxy has left it on, so that nothing else need know of it."""

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app = app
        self._root_path = root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            root_path = scope.get("root_path") or self._root_path  # uvicorn has an option for it too
            if scope["path"].startswith(f"{root_path}/"):
                scope["path"] = scope["path"].removeprefix(root_path)
            scope["root_path"] = root_path if scope["path"] in _LINKING_PATHS else ""
        await self._app(scope, receive, send)
