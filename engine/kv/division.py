"""How a tier's block of memory is divided between the cache groups."""

from collections.abc import Sequence

from torch import Tensor

from spillgate.engine.kv.pool import PagePool
from spillgate.engine.kv.slabs import Slabs, choose_slab_bytes, pages_in


class Division:
    """Into fixed parts, for groups whose needs keep step."""

    slabs: Slabs | None = None

    def __init__(self, page_bytes: list[int], pages: list[int]) -> None:
        self.page_bytes = page_bytes
        self.pools: Sequence[PagePool] = [PagePool(count) for count in pages]
        self._parts = [count * each for count, each in zip(pages, page_bytes, strict=True)]
        self.nbytes = sum(self._parts)

    def holds(self, pages: list[int]) -> bool:
        return all(count <= pool.size for count, pool in zip(pages, self.pools, strict=True))

    def views(self, memory: Tensor) -> list[Tensor]:
        """Each group's pages in the block, as rows of bytes."""
        return [part.view(-1, each) for part, each in zip(memory.split(self._parts), self.page_bytes, strict=True)]


class SlabDivision(Division):
    slabs: Slabs

    def __init__(self, page_bytes: list[int], pages: int, at_least: bool = False) -> None:
        """Of the memory of so many `pages` of every group, or else of enough to be sure of `holds` for them."""
        self.page_bytes, nbytes = page_bytes, pages * sum(page_bytes)
        size = choose_slab_bytes(nbytes, page_bytes)
        self._per_slab = [pages_in(size, each) for each in page_bytes]
        count = self._slabs_for([pages] * len(page_bytes)) if at_least else max(1, nbytes // size)
        self.slabs = Slabs(count, size, page_bytes)
        self.pools, self.nbytes = self.slabs.pools, count * size

    def holds(self, pages: list[int]) -> bool:
        return self._slabs_for(pages) <= self.slabs.count

    def views(self, memory: Tensor) -> list[Tensor]:
        return [memory[: len(memory) // each * each].view(-1, each) for each in self.page_bytes]

    def _slabs_for(self, pages: list[int]) -> int:
        """A run of pages may begin anywhere in a slab, as a window does."""
        return sum((n + 2 * each - 2) // each for n, each in zip(pages, self._per_slab, strict=True) if n)
