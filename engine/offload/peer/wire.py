"""How peers talk: one call on one TCP connection. docs/formats.md describes it. The secret itself is never sent."""

import hmac
import json
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from spillgate.engine.errors import StartupError
from spillgate.engine.offload.format import adler32
from spillgate.engine.offload.peer.config import Address

Message = dict[str, Any]

TIMEOUT = 10.0  # seconds without a byte
_GREETING = b"SPGKV/1\n"
_NONCE_BYTES, _PROOF_BYTES = 16, 32
_LONGEST_MESSAGE = 32 << 20
_MOST_CALLERS = 128


class TransferError(Exception):
    """Its message says what the peer did, as in "the peer ..."."""


class DamagedError(TransferError):
    pass


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(TIMEOUT)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._socket = connection

    def send(self, data: bytes | memoryview) -> None:
        self._socket.sendall(data)

    def receive(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:  # grown as it comes, since a stranger may have named the size
            data += self._socket.recv(min(size - len(data), 1 << 16)) or _hung_up()
        return bytes(data)

    def send_frame(self, body: bytes, after: bytes = b"") -> None:
        self.send(len(body).to_bytes(4) + body + after)

    def receive_frame(self) -> bytes:
        if (size := int.from_bytes(self.receive(4))) > _LONGEST_MESSAGE:
            raise TransferError("sent too long a message")
        return self.receive(size)

    def answer(self, message: Message) -> None:
        self.send_frame(json.dumps(message).encode())

    def send_page(self, page: memoryview, checksum: bool) -> None:
        _move(self._socket.sendmsg, [page, memoryview(adler32(page).to_bytes(4) if checksum else b"")])

    def receive_page(self, page: memoryview, checksum: bool) -> None:
        """If this raises, `page` holds garbage."""
        theirs = bytearray(4 * checksum)
        _move(lambda parts: self._socket.recvmsg_into(parts)[0], [page, memoryview(theirs)])
        if checksum and adler32(page).to_bytes(4) != theirs:
            raise DamagedError("sent a page that failed its checksum")


@contextmanager
def call(address: Address, secret: bytes, message: Message) -> Iterator[tuple[Message, Channel]]:
    """The answer, and the channel on which any pages follow it."""
    with socket.create_connection(address, TIMEOUT) as connection:
        channel, body = Channel(connection), json.dumps(message).encode()
        if channel.receive(len(_GREETING)) != _GREETING:
            raise TransferError("does not speak this version's protocol")
        channel.send_frame(body, after=_proof(secret, channel.receive(_NONCE_BYTES), body))
        answer = json.loads(channel.receive_frame())
        if "error" in answer:
            raise TransferError(answer["error"])
        yield answer, channel


class Listener:
    """Claims its port at once. From `start` on, each caller that knows the secret gets a thread."""

    def __init__(self, address: Address, secret: bytes) -> None:
        host, port = address
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server(address, family=family, dualstack_ipv6=host == "::", backlog=1024)
        except (OSError, TypeError, ValueError) as error:
            cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
            raise StartupError(
                f"--kv-transfer-config: cannot listen on {host} port {port}: {cause}; set another kv_port, or 0"
            ) from error
        self.port: int = self._socket.getsockname()[1]
        self._secret, self._places = secret, threading.Semaphore(_MOST_CALLERS)

    def start(self, serve: Callable[[Message, Channel], None]) -> None:
        """`serve` answers on the channel, or raises TransferError before it has."""

        def accept() -> None:
            while self._socket.fileno() >= 0 and self._places.acquire():
                try:
                    connection, _ = self._socket.accept()
                    threading.Thread(target=self._attend, args=(connection, serve), daemon=True).start()
                except OSError:
                    self._places.release()
                    threading.Event().wait(0.1)  # closed, or out of descriptors

        threading.Thread(target=accept, name="spillgate-peers", daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes `accept`
        self._socket.close()

    def _attend(self, connection: socket.socket, serve: Callable[[Message, Channel], None]) -> None:
        with connection, ExitStack() as ending, suppress(OSError, ValueError, LookupError, TypeError):  # it left
            ending.callback(self._places.release)
            channel, nonce = Channel(connection), os.urandom(_NONCE_BYTES)
            try:
                channel.send(_GREETING + nonce)
                body = channel.receive_frame()
                if not hmac.compare_digest(channel.receive(_PROOF_BYTES), _proof(self._secret, nonce, body)):
                    raise TransferError("has another secret")
                serve(json.loads(body), channel)
            except TransferError as error:
                channel.answer({"error": str(error)})


def _move(some: Callable[[list[memoryview]], int], parts: list[memoryview]) -> None:
    """Send or receive all of `parts`. One system call takes a page with its checksum."""
    while any(parts):
        moved = some(parts) or _hung_up()
        for at, part in enumerate(parts):
            parts[at], moved = part[moved:], max(0, moved - len(part))


def _proof(secret: bytes, nonce: bytes, body: bytes) -> bytes:
    return hmac.digest(secret, nonce + body, "sha256")


def _hung_up() -> Any:
    raise TransferError("hung up")
