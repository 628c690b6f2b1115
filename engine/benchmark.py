"""Decode speed on random weights of Qwen3-4B's shape, against what this device's memory and matrix units allow.

It needs no download and no server: `make bench-gpu`, or `python -m spillgate.engine.benchmark`.
"""

import argparse
import gc
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from spillgate.engine.api import Request, SamplingParams
from spillgate.engine.config import EngineConfig
from spillgate.engine.core import Engine
from spillgate.engine.devices import open_device
from spillgate.engine.errors import StartupError
from spillgate.engine.models.spec import ModelSpec, load_spec

QWEN3_4B = {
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
_VALUE_BYTES = 2
_SETTLING_STEPS = 4


@dataclass(frozen=True)
class Limits:
    bandwidth: float  # bytes a second
    matrix_rate: float  # operations a second

    def tokens_per_second(self, spec: ModelSpec, batch: int, context: float) -> float:
        """A step reads each matrix and each sequence's KV once, and multiplies each matrix by each token."""
        attention = 2 * (spec.heads + spec.kv_heads) * spec.head_size
        weights = spec.hidden_size * (spec.layers * (attention + 3 * spec.intermediate_size) + spec.vocab_size)
        cached = batch * context * spec.layers * 2 * spec.kv_heads * spec.head_size
        return batch / max(_VALUE_BYTES * (weights + cached) / self.bandwidth, 2 * weights * batch / self.matrix_rate)


def measure_limits(device_name: str) -> Limits:
    device = open_device(device_name)
    where = device.torch_device
    # Both are far larger than the device's caches, and long beside a launch.
    size, side = (1 << 30, 8192) if where.type == "cuda" else (1 << 27, 256)
    memory = torch.ones(size // 4, device=where)
    matrix = torch.randn(side, side, device=where).to(torch.bfloat16 if device.tuning.has_bfloat16 else torch.float16)

    def seconds(work: Callable[[], object], repeats: int = 5) -> float:
        def job() -> None:
            for _ in range(repeats):
                work()

        def once() -> float:
            began = time.perf_counter()
            device.submit(job)()
            return (time.perf_counter() - began) / repeats

        return min(once() for _ in range(4))

    limits = Limits(size / seconds(memory.sum), 2 * side**3 / seconds(lambda: matrix @ matrix.T))
    device.close()
    return limits


def measure_decoding(engine: Engine, batch: int, prompt_length: int, steps: int) -> tuple[float, float]:
    """Tokens a second once every request is decoding, and the mean context meanwhile."""
    sampling = SamplingParams(max_tokens=engine.info.max_model_len - prompt_length, ignore_eos=True)
    for number in range(batch):
        prompt = random.choices(range(engine.info.vocab_size), k=prompt_length)
        engine.add(Request(id=str(number), prompt=prompt, sampling=sampling))
    generated: dict[str, int] = {}

    def step() -> None:
        for output in engine.step():
            if output.finish_reason:
                raise RuntimeError(output.error or "a request reached the end of the context; lower --steps")
            generated[output.request_id] = generated.get(output.request_id, 0) + len(output.token_ids)

    while len(generated) < batch:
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
    return (after - before) / seconds, prompt_length + (before + after) / 2 / batch


def run(config: EngineConfig, batches: list[int], prompt_length: int, steps: int) -> None:
    spec, limits = load_spec(Path(config.model)), measure_limits(config.device)
    print(f"Measured limits: {limits.bandwidth / 1e9:,.0f} GB/s, {limits.matrix_rate / 1e12:,.2f} TFLOP/s")
    for graphs in True, False:
        _release_memory()
        with Engine(replace(config, enforce_eager=not graphs)) as engine:
            info = engine.info
            print(f"\n{info.device}, {info.backend} kernels, {info.dtype}, {'with' if graphs else 'without'} graphs")
            print(f"{'batch':>5} {'context':>8} {'tokens/s':>10} {'limit':>10} {'of limit':>9}")
            for batch in batches:
                if batch * (prompt_length + 2 * steps) > info.num_blocks * info.block_size:
                    print(f"{batch:5} does not fit in the KV pool")
                    continue
                speed, context = measure_decoding(engine, batch, prompt_length, steps)
                limit = limits.tokens_per_second(spec, batch, context)
                print(f"{batch:5} {context:8.0f} {speed:10.1f} {limit:10.1f} {speed / limit:9.0%}")
        del engine


def _release_memory() -> None:
    """The next engine sizes its pool by what is free."""
    gc.collect()
    torch.cuda.empty_cache()


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", help="a folder whose config.json gives another shape")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="where to run")
    parser.add_argument("--attention-backend", choices=["auto", "flashinfer", "triton"], default="auto", help="kernels")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 256], help="requests that decode together")
    parser.add_argument("--prompt-length", type=int, default=128, help="tokens in each prompt")
    parser.add_argument("--steps", type=int, default=64, help="decode steps to time")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(QWEN3_4B))
        try:
            config = EngineConfig(
                model=options.model or folder,
                load_format="dummy",
                device=options.device,
                attention_backend=options.attention_backend,
                max_num_seqs=max(options.batches),
            )
            run(config, options.batches, options.prompt_length, options.steps)
        except StartupError as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
