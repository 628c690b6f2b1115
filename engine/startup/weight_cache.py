"""Passes blocks of weights from `spillgate preload` to its user's other processes.

A daemon reads nothing. Whoever connects gets one message: a JSON list of the blocks, with a file descriptor for each.
"""

import fcntl
import json
import logging
import os
import secrets
import socket
import stat
import struct
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NoReturn

from spillgate.engine.checkpoints.hub import expand_home
from spillgate.engine.errors import StartupError

logger = logging.getLogger(__name__)

Fingerprint = dict[str, str]  # all that decides a block's bytes, by names that a user would know

_MOST_BLOCKS, _MOST_BYTES = 253, 2**18  # in a message; Linux passes no more descriptors than that
_PATIENCE = 2  # seconds


@dataclass(frozen=True)
class Block:
    fingerprint: Fingerprint
    size: int
    alike: bool  # as `Weights` laid it out
    descriptor: int
    check: str = ""  # the stamp of the one that its kernels have passed


class NotHeldError(Exception):
    """Says why no daemon has the block."""


def find(fingerprint: Fingerprint, socket_dir: str | None) -> Block:
    """The caller owns the descriptor."""
    differences: list[list[str]] = []
    with _private_folder(socket_dir) as (shown, folder):
        trouble = f"no `spillgate preload` listens in {shown}"
        for path in sorted(folder.glob("*.sock")):
            try:
                with _offer_at(path) as blocks:
                    for block in blocks:
                        if block.fingerprint == fingerprint:
                            return replace(block, descriptor=os.dup(block.descriptor))
                        differences.append(
                            [name for name, fact in fingerprint.items() if block.fingerprint.get(name) != fact]
                        )
            except ConnectionRefusedError:  # its daemon was killed
                continue
            except (OSError, ValueError, TypeError) as error:
                trouble = f"{shown / path.name} gave no usable answer ({error})"
    if differences:
        names = min(differences, key=len)
        trouble = f"the preloaded weights differ in {' and '.join([n for n in names if n != 'layout'] or names)}"
    raise NotHeldError(trouble)


def has_passed(check: str, socket_dir: str | None) -> bool:
    """Whether a daemon's kernels have passed the check with this stamp."""
    with suppress(NotHeldError), _private_folder(socket_dir) as (_, folder):
        for path in folder.glob("*.sock"):
            with suppress(OSError, ValueError, TypeError), _offer_at(path) as blocks:
                if any(block.check == check for block in blocks):
                    return True
    return False


class Listener:
    """A daemon's socket. It is made at once, so that a bad folder is refused before any weights are loaded."""

    def __init__(self, socket_dir: str | None, resources: ExitStack) -> None:
        try:
            shown, self._folder = resources.enter_context(_private_folder(socket_dir, create=True))
            self._socket = resources.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            self._path = self._folder / f"{secrets.token_hex(8)}.new"
            self._socket.bind(str(self._path))
            resources.callback(lambda: self._path.unlink(missing_ok=True))
            self._path.chmod(0o600)
        except NotHeldError as error:
            raise StartupError(str(error)) from error
        except OSError as error:
            raise StartupError(f"cannot listen in {shown}: {error.strerror}") from error
        self.address = shown / f"{self._path.stem}.sock"

    def open(self) -> None:
        """A socket gets its public name only once it listens, so one that refuses a connection is dead."""
        for path in self._folder.glob("*.sock"):
            with (
                socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as probe,
                suppress(OSError),
            ):
                try:
                    probe.connect(str(path))
                except ConnectionRefusedError:
                    path.unlink()
        self._socket.listen(128)
        self._path = self._path.rename(self._folder / self.address.name)

    def serve(self, blocks: Sequence[Block]) -> NoReturn:
        message = json.dumps([asdict(block) | {"descriptor": at} for at, block in enumerate(blocks)]).encode()
        while True:
            with self._socket.accept()[0] as peer, suppress(OSError):  # one message fits in the buffer, so none waits
                _require_same_user(peer)
                socket.send_fds(peer, [message], [block.descriptor for block in blocks])


@contextmanager
def _offer_at(path: Path) -> Iterator[list[Block]]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as peer:
        peer.settimeout(_PATIENCE)
        peer.connect(str(path))
        _require_same_user(peer)
        message, descriptors, _, _ = socket.recv_fds(peer, _MOST_BYTES, _MOST_BLOCKS)
    try:
        entries = zip(json.loads(message), descriptors, strict=True)
        yield [Block(**entry | {"descriptor": descriptor}) for entry, descriptor in entries]
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _require_same_user(peer: socket.socket) -> None:
    _, user, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user != os.geteuid():
        raise PermissionError(f"it belongs to user {user}")


@contextmanager
def _private_folder(given: str | None, create: bool = False) -> Iterator[tuple[Path, Path]]:
    """Its name, and a path that stays on the folder that was checked and is short enough for a socket."""
    if sys.platform != "linux":
        raise NotHeldError("`spillgate preload` needs Linux")
    shown = expand_home(given) if given else Path(tempfile.gettempdir(), f"spillgate-preload-{os.geteuid()}")
    try:
        if create:
            shown.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(shown, os.O_RDONLY | os.O_DIRECTORY | (0 if given else os.O_NOFOLLOW))
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not create:
            raise NotHeldError(f"no `spillgate preload` listens in {shown}") from error
        raise NotHeldError(f"cannot use {shown} for sockets: {error.strerror}") from error
    try:
        if create:
            with suppress(OSError):  # systemd clears old files out of /tmp, but passes over a folder that is locked
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        about = os.fstat(descriptor)
        if about.st_uid != os.geteuid() or about.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise NotHeldError(
                f"other users can write to {shown}; name a private folder with --weight-cache-socket-dir"
            )
        yield shown, Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)
