"""A sequence's pages. A page's key hashes its parent's key and its tokens, so it names a whole prefix."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from hashlib import sha256

from spillgate.engine.api import Adapter
from spillgate.engine.kv.tiers import Restore


@dataclass(eq=False)
class PageTable:
    """A sequence's pages in one cache group."""

    pages: "array[int]"
    num_cached: int  # leading pages that were hit, or have been offered to the cache
    restore: Restore | None = None  # fills the pages after those
    nearby: list[int] = field(default_factory=list)  # pages that its pool may give it next


@dataclass(eq=False, slots=True)
class AdapterPages:
    """What the cache knows of one adapter."""

    adapter: Adapter
    digest: bytes = b""  # of its content, once that has been read
    keys: list[bytes] = field(default_factory=list)
    seconds_to_identify: float = 0.0
    holders: int = 0  # sequences, and a load
    pages: "array[int]" = field(default_factory=lambda: array("i"))  # while it is held
    is_ready: bool = False  # whether it is held, and all in those pages
    kept_out_at: float = float("inf")  # when it first met the limit on adapters


@dataclass(eq=False, slots=True)
class SeqPages:
    """What the cache knows of one sequence.

    pages   | on the device | loaded from a tier | computed since | being filled, or reserved |
            pages_on_device ^          pages_hit ^     num_cached ^                token_room ^
    """

    tokens: "array[int]"  # only those that the host has read
    salt: bytes
    priority: int
    extra_keys: Callable[[int], bytes] = lambda page: b""  # whatever else decides a page's KV, such as an image
    is_long: bool = False  # whether its keys are rotated by LongRoPE's long frequencies
    adapter: AdapterPages | None = None
    tables: list[PageTable] = field(default_factory=list)  # for each group, while the sequence has a slot
    token_room: int = 0  # leading tokens that have pages in every group
    moved: bool = False  # whether a page has changed its place since the sequence last took its tables
    num_draft_kv: int = 0  # leading tokens that have KV in a lagging group
    # Of the last admission, in pages:
    pages_wanted: int = 0  # that it would have liked to hit
    pages_on_device: int = 0  # that it could have hit without a lower tier
    pages_hit: int = 0  # that it means to hit
    num_cached: int = 0  # that it has hit or computed since
    snapshot_points: tuple[int, ...] = ()  # the lengths at which it is to leave snapshots
    recomputed: range = range(0)  # the positions of the hit that it computes again
    lost: bool = False  # whether its snapshot failed to come, so that it must be admitted again
    _keys: list[bytes] = field(default_factory=list)
    _shared: bool = False

    def fork(self) -> "SeqPages":
        """For a choice of the same prompt. Thousands may wait, so each copies the tokens and keys only to add one."""
        return replace(self, tables=[], _shared=True)

    def append(self, token: int) -> None:
        if self._shared:
            self.tokens, self._keys, self._shared = self.tokens[:], self._keys[:], False
        self.tokens.append(token)

    def keys(self, page_size: int) -> list[bytes]:
        """One for each full page of the tokens."""
        keys = self._keys
        for start in range(len(keys) * page_size, len(self.tokens) - page_size + 1, page_size):
            parent = keys[-1] if keys else self._root()
            tokens = self.tokens[start : start + page_size].tobytes()
            keys.append(sha256(parent + tokens + self.extra_keys(len(keys))).digest())
        return keys

    def _root(self) -> bytes:
        adapter = b"adapter:" + self.adapter.digest if self.adapter else b""
        return sha256(adapter + b"long " * self.is_long + b"salt:" + self.salt).digest()
