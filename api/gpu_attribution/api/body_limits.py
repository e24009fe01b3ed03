"""The middleware that refuses request bodies that are too large."""

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpu_attribution.api import problems
from gpu_attribution.blueprint.core.settings.service import ServerSettings

MIB = 2**20
_FORM_TYPE = "application/x-www-form-urlencoded"


class BodyLimits:
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = MutableHeaders(scope=scope)
        limit, setting = self._limit(scope["path"], headers)
        too_large = HTTPException(413, f"the body is larger than {limit} MiB{setting}", {"Connection": "close"})
        length = headers.get("content-length", "")
        if length.isdecimal() and float(length) > limit * MIB:
            return await problems.respond(too_large)(scope, receive, send)
        # `curl -d` labels its body as a form unless it is told otherwise.
        if scope["path"].startswith("/v1/") and headers.get("content-type", _FORM_TYPE) == _FORM_TYPE:
            headers["content-type"] = "application/json"
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit * MIB:
                raise too_large
            return message

        return await self._app(scope, receive_within_limit, send)

    def _limit(self, path: str, headers: Headers) -> tuple[int, str]:
        """The limit in MiB, and the end of the error message, which names its setting."""
        if path not in ("/v1/attributions", "/v1/supplies"):
            return 1, ""
        if headers.get("content-type", "").lower().startswith("multipart/"):
            return self._settings.max_upload_mib, " (server.max_upload_mib)"
        return self._settings.max_json_mib, " (server.max_json_mib); send large logs as multipart"
