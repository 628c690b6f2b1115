"""Simulated memory that all cache groups number their pages through."""

from collections import UserDict

from spillgate.engine.startup.memory import RowsApart, SlabDivision


class SlabMemory(UserDict):
    """One group's pages. Writing to one destroys those of other groups that it overlaps."""

    def __init__(self, page_bytes, nbytes, views):
        super().__init__()
        self.page_bytes, self._nbytes, self._views = page_bytes, nbytes, views

    def __setitem__(self, page, content):
        first, end = page * self.page_bytes, (page + 1) * self.page_bytes
        assert 0 <= first < end <= self._nbytes
        for view in self._views:
            for overlapped in range(first // view.page_bytes, -(-end // view.page_bytes)):
                view.data.pop(overlapped, None)
        self.data[page] = content


def slabs_and_memory(page_bytes, pages, rows=None):
    """With `rows`, the first group has so many pages apart."""
    if rows:
        shared, views = slabs_and_memory(page_bytes[1:], pages)
        division = RowsApart(page_bytes, rows, shared.nbytes)
        division.pools[1:], division.slabs = shared.pools, shared.slabs
        return division, [{}, *views]
    division, views = SlabDivision(page_bytes, pages, at_least=True), []
    views += [SlabMemory(each, division.nbytes, views) for each in page_bytes]
    return division, views
