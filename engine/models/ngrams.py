"""Which rows of Engram's tables a token reads: hashes of the n-grams that end in it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from math import isqrt
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spillgate.engine.api import Source
from spillgate.engine.checkpoints import hub
from spillgate.engine.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class EngramSpec:
    layers: tuple[int, ...]
    table_rows: tuple[int, ...]  # of each one's table
    longest: int  # n-gram; the shortest has two tokens
    heads: int  # hashes of each n-gram
    head_size: int
    least_prime: int
    folded_size: int
    pad_token: int  # stands before a sequence's first
    tokenizer: Source | None = None  # none for random weights
    resident: bool = False  # whether the whole tables are to be kept in host memory

    @property
    def lookups(self) -> int:
        """For a token, in each table."""
        return (self.longest - 1) * self.heads

    @cached_property
    def primes(self) -> NDArray[np.int64]:
        """[layers, n-grams, heads]: how many rows each hash has to itself."""
        primes = islice(_primes_from(self.least_prime), len(self.layers) * self.lookups)
        return np.fromiter(primes, np.int64).reshape(len(self.layers), -1, self.heads)

    @cached_property
    def multipliers(self) -> NDArray[np.int64]:
        """[layers, how far back the token is]. No product with a folded token overflows."""
        bound = max(1, (2**63 - 1) // self.folded_size // 2)
        drawn = [np.random.default_rng(10007 * layer).integers(0, bound, self.longest) for layer in self.layers]
        return 2 * np.stack(drawn) + 1

    @cached_property
    def folded(self) -> NDArray[np.int64]:
        """By token."""
        if not self.tokenizer:
            return np.arange(self.folded_size)
        folded = fold_vocabulary(hub.fetch(self.tokenizer, ["tokenizer.json"]) / "tokenizer.json")
        if (size := int(folded.max()) + 1) != self.folded_size:
            raise StartupError(
                f"the tokenizer's vocabulary folds to {size} tokens, but Engram's tables were hashed for "
                f"{self.folded_size} (engram_compressed_vocab_size); use the model's own tokenizer.json"
            )
        return folded

    def rows_for(self, recent: NDArray[np.int32]) -> NDArray[np.int64]:
        """[layers, tokens, lookups], from each token and those before it: latest first."""
        # A model has a few more ids than its tokenizer. No text has them, so any row will do.
        folded = self.folded.take(recent, mode="clip")
        hashes = np.bitwise_xor.accumulate(folded * self.multipliers[:, None], axis=2)[:, :, 1:, None]
        sizes = self.primes.reshape(len(self.layers), 1, self.lookups)
        rows = (hashes % self.primes[:, None]).reshape(len(self.layers), len(recent), self.lookups)
        return np.asarray(rows + sizes.cumsum(2) - sizes)


def engram_spec(config: Any) -> EngramSpec | None:
    if not (layers := tuple(getattr(config, "engram_layer_ids", None) or ())):
        return None
    spec = EngramSpec(
        layers=layers,
        table_rows=tuple(config.engram_num_embeddings),
        longest=config.engram_max_ngram_size,
        heads=config.engram_n_heads,
        head_size=config.engram_head_dim,
        least_prime=config.engram_vocab_size,
        folded_size=config.engram_compressed_vocab_size,
        pad_token=getattr(config, "engram_pad_token_id", 2),
    )
    if not all(0 <= layer < config.num_hidden_layers for layer in layers) or len(set(layers)) < len(layers):
        raise ValueError("engram_layer_ids must be different layers of the model")
    if min(spec.longest - 1, spec.heads, spec.head_size, spec.folded_size) < 1:
        raise ValueError("Engram's sizes must be positive, and its n-grams have at least two tokens")
    if spec.pad_token not in range(config.vocab_size):
        raise ValueError(f"engram_pad_token_id, {spec.pad_token}, is not in the vocabulary")
    needed = spec.primes.sum((1, 2)).tolist()
    if len(spec.table_rows) != len(layers) or any(map(int.__lt__, spec.table_rows, needed)):
        raise ValueError(f"engram_num_embeddings is {list(spec.table_rows)}, but the hashes need {needed} rows")
    return spec


def fold_vocabulary(path: Path) -> NDArray[np.int64]:
    """One number for all the tokens that differ only in case, accents and spaces, in the order of their first."""
    from tokenizers import Tokenizer, normalizers

    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # it raises no narrower type
        raise StartupError(f"Engram hashes the vocabulary of {path}, which cannot be read: {error}") from error
    plain = normalizers.Sequence(
        [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
    )
    spaces, trim, numbers, folded = re.compile("[ \t\r\n]+"), normalizers.Strip(), dict[str, int](), []
    for token in range(tokenizer.get_vocab_size()):
        text = tokenizer.decode([token], skip_special_tokens=False)
        if "\ufffd" in text:  # a part of a character
            name = str(tokenizer.id_to_token(token))
        elif (name := spaces.sub(" ", plain.normalize_str(text))) != " ":
            name = trim.normalize_str(name) or text
        folded.append(numbers.setdefault(name, len(numbers)))
    return np.array(folded)


def _primes_from(least: int) -> Iterator[int]:
    return (n for n in count(max(2, least)) if all(n % factor for factor in range(2, isqrt(n) + 1)))
