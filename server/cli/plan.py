"""`spillgate plan`: how many contexts a machine would hold, as a table or JSON."""

import dataclasses
import json
import logging
import re
import sys
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from spillgate.engine.checkpoints import hub
from spillgate.engine.checkpoints.generation import load_generation_defaults
from spillgate.engine.config import setting
from spillgate.engine.devices import machine
from spillgate.engine.errors import StartupError, format_bytes
from spillgate.engine.parallel_layout import ParallelLayout
from spillgate.engine.startup.capacity import CapacityPlan, FormatPlan, meta_device, plan_encoder
from spillgate.engine.startup.expert_sizing import ExpertPlan
from spillgate.engine.startup.layouts import plan_ranks
from spillgate.server.cli import flags
from spillgate.server.cli.machines import MachinesConfig
from spillgate.server.cli.vllm_flags import VLLM_FLAGS


@dataclass(frozen=True, kw_only=True)
class PlanConfig(MachinesConfig):
    """Work out from config.json how much KV a machine would hold. It takes `spillgate serve`'s flags and files.

    Name several models, before the flags, to see which of them would start. Give --gpus to compare layouts.
    """

    device_memory: int | None = setting(
        None, "the GPU's memory, or with --device cpu the memory available (default: this machine's)", unit="bytes"
    )
    host_memory: int | None = setting(None, "the memory available beside a GPU (default: this machine's)", unit="bytes")
    context: int | None = setting(None, "the length of the contexts to count (default: the longest)", unit="tokens")
    gpus: int | None = setting(None, "list the layouts of so many GPUs that fit, keeping the sizes that flags give")
    json: bool = setting(False, "print JSON instead of a table")

    def __post_init__(self) -> None:
        if self.kv_disk_size and not self.kv_disk_dir:
            object.__setattr__(self, "kv_disk_dir", "unused")  # a plan needs only the size
        super().__post_init__()
        for name in "device_memory", "host_memory", "context":
            self._require(name, getattr(self, name) is None or 0 < getattr(self, name) < 2**60, "positive")
        self._require("gpus", self.gpus is None or 0 < self.gpus <= 1024, "from 1 to 1024")
        for flag, nbytes in ("--device-memory", self.device_memory), ("--host-memory", self.host_memory):
            if nbytes and nbytes < 2**20:
                raise StartupError(f"{flag} {nbytes} is in bytes; give a unit, as in 24GiB")


def main(argv: list[str]) -> int:
    parse = partial(flags.parse, PlanConfig, command="plan", foreign=VLLM_FLAGS)
    models = list(takewhile(lambda word: not word.startswith("-"), argv))
    if len(models) > 1:
        return _survey([parse([model, *argv[len(models) :]]) for model in models])
    config = parse(argv)
    if config.gpus:
        return _compare_layouts(config, config.gpus)
    plan = _plan(config)
    if config.json:
        print(json.dumps(dataclasses.asdict(plan), indent=2))
    else:
        _print(config, plan)
    return int(all(each.refusal for each in plan.formats))


