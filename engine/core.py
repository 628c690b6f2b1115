"""The engine: a scheduler and a runner, stepped by whoever owns the loop."""

import os
import random
from array import array
from collections.abc import Iterable
from contextlib import ExitStack, closing
from copy import deepcopy
from hashlib import sha256
from itertools import count
from typing import Self

from spillgate.engine.api import Constraint, DraftStats, EngineStats, HiSparseStats, Output, Request, SamplingParams
from spillgate.engine.config import EngineConfig
from spillgate.engine.devices import open_device
from spillgate.engine.errors import RequestError
from spillgate.engine.kv.lease import Lease
from spillgate.engine.runner.runner import MAX_STEPS_IN_FLIGHT
from spillgate.engine.sequence import Sequence
from spillgate.engine.startup import start
from spillgate.engine.watermark.config import parse_watermark_config

_COPY_WAIT = 0.005  # seconds; the caller gets its turn back to take in new requests


class Engine:
    """Loads the model at once, or raises StartupError. Use it from one thread."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._watermark = parse_watermark_config(config.watermark_config)
        with ExitStack() as resources:
            device = resources.enter_context(closing(open_device(config.device)))
            parts = start(config, device, resources)
            self._resources = resources.pop_all()
        self.info, self._scheduler, self._runner = parts.info, parts.scheduler, parts.runner
        self._speculator, self._hisparse = parts.speculator, parts.hisparse
        self._tiers = self._scheduler.cache.tiers
        self._requests: dict[str, dict[int, Sequence]] = {}  # unfinished choices, by index
        self._order = count()
        self._seeds = random.Random(config.seed)

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""
        return bool(self._requests or self._runner.steps_in_flight or self._tiers.copies.expected)

    def add(self, request: Request, constraint: Constraint | None = None) -> None:
        """Queue a request, or raise RequestError. Each choice gets its own copy of `constraint`."""
        self.info.check(request)
        if request.id in self._requests:
            raise RequestError("id", f"a request with the id {request.id!r} is still unfinished")
        seed = self._seeds.getrandbits(64) if request.sampling.seed is None else request.sampling.seed
        # With the prefix cache off, a salt that nobody else has still lets the request's own choices share.
        salt = (request.cache_salt or "").encode(errors="surrogatepass")
        salt = salt if self._config.enable_prefix_caching else os.urandom(16)
        prompt = Lease(array("i", request.prompt), salt, request.priority)
        choices = {
            index: Sequence(
                request,
                index,
                order=next(self._order),
                seed=_choice_seed(seed, index),
                lease=prompt.fork(),
                eos_tokens=self.info.eos_token_ids,
                constraint=constraint.copy() if constraint else None,
                watermark=self._watermark,
            )
            for index in range(request.n)
        }
        self._requests[request.id] = choices  # only now, so that a constraint that raises leaves nothing behind
        for sequence in choices.values():
            self._scheduler.add(sequence)

    def abort(self, request_id: str, index: int | None = None) -> None:
        """Drop one choice of a request, or all. Nothing more is heard of them. Finished ones are ignored."""
        choices = self._requests.get(request_id, {})
        for each in list(choices) if index is None else choices.keys() & {index}:
            self._scheduler.finish(choices[each])
            self._forget(request_id, each)
        self._tiers.poll()

    def step(self) -> list[Output]:
        """Launch the next step, then wait for the one before it and return what that produced."""
        speculator, depth = self._speculator, MAX_STEPS_IN_FLIGHT
        if speculator:
            speculator.before_step()
            depth = 1 if speculator.needs_results else depth
        while self._runner.steps_in_flight < depth and (plan := self._scheduler.plan()):
            self._runner.launch(plan)
        if not self._runner.steps_in_flight:
            self._tiers.copies.wait(_COPY_WAIT)
            return []
        step = self._runner.collect()
        if step.prefilled:
            self._tiers.compute_pace.observe(step.seconds, step.tokens)
        outputs = self._scheduler.complete(step.outcomes, step.seconds)
        self._runner.resume()
        if speculator:
            speculator.after_step(step, last_in_flight=not self._runner.steps_in_flight)
        self._tiers.poll()
        for output in outputs:
            if output.finish_reason:
                self._forget(output.request_id, output.index)
        return outputs

    def generate(self, prompts: Iterable[list[int]], sampling: SamplingParams | None = None) -> list[list[int]]:
        """Run prompts to their ends on an idle engine, and return the tokens generated for each."""
        if self._requests:
            raise RuntimeError("generate would swallow the outputs of unfinished requests")
        sampling = sampling or SamplingParams(**self.info.sampling_defaults)  # type: ignore[arg-type]
        replies: dict[str, list[int]] = {}
        try:
            for number, prompt in enumerate(prompts):
                replies[str(number)] = []
                self.add(Request(id=str(number), prompt=prompt, sampling=sampling))
            while self.busy:
                for output in self.step():
                    if output.error:
                        raise RuntimeError(output.error)
                    replies[output.request_id] += output.token_ids
        finally:
            for request_id in replies:
                self.abort(request_id)
        return list(replies.values())

    def reset_prefix_cache(self) -> None:
        """Empty every tier, the disk's files included. Running requests go on."""
        self._scheduler.cache.clear()

    def stats(self) -> EngineStats:
        scheduler, runner = self._scheduler, self._runner
        return EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_usage=scheduler.cache.usage,
            prefix_query_tokens=scheduler.prefix_query_tokens,
            prefix_hit_tokens=scheduler.prefix_hit_tokens,
            preemptions=scheduler.preemptions,
            replayed_steps=runner.replayed_steps,
            eager_steps=runner.eager_steps,
            step_tokens=runner.step_tokens,
            padding_tokens=runner.padding_tokens,
            peak_borrowed_bytes=runner.graphs.peak_borrowed,
            tiers=scheduler.cache.stats(),
            speculation=deepcopy(self._speculator.stats) if self._speculator else DraftStats(),
            hisparse=self._hisparse.stats() if self._hisparse else HiSparseStats(),
        )

    def close(self) -> None:
        """Write pending pages to the disk tier, then let go of threads and locks."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _forget(self, request_id: str, index: int) -> None:
        del self._requests[request_id][index]
        if not self._requests[request_id]:
            del self._requests[request_id]


def _choice_seed(seed: int, index: int) -> int:
    """Choice 0 keeps the request's seed. The others are hashed, so that they repeat no nearby seed's answer."""
    return int.from_bytes(sha256(f"{seed}:{index}".encode()).digest()[:8]) if index else seed
