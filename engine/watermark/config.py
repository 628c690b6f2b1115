"""--watermark-config, checked. No message here repeats what was given: a slip can put the key anywhere in it."""

import re
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

from spillgate.engine.api import SamplingParams
from spillgate.engine.errors import StartupError

Status = Literal["watermarked", "skipped", "not_watermarked"]

_CHOICES = {
    "algorithm": ("gumbel", "dual_key_gumbel"),
    "prf": ("philox",),
    "deduplicate_contexts": ("single_turn", "all", "none"),
}
_RANGES = {"alpha": (0, 1), "context_width": (1, 32), "deduplicate_contexts_max_history": (1, 2**31 - 1)}
_UNMARKED_SHARE = 0.25
_KEY_NAMES = b"key_a", b"key_b"
_KEY_TEXT = re.compile(r"\s*(?:([0-9]{1,20})|0[xX]([0-9a-fA-F]{1,16}))\s*")


@dataclass(frozen=True, kw_only=True)
class Watermark:
    key: int = field(repr=False)
    algorithm: str = "gumbel"
    alpha: float = 0.1
    context_width: int = 4
    prf: str = "philox"
    deduplicate_contexts: str = "single_turn"
    deduplicate_contexts_max_history: int = 8192
    allow_target_only_watermarking: bool = False  # vLLM's; here every proposer is marked alike
    enforce: bool = False

    @property
    def keys(self) -> tuple[int, int]:
        if self.algorithm == "gumbel":
            return self.key, self.key
        first, second = (int.from_bytes(sha256(name + self.key.to_bytes(8)).digest()[:8]) for name in _KEY_NAMES)
        return first, second

    @property
    def second_share(self) -> float:
        """The share of positions that take the second key."""
        return 0 if self.algorithm == "gumbel" else self.alpha

    def for_choice(self, seed: int) -> tuple[tuple[int, int], float]:
        """The sampler's two keys, and the second's share. One key alone would make replies that begin alike stay so."""
        if self.algorithm != "gumbel":
            return self.keys, self.second_share
        own = sha256(b"unmarked" + (seed % 2**64).to_bytes(8)).digest()
        return (self.key, int.from_bytes(own[:8])), _UNMARKED_SHARE

    def status(self, sampling: SamplingParams) -> Status:
        if not (sampling.watermarking or self.enforce):
            return "not_watermarked"
        return "skipped" if sampling.is_greedy else "watermarked"  # the mark is in the noise, and greedy has none


def parse_watermark_config(given: dict[str, Any] | None) -> Watermark | None:
    if given is None:
        return None
    given = {name: value for name, value in given.items() if value is not None}
    if ("key" in given) == ("key_file" in given):
        raise _refusal("give either key or key_file")
    key = _as_key(given.pop("key") if "key" in given else _read(given.pop("key_file")))
    kinds = {each.name: each.type for each in fields(Watermark)}
    for name, value in given.items():
        if name not in kinds:
            nearest = get_close_matches(str(name), kinds, 1)
            hint = f"did you mean {nearest[0]}?" if nearest else f"the known ones are {', '.join(kinds)} and key_file"
            raise _refusal(f"one of its fields is unknown; {hint}")
        _check(name, value, kinds[name])
    return Watermark(key=key, **given)


def _check(name: str, value: Any, kind: Any) -> None:
    if kind is bool:
        holds, wanted = isinstance(value, bool), "true or false"
    elif kind is str:
        holds, wanted = value in _CHOICES[name], f"one of {', '.join(_CHOICES[name])}"
    else:
        low, high = _RANGES[name]
        holds = type(value) in (int, kind) and low <= value <= high
        wanted = f"a {'whole ' * (kind is int)}number from {low} to {high}"
    if not holds:
        raise _refusal(f"{name} must be {wanted}")


def _read(path: Any) -> str:
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            return file.read(1024)
    except OSError as error:
        cause = error.strerror
    except (TypeError, ValueError, RuntimeError):
        cause = "it must name a file of UTF-8 text"
    raise _refusal(f"cannot read key_file: {cause}")  # out here, so that a traceback shows nothing of the error


def _as_key(given: Any) -> int:
    if isinstance(given, str) and (match := _KEY_TEXT.fullmatch(given)):
        given = int(match[1]) if match[1] else int(match[2], 16)
    if type(given) is not int or not 0 <= given < 2**64:
        raise _refusal("the key must be a whole number from 0 to 2^64 - 1, in decimal or as 0x and hex digits")
    return given


def _refusal(cause: str) -> StartupError:
    return StartupError(f"--watermark-config: {cause}")
