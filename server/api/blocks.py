"""A reply as a run of blocks that open, grow and close, which is how /v1/responses and /v1/messages both see it."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import msgspec
from starlette.responses import Response

from spillgate.server.api.errors import ApiError, as_api_error
from spillgate.server.api.replies import Json, event_response, whole_response
from spillgate.server.serving.generation import Delta, Generation, GenerationFailed
from spillgate.server.text.parser import merged


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    pieces: list[str] = field(default_factory=list)
    name: str = ""
    call_id: str = ""

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


class BlockFormat(ABC):
    """A subclass gives the events for each happening, and the whole reply."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.blocks: list[Block] = []
        self.last: Delta | None = None  # once the choice has ended

    @abstractmethod
    def begun(self) -> Iterator[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def grown(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def ended(self) -> Iterator[Json]: ...

    @abstractmethod
    def failed(self, error: ApiError) -> Iterator[Json]: ...

    @abstractmethod
    def whole(self) -> Json: ...

    def response(self, *, stream: bool) -> Response:
        if stream:
            return event_response(self.generation, self._stream())
        return whole_response(self.generation, self._build)

    def _build(self, choices: list[Delta]) -> Json:
        for _ in self._events(choices[0]):
            pass
        return self.whole()

    async def _stream(self) -> AsyncIterator[bytes]:
        try:
            async for deltas in self.generation.stream():
                yield _encode(event for delta in deltas for event in self._events(delta))
        except GenerationFailed as failure:
            yield _encode(self.failed(as_api_error(failure)))

    def _events(self, delta: Delta) -> Iterator[Json]:
        blocks = self.blocks
        if delta.is_first:
            yield from self.begun()
        for kind, text in merged(delta.parts):
            if kind == "call" or (kind != "arguments" and not (blocks and blocks[-1].kind == kind)):
                if blocks:
                    yield from self.closed(blocks[-1])
                blocks.append(Block(kind, len(blocks)))
                if kind == "call":
                    blocks[-1].name, blocks[-1].call_id = text, self.generation.new_call_id()
                yield from self.opened(blocks[-1])
            if kind != "call":
                blocks[-1].pieces.append(text)
                yield from self.grown(blocks[-1], text)
        if delta.finish_reason:
            self.last = delta
            if blocks:
                yield from self.closed(blocks[-1])
            yield from self.ended()


def _encode(events: Iterable[Json]) -> bytes:
    return b"".join(b"event: %b\ndata: %b\n\n" % (each["type"].encode(), msgspec.json.encode(each)) for each in events)
