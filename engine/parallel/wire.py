"""Messages between ranks: a length, JSON, then the bytes of its int32 arrays. Nothing in one is ever executed."""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LENGTH = 8


def encode(message: object, least: int) -> Tensor:
    """Padded to `least` bytes."""
    arrays: list[bytes] = []

    def set_aside(value: Any) -> dict[str, int]:
        arrays.append(np.asarray(value).astype("<i4", casting="safe", copy=False).tobytes())
        return {"int32s": len(value)}

    body = b"".join([json.dumps(message, default=set_aside).encode(), b"\n", *arrays])
    return torch.frombuffer(bytearray((_LENGTH + len(body)).to_bytes(_LENGTH) + body).ljust(least), dtype=torch.uint8)


def length(beginning: Tensor) -> int:
    return int.from_bytes(beginning.numpy()[:_LENGTH].tobytes())


def decode(*parts: Tensor) -> Any:
    text, _, rest = b"".join(part.numpy().data for part in parts)[_LENGTH : length(parts[0])].partition(b"\n")
    words = np.frombuffer(bytearray(rest), "<i4")

    def take_back(value: dict[str, Any]) -> Any:
        nonlocal words
        if value.keys() != {"int32s"}:
            return value
        array, words = words[: value["int32s"]], words[value["int32s"] :]
        return array

    return json.loads(text, object_hook=take_back)
