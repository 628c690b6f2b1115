"""`spillgate bench quality`: what each KV format costs in accuracy and in speed, beside unquantized KV."""

import dataclasses
import json
import math
import statistics
import time
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor

from spillgate.engine.config import EngineConfig, setting
from spillgate.engine.devices import open_device
from spillgate.engine.devices.base import Device
from spillgate.engine.errors import StartupError
from spillgate.engine.runner.probe import CHUNK, Probe
from spillgate.engine.startup.backends import choose_backend, model_shapes
from spillgate.engine.startup.calibration import calibrated_groups
from spillgate.engine.startup.resolve import ResolvedConfig, load_models
from spillgate.kernels.formats import QUANTIZED
from spillgate.server.cli import flags
from spillgate.server.text.loading import load_tokenizer

_TOPICS = "execmodel", "compound", "types"  # of Python's language reference: mostly prose


@dataclass(frozen=True, kw_only=True)
class QualityConfig:
    """Run a text through a model with each KV format, and compare it with unquantized KV."""

    model: str = setting("HuggingFaceTB/SmolLM2-360M-Instruct", "a Hugging Face model id, or a folder")
    formats: tuple[str, ...] = setting(tuple(QUANTIZED), f"any of {', '.join(QUANTIZED)} (default: all)")
    quantization: Literal["int8", "int4"] | None = setting(None, "quantize the weights, for every format alike")
    text: str | None = setting(None, "a UTF-8 file (default: Python's language reference, from pydoc)")
    tokens: int = setting(2048, "how much of the text to score, as one sequence", unit="tokens")
    context: int = setting(4096, "the context at which decoding is timed", unit="tokens")
    steps: int = setting(30, "how many decoding steps are timed for each format")
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "where the model runs")
    json: bool = setting(False, "print JSON instead of a table")

    def __post_init__(self) -> None:
        if unknown := set(self.formats) - set(QUANTIZED):
            raise StartupError(f"unknown format {min(unknown)}; there are {', '.join(QUANTIZED)}")
        for name in "tokens", "context", "steps":
            if getattr(self, name) < 1:
                raise StartupError(f"--{name} must be positive, not {getattr(self, name)}")


@dataclass(frozen=True)
class Quality:
    format: str
    bytes_per_token: int
    perplexity: float
    kl_divergence: float
    top1_agreement: float
    decode_tokens_per_second: float


def main(argv: list[str]) -> int:
    config = flags.parse(QualityConfig, argv, command="bench quality")
    with closing(open_device(config.device)) as device:
        results = measure(config, device)
    if config.json:
        print(json.dumps([dataclasses.asdict(result) for result in results], indent=2))
    else:
        _print_table(results, f"{config.tokens:,} tokens scored; decoding at {config.context:,}; {device.name}")
    return 0


def measure(config: QualityConfig, device: Device) -> list[Quality]:
    """Unquantized KV comes first."""
    engine = EngineConfig(model=config.model, quantization=config.quantization)
    tokens = load_tokenizer(engine).encode(read_text(config.text), True)[: config.tokens + 1]
    if len(tokens) <= config.tokens:
        raise StartupError(f"--tokens {config.tokens} needs a text of one more, and this one has {len(tokens)}")
    probes = _open_probes(engine, device, config.formats, max(config.tokens, config.context))
    scores, seconds = _score(list(probes.values()), tokens), _time_decoding(list(probes.values()), config, device)
    return [
        Quality(name, probe.bytes_per_token, math.exp(loss), divergence, agreement, 1 / step)
        for (name, probe), (loss, divergence, agreement), step in zip(probes.items(), scores, seconds, strict=True)
    ]


def compare(logits: Tensor, baseline: Tensor, targets: Tensor) -> Tensor:
    """Over all rows, the sums of: the targets' losses, KL(baseline || ours), and equal likeliest tokens."""
    ours, theirs = logits.float().log_softmax(-1), baseline.float().log_softmax(-1)
    loss = -ours.gather(1, targets[:, None])[:, 0]
    divergence = (theirs.exp() * (theirs - ours)).sum(-1)
    return torch.stack([loss, divergence, ours.argmax(-1) == theirs.argmax(-1)]).double().sum(1)


def read_text(path: str | None) -> str:
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics[name] for name in _TOPICS)
    try:
        return Path(path).read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--text: cannot read {path}: {error}") from error


def _open_probes(config: EngineConfig, device: Device, formats: tuple[str, ...], context: int) -> dict[str, Probe]:
    """They share one copy of the weights, and each has a cache of its own."""
    resolved = ResolvedConfig(replace(config, speculative_config={"method": "none"}), device)
    kernels, _, target, _ = load_models(resolved)
    model, probes = target.model, {}
    for name in "auto", *formats:
        shapes = model_shapes(resolved.spec, resolved.dtype, config.block_size, name)
        each = kernels if name == "auto" else choose_backend(config, device, shapes)[0]
        groups = calibrated_groups(model, each, device, model.cache_groups(config.block_size, shapes.kv_format))
        probes[name] = Probe(model, each, device, groups, context)
    return probes


def _score(probes: list[Probe], tokens: list[int]) -> list[list[float]]:
    sums, count = torch.zeros(len(probes), 3, dtype=torch.float64), len(tokens) - 1
    for start in track(range(0, count, CHUNK), "Scoring", console=Console(stderr=True), transient=True):
        chunk = tokens[start : start + CHUNK + 1]
        logits = [probe.extend(chunk[:-1]).logits() for probe in probes]
        targets = torch.tensor(chunk[1:], device=logits[0].device)
        sums += torch.stack([compare(each, logits[0], targets) for each in logits]).cpu()
    return (sums / count).tolist()


def _time_decoding(probes: list[Probe], config: QualityConfig, device: Device) -> list[float]:
    """The median step. Formats take turns, so that a change in the machine's load meets them all."""
    steps = [probe.record_decode(config.context) for probe in probes]
    times: list[list[float]] = [[] for _ in probes]
    for _ in range(config.steps):
        for step, seen in zip(steps, times, strict=True):
            began = time.perf_counter()
            device.submit(step)()
            seen.append(time.perf_counter() - began)
    return [statistics.median(seen) for seen in times]


def _print_table(results: list[Quality], caption: str) -> None:
    table = Table("format", box=None, caption=caption)
    for column in "bytes/token", "perplexity", "change", "KL, nats", "top-1", "decode tokens/s":
        table.add_column(column, justify="right")
    for each in results:
        table.add_row(
            each.format,
            f"{each.bytes_per_token:,}",
            f"{each.perplexity:.3f}",
            f"{each.perplexity / results[0].perplexity - 1:+.2%}",
            f"{each.kl_divergence:.4f}",
            f"{each.top1_agreement:.1%}",
            f"{each.decode_tokens_per_second:,.1f}",
        )
    Console(markup=False, highlight=False).print(table)
