"""A reply as a run of blocks that open, grow and close, which is how /v1/responses and /v1/messages both see it."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import msgspec
import pydantic_core
from starlette.responses import Response

from spillgate.server.api.errors import ApiError, as_api_error
from spillgate.server.api.logprobs import TextScores
from spillgate.server.api.replies import Json, event_response, new_call_id, whole_response
from spillgate.server.serving.generation import Delta, Generation, GenerationFailed
from spillgate.server.text.parser import merged


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    pieces: list[str] = field(default_factory=list)
    scores: list[msgspec.Raw] = field(default_factory=list)  # of a text's tokens, if asked for
    name: str = ""
    call_id: str = ""
    is_open: bool = False

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)

    @property
    def so_far(self) -> Json:
        """A call's arguments, of which the last may be unfinished."""
        try:
            parsed = pydantic_core.from_json(self.text, allow_partial="trailing-strings", allow_inf_nan=False)
        except ValueError:
            return {}
        return parsed if isinstance(parsed, dict) else {}

    @property
    def arguments(self) -> Json:
        """Without the last, if the call was left open."""
        return dict(list(self.so_far.items())[:-1]) if self.is_open else self.so_far


class BlockFormat(ABC):
    """A subclass gives the events for each happening, and the whole reply."""

    call_prefix: ClassVar[str] = "call"

    def __init__(self, generation: Generation, *, shows_reasoning: bool, scores: TextScores | None = None) -> None:
        self.generation, self._shows_reasoning, self._scores = generation, shows_reasoning, scores
        self.blocks: list[Block] = []
        self.last: Delta | None = None  # once the choice has ended
        self._whole: Json = {}

    @property
    def is_cut(self) -> bool:
        return self.last is not None and self.last.finish_reason == "length"

    def shows(self, block: Block) -> bool:
        return self._shows_reasoning or block.kind != "reasoning"

    @abstractmethod
    def begun(self) -> Iterator[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def grown(self, block: Block, text: str, scores: list[msgspec.Raw]) -> Iterator[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def ended(self, whole: Json) -> Iterator[Json]: ...

    @abstractmethod
    def failed(self, error: ApiError) -> Iterator[Json]: ...

    @abstractmethod
    def finish(self) -> Json:
        """The whole reply. It is asked for once."""

    def response(self, *, stream: bool) -> Response:
        if stream:
            return event_response(self.generation, self._stream())
        return whole_response(self.generation, self._build)

    def _build(self, choices: list[Delta]) -> Json:
        for _ in self._events(choices[0]):
            pass
        return self._whole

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
        if self._scores:
            self._scores.push(delta)
        # A call that is cut off stays open. Agents run one that looks whole, even if it holds half of a command.
        made_up = delta.made_up if delta.finish_reason == "length" else 0
        for kind, text in merged(delta.parts[: len(delta.parts) - made_up]):
            if kind == "call" or (kind != "arguments" and not (blocks and blocks[-1].kind == kind)):
                if blocks:
                    yield from self.closed(blocks[-1])
                blocks.append(Block(kind, len(blocks)))
                if kind == "call":
                    blocks[-1].name, blocks[-1].call_id = text, new_call_id(self.call_prefix)
                yield from self.opened(blocks[-1])
            if kind != "call":
                scores = self._scores.take(len(text)) if self._scores and kind == "text" else []
                blocks[-1].pieces.append(text)
                blocks[-1].scores += scores
                if self.shows(blocks[-1]):
                    yield from self.grown(blocks[-1], text, scores)
        if delta.finish_reason:
            self.last = delta
            if blocks:
                blocks[-1].is_open = bool(made_up)
                yield from self.closed(blocks[-1])
            self._whole = self.finish()
            yield from self.ended(self._whole)


def _encode(events: Iterable[Json]) -> bytes:
    return b"".join(b"event: %b\ndata: %b\n\n" % (each["type"].encode(), msgspec.json.encode(each)) for each in events)
