"""Simulated memory that all cache groups number their pages through."""

from collections import UserDict

from spillgate.engine.startup.memory import SlabDivision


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


def slabs_and_memory(page_bytes, pages):
    division, views = SlabDivision(page_bytes, pages, at_least=True), []
    views += [SlabMemory(each, division.nbytes, views) for each in page_bytes]
    return division, views
