"""`spillgate plan`: how many contexts a machine would hold, as a table or JSON."""

import dataclasses
import json
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table

from spillgate.engine.config import setting
from spillgate.engine.devices import machine
from spillgate.engine.errors import StartupError, format_bytes
from spillgate.engine.startup.capacity import CapacityPlan, Planner, meta_device
from spillgate.server.cli import flags
from spillgate.server.cli.vllm_flags import VLLM_FLAGS
from spillgate.server.config import ServerConfig


@dataclass(frozen=True, kw_only=True)
class PlanConfig(ServerConfig):
    """Work out from config.json how much KV a machine would hold. It takes `spillgate serve`'s flags and files."""

    device_memory: int | None = setting(
        None, "the GPU's memory, or with --device cpu the memory available (default: this machine's)", unit="bytes"
    )
    host_memory: int | None = setting(None, "the memory available beside a GPU (default: this machine's)", unit="bytes")
    context: int | None = setting(None, "the length of the contexts to count (default: the longest)", unit="tokens")
    json: bool = setting(False, "print JSON instead of a table")

    def __post_init__(self) -> None:
        if self.kv_disk_size and not self.kv_disk_dir:
            object.__setattr__(self, "kv_disk_dir", "unused")  # a plan needs only the size
        super().__post_init__()
        for name in "device_memory", "host_memory", "context":
            self._require(name, getattr(self, name) is None or 0 < getattr(self, name) < 2**60, "positive")
        for flag, nbytes in ("--device-memory", self.device_memory), ("--host-memory", self.host_memory):
            if nbytes and nbytes < 2**20:
                raise StartupError(f"{flag} {nbytes} is in bytes; give a unit, as in 24GiB")


def main(argv: list[str]) -> int:
    config = flags.parse(PlanConfig, argv, command="plan", foreign=VLLM_FLAGS)
    device = meta_device(config.device, config.device_memory, config.tensor_parallel_size)
    plan = Planner(config, device, config.host_memory or machine.available_memory()).plan(config.context)
    if config.json:
        print(json.dumps(dataclasses.asdict(plan), indent=2))
    else:
        _print(config, plan)
    return int(all(each.refusal for each in plan.formats))


def _print(config: PlanConfig, plan: CapacityPlan) -> None:
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="bold")
    facts.add_column(overflow="fold")
    facts.add_row("Model", f"{config.model} ({plan.architecture}, {plan.dtype})")
    facts.add_row("Device", f"{plan.device} with {format_bytes(plan.device_memory)}")
    if (ranks := config.tensor_parallel_size) > 1:
        facts.add_row("Ranks", f"{ranks}; memory and bytes a token are given for one")
    facts.add_row("Step", f"up to {plan.max_num_seqs:,} choices and {plan.max_num_batched_tokens:,} tokens")
    memory = max((each.memory for each in plan.formats), key=len) or {"weights": plan.weights}
    facts.add_row("Memory", "\n".join(f"{format_bytes(nbytes):>11}  {part}" for part, nbytes in memory.items()))

    tiers = list(dict.fromkeys(tier for each in plan.formats for tier in each.tiers))
    table = Table("KV format", box=None, pad_edge=False)
    fixed = ["Window or state"] * any(each.bytes_per_context for each in plan.formats)
    for heading in "A token", *fixed, "Longest context", *(tier.capitalize() for tier in tiers):
        table.add_column(heading, justify="right")
    refusals: dict[str, list[str]] = {}
    for each in plan.formats:
        cells = [f"{each.bytes_per_token / 1024:,.1f} KiB" if each.bytes_per_token else ""]
        cells += [format_bytes(each.bytes_per_context) if each.bytes_per_context else "" for _ in fixed]
        cells.append("would not start" if each.refusal else f"{each.max_model_len:,}")
        cells += [f"{each.tiers[tier].contexts:,}" if tier in each.tiers else "" for tier in tiers]
        table.add_row(each.kv_cache_dtype, *cells)
        if each.refusal:
            refusals.setdefault(each.refusal, []).append(each.kv_cache_dtype)

    console = Console(markup=False, highlight=False, emoji=False)
    console.print(facts)
    console.print(f"\nContexts of {plan.context:,} tokens that each tier holds:\n")
    console.print(table)
    for refusal, names in refusals.items():
        console.print(f"\n{', '.join(names)}: {refusal}")
