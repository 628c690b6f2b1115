"""A batch's output file, which is also the record from which a later run resumes."""

import fcntl
import logging
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from spillgate.engine.errors import StartupError
from spillgate.server.batch.requests import ID_PREFIX, Line

logger = logging.getLogger(__name__)

_OPENING = b'{"id":"' + ID_PREFIX.encode()
_REMEDY = "It is left as it is: name another output file, or delete this one"


class _Result(msgspec.Struct):
    id: str
    custom_id: Any
    response: msgspec.Raw
    error: dict[str, Any] | None


class Results:
    """Each is appended as it comes, so a kill loses at most the one that is being written."""

    def __init__(self, file: BinaryIO, lines: list[Line]) -> None:
        """`file` is open for reading and appending. It may hold an earlier run's results, and nothing else."""
        self._file, self._lines = file, lines
        self._offsets: dict[str, int] = {}  # by id
        self.failures = 0
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another batch is writing to {file.name}") from None
        except OSError:  # some network file systems have no locks
            pass
        self._resume()

    @property
    def missing(self) -> list[Line]:
        return [line for line in self._lines if line.id not in self._offsets]

    def add(self, line: Line, status: int | None = None, body: bytes = b"", fault: str | None = None) -> None:
        """A line with no `status` reached no route."""
        response = status and {"status_code": status, "request_id": line.id, "body": msgspec.Raw(body)}
        code = "invalid_line" if status is None else "request_failed"
        error = None if fault is None else {"code": code, "message": fault, "line": line.number}
        result = _Result(line.id, line.custom_id, msgspec.Raw(msgspec.json.encode(response)), error)
        self._offsets[line.id] = self._file.seek(0, os.SEEK_END)
        self._file.write(msgspec.json.encode(result) + b"\n")
        self._file.flush()
        self.failures += error is not None

    def copy_to(self, target: BinaryIO) -> None:
        """One for each line of the input, in its order."""
        for line in self._lines:
            self._file.seek(self._offsets[line.id])
            target.write(self._file.readline())
        target.flush()

    def put_in_order(self) -> None:
        """The file is replaced in one step."""
        path = Path(self._file.name).resolve()
        try:
            with suppress(FileNotFoundError), tempfile.NamedTemporaryFile(dir=path.parent, prefix=".") as ordered:
                self.copy_to(ordered.file)  # type: ignore[arg-type]
                os.fsync(ordered.fileno())
                shutil.copymode(path, ordered.name)
                Path(ordered.name).replace(path)
        except OSError as error:
            logger.warning("%s has every result, but cannot be put in order: %s", path, error.strerror)

    def _resume(self) -> None:
        """Failures do not count, so they are tried again, and their lines may have been mended."""
        ids, name, end, text = {line.id for line in self._lines}, self._file.name, 0, b"\n"
        self._file.seek(0)
        for number, text in enumerate(self._file, 1):
            try:
                result = msgspec.json.decode(text, type=_Result) if text.strip() else None
            except (ValueError, RecursionError):
                if not text.endswith(b"\n") and _OPENING.startswith(text.rstrip(b"\0")[: len(_OPENING)]):
                    self._file.truncate(end)  # torn by a kill, or left as zeros by a power cut
                    return
                raise StartupError(f"{name}, line {number}: this is not a result of run-batch. {_REMEDY}") from None
            if result and result.error is None and result.id in ids:
                self._offsets[result.id] = end
            elif result and not (result.error and result.id.startswith(ID_PREFIX)):
                cause = f"the result for {result.custom_id!r} is of another input, model or model setting"
                raise StartupError(f"{name}, line {number}: {cause}. {_REMEDY}")
            end += len(text)
        if not text.endswith(b"\n"):
            self._file.write(b"\n")
