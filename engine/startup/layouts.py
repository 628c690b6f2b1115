"""The plan of a whole layout, from those of its ranks."""

from collections.abc import Callable
from dataclasses import replace

from spillgate.engine.config import EngineConfig
from spillgate.engine.startup.capacity import CapacityPlan, FormatPlan, MetaDevice, Planner


def plan_ranks(
    config: EngineConfig, device: Callable[[], MetaDevice], host_memory: int, context: int | None, *formats: str
) -> CapacityPlan:
    """Of one engine. Its ranks differ only by their stage, and all have the pool of the stage with the least room."""
    layout = config.layout
    firsts = range(0, layout.engine_size, layout.engine_size // layout.pipeline)
    plans = [Planner(config, device(), host_memory, rank).plan(context, *formats) for rank in firsts]
    if len(plans) == 1:
        return plans[0]

    def joined(*stages: FormatPlan) -> FormatPlan:
        tightest = min(stages, key=lambda each: (not each.refusal, each.memory.get("kv_cache", 0)))
        pool = {name: size for name, size in tightest.memory.items() if name == "kv_cache"}
        memories = [{name: size for name, size in each.memory.items() if name != "kv_cache"} | pool for each in stages]
        return replace(tightest, stages=memories, sent_bytes=max(each.sent_bytes or 0 for each in stages))

    joined_formats = list(map(joined, *(plan.formats for plan in plans)))
    return replace(plans[0], weights=max(plan.weights for plan in plans), formats=joined_formats)
