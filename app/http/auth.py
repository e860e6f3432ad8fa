"""Who may do what: bearer tokens, and the anonymous clients (strangers) of a live runner."""

import hashlib
import hmac
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import APIKeyHeader, HTTPAuthorizationCredentials, HTTPBearer
from pydantic import SecretStr

from app.http.errors import ApiError
from app.settings import Settings

SESSION_HEADER = "Livepeer-Session-Id"
_bearer = HTTPBearer(auto_error=False, description="AUTH_TOKEN if that is set, or ADMIN_TOKEN.")
_api_key = APIKeyHeader(
    name="x-api-key", auto_error=False, description="The same, as Anthropic's clients send it."
)


class Caller:
    """What a request's headers entitle it to."""

    def __init__(self, settings: Settings, tokens: list[str], session: str | None) -> None:
        self._admin_is_possible = settings.admin_token is not None
        self._has_auth_token = any(_matches(token, settings.auth_token) for token in tokens)
        self.is_admin = any(_matches(token, settings.admin_token) for token in tokens)
        self.is_allowed = settings.auth_token is None or self._has_auth_token or self.is_admin
        self.session = session
        # A statically configured live runner is known only by the header that its orchestrator adds.
        is_live_runner = settings.orchestrator_url is not None or session is not None
        self.is_stranger = is_live_runner and not self.is_admin

    def require_admin(self, what: str) -> None:
        if not self._admin_is_possible:
            message = f"{what} is off; start the worker with ADMIN_TOKEN set, and send it as the bearer token"
            raise ApiError(403, message)
        if not self.is_admin:
            message = f"{what} needs ADMIN_TOKEN as the bearer token"
            raise ApiError(403, message) if self._has_auth_token else _unauthorized(message)


async def authenticate(
    request: Request,
    credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)],
    api_key: Annotated[str | None, Depends(_api_key)],
) -> Caller:
    bearer = credentials.credentials if credentials else None
    tokens = [token.strip() for token in (bearer, api_key) if token]
    caller = Caller(request.app.state.worker.settings, tokens, request.headers.get(SESSION_HEADER))
    if not caller.is_allowed:
        raise _unauthorized("the bearer token is missing or wrong; send Authorization: Bearer <AUTH_TOKEN>")
    return caller


def _matches(token: str, secret: SecretStr | None) -> bool:
    if secret is None:
        return False
    # Digests have one length, so the comparison's time does not reveal the secret's either.
    sent = token.encode("latin-1")  # the header's own bytes
    known = secret.get_secret_value().encode()
    return hmac.compare_digest(hashlib.sha256(sent).digest(), hashlib.sha256(known).digest())


def _unauthorized(message: str) -> ApiError:
    return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


Authenticated = Annotated[Caller, Depends(authenticate)]
