"""How many ranks there are, and what each kind of parallelism makes of them."""

from dataclasses import dataclass, replace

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
