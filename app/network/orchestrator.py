"""The two calls that a live runner makes, and the credentials that they need."""

import logging
from typing import Any
from urllib.parse import quote

import aiohttp
from pydantic import ValidationError

from app.network.messages import HeartbeatReply

logger = logging.getLogger(__name__)

_HEARTBEAT_TIMEOUT = 5.0
_UNREGISTER_TIMEOUT = 1.0  # it follows the drain, and a container has little time left by then
_QUOTED_CHARACTERS = 200


class OrchestratorError(Exception):
    """A call failed. The message holds no secret."""


class _NotRecognisedError(OrchestratorError):
    """The orchestrator does not know this runner, or not by this secret."""


class Orchestrator:
    def __init__(self, http: aiohttp.ClientSession, url: str, secret: str) -> None:
        self._http = http
        self._url = url.rstrip("/")
        self._registration_secret = secret
        self._heartbeat_secret: str | None = None
        self._runner_id = ""
        self._session_ids: list[str] = []

    async def heartbeat(self, body: dict[str, Any]) -> float:
        """Report, registering if need be. Returns the seconds until the next report is due."""
        while True:
            try:
                return await self._beat(body)
            except _NotRecognisedError:
                # A restarted orchestrator answers 401, and one that let this runner expire, 404.
                # The id is given up last, because it is part of the URL that clients call.
                if self._heartbeat_secret:
                    self._heartbeat_secret = None
                    self._session_ids = []
                elif self._runner_id:
                    self._runner_id = ""
                else:
                    raise

    async def unregister(self) -> None:
        if self._heartbeat_secret:
            await self._post(f"/runners/{quote(self._runner_id, safe='')}/unregister", _UNREGISTER_TIMEOUT)
            logger.info("Unregistered from the orchestrator")

    async def _beat(self, body: dict[str, Any]) -> float:
        body = body | {"session_ids": self._session_ids}
        if self._runner_id:
            body["runner_id"] = self._runner_id
        text = await self._post("/runners/heartbeat", _HEARTBEAT_TIMEOUT, body)
        try:
            reply = HeartbeatReply.model_validate_json(text)
        except ValidationError:  # its message quotes the reply, which may hold the heartbeat secret
            raise OrchestratorError("its answer is not a heartbeat reply; check ORCHESTRATOR_URL") from None
        self._runner_id = reply.runner_id
        self._session_ids = reply.session_ids or []
        if reply.heartbeat_secret:
            self._heartbeat_secret = reply.heartbeat_secret.get_secret_value()
            logger.info("Registered with the orchestrator as %r", reply.runner_id)
        return reply.heartbeat_interval

    async def _post(self, path: str, timeout: float, body: dict[str, Any] | None = None) -> str:
        secret = self._heartbeat_secret or self._registration_secret
        try:
            async with self._http.post(
                self._url + path,
                json=body,
                headers={"Authorization": secret},
                timeout=aiohttp.ClientTimeout(total=timeout),
                allow_redirects=False,  # the secret goes to the configured address only
            ) as response:
                text = await response.text(errors="replace")
        except TimeoutError:
            raise OrchestratorError(f"no answer within {timeout:g} s") from None
        except aiohttp.ClientConnectorCertificateError:
            raise OrchestratorError(
                "its certificate is not trusted; if it is self-signed, set ORCHESTRATOR_VERIFY_TLS=false"
            ) from None
        except (aiohttp.ClientError, ValueError) as error:
            raise OrchestratorError(self._redact(str(error))) from None
        if 200 <= response.status < 300:
            return text
        excerpt = self._redact(text).strip()[:_QUOTED_CHARACTERS]
        answer = f"it answered {response.status} {excerpt!r}"
        if response.status in (401, 404):
            raise _NotRecognisedError(
                f"{answer}; it needs -useLiveRunners, and ORCHESTRATOR_SECRET as -orchSecret"
            )
        raise OrchestratorError(answer)

    def _redact(self, text: str) -> str:
        for secret in filter(None, (self._heartbeat_secret, self._registration_secret)):
            text = text.replace(secret, "[secret]")
        return text
