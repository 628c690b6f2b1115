"""`spillgate bench sparse`: what sparse attention costs in accuracy, and how many more requests it fits."""

import dataclasses
import json
import logging
import math
import random
import statistics
import time
from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

from rich.console import Console
from rich.table import Table

from spillgate.engine import Engine, EngineConfig, Output, Request, SamplingParams, StartupError
from spillgate.engine.config import setting
from spillgate.server.cli import flags
from spillgate.server.cli.bench.quality import read_text
from spillgate.server.text.loading import load_tokenizer

logger = logging.getLogger(__name__)

_NAMES = (
    "falcon maple harbor violin copper meadow lantern walnut glacier saddle orchid pepper canyon ribbon thunder "
    "marble tulip anchor badger chimney dolphin ember fiddle garden"
)
_STEP_TOKENS = 384
_PATIENCE = 8  # steps that a request may wait for pages to be freed
_BURST = 12  # steps that are timed in a row


@dataclass(frozen=True, kw_only=True)
class SparseConfig:
    """Run long requests with dense and with sparse attention, in the same device memory."""

    model: str = setting("HuggingFaceTB/SmolLM2-360M-Instruct", "a Hugging Face model id, or a folder")
    context: int = setting(8192, "the length of a request; a sixteenth is its reply", unit="tokens")
    sparse_attention_tokens: int = setting(1024, "how many tokens sparse attention attends to", unit="tokens")
    device_buffer_size: int = setting(1280, "the rows of a hot buffer")
    dense_requests: int = setting(1, "the device memory, as the number of requests that dense attention fits in it")
    keys: int = setting(20, "how many pass keys are hidden in the text, at even depths; up to 24")
    text: str | None = setting(None, "a UTF-8 file (default: Python's language reference, from pydoc)")
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "where the model runs")
    json: bool = setting(False, "print JSON instead of a table")

    def __post_init__(self) -> None:
        if self.context < 256 or self.dense_requests < 1 or not 0 < self.keys <= len(_NAMES.split()):
            raise StartupError("--context must be at least 256, --dense-requests at least 1, and --keys from 1 to 24")


@dataclass
class Figures:
    attention: str
    device_bytes: int = 0  # all but the weights
    perplexity: float = 0
    keys_retrieved: int = 0
    key_loss: float = 0  # in nats, of a whole key
    requests_at_once: int = 0
    all_tokens_per_second: float = 0
    one_tokens_per_second: float = 0
    hot_hit_rate: float | None = None
    fetched_bytes_per_token: int = 0


@dataclass(frozen=True)
class Haystack:
    tokens: list[int]
    questions: list[tuple[list[int], list[int]]]  # each with its answer


def main(argv: list[str]) -> int:
    results = measure(config := flags.parse(SparseConfig, argv, command="bench sparse"))
    if config.json:
        print(json.dumps([dataclasses.asdict(result) for result in results], indent=2))
    else:
        _print_table(results, config)
    return 0


