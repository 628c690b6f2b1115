"""Keep the control tokens that a message spells out from becoming real ones, which would forge turns.

Each gets a seam after its first character. The template passes that through, and the tokenizer cuts there.
"""

import re
import secrets
from collections.abc import Iterable
from itertools import groupby
from typing import Any

SEAM = secrets.token_hex(6)  # plain ASCII, which JSON and Python's repr both leave alone


class Escaper:
    def __init__(self, tokens: Iterable[str]) -> None:
        starts = [f"{re.escape(first)}(?={_any_of(rests)})" for first, rests in _by_first(t for t in tokens if t[1:])]
        self._first_characters = re.compile("|".join(starts) or "(?!)")

    def __call__(self, value: Any) -> Any:
        """A JSON value, with all of its strings escaped."""
        if isinstance(value, str):
            return self._first_characters.sub(rf"\g<0>{SEAM}", value)
        if isinstance(value, dict):
            return {self(key): self(each) for key, each in value.items()}
        return [self(each) for each in value] if isinstance(value, list) else value


def _any_of(words: list[str]) -> str:
    """A pattern in the shape of a trie, since a flat one would try each of a thousand tokens at every "<"."""
    if "" in words or len(words) == 1:
        return re.escape(min(words))
    return "(?:" + "|".join(re.escape(first) + _any_of(rests) for first, rests in _by_first(words)) + ")"


def _by_first(words: Iterable[str]) -> list[tuple[str, list[str]]]:
    return [(first, [word[1:] for word in run]) for first, run in groupby(sorted(set(words)), lambda word: word[0])]
