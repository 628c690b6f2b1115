"""The least time that a step can take: what the device's memory and matrix units do, and what the step asks of them."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from spillgate.engine.devices.base import Device
from spillgate.engine.models.spec import ModelSpec


class Bound(NamedTuple):
    """In seconds."""

    by_bytes: float
    by_operations: float


@dataclass(frozen=True)
class Limits:
    bandwidth: float  # bytes a second
    matrix_rate: float  # operations a second, in 16 bits
    fp8_rate: float

    def bound(self, spec: ModelSpec, weight_bits: float, runs: list[tuple[int, float]]) -> Bound:
        """For a step of each sequence's rows and final context. `weight_bits` is 8 for FP8; the head has 16."""
        rows, width = sum(count for count, _ in runs), spec.hidden_size
        used = read = 3.0 * width * spec.intermediate_size  # of a layer's weights: by a row, and by any of them
        if experts := spec.experts:
            used = 3 * width * experts.size * experts.picks
            read = 3 * width * experts.size * experts.count * (1 - (1 - experts.picks / experts.count) ** rows)
        attention, head = 2 * width * (spec.heads + spec.kv_heads) * spec.head_size, width * spec.vocab_size
        cached = sum(context for _, context in runs) * 2 * spec.kv_heads * spec.head_size
        nbytes = spec.layers * ((attention + read) * weight_bits / 8 + 2 * cached) + 2 * head
        pairs = sum(count * (context - (count - 1) / 2) for count, context in runs)  # of a row and a key that it sees
        products = (
            2 * rows * spec.layers * (attention + used) / (self.fp8_rate if weight_bits == 8 else self.matrix_rate)
        )
        others = (4 * pairs * spec.layers * spec.heads * spec.head_size + 2 * len(runs) * head) / self.matrix_rate
        return Bound(nbytes / self.bandwidth, products + others)


def measure_limits(device: Device) -> Limits:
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

    rate = fp8_rate = 2 * side**3 / seconds(lambda: matrix @ matrix.T)
    if where.type == "cuda" and torch.cuda.get_device_capability(where) >= (8, 9):
        codes, one = matrix.to(torch.float8_e4m3fn), torch.ones((), device=where)
        fp8_rate = 2 * side**3 / seconds(lambda: torch._scaled_mm(codes, codes.T, one, one, out_dtype=matrix.dtype))
    return Limits(size / seconds(memory.sum), rate, fp8_rate)
