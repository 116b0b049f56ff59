"""Check every request before a route sees it: where it comes from, its key, and its size."""

import asyncio
import contextlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from asr.serving.responses import Refusal

UPLOAD_PATH = "/v1/audio/transcriptions"
KEY_PROTOCOL = "key."  # A browser's WebSocket has no headers, so the key comes as a subprotocol.

_OTHER_BODY_MB = 16  # The limit on any other request, which holds at most a transcript's words.
_FORM_BYTES = 2**18  # An upload's other fields.
_STALL_SECONDS = 30
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; media-src blob:; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, key: str | None, max_upload_mb: float) -> None:
        self._app, self._key, self._max_upload_mb = app, key, max_upload_mb

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        headers = Headers(scope=scope)
        try:
            self._check_source(scope["path"], headers)
            self._check_key(scope, headers)
            if scope["type"] == "http":
                receive = self._limited(scope["path"], headers, receive)
        except Refusal as refusal:
            await refusal.response()(scope, receive, send_with_headers)
        else:
            await self._app(scope, receive, send_with_headers)

    def _check_source(self, path: str, headers: Headers) -> None:
        host, origin = headers.get("host", ""), headers.get("origin")
        # Another site can point its own name at this machine, and so pass for the same origin.
        if not self._key and not is_loopback(_host_name(host)):
            raise Refusal(
                403, "This server has no API key, and so answers only as localhost or 127.0.0.1."
            )
        # A proxy may rewrite the host, so the browser's own verdict comes first.
        if site := headers.get("sec-fetch-site"):
            is_link = path == "/" and headers.get("sec-fetch-mode") == "navigate"
            is_foreign = site not in ("same-origin", "none") and not is_link
        else:
            is_foreign = origin is not None and origin.partition("://")[2].lower() != host.lower()
        if is_foreign:
            raise Refusal(403, "A page from another site cannot call this server.")

    def _check_key(self, scope: Scope, headers: Headers) -> None:
        path = scope["path"]
        if not self._key or path in ("/", "/health") or path.startswith("/page/"):
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [(token.strip(), self._key)] if scheme.lower() == "bearer" else []
        as_protocol = KEY_PROTOCOL + self._key.encode().hex()
        given += [(name, as_protocol) for name in scope.get("subprotocols", ())]
        if not any(hmac.compare_digest(one.encode(), other.encode()) for one, other in given):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise Refusal(401, message, code="invalid_api_key")

    def _limited(self, path: str, headers: Headers, receive: Receive) -> Receive:
        """Refuse a body by its stated size at once, and by its real size as it arrives."""
        megabytes = self._max_upload_mb if path == UPLOAD_PATH else _OTHER_BODY_MB
        size, is_complete = 0, False

        def check(count: int) -> None:
            if count > megabytes * 2**20 + _FORM_BYTES:
                raise too_large(megabytes)

        async def limited() -> Message:
            nonlocal size, is_complete
            try:
                message = await asyncio.wait_for(receive(), None if is_complete else _STALL_SECONDS)
            except TimeoutError:
                raise Refusal(408, f"No data came for {_STALL_SECONDS} s. Send it again.") from None
            size += len(message.get("body", b""))
            is_complete = not message.get("more_body")
            check(size)
            return message

        check(int(headers.get("content-length", 0)))
        return limited


def too_large(megabytes: float) -> Refusal:
    message = f"The upload is larger than the limit of {megabytes:g} MB (--max_upload_mb)."
    return Refusal(413, f"{message} Compress it, or send it in parts.", "file", "file_too_large")


def _host_name(host: str) -> str:
    with contextlib.suppress(ValueError):
        return urlsplit(f"//{host}").hostname or ""
    return ""
