"""The kernels of a residual in several streams (mHC), of Engram's gate on them, and of hash routing.

Streams are [rows, streams, width], and may have gaps between rows.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from spillgate.kernels.types import Norm, Rows

MOST_STREAMS = 8  # that a back end must take


@dataclass(frozen=True)
class Mixer:
    """Makes a row's *mixes* of n streams: n `pre`, n `post` and n * n `comb`, or for a head the first n alone.

    Their logits are (weight @ the streams, end to end, over their RMS) * scales + bias. All three are float32.
    """

    weight: Tensor  # [mixes, n * width]
    bias: Tensor  # [mixes]
    scales: Tensor  # one for each part
    norm_eps: float
    eps: float
    rounds: int  # of Sinkhorn's normalization


class StreamKernels(ABC):
    @abstractmethod
    def weigh_streams(self, mixes: Tensor, streams: Tensor, mixer: Mixer, live: Tensor, scratch: Tensor) -> None:
        """Fill in float32 [rows, mixes]: pre = sigmoid + eps, post = 2 * sigmoid, and comb.

        That is a softmax over each of its rows, plus eps. Then its columns and rows are divided by their sums + eps in
        turn, beginning and ending with the columns, which get `rounds` turns.
        """

    @abstractmethod
    def collapse_streams(self, out: Tensor, streams: Tensor, mixes: Tensor, norm: Norm | None, live: Tensor) -> None:
        """out = norm(the sum over i of pre[i] * stream i). `out` may have gaps, and `mixes` be one row, expanded."""

    @abstractmethod
    def update_streams(self, streams: Tensor, update: Tensor, mixes: Tensor, live: Tensor) -> None:
        """Stream j = post[j] * update + the sum over i of comb[i, j] * stream i."""

    @abstractmethod
    def look_up_tokens(self, out: Tensor, table: Tensor, slot_table: Tensor, rows: Rows) -> None:
        """`embed` for a table of int32."""

    @abstractmethod
    def add_engram(self, streams: Tensor, projected: Tensor, weight: Tensor, eps: float, live: Tensor) -> None:
        """Each stream += value * sigmoid(sign(z) * sqrt(max(|z|, 1e-6))), where z is its match with its key.

        A row of `projected` is a key for each stream, then the value. z = sum(stream * key * weight) / sqrt(width),
        with stream and key each over its RMS. `weight` is float32 [streams, width].
        """

    def mixing_scratch(self, rows: int) -> int:
        """The bytes that `weigh_streams` needs."""
        return 0
