"""What a sweep can compare: a feature against its absence, and the load that tells them apart."""

from collections.abc import Callable
from dataclasses import dataclass

from spillgate.server.bench.workloads import Workload

_NO_DRAFTS = "--speculative-config", '{"method": "none"}'
_PAGE_TOKENS = 16


@dataclass(frozen=True, kw_only=True)
class Comparison:
    sides: tuple[str, str]  # with the feature, and without
    workload: str
    load: Callable[[int, int], Workload]  # of a context length and a number of clients
    flags: tuple[str, ...]  # for both servers
    without: Callable[[int], tuple[str, ...]]  # the flags that take the feature away, given the pool's tokens
    holds_all: bool = True  # whether the pool holds every client's context, or only one of the longest
    primed: bool = False  # whether prompts are cached first, so that only decoding is timed

    def server_flags(self, context: int, clients: int, given: list[str]) -> list[list[str]]:
        """For a grid that reaches that far. Pools are no larger than it needs, so that both servers fit at once."""
        load = self.load(context, clients)
        longest = (context + load.turns * (2 * load.output_tokens + load.follow_up_tokens)) * 9 // 8
        if self.primed:  # a task's own text comes on top, and real text's length in tokens is only guessed
            longest = 2 * longest + 256
        tokens = longest * (clients if self.holds_all else 1)
        pool = "--block-size", str(_PAGE_TOKENS), "--num-gpu-blocks-override", str(-(-tokens // _PAGE_TOKENS))
        both = [*pool, *self.flags, *given]  # of a repeated flag, the last counts
        return [both, [*both, *self.without(tokens)]]


COMPARISONS = {
    "chunking": Comparison(
        sides=("chunked prefill", "whole prefill"),
        workload="batch",
        load=lambda context, clients: Workload(
            concurrency=clients, requests=2 * clients, prompt_tokens=context, output_tokens=32, output_spread=0.5
        ),
        flags=_NO_DRAFTS,
        without=lambda tokens: ("--max-num-batched-tokens", str(tokens)),
    ),
    "spill": Comparison(
        sides=("spill", "recompute"),
        workload="multi-turn",
        load=lambda context, clients: Workload(
            concurrency=clients, requests=2 * clients, prompt_tokens=context, output_tokens=16, turns=2
        ),
        flags=(*_NO_DRAFTS, "--kv-offloading-size", "2"),
        without=lambda _: ("--kv-offloading-size", "0"),
        holds_all=False,
    ),
    "speculation": Comparison(
        sides=("speculation", "plain decoding"),
        workload="edit",
        load=lambda context, clients: Workload(
            concurrency=clients, requests=max(3, clients), prompt_tokens=context, output_tokens=64
        ),
        flags=("--speculative-config", '{"method": "ngram"}'),
        without=lambda _: _NO_DRAFTS,
        primed=True,
    ),
}
