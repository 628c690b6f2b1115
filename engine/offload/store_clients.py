"""The kinds of shared store. Their calls block, come from several threads, and may raise anything."""

import os
import re
import socket
import threading
from typing import Any, Protocol
from urllib.parse import SplitResult, parse_qsl, urlsplit

from spillgate.engine.errors import StartupError

_TLS_SCHEMES = "valkeys", "rediss"
_TIMEOUT = 5  # seconds without a byte
_LIFETIME = 24 * 3600  # seconds since a page was last looked up; a store with no memory limit must not grow for ever


class Client(Protocol):
    def find(self, names: list[str]) -> list[bool]:
        """Which are stored. It counts as a use of them."""

    def get(self, names: list[str]) -> list[bytes | None]: ...

    def put(self, names: list[str], values: list[bytes]) -> None: ...

    def set_default(self, name: str, value: bytes) -> bytes:
        """Store `value` unless the name has one, and return what it has then."""

    def delete_all(self, prefix: str) -> None: ...

    def close(self) -> None: ...


def open_client(url: str) -> Client:
    """Nothing is connected yet. The URL may hold a password, so no message repeats it."""
    try:
        parts = urlsplit(url)
        if parts.hostname and parts.scheme == "mooncake":
            return Mooncake(parts)
        # Valkey's parser would read a password with a bare slash as some other address, or as localhost.
        if parts.scheme == "unix" or (parts.hostname and re.fullmatch(r"/?\d*", parts.path)):
            return Valkey(url)
    except (ValueError, TypeError):
        pass  # raised below, so that a traceback shows nothing of it
    raise StartupError(
        "--kv-store-url must be valkey://[:PASSWORD@]HOST[:PORT][/DB] (or valkeys, redis or rediss), unix://PATH or "
        "mooncake://HOST[:PORT], with special characters percent-encoded"
    )


class Valkey:
    """Valkey or Redis. It evicts by its own `maxmemory-policy`."""

    def __init__(self, url: str) -> None:
        import valkey
        from valkey.connection import PythonRespSerializer

        # libvalkey reads pages twice as fast as Python does, but would copy them several times to write them.
        packer = PythonRespSerializer(4096, lambda value: value if isinstance(value, bytes) else str(value).encode())
        timeouts = {"socket_timeout": _TIMEOUT, "socket_connect_timeout": _TIMEOUT}
        # The library would take any trusted certificate, whatever host it names.
        tls = {"ssl_check_hostname": "ssl_cert_reqs=none" not in url} if urlsplit(url).scheme in _TLS_SCHEMES else {}
        self._server: Any = valkey.Valkey.from_url(
            url, socket_read_size=1 << 20, command_packer=packer, **timeouts, **tls
        )
        self._server.connection_pool.make_connection()  # refuses options that it does not know

    def find(self, names: list[str]) -> list[bool]:
        calls = self._server.pipeline(transaction=False)
        for name in names:
            calls.expire(name, _LIFETIME)
        return list(calls.execute())

    def get(self, names: list[str]) -> list[bytes | None]:
        return list(self._server.mget(names))

    def put(self, names: list[str], values: list[bytes]) -> None:
        calls = self._server.pipeline(transaction=False)
        for name, value in zip(names, values, strict=True):
            calls.set(name, value, ex=_LIFETIME)
        for result in calls.execute(raise_on_error=False):  # its own error would quote the page
            if isinstance(result, Exception):
                raise result

    def set_default(self, name: str, value: bytes) -> bytes:
        self._server.set(name, value, ex=_LIFETIME, nx=True)
        return self._server.get(name) or value

    def delete_all(self, prefix: str) -> None:
        cursor = None
        while cursor != 0:
            cursor, names = self._server.scan(cursor or 0, f"{prefix}*", 1000)
            if names:
                self._server.unlink(*names)

    def close(self) -> None:
        self._server.close()


class Mooncake:
    """The URL names Mooncake's master. Its query is laid over the client's settings."""

    def __init__(self, url: SplitResult) -> None:
        os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
        try:
            from mooncake.store import MooncakeDistributedStore
        except ImportError as error:
            raise StartupError(f"--kv-store-url needs Mooncake's package, mooncake-transfer-engine: {error}") from error
        self._master = str(url.hostname), url.port or 50051
        self._settings = {
            "master_server_addr": "{}:{}".format(*self._master),
            "metadata_server": "P2PHANDSHAKE",
            "global_segment_size": "0",  # memory that a replica lent would leave the pool whenever it restarts
            "local_buffer_size": str(512 << 20),  # for a read and a write; one recurrent state can take 150 MB
        } | dict(parse_qsl(url.query))
        self._make, self._lock = MooncakeDistributedStore, threading.Lock()
        self._store: Any = None

    def find(self, names: list[str]) -> list[bool]:
        return [_checked(answer) == 1 for answer in self._connected().batch_is_exist(names)]

    def get(self, names: list[str]) -> list[bytes | None]:
        return [value or None for value in self._connected().get_batch(names)]

    def put(self, names: list[str], values: list[bytes]) -> None:
        _checked(self._connected().upsert_batch(names, values))

    def set_default(self, name: str, value: bytes) -> bytes:
        self._connected().put(name, value)  # which leaves a stored value as it is
        return self._connected().get(name) or value

    def delete_all(self, prefix: str) -> None:
        _checked(self._connected().remove_by_regex(f"^{re.escape(prefix)}", force=True))

    def close(self) -> None:
        if self._store:
            self._store.close()

    def _connected(self) -> Any:
        with self._lock:
            if not self._store:
                # `setup` would keep trying an absent master. This also tells by which address the pool knows us.
                with socket.create_connection(self._master, _TIMEOUT) as probe:
                    ours = {"local_hostname": probe.getsockname()[0]}
                store = self._make()
                _checked(store.setup(ours | self._settings))
                self._store = store
            return self._store


def _checked(code: int) -> int:
    if code < 0:
        raise OSError(f"Mooncake's error {code}")
    return code
