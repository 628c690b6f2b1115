"""How many ranks there are, and what each kind of parallelism makes of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from spillgate.engine.errors import StartupError

_SHORT_FLAGS = {"data": "dp", "pipeline": "pp", "prefill_context": "pcp", "tensor": "tp", "decode_context": "dcp"}


@dataclass(frozen=True, kw_only=True)
class ParallelLayout:
    """Ranks are numbered along these axes, the last fastest, so those that talk most are neighbours."""

    data: int = 1
    pipeline: int = 1
    prefill_context: int = 1
    tensor: int = 1
    decode_context: int = 1  # adds no ranks: it is a run of so many within `tensor`
    expert_parallel: bool = False

    def __str__(self) -> str:
        """As flags."""
        sizes = [f"-{flag} {size}" for axis, flag in _SHORT_FLAGS.items() if (size := getattr(self, axis)) > 1]
        return " ".join(sizes + ["-ep"] * self.expert_parallel) or "-tp 1"

    @property
    def engine_size(self) -> int:
        """The ranks that one scheduler leads."""
        return self.pipeline * self.prefill_context * self.tensor

    @property
    def size(self) -> int:
        return self.data * self.engine_size

    @property
    def experts(self) -> int:
        """The ranks that share out a layer's experts whole."""
        return self.size // self.pipeline if self.expert_parallel else 1

    @property
    def in_lockstep(self) -> bool:
        """Whether several engines share their experts, so that none can step without the others."""
        return self.expert_parallel and self.data > 1

    def alone(self) -> "ParallelLayout":
        """Of an engine that needs no other."""
        return replace(self, data=1)

    def completions(self, ranks: int) -> Iterator["ParallelLayout"]:
        """The layouts of so many ranks that keep this one's sizes above 1. Not all of them pass `check`.

        Whole experts make room only if engines share them, and `prefill_context` makes none, so neither is added
        for another reason.
        """

        def sizes(count: int, asked: int) -> list[int]:
            return [size for size in range(1, count + 1) if not count % size and asked in (1, size)]

        axes = sizes(ranks, self.pipeline), sizes(ranks, self.data), sizes(ranks, self.tensor)
        for pipeline, data, tensor in product(*axes):
            if pipeline * data * tensor * self.prefill_context == ranks:
                cut = replace(self, pipeline=pipeline, data=data, tensor=tensor)
                for whole in sorted({self.expert_parallel, self.expert_parallel or data > 1}):
                    for stripes in sizes(tensor, self.decode_context):
                        yield replace(cut, expert_parallel=whole, decode_context=stripes)

    def settings(self) -> dict[str, Any]:
        """As a config names them."""
        sizes = {f"{axis}_parallel_size": getattr(self, axis) for axis in _SHORT_FLAGS}
        return sizes | {"enable_expert_parallel": self.expert_parallel}

    def check(self) -> None:
        """Refuse what could work with no model."""
        for axis in _SHORT_FLAGS:
            if (size := getattr(self, axis)) < 1:
                raise StartupError(f"{_flag(axis)} must be positive, not {size}")
        if self.tensor % self.decode_context:
            raise StartupError(
                f"{_flag('decode_context')} {self.decode_context} must divide {_flag('tensor')} {self.tensor}, "
                "whose ranks it uses"
            )
        if self.in_lockstep and self.prefill_context > 1:
            raise StartupError(f"{_flag('prefill_context')} cannot be combined with both -dp and -ep; leave one out")
        if self.decode_context.bit_count() > 1:
            raise StartupError(f"{_flag('decode_context')} must be a power of two, not {self.decode_context}")


def _flag(axis: str) -> str:
    return f"--{axis.replace('_', '-')}-parallel-size"