def _plan(config: PlanConfig, *formats: str) -> CapacityPlan:
    device = partial(meta_device, config.device, config.device_memory, config.layout.size // config.machine[0])
    if (recipe := config.read_recipe()) and not recipe.is_causal:
        return plan_encoder(config, recipe, device())
    plan = plan_ranks(
        config.for_engine(0), device, config.host_memory or machine.available_memory(), config.context, *formats
    )
    _check_text_settings(config)
    return plan


def _check_text_settings(config: PlanConfig) -> None:
    """What else `serve` would refuse. A folder may hold config.json alone, so only a GGUF's tokenizer is looked at."""
    folder, overrides = hub.fetch(config.source, []), config.override_generation_config or {}
    load_generation_defaults(folder, config.tokenizer_source, 0, overrides, neutral=config.generation_config == "vllm")
    if hub.gguf_paths(config.tokenizer_source):
        hub.fetch(config.tokenizer_source, hub.TOKENIZER_FILES)


@dataclass(frozen=True)
class _Outcome:
    model: str
    layout: str
    refusal: str | None
    plan: CapacityPlan | None = None  # a model that only lacks room has both


def _try(config: PlanConfig, layout: ParallelLayout) -> _Outcome:
    """With the one KV format that the flags name."""
    try:
        plan = _plan(dataclasses.replace(config, **layout.settings()), config.kv_cache_dtype)
    except StartupError as error:
        return _Outcome(config.model, str(layout), str(error))
    return _Outcome(config.model, str(layout), plan.formats[0].refusal, plan)


def _try_all(cases: list[tuple[PlanConfig, ParallelLayout]]) -> list[_Outcome]:
    errors = Console(stderr=True)
    logging.disable(logging.INFO)
    try:
        each = track(cases, "Planning", console=errors, transient=True, disable=not errors.is_terminal)
        outcomes = [_try(*case) for case in each]
    finally:
        logging.disable(logging.NOTSET)
    if cases[0][0].json:
        print(json.dumps([dataclasses.asdict(outcome) for outcome in outcomes], indent=2))
    return outcomes


def _survey(configs: list[PlanConfig]) -> int:
    """Whether each of several models would start."""
    if configs[0].gpus:
        raise StartupError("--gpus compares the layouts of one model; name only one")
    outcomes = _try_all([(config, config.layout) for config in configs])
    if not configs[0].json:
        _print_survey(outcomes)
    return int(any(outcome.refusal for outcome in outcomes))


def _compare_layouts(config: PlanConfig, gpus: int) -> int:
    if (recipe := config.read_recipe()) and not recipe.is_causal:
        raise StartupError(f"{config.model} is an encoder, which is never cut: use -dp {gpus}")
    if not (layouts := list(config.layout.completions(gpus))):
        raise StartupError(f"no layout with {config.layout} has the {gpus} ranks that --gpus asks for")
    outcomes = _try_all([(config, layout) for layout in layouts])
    if not config.json:
        _print_layouts(list(zip(layouts, outcomes, strict=True)), gpus)
    return int(all(outcome.refusal for outcome in outcomes))


def _print_layouts(tried: list[tuple[ParallelLayout, _Outcome]], gpus: int) -> None:
    """Those that hold the most come first."""
    console = Console(markup=False, highlight=False, emoji=False)
    plans = [(layout, each.plan) for layout, each in tried if each.plan and not each.refusal]
    table = Table("Layout", box=None, pad_edge=False)
    for heading in "Weights", "KV tokens", "Contexts", "Longest context", "Sent a step":
        table.add_column(heading, justify="right")
    for layout, plan in sorted(plans, key=lambda each: -each[0].data * each[1].formats[0].tiers["device"].tokens):
        (kv,) = plan.formats
        counts = layout.data * kv.tiers["device"].tokens, layout.data * kv.tiers["device"].contexts, kv.max_model_len
        sent = "" if kv.sent_bytes is None else format_bytes(kv.sent_bytes)
        table.add_row(str(layout), format_bytes(plan.weights), *(f"{count:,}" for count in counts), sent)
    if plans:
        console.print(f"{gpus} x {plan.device} with {format_bytes(plan.device_memory)}")
        console.print(f"KV is that of all engines, in contexts of {plan.context:,} tokens.")
        console.print(f"Bytes are the busiest rank's, in a step that decodes {plan.max_num_seqs:,} tokens in all.\n")
        console.print(table)
    refusals: dict[str, list[str]] = {}
    for layout, each in tried:
        if each.refusal:
            refusals.setdefault(re.sub(r"[\d.,]+", "", each.refusal), [each.refusal]).append(str(layout))
    for refusal, first, *others in refusals.values():
        console.print(f"\n{first}{f', and {len(others)} more like it' * bool(others)}: {refusal}")


def _print_survey(outcomes: list[_Outcome]) -> None:
    table = Table(Column("Model", overflow="fold"), "Runs on", box=None, pad_edge=False)
    for heading in "Weights", "A token", "Longest context":
        table.add_column(heading, justify="right", no_wrap=True)
    for outcome in outcomes:
        cells = ["", "", "", "refused"]
        if plan := outcome.plan:
            (kv,) = plan.formats
            longest = "would not start" if kv.refusal else f"{kv.max_model_len:,}"
            cells = [plan.model_impl, format_bytes(plan.weights), _a_token(kv), longest]
        table.add_row(outcome.model, *cells)
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 1000)
    console.print(table)
    refused = [outcome for outcome in outcomes if outcome.refusal]
    for outcome in refused:
        console.print(f"\n{outcome.model}: {outcome.refusal}")
    console.print(f"\n{len(outcomes) - len(refused)} of {len(outcomes)} would start.")


