"""Finished responses, kept in memory so that a later request can go on from one."""

import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from spillgate.server.api.errors import ApiError

_OVERHEAD_BYTES = 400  # of an entry's objects


class Stored(NamedTuple):
    """As JSON, whose size is known. Each holds its whole conversation, so none needs another."""

    items: bytes  # all that came before the response's output
    response: bytes

    @property
    def size(self) -> int:
        return len(self.items) + len(self.response) + _OVERHEAD_BYTES


class Store:
    """When it is full, the caller who holds the most loses the response that it used longest ago."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: defaultdict[Hashable, OrderedDict[str, Stored]] = defaultdict(OrderedDict)
        self._bytes: Counter[Hashable] = Counter()
        self._lock = threading.Lock()

    def put(self, caller: Hashable, name: str, stored: Stored) -> bool:
        """Returns whether it was kept."""
        with self._lock:
            if stored.size > self.capacity:
                return False
            self._entries[caller][name] = stored
            self._bytes[caller] += stored.size
            while self._bytes.total() > self.capacity:
                [(largest, _)] = self._bytes.most_common(1)
                self._bytes[largest] -= self._entries[largest].popitem(last=False)[1].size
            return name in self._entries[caller]

    def get(self, caller: Hashable, name: str, param: str) -> Stored:
        with self._lock:
            stored = self._find(caller, name, param)
            self._entries[caller].move_to_end(name)
            return stored

    def delete(self, caller: Hashable, name: str) -> None:
        with self._lock:
            self._bytes[caller] -= self._find(caller, name, "response_id").size
            del self._entries[caller][name]

    def _find(self, caller: Hashable, name: str, param: str) -> Stored:
        if stored := self._entries[caller].get(name):
            return stored
        message = f"The response `{name[:64]}`, which {param} names, is not stored here."
        code = "previous_response_not_found" if param == "previous_response_id" else None
        raise ApiError(400 if code else 404, message, param=param, code=code)
