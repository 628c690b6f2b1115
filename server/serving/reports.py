"""What the server tells its operator: the start-up summary, and a line every few seconds while it is busy."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table

from spillgate.engine.api import EngineStats
from spillgate.server.serving.service import Service

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 5


def print_summary(services: Sequence[Service], address: str | tuple[str, int]) -> None:
    """`address` is the listening socket's."""
    config = services[0].config
    host = f"[{config.host}]" if ":" in config.host else config.host
    api = f"{config.path_prefix}/v1"
    where = f"http://localhost{api} on the socket {address}" if config.uds else f"http://{host}:{address[1]}{api}"
    guard = " (API key required)" if config.accepted_keys else "" if config.is_loopback else " (no API key)"
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    for service in services:
        console.print(_summarize(service), *"\n" * (len(services) > 1))
    if any(service.info.task == "generate" and service.template for service in services) and not config.uds:
        console.print(f"Chat in a browser at {where.removesuffix('v1')}", soft_wrap=True)
    console.print(f"Ready at {where}{guard}", style="bold green", soft_wrap=True)


def _summarize(service: Service) -> Table:
    config, info, tiers = service.config, service.info, service.engine.stats.tiers
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    modules = " on transformers' modules" * (info.model_impl == "transformers")
    table.add_row("Model", f"{config.model} ({info.architecture}{modules}, {info.dtype})")
    if info.task != "generate":
        table.add_row("Pooling", service.inputs.recipe.describe())
    if info.quantization:
        table.add_row("Weights", info.quantization)
    if info.experts:
        table.add_row("Experts", info.experts)
    table.add_row("Back end", f"{info.backend} on {info.device}")
    if (ranks := config.layout.size) > 1:
        table.add_row("Ranks", f"{ranks} ({config.layout}); the device and its memory are given for one")
    if info.failed_backends:
        table.add_row("Passed over", f"{', '.join(info.failed_backends)} (failed the start-up check)", style="red")
    table.add_row("Replay", f"{info.graphs} recordings, made in {info.capture_seconds:.1f} s" if info.graphs else "off")
    table.add_row("Context", f"{info.max_model_len:,} tokens")
    table.add_row("Step", f"up to {info.max_num_seqs:,} choices and {info.max_num_batched_tokens:,} tokens")
    stored = info.dtype if info.kv_cache_dtype == "auto" else info.kv_cache_dtype
    if pool := info.num_blocks * info.block_size:
        table.add_row("KV pool", f"{pool:,} tokens as {stored}, in pages of {info.block_size}")
    if info.bytes_per_context:
        table.add_row("", f"windows and states take {info.bytes_per_context / 2**20:,.1f} MiB of it for each choice")
    for name, tier in tiers.items():
        if name == "peer":
            table.add_row("KV transfer", f"serves pages on port {info.transfer_port}")
        elif name == "store":
            table.add_row("KV store", "shared" if tier.up else "shared, but it does not answer")
        elif name != "device":
            found = f", {tier.used_bytes / 2**30:,.2f} in use" if tier.used_bytes else ""
            table.add_row(f"KV on {name}", f"{tier.capacity_bytes / 2**30:,.2f} GiB{found}")
    if info.selected_tokens:
        hot = f"; hot buffers of {info.hot_rows:,} rows" if info.hot_rows else ""
        table.add_row("Sparse", f"attends to {info.selected_tokens:,} tokens{hot}")
    if info.takes_adapters:
        table.add_row("Adapters", f"{len(info.adapters):,} by name, in the KV pool as they are used")
    if info.speculation:
        table.add_row("Drafts", info.speculation)
    if mark := service.watermark:
        table.add_row("Watermark", mark.algorithm + ", enforced" * mark.enforce)
    if service.template and info.task == "generate":
        syntax = service.prompters[service.template.for_tools].syntax
        if syntax.calls:
            table.add_row("Tools", " ".join(syntax.calls.write([("f", {"a": 1})]).split()))
        if syntax.thinking:
            table.add_row("Reasoning", " ... ".join(syntax.thinking))
    if not info.no_images:
        table.add_row("Images", f"up to {config.images_per_prompt} in a request")
    if info.sampling_defaults:
        table.add_row("Defaults", ", ".join(f"{name} {value}" for name, value in info.sampling_defaults.items()))
    table.add_row("Memory", "\n".join(f"{size / 2**20:9,.1f} MiB  {part}" for part, size in info.memory.items()))
    return table


@dataclass(frozen=True)
class Reading:
    at: float
    generated: int
    stats: EngineStats


async def log_activity(service: Service, is_alone: bool = True) -> None:
    """A line for each engine that is at work."""

    def read() -> list[Reading]:
        return [Reading(time.monotonic(), each.generated, each.stats()) for each in service.engine_metrics]

    model, readings = "" if is_alone else f"{service.names[0]}: ", read()
    while True:
        await asyncio.sleep(INTERVAL_SECONDS)
        earlier, readings = readings, read()
        for number, (before, now) in enumerate(zip(earlier, readings, strict=True)):
            is_at_work = now.stats.running or now.stats.waiting or now.stats.step_tokens > before.stats.step_tokens
            if is_at_work and now.stats.restarts == before.stats.restarts:
                logger.info("%s%s", f"Engine {number}: " if service.members else model, describe(before, now))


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
