"""The steps that start-up and `spillgate plan` both take: what follows from the config, and where the memory goes."""

import hashlib
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from spillgate.engine import sizing
from spillgate.engine.backends import model_shapes
from spillgate.engine.config import EngineConfig
from spillgate.engine.devices.base import Device
from spillgate.engine.errors import StartupError
from spillgate.engine.hisparse import HiSparse
from spillgate.engine.kv.bounded import BoundedGroup
from spillgate.engine.kv.division import Division, SlabDivision
from spillgate.engine.kv.group import Group
from spillgate.engine.kv.layout import PageLayout, StateLayout
from spillgate.engine.kv.mover import Pieces
from spillgate.engine.kv.pool import PagePool
from spillgate.engine.kv.replay import ReplayedGroup
from spillgate.engine.kv.state import StateGroup
from spillgate.engine.kv.window import WindowGroup
from spillgate.engine.loading import expects_quantized, fetch_description
from spillgate.engine.models.drafters.base import Drafter
from spillgate.engine.models.model import Model
from spillgate.engine.models.sharding import sharded
from spillgate.engine.models.shares import WHOLE, Shard
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.runner.inputs import Capacity
from spillgate.engine.runner.workspace import Workspace
from spillgate.engine.speculation.setup import SpeculationSetup
from spillgate.engine.target import describe_target
from spillgate.kernels.checks import Shapes
from spillgate.kernels.formats import KVFormat
from spillgate.kernels.interface import Kernels

_AHEAD_SHARE = 1 / 8  # of the pool: the most that a prompt holds beyond a window, for its next steps


class Blueprint:
    """All that is settled, or refused, before any weights are downloaded."""

    def __init__(self, config: EngineConfig, device: Device, shard: Shard = WHOLE) -> None:
        self.config, self.device, self.shard = config, device, shard
        self.folder = folder = fetch_description(config)
        self.spec = spec = sharded(describe_target(folder, config), shard)
        self.speculation = SpeculationSetup(config, device, folder, spec)
        self.context = sizing.wanted_context(config, spec)
        self.limits = sizing.choose_limits(config, device.tuning, self.speculation.longest)
        self.hisparse = None
        if config.hisparse_config is not None:
            self.hisparse = HiSparse(config, spec, self.speculation.longest, self.limits.tokens)
        self.dtype = sizing.choose_dtype(config, spec, device.tuning)
        self.quantized = expects_quantized(folder, config)
        if config.swa_bounded_replay and (fault := _unfit_for_replay(spec)):
            raise StartupError(
                f"--swa-bounded-replay needs full attention and sliding windows, and {spec.architecture} has {fault}"
            )

    def shapes(self) -> Shapes:
        """Those that a back end is chosen and checked for."""
        config, spec = self.config, self.spec
        shapes = model_shapes(spec, self.dtype, config.block_size, config.kv_cache_dtype)
        if config.swa_bounded_replay:
            shapes = replace(shapes, attentions=tuple(replace(kind, bounded=True) for kind in spec.attention_kinds))
        return replace(shapes, weight_bits=(16, 8, 4)) if self.quantized else shapes

    def describe(self) -> dict[str, object]:
        """What ranks must have in common besides their settings, or they would take different steps."""
        description = hashlib.sha256((self.folder / "config.json").read_bytes()).hexdigest()[:12]
        return {"the hash of config.json": description, "the dtype": self.dtype, "the largest step": self.limits}


