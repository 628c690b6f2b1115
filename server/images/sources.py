"""The bytes behind an image's URL. Only a data URL needs no leave from the operator."""

import asyncio
import base64
import binascii
import time
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import httpx

from spillgate.engine.errors import RequestError
from spillgate.server.config import ServerConfig

MAX_IMAGE_BYTES = 20 * 2**20
MAX_FETCH_SECONDS = 10  # for all of a request's images

_MAX_REDIRECTS = 5
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": "spillgate"}  # some hosts turn a library's own name away


def read_image(url: str, config: ServerConfig, deadline: float) -> bytes:
    scheme = url[:8].partition(":")[0].lower()
    try:
        if scheme == "data":
            data = _read_data(url)
        elif scheme == "file":
            data = _read_file(url, config.allowed_local_media_path)
        elif scheme in ("http", "https"):
            fetching = _fetch(url, config.allowed_media_domains)  # httpx's own limit starts again at each byte
            data = asyncio.run(asyncio.wait_for(fetching, deadline - time.monotonic()))
        else:
            raise ValueError("it must be a data, http, https or file URL")
    except TimeoutError as error:
        raise RequestError("messages", f"A request's images must arrive within {MAX_FETCH_SECONDS} s.") from error
    except (ValueError, httpx.HTTPError, httpx.InvalidURL) as error:
        raise RequestError("messages", f"An image's URL cannot be read: {str(error)[:300] or repr(error)}") from error
    if len(data) > MAX_IMAGE_BYTES:
        raise RequestError("messages", f"An image may have at most {MAX_IMAGE_BYTES:,} bytes.")
    return data


def _read_data(url: str) -> bytes:
    kind, _, text = url.partition(",")
    # Quoted-printable has the same escapes, and urllib takes 80 times their size in memory to undo them.
    data = binascii.a2b_qp(text.replace("=", "=3D").replace("%", "=")) if "%" in text else text.encode()
    # Some encoders leave out the padding, or use the alphabet that is meant for URLs.
    return base64.urlsafe_b64decode(data + b"==") if kind.lower().endswith(";base64") else data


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


async def _fetch(address: str, hosts: tuple[str, ...]) -> bytes:
    url = httpx.URL(address)
    for _ in range(_MAX_REDIRECTS + 1):
        if url.host not in map(str.lower, hosts):
            raise ValueError("its host is not among --allowed-media-domains; send a data URL instead")
        if (url.port or 0) not in range(2**16):
            raise ValueError("it has no valid port")
        async with httpx.AsyncClient(headers=_HEADERS, timeout=None) as client, client.stream("GET", url) as reply:
            if reply.next_request:
                url = reply.next_request.url
                continue
            if not reply.is_success:
                raise ValueError(f"its host answered {reply.status_code}")
            data = bytearray()
            async for piece in reply.aiter_raw():  # a compressed body could grow without bound
                data += piece
                if len(data) > MAX_IMAGE_BYTES:
                    break
            return bytes(data)
    raise ValueError(f"it is redirected more than {_MAX_REDIRECTS} times")
