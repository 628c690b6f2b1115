"""Who may call: keys, and for a server without one, which web pages and host names."""

import hashlib
import hmac
import ipaddress
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from spillgate.server.api.errors import ApiError
from spillgate.server.config import ServerConfig

OPEN_PATHS = {"/", "/health", "/ready", "/metrics"}


@dataclass(frozen=True)
class Caller:
    is_operator: bool
    tenant: str | None = None  # whose cached pages it shares, if there are several keys

    def salt(self, given: str | None) -> str | None:
        return given if self.tenant is None else f"{self.tenant}:{given or ''}"


class Access:
    """Refuses a request, or leaves its `Caller` in the scope."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app, self._config = app, config
        keys, admin_key = set(config.accepted_keys), config.accepted_admin_key
        self._callers = {
            _digest(key.encode()): Caller(len(keys) == 1 and not admin_key, _tenant(key) if len(keys) > 1 else None)
            for key in keys
        }
        if admin_key:
            self._callers[_digest(admin_key.encode())] = Caller(True, _tenant(admin_key) if len(keys) > 1 else None)
        self._anyone = None if keys else Caller(config.is_loopback and not admin_key)
        self._names = {_host_name(origin) for origin in config.allowed_origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["path"] not in OPEN_PATHS:
                scope["caller"] = self._identify(Headers(scope=scope))
        except ApiError as refusal:
            await refusal.response(scope)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _identify(self, headers: Headers) -> Caller:
        for key in _offered_keys(headers):
            # Digests are all of one length, and every key is tried, so the time taken tells nothing.
            offered = _digest(key.encode("latin-1").strip())
            if found := [caller for digest, caller in self._callers.items() if hmac.compare_digest(offered, digest)]:
                return found[0]
        if self._anyone is None:
            raise ApiError(401, "Send a valid API key, as `Authorization: Bearer KEY`.", code="invalid_api_key")
        self._refuse_web_pages(headers.get("host", "localhost"), headers.get("origin"))
        return self._anyone

    def _refuse_web_pages(self, host: str, origin: str | None) -> None:
        """Any page that a user opens can post to their machine, and by rebinding its own name can read replies too."""
        if {"*", origin} & set(self._config.allowed_origins):
            return
        name = _host_name(f"//{host}")
        is_ours = _is_local(name) or name in self._names
        if origin is not None and not (is_ours and origin.partition("://")[2] == host):
            message = "This server takes no requests from that web page. Start it with --allowed-origins or --api-key."
            raise ApiError(403, message, code="foreign_origin")
        if self._config.is_loopback and not is_ours:
            message = "This server has no API key, so it answers only to localhost and names in --allowed-origins."
            raise ApiError(403, message, code="foreign_host")


def _is_local(name: str) -> bool:
    """Whether no stranger's DNS can answer for it."""
    with suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return name in ("localhost", "host.docker.internal") or name.endswith(".localhost")


def _host_name(url: str) -> str:
    with suppress(ValueError):
        return urlsplit(url).hostname or ""
    return ""


def _offered_keys(headers: Headers) -> list[str]:
    """OpenAI's clients send a bearer token, and Anthropic's a header of their own."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]


def _tenant(key: str) -> str:
    """Stored pages are named by it."""
    return _digest(b"tenant:" + key.encode()).hex()


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
