"""Put a conversation's images into its prompt, as the tokens that the model's processor gives for each."""

import functools
import re
import secrets
import threading
import time
from collections.abc import Callable
from hashlib import sha256
from itertools import islice
from typing import NamedTuple

import PIL.Image

from spillgate.engine.api import Image
from spillgate.engine.errors import RequestError
from spillgate.engine.vision.decoding import MAX_PIXELS, decode, size_of
from spillgate.engine.vision.processor import Processor
from spillgate.server.config import ServerConfig
from spillgate.server.images.sources import MAX_FETCH_SECONDS, MAX_IMAGE_BYTES, read_image
from spillgate.server.text.template import IMAGE, ChatTemplate

MAX_REQUEST_BYTES, MAX_REQUEST_PIXELS = 4 * MAX_IMAGE_BYTES, 8 * MAX_PIXELS

_REMEMBERED = 4096
_BEFORE, _AFTER, _NUMBERED = (secrets.token_hex(6) for _ in range(3))


class Placed(NamedTuple):
    """An image, and what stands for it in a prompt."""

    data: bytes
    text: str
    placeholders: int
    columns: int


class ImagePrompts:
    def __init__(self, config: ServerConfig, context: int) -> None:
        self._config, self._context, self._processor = config, context, Processor(config)
        self._lock = threading.Lock()  # an image takes many times its size while it is processed
        self._sound: dict[tuple[bytes, str | None], None] = {}  # a conversation brings the same images in every turn
        self._tokens_for = functools.lru_cache(_REMEMBERED)(self._process)

    def read(self, urls: list[str], salt: str | None) -> list[Placed]:
        """Limits are checked before the work that they bound."""
        if len(urls) > (most := self._config.images_per_prompt):
            raise RequestError("messages", f"A request may hold at most {most} images.")
        deadline, files, sizes = time.monotonic() + MAX_FETCH_SECONDS, list[bytes](), []
        for url in urls:
            files.append(read_image(url, self._config, deadline))
            sizes.append(size_of(files[-1]))
            if sum(map(len, files)) > MAX_REQUEST_BYTES or sum(x * y for x, y in sizes) > MAX_REQUEST_PIXELS:
                limits = f"{MAX_REQUEST_BYTES:,} bytes and {MAX_REQUEST_PIXELS:,} pixels"
                raise RequestError("messages", f"A request's images may have at most {limits} together.")
        images = []
        for data, size in zip(files, sizes, strict=True):
            images.append(Placed(data, *self._tokens_for(size)))
            if (tokens := sum(each.placeholders for each in images)) > self._context:
                message = f"This model's maximum context length is {self._context} tokens, but the images need"
                raise RequestError("messages", f"{message} at least {tokens}.")
        for data in files:
            self._check(data, salt)
        return images

    def write(
        self, images: list[Placed], template: ChatTemplate, render: Callable[[Callable[[str, int], str]], str]
    ) -> tuple[str, list[Placed]]:
        """The prompt, and its images in their order there. `render` is given the text for a role's nth image."""
        # Fitting a conversation may reorder it, and a template may leave out old turns.
        numbered = render(lambda _, number: f"{_NUMBERED}{number}x")
        images = [images[int(number)] for number in re.findall(rf"{_NUMBERED}(\d+)x", numbered)]
        # Few templates look for images in other turns than the user's, so there they get what it writes in that one.
        alone = template.render([{"role": "user", "content": _BEFORE + IMAGE + _AFTER}], {}, add_generation_prompt=True)
        written = alone.partition(_BEFORE)[2].partition(_AFTER)[0]
        written = written if self._processor.mark in written else self._processor.mark
        first, *others = render(lambda role, _: IMAGE if role == "user" else written).split(self._processor.mark)
        if len(others) != len(images) or not images:
            raise RequestError("messages", "This model's chat template does not show each image once.")
        return first + "".join(image.text + text for image, text in zip(images, others, strict=True)), images

    def locate(self, images: list[Placed], prompt: list[int]) -> tuple[Image, ...]:
        places = [place for place, token in enumerate(prompt) if token == self._processor.rules.placeholder]
        if len(places) != sum(image.placeholders for image in images):
            raise RequestError("messages", "The prompt has lost some of its images' tokens, or spells out more.")
        remaining = iter(places)
        spans = [list(islice(remaining, image.placeholders)) for image in images]
        return tuple(
            Image(data=image.data, start=span[0], stop=span[-1] + 1, columns=image.columns)
            for image, span in zip(images, spans, strict=True)
        )

    def _process(self, size: tuple[int, int]) -> tuple[str, int, int]:
        """Only the size decides the tokens. The pixels are processed by the engine, unless their pages are cached."""
        try:
            with self._lock:
                text, placeholders, columns, _ = self._processor(PIL.Image.new("RGB", size))
        except Exception as error:  # each processor refuses odd shapes in its own way
            raise RequestError("messages", f"This model takes no image of {size[0]} by {size[1]}: {error}") from error
        return text, placeholders, columns

    def _check(self, data: bytes, salt: str | None) -> None:
        """Each salt has its own memory, or a quick answer would show what another caller has sent."""
        if (digest := (sha256(data).digest(), salt)) not in self._sound:
            with self._lock:
                decode(data)
                self._sound[digest] = None
                if len(self._sound) > _REMEMBERED:
                    del self._sound[next(iter(self._sound))]
