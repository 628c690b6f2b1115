"""Which engine a request goes to: where its prefix is warm, unless that engine is too much busier than another.

The engines are not asked. Each is taken to hold what it was last sent and what it answered, as far as its tiers reach.
"""

import os
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

import msgspec

from spillgate.engine.api import Request

# Costs are in prompt tokens that a request waits for.
_USUAL_REPLY = 128  # each choice that shares the engine adds a token to every step of the reply
_COLD_COST = 4  # of a token that is warm elsewhere, since computing it again delays everybody else as well
_OVERLOAD = 1.5  # an engine with a queue is passed over once it has so many times the choices of another
_MARKS_A_DOUBLING = 64  # of a prompt's length, so a long one is cheap to place and is still known within 2%
_MOST_MARKS = 2**17  # for each engine


class Mark(NamedTuple):
    """Names a prefix."""

    key: bytes
    end: int


def marks_of(request: Request, page_size: int, reply: Sequence[int] = ()) -> list[Mark]:
    """They differ wherever the keys of KV pages do."""
    tokens, marks, start, stride = array("i", [*request.prompt, *reply]), [], 0, page_size
    chain = blake2b(repr((request.cache_salt, request.adapter)).encode(), digest_size=8)
    images = list(reversed(request.images))
    while (end := start + stride) <= len(tokens):
        chain.update(tokens[start:end])
        while images and images[-1].start < end:  # a file's ends are enough to tell it from others here
            data = images.pop().data
            chain.update(data[:4096] + data[-4096:])
        marks.append(Mark(chain.digest(), end))
        start, stride = end, stride * 2 if end == 2 * _MARKS_A_DOUBLING * stride else stride
    return marks


@dataclass(slots=True)
class _Entry:
    tokens: int  # since the mark before
    uses: int = 0  # by requests that shared no more than this


class Prefixes:
    """What one engine probably has, least recently used first."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._tokens = capacity, 0
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()

    def deepest(self, marks: list[Mark]) -> tuple[int, _Entry | None]:
        found = next((mark for mark in reversed(marks) if mark.key in self._entries), None)
        return (found.end, self._entries[found.key]) if found else (0, None)

    def remember(self, marks: list[Mark]) -> None:
        """From the end, so that a prefix outlasts what follows it."""
        for at in reversed(range(len(marks))):
            self._keep(marks[at].key, marks[at].end - (marks[at - 1].end if at else 0))

    def clear(self) -> None:
        self._entries.clear()
        self._tokens = 0

    def dump(self) -> list[tuple[bytes, int]]:
        return [(key, entry.tokens) for key, entry in self._entries.items()]

    def restore(self, dumped: Iterable[tuple[bytes, int]]) -> None:
        for key, tokens in dumped:
            self._keep(key, tokens)

    def _keep(self, key: bytes, tokens: int) -> None:
        if key in self._entries:
            self._entries.move_to_end(key)
            return
        self._entries[key] = _Entry(tokens)
        self._tokens += tokens
        while self._tokens > self._capacity or len(self._entries) > _MOST_MARKS:
            self._tokens -= self._entries.popitem(last=False)[1].tokens


@dataclass(eq=False)
class Load:
    """An engine, as the router sees it."""

    prefixes: Prefixes
    slots: int  # the choices that it can run at once
    choices: int = 0  # unfinished
    backlog: int = 0  # their prompts' tokens that it has yet to compute
    turn: int = 0  # when it was last chosen


def choose(loads: Sequence[Load], marks: list[Mark], max_tokens: int = _USUAL_REPLY) -> tuple[Load, int]:
    """An engine, and how many of the prompt's tokens it should have."""
    least = min(load.choices for load in loads)
    warmth = {
        load: load.prefixes.deepest(marks)
        for load in loads
        if load.choices < load.slots or load.choices <= _OVERLOAD * least
    }
    most = max(warm for warm, _ in warmth.values())
    # A prefix that many requests branch from, such as a system prompt, is worth having on every engine.
    uses = 1 + sum(entry.uses for warm, entry in warmth.values() if entry and warm == most)

    def cost(load: Load) -> tuple[float, int]:
        cold = (most - warmth[load][0]) * _COLD_COST / uses**2
        return int(cold) + load.backlog + min(max_tokens, _USUAL_REPLY) * load.choices, load.turn

    chosen = min(warmth, key=cost)
    warm, entry = warmth[chosen]
    if entry:
        entry.uses += 1
    chosen.turn = 1 + max(load.turn for load in loads)
    chosen.prefixes.remember(marks)
    return chosen, warm


def save(loads: Sequence[Load], path: Path) -> None:
    """Each engine's disk outlives the server, and is of use only if requests find their way back to it."""
    with suppress(OSError), open(path, "wb", opener=partial(os.open, mode=0o600)) as file:
        file.write(msgspec.msgpack.encode([load.prefixes.dump() for load in loads]))


def restore(loads: Sequence[Load], path: Path) -> None:
    with suppress(OSError, msgspec.DecodeError):  # it is only a hint
        saved = path.read_bytes()
        path.unlink()
        for load, dumped in zip(loads, msgspec.msgpack.decode(saved, type=list[list[tuple[bytes, int]]]), strict=False):
            load.prefixes.restore(dumped)
