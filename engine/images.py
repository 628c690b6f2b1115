"""Where a prompt's images lie among its tokens, and what that means for its pages, its chunks and its positions."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from itertools import groupby
from typing import NamedTuple

from spillgate.engine.api import Image, Request
from spillgate.engine.errors import RequestError


@dataclass(frozen=True, kw_only=True)
class ImageRules:
    """A model's."""

    placeholder: int  # the token whose embedding an image replaces
    identity: bytes  # of the processor's settings, which shape KV as much as the image does
    longest_block: int = 0  # if set, the tokens of a run see each other, and so are computed in one step
    has_grid: bool = False  # whether an image's tokens take their positions from its rows and columns


class Run(NamedTuple):
    """Placeholders in a row. An image may have several, with text between them."""

    start: int
    stop: int
    image: Image
    digest: bytes
    first: int  # how many of the image's placeholders come before these
    total: int


class PromptImages:
    def __init__(self, request: Request, rules: ImageRules, page_size: int) -> None:
        self._rules, self._page_size = rules, page_size
        self.failure: str | None = None  # of the tower
        self._runs: list[Run] = []
        self._shifts = [0]  # of the text's positions, before each run and after the last
        # The tower's kept outputs are a cache too, whose speed would show what another caller has sent.
        end, owner = 0, rules.identity + sha256((request.cache_salt or "").encode(errors="surrogatepass")).digest()
        for image in request.images:
            spans = list(_placeholders(request.prompt, image, rules.placeholder)) if image.start >= end else []
            total, first, end = sum(map(len, spans)), 0, image.stop
            is_grid = len(spans) == 1 and image.columns > 0 and not total % image.columns
            if not spans or (rules.has_grid and not is_grid) or 0 < rules.longest_block < max(map(len, spans)):
                raise RequestError("images", "an image does not fit the placeholders that the prompt has for it")
            digest = sha256(owner + sha256(image.data).digest() + str(image.columns).encode()).digest()
            for span in spans:
                self._runs.append(Run(span.start, span.stop, image, digest, first, total))
                extent = max(image.columns, total // image.columns) if rules.has_grid else len(span)
                self._shifts.append(self._shifts[-1] + extent - len(span))
                first += len(span)
        self._stops = [run.stop for run in self._runs]

    def within(self, start: int, stop: int) -> Iterator[Run]:
        for at in range(bisect_right(self._stops, start), len(self._runs)):
            if self._runs[at].start >= stop:
                return
            yield self._runs[at]

    def page_key(self, page: int) -> bytes:
        """All images have the same placeholders, so a page's tokens do not tell them apart."""
        runs = self.within(page * self._page_size, (page + 1) * self._page_size)
        return b"".join(run.digest + array("q", [run.start, run.stop, run.first]).tobytes() for run in runs)

    def chunk(self, start: int, length: int, room: int) -> int:
        """About `length` tokens that do not end within a block: the whole of it if there is `room`, or none of it."""
        end = start + length
        run = next(self.within(end, end), None) if self._rules.longest_block and length else None
        if run is None:
            return length
        return run.stop - start if run.start <= start and run.stop - start <= room else max(run.start - start, 0)

    def shifts(self, axis: int, start: int, stop: int) -> "array[int]":
        """What RoPE adds to each token's index, on the axis of time, of rows or of columns."""
        shifts, at = array("i"), bisect_right(self._stops, start)
        for run in self.within(start, stop):
            shifts += array("i", [self._shifts[at]]) * max(run.start - start, 0)
            cells = range(max(start, run.start) - run.start, min(stop, run.stop) - run.start)
            shifts.extend(self._shifts[at] + (0, *divmod(cell, run.image.columns))[axis] - cell for cell in cells)
            start, at = min(stop, run.stop), at + 1
        return shifts + array("i", [self._shifts[at]]) * (stop - start)


def _placeholders(prompt: list[int], image: Image, placeholder: int) -> Iterator[range]:
    start = image.start
    for token, run in groupby(prompt[image.start : image.stop]):
        span = range(start, start := start + len(list(run)))
        if token == placeholder:
            yield span
