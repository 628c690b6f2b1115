"""Reads parts of a file on the hub without downloading it."""

import io
from typing import Any

from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

_AT_A_TIME = 4 << 20  # bytes
_PATIENCE = 60  # seconds of silence


def open_remote(url: str, token: str | None) -> io.BufferedReader:
    return io.BufferedReader(_Ranges(url, token), _AT_A_TIME)


class _Ranges(io.RawIOBase):
    def __init__(self, url: str, token: str | None) -> None:
        self._url, self._headers, self._position = url, build_hf_headers(token=token), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, self._position + len(buffer)
        headers = self._headers | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", self._url, headers=headers, follow_redirects=True, timeout=_PATIENCE) as reply:
            if reply.status_code == 416:  # past its end
                return 0
            hf_raise_for_status(reply)
            at = start if reply.status_code == 206 else 0  # a mirror may ignore the range
            for chunk in reply.iter_bytes():
                wanted = chunk[max(0, start - at) : stop - at]
                buffer[self._position - start : self._position - start + len(wanted)] = wanted
                self._position += len(wanted)
                if (at := at + len(chunk)) >= stop:
                    break
        return self._position - start