def _a_token(plan: FormatPlan) -> str:
    return f"{plan.bytes_per_token / 1024:,.1f} KiB" if plan.bytes_per_token else ""


def _describe_experts(plan: ExpertPlan) -> str:
    below = f", {plan.on_host:,} in host memory" * bool(plan.on_host)
    below += f", all on disk ({format_bytes(plan.total * plan.expert_bytes)})" * (plan.below == "disk")
    lines = [f"{plan.on_device:,} of {plan.total:,} on the device{below}"]
    if plan.speeds:
        lines += [
            "expect {:.0%} to {:.0%} of their uses to hit, by how unevenly they are picked".format(*plan.hit_rates),
            "one stream gets at most {:,.1f} to {:,.1f} tokens a second,".format(*plan.speeds)
            + f" if the {plan.below} supplies {plan.bytes_a_second / 1e9:.0f} GB/s",
        ]
    return "\n".join(lines)


def _describe_memory(stages: list[dict[str, int]], layout: ParallelLayout) -> str:
    parts = dict.fromkeys(part for memory in stages for part in memory)
    lines = [" ".join(f"{format_bytes(each.get(part, 0)):>11}" for each in stages) + f"  {part}" for part in parts]
    count = layout.engine_size // len(stages)
    names = (
        f"ranks {first}-{first + count - 1}" if count > 1 else f"rank {first}"
        for first in range(0, layout.engine_size, count)
    )
    return "\n".join([" ".join(f"{name:>11}" for name in names)] * (len(stages) > 1) + lines)


def _print(config: PlanConfig, plan: CapacityPlan) -> None:
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="bold")
    facts.add_column(overflow="fold")
    facts.add_row("Model", f"{config.model} ({plan.architecture}, {plan.dtype})")
    facts.add_row("Device", f"{plan.device} with {format_bytes(plan.device_memory)}")
    fullest = max(plan.formats, key=lambda each: len(each.memory))
    if (layout := config.layout).size > 1:
        facts.add_row("Ranks", f"{layout.size} ({layout}); bytes are one rank's, and contexts one engine's")
    if fullest.sent_bytes:
        facts.add_row(
            "Sent", f"{format_bytes(fullest.sent_bytes)} at most, when {plan.max_num_seqs:,} tokens are decoded"
        )
    facts.add_row("Step", f"up to {plan.max_num_seqs:,} choices and {plan.max_num_batched_tokens:,} tokens")
    facts.add_row("Memory", _describe_memory(fullest.stages or [fullest.memory or {"weights": plan.weights}], layout))
    if experts := next((each.experts for each in plan.formats if each.experts), None):
        facts.add_row("Experts", _describe_experts(experts))

    tiers = list(dict.fromkeys(tier for each in plan.formats for tier in each.tiers))
    table = Table("KV format", box=None, pad_edge=False)
    fixed = ["Window or state"] * any(each.bytes_per_context for each in plan.formats)
    for heading in "A token", *fixed, "Longest context", *(tier.capitalize() for tier in tiers):
        table.add_column(heading, justify="right")
    refusals: dict[str, list[str]] = {}
    for each in plan.formats:
        cells = [_a_token(each)]
        cells += [format_bytes(each.bytes_per_context) if each.bytes_per_context else "" for _ in fixed]
        cells.append("would not start" if each.refusal else f"{each.max_model_len:,}")
        cells += [f"{each.tiers[tier].contexts:,}" if tier in each.tiers else "" for tier in tiers]
        table.add_row(each.kv_cache_dtype, *cells)
        if each.refusal:
            refusals.setdefault(each.refusal, []).append(each.kv_cache_dtype)

    console = Console(markup=False, highlight=False, emoji=False)
    console.print(facts)
    if plan.formats[0].kv_cache_dtype == "none":
        console.print(f"\nAn encoder keeps no KV. An input may have {plan.context:,} tokens.")
    else:
        console.print(f"\nContexts of {plan.context:,} tokens that each tier holds:\n")
        console.print(table)
    for refusal, names in refusals.items():
        console.print(f"\n{', '.join(names)}: {refusal}")
