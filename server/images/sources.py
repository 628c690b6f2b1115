"""The bytes behind an image's URL. Only a data URL needs no leave from the operator."""

import base64
import time
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import url2pathname

import httpx

from spillgate.engine.errors import RequestError
from spillgate.server.config import ServerConfig

MAX_IMAGE_BYTES = 20 * 2**20
MAX_FETCH_SECONDS = 10  # for all of a request's images

_MAX_REDIRECTS = 5


def read_image(url: str, config: ServerConfig, deadline: float) -> bytes:
    scheme = url[:8].partition(":")[0].lower()
    try:
        if scheme == "data":
            kind, _, text = url.partition(",")
            data = base64.b64decode(unquote_to_bytes(text)) if kind.endswith(";base64") else unquote_to_bytes(text)
        elif scheme == "file":
            data = _read_file(url, config.allowed_local_media_path)
        elif scheme in ("http", "https"):
            data = _fetch(httpx.URL(url), config.allowed_media_domains, deadline)
        else:
            raise ValueError("it must be a data, http, https or file URL")
    except (ValueError, httpx.HTTPError, httpx.InvalidURL) as error:
        raise RequestError("messages", f"An image's URL cannot be read: {str(error)[:300]}") from error
    if len(data) > MAX_IMAGE_BYTES:
        raise RequestError("messages", f"An image may have at most {MAX_IMAGE_BYTES:,} bytes.")
    return data


def _read_file(url: str, folder: str | None) -> bytes:
    if folder is None:
        raise ValueError("this server reads no files; send a data URL, or start it with --allowed-local-media-path")
    try:
        path = Path(url2pathname(urlsplit(url).path)).resolve()  # a link may lead out of the folder
        if path.is_relative_to(Path(folder).expanduser().resolve()) and path.is_file():
            with path.open("rb") as file:
                return file.read(MAX_IMAGE_BYTES + 1)
    except (OSError, RuntimeError):
        pass
    raise ValueError("it names no readable file within --allowed-local-media-path")  # which says nothing of others


def _fetch(url: httpx.URL, hosts: tuple[str, ...], deadline: float) -> bytes:
    for _ in range(_MAX_REDIRECTS + 1):
        if url.host not in map(str.lower, hosts):
            raise ValueError("its host is not among --allowed-media-domains; send a data URL instead")
        with httpx.stream("GET", url, headers={"Accept-Encoding": "identity"}, timeout=_left(deadline)) as reply:
            if reply.next_request:
                url = reply.next_request.url
                continue
            if not reply.is_success:
                raise ValueError(f"its host answered {reply.status_code}")
            data = bytearray()
            for piece in reply.iter_raw():  # a compressed body could grow without bound
                data += piece
                if len(data) > MAX_IMAGE_BYTES or not _left(deadline):
                    break
            return bytes(data)
    raise ValueError(f"it is redirected more than {_MAX_REDIRECTS} times")


def _left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise ValueError(f"a request's images must arrive within {MAX_FETCH_SECONDS} s")
    return seconds
