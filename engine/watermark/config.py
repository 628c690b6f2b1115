"""--watermark-config, checked. No message here repeats what was given: a slip can put the key anywhere in it."""

import re
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, Literal

from spillgate.engine.api import SamplingParams
from spillgate.engine.errors import StartupError
from spillgate.engine.json_flags import Range, read_json_flag

Status = Literal["watermarked", "skipped", "not_watermarked"]

_UNMARKED_SHARE = 0.25
_KEY_NAMES = b"key_a", b"key_b"
_KEY_TEXT = re.compile(r"\s*(?:([0-9]{1,20})|0[xX]([0-9a-fA-F]{1,16}))\s*")


@dataclass(frozen=True, kw_only=True)
class Watermark:
    key: int = field(repr=False)
    algorithm: Literal["gumbel", "dual_key_gumbel"] = "gumbel"
    alpha: Annotated[float, Range(0, 1)] = 0.1
    context_width: Annotated[int, Range(1, 32)] = 4
    prf: Literal["philox"] = "philox"
    deduplicate_contexts: Literal["single_turn", "all", "none"] = "single_turn"
    deduplicate_contexts_max_history: Annotated[int, Range(1, 2**31 - 1)] = 8192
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
    return read_json_flag("--watermark-config", Watermark, given | {"key": key}, is_secret=True)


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
