"""--kv-transfer-config: vLLM's JSON, with the peers and the secret that ours needs besides."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from spillgate.engine.errors import StartupError
from spillgate.engine.json_flags import Range, read_json_flag

DEFAULT_PORT = 5600
SECRET_VARIABLE = "SPILLGATE_KV_SECRET"
_SHORTEST_SECRET = 16

Address = tuple[str, int]


@dataclass(frozen=True, kw_only=True)
class _Flag:
    kv_ip: str = "127.0.0.1"
    kv_port: Annotated[int, Range(0, 65535)] = DEFAULT_PORT
    peers: list[str] = field(default_factory=list)
    secret_file: str | None = field(default=None, repr=False)
    kv_lease_duration: Annotated[float, Range(0.001, 3600)] = 30
    kv_load_failure_policy: Literal["recompute", "fail"] = "recompute"
    checksum: bool = True
    # vLLM's. There is one transport, and each request says which role a server has in it.
    kv_connector: str = "NixlConnector"
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"] = "kv_both"


@dataclass(frozen=True, kw_only=True)
class TransferConfig(_Flag):
    secret: bytes = field(repr=False)
    addresses: tuple[Address, ...]  # of the peers


def parse_transfer_config(given: dict[str, Any]) -> TransferConfig:
    given = dict(given)
    if isinstance(given.get("kv_connector_extra_config"), dict):  # where vLLM has kv_lease_duration
        given |= given.pop("kv_connector_extra_config")
    flag = read_json_flag("--kv-transfer-config", _Flag, given)
    if flag.kv_connector != _Flag.kv_connector:
        raise _refusal(f"kv_connector must be {_Flag.kv_connector}; for a store, use --kv-store-url")
    addresses = tuple(map(_address, flag.peers))
    return TransferConfig(**vars(flag), secret=_read_secret(flag.secret_file), addresses=addresses)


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
