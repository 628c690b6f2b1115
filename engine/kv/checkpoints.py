"""Where a prefix can be resumed in groups that keep only checkpoints, and where a new sequence should leave them."""

from collections.abc import Callable

from spillgate.engine.kv.bounded import BoundedGroup
from spillgate.engine.kv.lease import Lease
from spillgate.engine.kv.tiers import Tiers

_REMEMBERED = 2**16  # keys, and up to as many again


class Checkpoints:
    def __init__(self, groups: dict[int, BoundedGroup], tiers: Tiers) -> None:
        """`groups` are by their numbers among all groups."""
        self.groups, self._tiers = groups, tiers
        # The keys of recent prompts. They show a branch in a prefix whose pages are gone, or that no group keeps.
        self._seen: set[bytes] = set()
        self._seen_before: set[bytes] = set()

    def on_device(self, keys: list[bytes]) -> int:
        """How many of `keys` lead up to the last checkpoint that is whole on the device."""
        return self._last(keys, lambda index, key: False)

    def anywhere(self, keys: list[bytes], on_device: int) -> int:
        """The same in any tier, if loading it is quicker than computing on from `on_device`."""
        count = self._last(keys, self._tiers.holds)
        for index, group in self.groups.items():
            if absent := [keys[at] for at in group.needs(count) if group.pool.find(keys[at]) is None]:
                worth = self.worth(index, count - on_device, len(absent))
                if self._tiers.worth_loading(index, absent, worth) < len(absent):
                    return on_device
        return count

    def worth(self, index: int, gained: int, loaded: int) -> int:
        """The tokens that each of a checkpoint's `loaded` pages saves, if it lengthens a hit by `gained` pages."""
        return -(-gained * self.groups[index].page_size // loaded)

    def arrived(self, lease: Lease, cached: int, sources: list[list[str]]) -> bool:
        """A hit that falls short of its checkpoint by one page, in any group, is no hit."""
        return all(
            cached == lease.resumed and len(sources[index]) == len(group.absent(lease.holdings[index], cached))
            for index, group in self.groups.items()
        )

    def branch(self, keys: list[bytes], stored: int) -> int:
        """Where a prompt parts from all before it. `stored` of its keys are known to the cache."""
        lengths = range(len(keys), stored, -1)
        return next((n for n in lengths if keys[n - 1] in self._seen or keys[n - 1] in self._seen_before), stored)

    def share(self, provider: Lease, count: int) -> None:
        """Have a running prompt leave a checkpoint for one that waits for its first `count` pages."""
        for index, group in self.groups.items():
            group.mark(provider.holdings[index], count)

    def remember(self, keys: list[bytes]) -> None:
        if len(self._seen) > _REMEMBERED:
            self._seen, self._seen_before = set(), self._seen
        self._seen.update(keys if self.groups else ())

    def forget(self) -> None:
        self._seen, self._seen_before = set(), set()

    def _last(self, keys: list[bytes], stored: Callable[[int, bytes], bool]) -> int:
        count = len(keys)
        while True:
            gaps = (
                at
                for index, group in self.groups.items()
                for at in group.needs(count)
                if group.pool.find(keys[at]) is None and not stored(index, keys[at])
            )
            if (gap := next(gaps, None)) is None:
                return count
            count = gap  # every checkpoint in between needs that page too
