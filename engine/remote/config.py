"""--kv-transfer-config: vLLM's JSON, with the peers and the secret that ours needs besides."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from spillgate.engine.errors import StartupError

DEFAULT_PORT = 5600
SECRET_VARIABLE = "SPILLGATE_KV_SECRET"
_SHORTEST_SECRET = 16

# Each field's test, and what it asks for.
_FIELDS: dict[str, tuple[Any, str]] = {
    "kv_ip": (lambda value: isinstance(value, str), "an address"),
    "kv_port": (lambda value: type(value) is int and 0 <= value <= 65535, "a number from 0 to 65535"),
    "peers": (lambda value: isinstance(value, list), 'a list such as ["10.0.0.7:5600"]'),
    "secret_file": (lambda value: isinstance(value, str), "a path"),
    "kv_lease_duration": (lambda value: type(value) in (int, float) and 0 < value <= 3600, "up to 3600 seconds"),
    "kv_load_failure_policy": (lambda value: value in ("recompute", "fail"), "recompute or fail"),
    "checksum": (lambda value: isinstance(value, bool), "true or false"),
    # vLLM's. There is one transport, and each request says which role a server has in it.
    "kv_connector": (lambda value: value == "NixlConnector", "NixlConnector; for a store, use --kv-store-url"),
    "kv_role": (lambda value: value in ("kv_producer", "kv_consumer", "kv_both"), "kv_both"),
}
_LITERALS = "kv_port", "kv_lease_duration", "checksum"

Address = tuple[str, int]


@dataclass(frozen=True, kw_only=True)
class TransferConfig:
    secret: bytes = field(repr=False)
    peers: tuple[Address, ...]
    kv_ip: str = "127.0.0.1"
    kv_port: int = DEFAULT_PORT
    kv_lease_duration: float = 30
    kv_load_failure_policy: str = "recompute"
    checksum: bool = True


def parse_transfer_config(given: dict[str, Any]) -> TransferConfig:
    given = {name: value for name, value in given.items() if value is not None}
    if isinstance(given.get("kv_connector_extra_config"), dict):  # where vLLM has kv_lease_duration
        given |= given.pop("kv_connector_extra_config")
    for name, value in given.items():
        if name not in _FIELDS:
            nearest = get_close_matches(str(name), _FIELDS, 1)
            raise _refusal(f"{name} is unknown; " + (f"did you mean {nearest[0]}?" if nearest else "leave it out"))
        if name in _LITERALS and isinstance(value, str):  # as templates write them
            with suppress(ValueError):
                given[name] = json.loads(value)
        holds, wanted = _FIELDS[name]
        if not holds(given[name]):
            raise _refusal(f"{name} must be {wanted}")
    given = {name: value for name, value in given.items() if name not in ("kv_connector", "kv_role")}
    peers = tuple(map(_address, given.pop("peers", [])))
    return TransferConfig(secret=_read_secret(given.pop("secret_file", None)), peers=peers, **given)


def _address(peer: object) -> Address:
    try:
        parts = urlsplit(f"//{peer}")
        if parts.hostname and parts.netloc == peer:
            return parts.hostname, parts.port or DEFAULT_PORT
    except ValueError:
        pass
    raise _refusal(f"a peer is HOST or HOST:PORT, with the peer's kv_port, and not {peer!r}")


def _read_secret(path: str | None) -> bytes:
    try:
        secret = Path(path).expanduser().read_bytes() if path else os.environb.get(SECRET_VARIABLE.encode(), b"")
    except (OSError, ValueError, RuntimeError) as error:  # the path is not repeated, as it may be the secret itself
        raise _refusal(f"cannot read secret_file: {getattr(error, 'strerror', 'it is no path')}") from None
    if len(secret := secret.strip()) < _SHORTEST_SECRET:
        raise _refusal(
            f"the servers must share a secret of {_SHORTEST_SECRET} characters or more, in secret_file or "
            f"${SECRET_VARIABLE}; `openssl rand -hex 32` makes one"
        )
    return secret


def _refusal(cause: str) -> StartupError:
    return StartupError(f"--kv-transfer-config: {cause}")
