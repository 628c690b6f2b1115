"""The log line that says what a busy server is doing."""

import asyncio
import logging
import time
from dataclasses import dataclass

from spillgate.engine.api import EngineStats
from spillgate.server.service import Service

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 5


@dataclass(frozen=True)
class Reading:
    at: float
    generated: int
    stats: EngineStats


async def log_activity(service: Service) -> None:
    def read() -> Reading:
        return Reading(time.monotonic(), service.metrics.generated, service.engine.stats)

    before = read()
    while True:
        await asyncio.sleep(INTERVAL_SECONDS)
        now = read()
        if now.stats.running or now.stats.waiting or now.stats.step_tokens > before.stats.step_tokens:
            logger.info("%s", describe(before, now))
        before = now


def describe(before: Reading, now: Reading) -> str:
    """Gauges as they are now, and rates and shares for the time between the two."""
    old, new, seconds = before.stats, now.stats, now.at - before.at
    generated, computed = now.generated - before.generated, new.step_tokens - old.step_tokens
    use = [f"device {new.kv_usage:.0%}"] + [
        f"{name} {tier.used_bytes / tier.capacity_bytes:.0%}" if tier.capacity_bytes else f"{name} off"
        for name, tier in new.tiers.items()
        if name != "device" and not tier.is_remote
    ]
    clauses = [
        f"{new.running} running, {new.waiting} waiting",
        f"{generated / seconds:,.1f} tokens/s out, {computed / seconds:,.1f} computed",
        f"KV {', '.join(use)}",
    ]
    if queries := new.prefix_query_tokens - old.prefix_query_tokens:
        clauses.append(f"cache hits {(new.prefix_hit_tokens - old.prefix_hit_tokens) / queries:.0%}")
    if drafted := new.speculation.draft_tokens - old.speculation.draft_tokens:
        accepted = new.speculation.accepted_tokens - old.speculation.accepted_tokens
        clauses.append(f"drafts accepted {accepted / drafted:.0%}")
    if preempted := new.preemptions - old.preemptions:
        clauses.append(f"{preempted} preempted")
    return " | ".join(clauses)
