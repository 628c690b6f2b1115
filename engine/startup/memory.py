"""Where the memory goes besides the weights: buffers, the arena, and each cache group's share of each tier."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from spillgate.engine.errors import StartupError, format_bytes
from spillgate.engine.kv.groups.bounded import BoundedGroup
from spillgate.engine.kv.groups.full import AnyGroup, Group
from spillgate.engine.kv.groups.recurrent import StateGroup
from spillgate.engine.kv.groups.tail_only import TailOnlyGroup
from spillgate.engine.kv.groups.window import RecomputedWindowGroup, WindowGroup
from spillgate.engine.kv.pool import PagePool
from spillgate.engine.kv.slabs import Slabs, choose_slab_bytes, pages_in
from spillgate.engine.models.cache_layout import PageLayout, StateLayout, group_of
from spillgate.engine.models.drafters.base import Drafter
from spillgate.engine.models.model import Model
from spillgate.engine.models.parts import Role
from spillgate.engine.parallel.host import pieces_of
from spillgate.engine.runner.inputs import Capacity
from spillgate.engine.runner.workspace import Workspace
from spillgate.engine.startup import sizing
from spillgate.engine.startup.resolve import ResolvedConfig
from spillgate.kernels.adapters import usable_bytes
from spillgate.kernels.formats import KVFormat
from spillgate.kernels.interface import Kernels

_AHEAD_SHARE = 1 / 8  # of the pool: the most that a prompt holds beyond a window, for its next steps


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
        count = self.slabs_for([pages] * len(page_bytes)) if at_least else max(1, nbytes // size)
        self.slabs = Slabs(count, size, page_bytes)
        self.pools, self.nbytes = self.slabs.pools, count * size

    def holds(self, pages: list[int]) -> bool:
        return self.slabs_for(pages) <= self.slabs.count

    def views(self, memory: Tensor) -> list[Tensor]:
        return [memory[: len(memory) // each * each].view(-1, each) for each in self.page_bytes]

    def slabs_for(self, pages: list[int]) -> int:
        """A run of pages may begin anywhere in a slab, as a window does."""
        return sum((n + 2 * each - 2) // each for n, each in zip(pages, self._per_slab, strict=True) if n)


class RowsApart(Division):
    """HiSparse's rows, the first group, have a pool whose room they can count on. The others share slabs."""

    def __init__(self, page_bytes: list[int], rows: int, shared_bytes: int) -> None:
        first, *others = self.page_bytes = page_bytes
        self._rows, self._rest = Division([first], [rows]), SlabDivision(others, max(1, shared_bytes // sum(others)))
        self.pools, self.slabs = [*self._rows.pools, *self._rest.pools], self._rest.slabs
        self.nbytes = self._rows.nbytes + self._rest.nbytes

    def holds(self, pages: list[int]) -> bool:
        return self._rows.holds(pages[:1]) and self._rest.holds(pages[1:])

    def views(self, memory: Tensor) -> list[Tensor]:
        return self._rows.views(memory[self._rest.nbytes :]) + self._rest.views(memory[: self._rest.nbytes])


class MemoryPlan:
    """The memory that a model needs besides its weights, with one KV format."""

    def __init__(
        self,
        resolved: ResolvedConfig,
        model: Model,
        kernels: Kernels,
        drafting: tuple[Drafter, Kernels] | None,
        layouts: list[PageLayout],
        format: KVFormat,
        host_memory: int,
    ) -> None:
        """`layouts` are the model's own, and `host_memory` is what is available now."""
        config, limits, hisparse = resolved.config, resolved.limits, resolved.hisparse
        self._resolved, self._drafter = resolved, drafting[0] if drafting else None
        self.layouts = list(layouts)
        if self._drafter:
            self.layouts.append(self._drafter.cache_group(PageLayout(0, 0, config.page_size, 0, model.dtype, format)))
        # The groups that are kept as their layouts say. Most drafters keep all their pages, even if they have a window.
        self._own = layouts = self.layouts if self._drafter and self._drafter.keeps_window_only else layouts
        self.main = group_of(self.layouts, Role.ATTENTION)  # whose pages the settings and the summary speak of
        self.page_bytes = [layout.nbytes for layout in self.layouts]
        self._bounded = not all(layout.grows for layout in layouts)
        self.growing_bytes = sum(self.page_bytes) - sum(layout.nbytes for layout in layouts if not layout.grows)

        least = resolved.mesh.engine.least  # all ranks must come to the same sizes
        self.pieces = [pieces_of(layout, resolved.mesh, config.has_tiers_below_host) for layout in self.layouts]
        self.host_page_bytes = [each.parts * size for each, size in zip(self.pieces, self.page_bytes, strict=True)]
        self._tail_depth = self._find_tail_depth()
        self._kept = self._kept_beside_rows() if hisparse and self._bounded else 0
        page_bytes = self._sum(self.host_page_bytes)
        self._host_bytes = least(sizing.host_bytes(config, resolved.device.tuning, host_memory, page_bytes))
        self._host_pages = self._host_bytes // page_bytes
        bound = least(sizing.buffered_context(config, resolved.device, resolved.context, self.growing_bytes))
        capacity = Capacity(
            *(limits.tokens, limits.sequences, limits.samples, bound, config.page_size, len(self.layouts)),
            recomputes=config.swa_bounded_replay,
            skips=self._tail_depth is not None,
            has_axes=bool(model.spec.rope_axes),
            adapter_rank=config.max_lora_rank if resolved.adapters else 0,
        )
        if resolved.adapters and not usable_bytes(size := self.page_bytes[self.main], model.dtype):
            raise StartupError(f"a KV page of {size} bytes is too small to hold adapters; raise --block-size")
        if hisparse:
            hisparse.check_host(resolved.context, page_bytes, self._host_bytes)
            capacity = replace(
                capacity, context=resolved.context, hot_rows=hisparse.hot_rows, hot_pages=hisparse.hot_pages
            )
        self.workspace = Workspace(model, kernels, drafting, self.layouts, capacity)
        self.largest = largest = self.workspace.trace()
        self.memory = {"buffers": largest.buffers, "arena": largest.arena}
        self.loose_bytes = model.loose_bytes * limits.tokens + largest.loose
        has_slack = resolved.device.torch_device.type == "cpu" and config.gpu_memory_utilization is None
        if resolved.tower and not has_slack:  # a CPU's default share leaves half of the memory free
            self.loose_bytes += resolved.tower.loose_bytes
        self.memory |= {"activations": self.loose_bytes} if self.loose_bytes else {}

    def divide_host(self) -> Division | None:
        if self._kept:
            return RowsApart(self.host_page_bytes, self._host_pages, self._host_pages * self._kept)
        return self._divide(self.host_page_bytes, self._host_pages) if self._host_pages else None

    def count_pages(self, allowed: int, available: int, set_aside: int) -> int:
        """The device's KV memory, as so many pages of every group."""
        config, device, page_bytes = self._resolved.config, self._resolved.device, self._sum(self.page_bytes)
        pages = sizing.share_out(config, device, page_bytes, self._host_bytes, allowed, available, set_aside)
        return self._resolved.mesh.engine.least(pages)

    def divide_device(self, pages: int) -> Division:
        resolved = self._resolved
        if hisparse := resolved.hisparse:
            paged, *others = self.page_bytes
            rows, kept = hisparse.split(pages, paged, self._kept or sum(others), resolved.context, self._host_pages)
            if self._kept:
                return RowsApart(self.page_bytes, rows, kept * self._kept)
            return Division(self.page_bytes, [rows, *[kept] * len(others)])
        return self._divide(self.page_bytes, pages, at_least=bool(resolved.config.num_gpu_blocks_override))

    def groups(self, division: Division) -> list[AnyGroup]:
        groups = [self._group(*each, division) for each in zip(self._own, division.pools, strict=False)]
        if (drafter := self._drafter) and not drafter.keeps_window_only:
            at, page_size = group_of(self.layouts, Role.DRAFT), self._resolved.config.page_size
            groups.append(
                Group(division.pools[at], self.page_bytes[at], page_size, is_draft_model=not drafter.follows_target)
            )
        return groups

    def longest_context(self, division: Division, groups: list[AnyGroup]) -> int:
        """That the device's pools hold."""
        wanted = groups[self.main].pages_for(self._resolved.context)
        pages = most(wanted, partial(self._holds_prompt, division, groups))
        if not pages:
            raise StartupError(
                f"a KV pool of {format_bytes(division.nbytes)} has no room for one sequence; enlarge it with "
                "--gpu-memory-utilization or --kv-cache-memory-bytes"
            )
        return pages * groups[self.main].page_size

    def _holds_prompt(self, division: Division, groups: list[AnyGroup], pages: int) -> bool:
        counts = [group.pages_to_prefill(pages) for group in groups]
        return division.holds([0, *counts[1:]] if self._resolved.hisparse else counts)

    def _kept_beside_rows(self) -> int:
        """The bytes of slabs that the longest prompt needs for each of its pages, its windows and states included."""
        pages = -(-self._resolved.context // self.layouts[0].page_size)

        def falls_short(kept: int) -> bool:
            division = RowsApart(self.page_bytes, 0, kept * pages)
            return not self._holds_prompt(division, self.groups(division), pages)

        return most(2**40, falls_short) + 1

    def _sum(self, page_bytes: list[int]) -> int:
        """What memory is counted out in: a page of every group, or one of HiSparse's rows and what stays beside it."""
        return page_bytes[0] + self._kept if self._kept else sum(page_bytes)

    def _divide(self, page_bytes: list[int], pages: int, at_least: bool = False) -> Division:
        if self._bounded:
            return SlabDivision(page_bytes, pages, at_least)
        return Division(page_bytes, [pages] * len(self.layouts))

    def _group(self, layout: PageLayout, pool: PagePool, division: Division) -> AnyGroup:
        sizes = pool, layout.nbytes, layout.page_size
        if layout.grows:
            return Group(*sizes)
        if isinstance(layout, StateLayout):
            return StateGroup(*sizes)
        two_steps = 2 * -(-self._resolved.limits.tokens // layout.page_size) + 1
        shared = division.slabs.count * division.slabs.size if division.slabs else 0
        affordable = int(_AHEAD_SHARE * shared) // sum(each.nbytes for each in self._own if each.window)
        block = tower.processor.rules.longest_block if (tower := self._resolved.tower) else 0  # is never cut
        ahead = max(2 - block // -layout.page_size, min(two_steps, affordable))
        if self._resolved.config.swa_bounded_replay:  # all windows are rebuilt from the same token on
            return RecomputedWindowGroup(*sizes, max(each.window for each in self._own), ahead)
        if self._tail_depth is not None:
            widest = max(each.window for each in self.layouts)
            return TailOnlyGroup(*sizes, layout.window, ahead, self._tail_depth, widest)
        return WindowGroup(*sizes, layout.window, ahead)

    def _find_tail_depth(self) -> int | None:
        """As `TailOnlyGroup` has it, unless all rows are needed, as by a drafter that keeps something of each."""
        spec, drafter = self._resolved.spec, self._drafter
        if not (spec.compression and self._resolved.config.kv_sharing_fast_prefill):
            return None
        if spec.compression.tail_from is None or (drafter and drafter.follows_target and not drafter.keeps_window_only):
            return None
        return (spec.compression.window - 1) * (spec.layers - 1 - spec.compression.tail_from)


def bounded_bytes(groups: list[AnyGroup], context: int) -> int:
    """What a decoding sequence holds of windows and recurrent states."""
    bounded = [group for group in groups if isinstance(group, BoundedGroup)]
    return sum(group.pages_to_decode(group.pages_for(context)) * group.page_bytes for group in bounded)


def most(limit: int, fits: Callable[[int], bool]) -> int:
    """The greatest count up to `limit` that fits, or 0."""
    return bisect_left(range(1, limit + 1), True, key=lambda count: not fits(count))
