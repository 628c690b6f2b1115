"""Step times on random weights of Qwen3's shapes, beside what this device's memory and matrix units allow.

It needs no download and no server: `make bench-gpu`.
"""

import argparse
import gc
import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from roofline import Limits, measure_limits
from spillgate.engine.api import Request, SamplingParams
from spillgate.engine.config import EngineConfig
from spillgate.engine.devices import open_device
from spillgate.engine.engine import Engine
from spillgate.engine.errors import StartupError
from spillgate.engine.models.spec import load_spec

QWEN3_4B: dict[str, Any] = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
}
_8B = QWEN3_4B | {"hidden_size": 4096, "intermediate_size": 12288, "tie_word_embeddings": False}
_8B |= {"max_position_embeddings": 131072}  # as with YaRN
_30B = _8B | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "hidden_size": 2048}
_30B |= {"num_hidden_layers": 48, "num_key_value_heads": 4, "moe_intermediate_size": 768}
MODELS: dict[str, dict[str, Any]] = {
    "Qwen3-8B": _8B,
    "Qwen3-8B-FP8": _8B | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
    "Qwen3-8B-AWQ": _8B | {"torch_dtype": "float16", "quantization_config": {"quant_method": "awq", "group_size": 128}},
    "Qwen3-30B-A3B": _30B | {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
}
_WEIGHT_BITS = {None: 16, "fp8": 8, "awq": 4 + 20 / 128}  # a group of AWQ has a scale and a zero point
_SETTLING_STEPS = 4
_TRIES = 3  # of a prompt; the quickest counts


class Timing(NamedTuple):
    case: str
    seconds: float  # of a step
    runs: list[tuple[int, float]]  # each sequence's rows and context


def measure_decoding(engine: Engine, batch: int, length: int, steps: int, beside: int = 0) -> tuple[float, float]:
    """Tokens a second once every request is decoding, and the mean context meanwhile. One more may be `beside` long."""
    lengths = [beside] * bool(beside) + [length] * batch
    for number, size in enumerate(lengths):
        sampling = SamplingParams(max_tokens=engine.info.max_model_len - size, ignore_eos=True)
        engine.add(Request(id=str(number), prompt=_prompt(engine, size), sampling=sampling))
    generated: dict[str, int] = {}

    def step() -> None:
        for output in engine.step():
            if output.finish_reason:
                raise RuntimeError(output.error or "a request reached the end of the context; lower --steps")
            generated[output.request_id] = generated.get(output.request_id, 0) + len(output.token_ids)

    while len(generated) < len(lengths):
        step()
    for _ in range(_SETTLING_STEPS):
        step()
    before, began = sum(generated.values()), time.perf_counter()
    for _ in range(steps):
        step()
    after, seconds = sum(generated.values()), time.perf_counter() - began
    for request_id in generated:
        engine.abort(request_id)
    while engine.busy:
        engine.step()
    return (after - before) / seconds, (sum(lengths) + (before + after) / 2) / len(lengths)


def measure_prompt(engine: Engine, length: int, cached: int) -> float:
    """The seconds to the first token."""
    prefix, sampling, times = _prompt(engine, cached), SamplingParams(max_tokens=1), []
    for _ in range(1 + _TRIES):  # the first fills the cache
        prompt, began = prefix + _prompt(engine, length), time.perf_counter()
        engine.generate([prompt], sampling)
        times.append(time.perf_counter() - began)
    return min(times[1:])


def measure_all(engine: Engine, shrink: int, steps: int) -> Iterator[Timing]:
    room = engine.info.num_blocks * engine.info.block_size
    for batch, length, beside in (1, 1024, 0), (32, 1024, 0), (256, 1024, 0), (32, 1024, 100_000):
        length, beside, count = length // shrink, beside // shrink, batch + bool(beside)
        while length > 1 and batch * length + beside + count * (steps + 64) > room:  # streams grow while others start
            length, beside = length // 2, beside // 2
        speed, context = measure_decoding(engine, batch, length, steps, beside)
        case = f"{batch} x {length:,}" + (f" beside {beside:,}" if beside else "")
        yield Timing(f"decode {case}", count / speed, [(1, context)] * count)
    for length, cached in (8192 // shrink, 0), (200, 32768 // shrink):
        case = f"prompt of {length:,}" + (f" on {cached:,}" if cached else "")
        yield Timing(case, measure_prompt(engine, length, cached), [(length, cached + length)])


def report(name: str, config: EngineConfig, limits: Limits, timings: dict[str, float], shrink: int, steps: int) -> None:
    """`timings` has the unquantized twin's seconds by case, or is filled with this model's."""
    spec, scheme = load_spec(Path(config.model)), MODELS[name].get("quantization_config", {}).get("quant_method")
    began = time.perf_counter()
    with Engine(config) as engine:
        info, failed = engine.info, "".join(f", without {each}" for each in engine.info.failed_backends)
        print(f"\n{name} on {info.backend} kernels{failed}; started in {time.perf_counter() - began:.0f} s")
        print(f"{'':32} {'ms':>9} {'by bytes':>9} {'by FLOPs':>9} {'of bound':>9}" + " over bf16" * bool(scheme))
        for case, seconds, runs in measure_all(engine, shrink, steps):
            bound = limits.bound(spec, _WEIGHT_BITS[scheme], runs)
            line = (
                f"{case:32} {' '.join(f'{1000 * each:9.2f}' for each in (seconds, *bound))} {max(bound) / seconds:9.0%}"
            )
            print(line + (f" {timings[case] / seconds:8.2f}x" if scheme and case in timings else ""), flush=True)
            timings |= {} if scheme else {case: seconds}


def _prompt(engine: Engine, length: int) -> list[int]:
    return random.choices(range(engine.info.vocab_size), k=length)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="the shapes to time")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="where to run")
    parser.add_argument("--attention-backend", choices=["auto", "flashinfer", "triton"], default="auto", help="kernels")
    parser.add_argument("--enforce-eager", action="store_true", help="replay no graphs")
    parser.add_argument("--shrink", type=int, default=1, help="divide every context by this")
    parser.add_argument("--steps", type=int, default=32, help="decode steps to time")
    options = vars(parser.parse_args(arguments))
    names, shrink, steps = (options.pop(each) for each in ("models", "shrink", "steps"))
    config = EngineConfig(model="", load_format="dummy", kv_offloading_size=0, **options)
    config = replace(config, max_num_seqs=256, max_num_batched_tokens=8192, speculative_config={"method": "none"})
    try:
        with closing(open_device(config.device)) as device:
            limits = measure_limits(device)
    except StartupError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    rates = f"{limits.matrix_rate / 1e12:,.2f} TFLOP/s in 16 bits, {limits.fp8_rate / 1e12:,.2f} in FP8"
    print(f"{device.name}, as measured: {limits.bandwidth / 1e9:,.0f} GB/s, {rates}")
    status, timings = 0, dict[str, dict[str, float]]()
    for name in names:
        gc.collect()  # each engine sizes its pool by what is free
        torch.cuda.empty_cache()
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "config.json").write_text(json.dumps(MODELS[name]))
            twin = timings.setdefault(name.removesuffix("-FP8").removesuffix("-AWQ"), {})
            try:
                report(name, replace(config, model=folder), limits, twin, shrink, steps)
            except StartupError as error:
                print(f"\n{name} does not start: {error}", file=sys.stderr)
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
