"""What a GGUF says of its model, in the ways that all architectures share."""

import math
from itertools import product
from typing import Any

from spillgate.engine.checkpoints.gguf.header import Header
from spillgate.engine.errors import StartupError

Json = dict[str, Any]

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

_REQUIRED: Any = object()


class Settings:
    """Keys are given without the architecture's name, which they begin with."""

    def __init__(self, header: Header) -> None:
        self.header, self.architecture = header, str(header.settings.get("general.architecture"))

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        if (value := self.header.settings.get(f"{self.architecture}.{key}", default)) is _REQUIRED:
            raise StartupError(f"it lacks the setting {self.architecture}.{key}")
        return value

    def take(self, **keys: str) -> Json:
        """Config fields that are settings under other names."""
        return {name: self.uniform(key) for name, key in keys.items()}

    def uniform(self, key: str, default: Any = _REQUIRED) -> Any:
        """Of a setting that may be listed by layer, with 0 for the layers that it does not apply to."""
        if not isinstance(value := self(key, default), list):
            return value
        if len(set(value) - {0}) > 1:
            raise StartupError(f"{self.architecture}.{key} differs between layers, which is not supported")
        return max(value)

    def by_kind(self, key: str, kinds: list[str]) -> dict[str, Any]:
        """Of a setting that may differ between kinds of layer."""
        values = self(key)
        return dict(zip(kinds, values, strict=False)) if isinstance(values, list) else dict.fromkeys(kinds, values)

    def require(self, key: str, supported: Any, default: Any = _REQUIRED) -> None:
        if (value := self(key, default)) != supported:
            raise StartupError(f"{self.architecture}.{key} = {value} is not supported")

    def has(self, tensor: str) -> bool:
        return any(name.endswith(tensor) for name in self.header.tensors)

    def layers_with(self, tensor: str) -> list[bool]:
        return [f"blk.{layer}.{tensor}" in self.header.tensors for layer in range(self.layers)]

    @property
    def mtp_layers(self) -> int:
        return int(self("nextn_predict_layers", 0))

    @property
    def layers(self) -> int:
        if (count := int(self("block_count")) - self.mtp_layers) not in range(1, len(self.header.tensors)):
            raise StartupError(f"it has too few tensors for {count} layers")
        return count

    @property
    def head_size(self) -> int:
        stated = self("attention.key_length", None)
        return int(stated or self("embedding_length") // self.uniform("attention.head_count"))

    def windowed(self, period: int) -> list[str]:
        """Each layer's kind. Unless they are listed, the last of each period has full attention."""
        pattern = self("attention.sliding_window_pattern", period) if self("attention.sliding_window", 0) else 1
        if not isinstance(pattern, list):
            pattern = [not pattern or (layer + 1) % pattern for layer in range(self.layers)]
        return [SLIDING if slides else FULL for slides in pattern]


def rope_of(model: Settings, size: int | None = None, rotated: int | None = None) -> Json:
    """Of a head of `size`, so many channels are `rotated`."""
    rope: Json = {"rope_type": "default", "rope_theta": model("rope.freq_base", 1e4)}
    size = size or model.head_size
    if (rotated := rotated or model("rope.dimension_count", size)) != size:
        share = rotated / size
        rope["partial_rotary_factor"] = share if int(share * size) == rotated else math.nextafter(share, 1)
    length, factors = model("context_length"), model.header.factors
    trained = {"original_max_position_embeddings": model("rope.scaling.original_context_length", length)}
    if "rope_freqs.weight" in factors:
        return rope | _llama3_scaling(factors["rope_freqs.weight"][: rotated // 2], rope["rope_theta"])
    if factors:
        lists = {f"{name}_factor": factors[f"rope_factors_{name}.weight"] for name in ("short", "long")}
        gain = {"attention_factor": model("rope.scaling.attn_factor", 1.0)}
        stretch = length / trained["original_max_position_embeddings"]
        return rope | {"rope_type": "longrope", "factor": stretch} | lists | trained | gain
    kind, factor = model("rope.scaling.type", "linear"), model("rope.scaling.factor", model("rope.scale_linear", 1.0))
    if kind == "none" or factor in (0, 1):
        return rope
    if kind == "linear":
        return rope | {"rope_type": "linear", "factor": factor}
    model.require("rope.scaling.type", "yarn")
    model.require("rope.scaling.yarn_ext_factor", 1, 1)
    names = {"attention_factor": "attn_factor"} | {name: name for name in ("beta_fast", "beta_slow", "truncate")}
    stated = {
        name: value for name, key in names.items() if (value := model(f"rope.scaling.yarn_{key}", None)) is not None
    }
    return rope | {"rope_type": "yarn", "factor": factor} | trained | stated


def _llama3_scaling(divisors: list[float], base: float) -> Json:
    """The converter keeps only what it divides each frequency by. These are the settings that give the same."""
    factor, turns = max(divisors), [base ** (-at / len(divisors)) / math.tau for at in range(len(divisors))]
    for high, length in product((4.0, 32.0, 1.0, 2.0, 8.0, 16.0), (2**power for power in range(4, 21))):
        kept = (min(max((length * each - 1) / (high - 1 or 1e-9), 0), 1) for each in turns)
        if all(
            abs((share + (1 - share) / factor) * each - 1) < 1e-4 for share, each in zip(kept, divisors, strict=True)
        ):
            ramp = {"low_freq_factor": 1.0, "high_freq_factor": high, "original_max_position_embeddings": length}
            return {"rope_type": "llama3", "factor": factor} | ramp
    raise StartupError("its rope_freqs are not those of Llama 3's scaling, the only ones that are supported")