def measure(config: SparseConfig) -> list[Figures]:
    """Dense comes first."""
    common = EngineConfig(
        model=config.model,
        device=config.device,
        max_model_len=config.context,
        max_num_seqs=8 * config.dense_requests,
        max_num_batched_tokens=max(_STEP_TOKENS, 8 * config.dense_requests),
        speculative_config={"method": "none"},
    )
    haystack, pages = _hide_keys(config, common), config.dense_requests * (config.context // common.block_size + 1)
    with (
        Engine(replace(common, num_gpu_blocks_override=pages, kv_offloading_size=0)) as dense,
        _start_sparse(config, common, dense) as sparse,
    ):
        results = {dense: Figures("dense", _device_bytes(dense)), sparse: Figures("sparse", _device_bytes(sparse))}
        for engine, figures in results.items():
            logger.info("Scoring %s attention", figures.attention)
            _measure_accuracy(engine, haystack, figures)
            _fill(engine, haystack, figures)
        # The two take turns, so that a change in the machine's load meets both.
        bursts = [[_time_steps(engine) for engine in results] for _ in range(3)]
        for figures, seconds in zip(results.values(), zip(*bursts, strict=True), strict=True):
            figures.one_tokens_per_second = 1 / statistics.median(seconds)
        return list(results.values())


def _hide_keys(config: SparseConfig, engine: EngineConfig) -> Haystack:
    tokenizer, rng, length = load_tokenizer(engine), random.Random(0), config.context * 15 // 16
    tokens, questions = tokenizer.encode(read_text(config.text), True), []
    if len(tokens) < length:
        raise StartupError(f"--context {config.context} needs a text of {length} tokens; this one has {len(tokens)}")
    for at, name in enumerate(_NAMES.split()[: config.keys]):
        question, key = f"\nThe pass key for {name} is", rng.randrange(10_000, 100_000)
        depth = length * (2 * at + 1) // (2 * config.keys + 1)
        tokens[depth:depth] = tokenizer.encode(f"{question} {key}. Remember it.\n", False)
        asked = tokenizer.encode(question, False)
        questions.append((asked, tokenizer.encode(f"{question} {key}", False)[len(asked) :]))
    return Haystack(tokens[:length], questions)


def _start_sparse(config: SparseConfig, common: EngineConfig, dense: Engine) -> Engine:
    """Its pool gets what its larger buffers and arena leave of dense attention's memory."""
    pool = dense.info.memory["kv_cache"]
    settings = replace(
        common,
        sparse_attention_tokens=config.sparse_attention_tokens,
        hisparse_config={"device_buffer_size": config.device_buffer_size},
        kv_offloading_size=9 * pool / 2**30,
        kv_cache_memory_bytes=pool,
    )
    with Engine(settings) as trial:
        others = _device_bytes(trial) - trial.info.memory["kv_cache"]
    return Engine(replace(settings, kv_cache_memory_bytes=max(1, _device_bytes(dense) - others)))


def _device_bytes(engine: Engine) -> int:
    return sum(size for part, size in engine.info.memory.items() if part != "weights")


def _measure_accuracy(engine: Engine, haystack: Haystack, figures: Figures) -> None:
    """A prompt's tokens select just as decoded ones do, so its scores are those of sparse decoding."""
    prefill = _finish(engine, haystack.tokens, SamplingParams(max_tokens=0, prompt_logprobs=0))[0].prefill
    assert prefill and prefill.logprobs
    figures.perplexity = math.exp(
        -statistics.fmean(each.logprob for each in prefill.logprobs[len(haystack.tokens) // 2 :])
    )
    for question, answer in haystack.questions:
        ranks = []
        for at, token in enumerate(answer):  # the bias forces the key's own token, and logprobs are taken before it
            sampling = SamplingParams(max_tokens=1, temperature=0, logit_bias={token: 100}, logprobs=0)
            score = (_finish(engine, haystack.tokens + question + answer[:at], sampling)[0].logprobs or [])[0]
            figures.key_loss -= score.logprob / len(haystack.questions)
            ranks.append(score.rank)
        figures.keys_retrieved += max(ranks) == 1


def _finish(engine: Engine, prompt: list[int], sampling: SamplingParams) -> list[Output]:
    engine.add(Request(id="", prompt=prompt, sampling=sampling))
    outputs = []
    while engine.busy:
        outputs += engine.step()
    return outputs


def _fill(engine: Engine, haystack: Haystack, figures: Figures) -> None:
    """Start requests that share no page until one has to wait, time them together, and leave the last running."""
    room, started = engine.info.max_model_len - len(haystack.tokens), Counter[str]()
    while len(started) < engine.info.max_num_seqs:
        name, waited = str(len(started)), 0
        sampling = SamplingParams(max_tokens=room, temperature=1, seed=len(started), ignore_eos=True)
        engine.add(Request(id=name, prompt=haystack.tokens, sampling=sampling, cache_salt=name if started else None))
        while name not in started and waited < _PATIENCE:
            started.update(output.request_id for output in engine.step())
            waited = waited + 1 if started and engine.stats().waiting else 0
        if name not in started:
            engine.abort(name)
            break
        logger.info("Requests decoding: %d", len(started))

    before = engine.stats()
    seconds = _time_steps(engine)
    after = engine.stats()
    if after.running != len(started):
        raise StartupError("a reply ended before the pool was full; raise --context, or lower --dense-requests")
    figures.requests_at_once, figures.all_tokens_per_second = len(started), len(started) / seconds
    hits, misses, fetched = (
        getattr(after.hisparse, name) - getattr(before.hisparse, name)
        for name in ("cache_hits", "cache_misses", "host_to_device_bytes")
    )
    figures.hot_hit_rate = hits / (hits + misses) if misses else None
    figures.fetched_bytes_per_token = fetched // (_BURST * len(started))
    for name in list(started)[:-1]:
        engine.abort(name)


def _time_steps(engine: Engine) -> float:
    """The median step. The first two are left out, as they were launched earlier."""
    seconds = []
    for _ in range(_BURST):
        began = time.perf_counter()
        engine.step()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[2:])


def _print_table(results: list[Figures], config: SparseConfig) -> None:
    table = Table("", box=None, caption=f"{config.sparse_attention_tokens:,} of {config.context:,} tokens")
    for each in results:
        table.add_column(each.attention, justify="right")
    columns = [
        {
            "device memory besides weights, MiB": f"{each.device_bytes / 2**20:,.1f}",
            "perplexity of the second half": f"{each.perplexity:.3f}",
            f"pass keys retrieved, of {config.keys}": str(each.keys_retrieved),
            "loss of a pass key, nats": f"{each.key_loss:.2f}",
            "requests decoding at once": str(each.requests_at_once),
            "their tokens/s together": f"{each.all_tokens_per_second:,.1f}",
            "one request's tokens/s alone": f"{each.one_tokens_per_second:,.1f}",
            "hot hit rate": "" if each.hot_hit_rate is None else f"{each.hot_hit_rate:.1%}",
            "fetched for a token, MiB": f"{each.fetched_bytes_per_token / 2**20:.2f}",
        }
        for each in results
    ]
    for label in columns[0]:
        table.add_row(label, *(column[label] for column in columns))
    Console(markup=False, highlight=False).print(table)