class Budget:
    """The memory that a model needs besides its weights, with one KV format."""

    def __init__(
        self,
        blueprint: Blueprint,
        model: Model,
        kernels: Kernels,
        drafting: tuple[Drafter, Kernels] | None,
        layouts: list[PageLayout],
        format: KVFormat,
        host_memory: int,
    ) -> None:
        """`layouts` are the model's own, and `host_memory` is what is available now."""
        config, limits, hisparse = blueprint.config, blueprint.limits, blueprint.hisparse
        self._blueprint, self._drafter = blueprint, drafting[0] if drafting else None
        self._own, self.layouts = layouts, list(layouts)
        if self._drafter:  # it keeps all its pages, even if it has a window
            self.layouts.append(self._drafter.cache_group(PageLayout(0, 0, config.block_size, 0, model.dtype, format)))
        self._page_bytes = [layout.nbytes for layout in self.layouts]
        self._bounded = not all(layout.grows for layout in layouts)
        self.growing_bytes = sum(self._page_bytes) - sum(layout.nbytes for layout in layouts if not layout.grows)

        least = blueprint.shard.least  # all ranks must come to the same sizes
        self.pieces = [Pieces.of(layout, blueprint.shard) for layout in self.layouts]
        if config.has_tiers_below_host and not least(all(each.whole for each in self.pieces)):
            raise StartupError(
                "--kv-disk-dir, --kv-store-url and --kv-transfer-config need whole pages on one machine, and this "
                "model's KV heads are cut between the ranks of several"
            )
        self.host_page_bytes = [each.parts * size for each, size in zip(self.pieces, self._page_bytes, strict=True)]
        page_bytes = sum(self.host_page_bytes)
        self._host_bytes = least(sizing.host_bytes(config, blueprint.device.tuning, host_memory, page_bytes))
        self._host_pages = self._host_bytes // page_bytes
        bound = least(sizing.buffered_context(config, blueprint.device, blueprint.context, self.growing_bytes))
        capacity = Capacity(
            *(limits.tokens, limits.sequences, limits.samples, bound, config.block_size, len(self.layouts)),
            replays=config.swa_bounded_replay,
        )
        if hisparse:
            hisparse.check_host(blueprint.context, page_bytes, self._host_bytes)
            capacity = replace(capacity, context=blueprint.context, hot_rows=hisparse.hot_rows)
        self.workspace = Workspace(model, kernels, drafting, self.layouts, capacity)
        self.largest = largest = self.workspace.trace()
        self.memory = {"buffers": largest.buffers, "arena": largest.arena}
        self.loose_bytes = model.loose_bytes * limits.tokens + largest.loose
        self.memory |= {"activations": self.loose_bytes} if self.loose_bytes else {}

    def divide_host(self) -> Division | None:
        return self._divide(self.host_page_bytes, self._host_pages) if self._host_pages else None

    def count_pages(self, allowed: int, available: int, set_aside: int) -> int:
        """The device's KV memory, as so many pages of every group."""
        config, device = self._blueprint.config, self._blueprint.device
        pages = sizing.share_out(config, device, sum(self._page_bytes), self._host_bytes, allowed, available, set_aside)
        return self._blueprint.shard.least(pages)

    def divide_device(self, pages: int) -> Division:
        blueprint = self._blueprint
        if hisparse := blueprint.hisparse:
            on_host = self._host_pages * sum(self._page_bytes)
            return Division(self._page_bytes, hisparse.split(pages, self.layouts, blueprint.context, on_host))
        return self._divide(self._page_bytes, pages, at_least=bool(blueprint.config.num_gpu_blocks_override))

    def groups(self, division: Division) -> list[Group]:
        groups = [self._group(*each, division) for each in zip(self._own, division.pools, strict=False)]
        if drafter := self._drafter:
            page_size = self._blueprint.config.block_size
            groups.append(Group(division.pools[-1], self._page_bytes[-1], page_size, lags=not drafter.follows_target))
        return groups

    def longest_context(self, division: Division, groups: list[Group]) -> int:
        """That the device's pools hold."""
        if self._blueprint.hisparse:
            return groups[-1].pool.size * groups[-1].page_size
        wanted = groups[0].pages_for(self._blueprint.context)
        pages = most(wanted, lambda n: division.holds([group.pages_to_prefill(n) for group in groups]))
        if not pages:
            raise StartupError(
                f"a KV pool of {sizing.size(division.nbytes)} has no room for one sequence; enlarge it with "
                "--gpu-memory-utilization or --kv-cache-memory-bytes"
            )
        return pages * groups[0].page_size

    def _divide(self, page_bytes: list[int], pages: int, at_least: bool = False) -> Division:
        if self._bounded:
            return SlabDivision(page_bytes, pages, at_least)
        return Division(page_bytes, [pages] * len(self.layouts))

    def _group(self, layout: PageLayout, pool: PagePool, division: Division) -> Group:
        sizes = pool, layout.nbytes, layout.page_size
        if layout.grows:
            return Group(*sizes)
        if isinstance(layout, StateLayout):
            return StateGroup(*sizes)
        two_steps = 2 * -(-self._blueprint.limits.tokens // layout.page_size) + 1
        affordable = int(_AHEAD_SHARE * division.nbytes) // sum(each.nbytes for each in self._own if each.window)
        ahead = max(2, min(two_steps, affordable))
        if self._blueprint.config.swa_bounded_replay:  # all windows are rebuilt from the same token on
            return ReplayedGroup(*sizes, max(each.window for each in self._own), ahead)
        return WindowGroup(*sizes, layout.window, ahead)


def _unfit_for_replay(spec: ModelSpec) -> str | None:
    if spec.recurrence:
        return "recurrent layers"
    if not spec.window:
        return "no sliding window"
    return "no full attention" if all(group.window for group in spec.attention_groups) else None


def bounded_bytes(groups: list[Group], context: int) -> int:
    """What a decoding sequence holds of windows and recurrent states."""
    bounded = [group for group in groups if isinstance(group, BoundedGroup)]
    return sum(group.pages_to_decode(group.pages_for(context)) * group.page_bytes for group in bounded)


def most(limit: int, fits: Callable[[int], bool]) -> int:
    """The greatest count up to `limit` that fits, or 0."""
    return bisect_left(range(1, limit + 1), True, key=lambda count: not fits(count))
