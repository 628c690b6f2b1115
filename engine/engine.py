"""The engine: a scheduler and a runner, stepped by whoever owns the loop."""

import os
import random
from array import array
from collections.abc import Collection, Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from hashlib import sha256
from itertools import count
from typing import Self

from spillgate.engine.api import (
    AdapterStats,
    Constraint,
    DraftStats,
    EngineStats,
    ExpertStats,
    HiSparseStats,
    Output,
    RemoteHold,
    Request,
    SamplingParams,
    TransferStats,
)
from spillgate.engine.config import EngineConfig
from spillgate.engine.constraints import Bans, GrammarState
from spillgate.engine.errors import RequestError
from spillgate.engine.images import PromptImages
from spillgate.engine.kv.page_table import SeqPages
from spillgate.engine.runner.runner import MAX_STEPS_IN_FLIGHT, Collected
from spillgate.engine.scheduler.long_contexts import LongContexts
from spillgate.engine.scheduler.sequence import Sequence
from spillgate.engine.scheduler.slow_grammars import SlowGrammars
from spillgate.engine.sleep import Sleep
from spillgate.engine.startup.build import start
from spillgate.engine.startup.launch import lead, open_own_device
from spillgate.engine.startup.offload import FLUSH_SECONDS
from spillgate.engine.startup.ranks import SingleRank
from spillgate.engine.watermark.config import parse_watermark_config

_COPY_WAIT = 0.005  # seconds; the caller gets its turn back to take in new requests


class Engine:
    """Loads the model at once, or raises StartupError. Use it from one thread."""

    def __init__(self, config: EngineConfig, rank: SingleRank | None = None) -> None:
        """`rank` is its place on a device that it shares."""
        self._config = config
        self._watermark = parse_watermark_config(config.watermark_config)
        with ExitStack() as resources:
            if config.layout.engine_size > 1 or config.layout.in_lockstep:
                rank = lead(config, resources)
            elif not rank:
                rank = SingleRank(config, resources.enter_context(closing(open_own_device(config))), resources)
            parts = start(rank)
            self._resources = resources.pop_all()
        self.info, self.scheduler, self._runner = parts.info, parts.scheduler, parts.runner
        self._speculator, self._hisparse, self._image_rules = parts.speculator, parts.hisparse, parts.image_rules
        self._tiers, self._connector, self._experts = self.scheduler.cache.tiers, parts.connector, parts.experts
        self.sleepables, self._sleep = parts.sleepables, Sleep(self.scheduler.cache, parts.sleepables)
        self.unfinished: dict[str, dict[int, Sequence]] = {}  # unfinished choices, by index
        self._slow_grammars = SlowGrammars(self.scheduler, self.unfinished)
        self._long_contexts = parts.long_rope and LongContexts(
            parts.long_rope.after, self.scheduler, self.unfinished, self._slow_grammars
        )
        self._adapters = parts.adapters
        self._order, self._resets = count(), 0
        self.lost = rank.lost  # a future, which says why if one of several ranks ends
        self._rank, self.bell = rank, rank.bell
        is_first = config.seed is None or not config.engine_number  # or engines would repeat each other's samples
        self._seeds = random.Random(config.seed if is_first else f"{config.seed} {config.engine_number}")

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""
        is_moving_pages = self._tiers.copies.expected or any(
            part and part.busy for part in (self._connector, self._adapters)
        )
        return bool(self.unfinished or self._runner.steps_in_flight or is_moving_pages or self._rank.is_wanted)

    @property
    def is_sleeping(self) -> bool:
        return self._sleep.is_sleeping

    def add(self, request: Request, constraint: Constraint | None = None) -> None:
        """Queue a request, or raise RequestError. Each choice gets its own copy of `constraint`.

        A sleeping engine is woken first.
        """
        self.info.check(request)
        if request.id in self.unfinished:
            raise RequestError("id", f"a request with the id {request.id!r} is still unfinished")
        self.wake_up()
        seed = self._seeds.getrandbits(64) if request.sampling.seed is None else request.sampling.seed
        # With the prefix cache off, a salt that nobody else has still lets the request's own choices share.
        salt = (request.cache_salt or "").encode(errors="surrogatepass")
        salt = salt if self._config.enable_prefix_caching else os.urandom(16)
        prompt = SeqPages(array("i", request.prompt), salt, request.priority)
        prompt.adapter = self._adapters.find(request.adapter) if self._adapters else None
        images = None
        if request.images and self._image_rules:
            images = PromptImages(request, self._image_rules, self.info.block_size)
            prompt.extra_keys = images.page_key
        if self._long_contexts:
            self._long_contexts.mark(prompt)
        if request.sampling.has_bans:
            constraint = Bans(request.sampling, self.info.vocab_size, constraint)
        choices = {
            index: Sequence(
                request,
                index,
                order=next(self._order),
                seed=_choice_seed(seed, index),
                seq_pages=prompt.fork(),
                eos_tokens=self.info.eos_token_ids,
                grammar=GrammarState(constraint, self.info.vocab_size) if constraint else None,
                watermark=self._watermark,
                images=images,
            )
            for index in range(request.n)
        }
        self.unfinished[request.id] = choices  # only now, so that a constraint that raises leaves nothing behind
        if self._adapters and prompt.adapter:
            self._adapters.add(request.id, choices, prompt.adapter)
        else:
            self._look_up(request.id)

    def abort(self, request_id: str, index: int | None = None) -> None:
        """Drop one choice of a request, or all. Nothing more is heard of them. Finished ones are ignored."""
        choices = self.unfinished.get(request_id, {})
        for each in list(choices) if index is None else choices.keys() & {index}:
            if request_id not in self._unscheduled:
                self.scheduler.finish(choices[each])
            self._forget(request_id, each, completed=index is not None)
        self._tiers.poll()

    def step(self, may_wait: bool = True) -> list[Output]:
        """Launch the next step, then wait for the one before it and return what that produced."""
        runner = self._runner
        self._launch()
        failures = self._failed_transfers()  # scheduling may be what learns of them
        if not runner.steps_in_flight:
            if self._rank.is_wanted:
                self._rank.keep_step()
            else:
                self._tiers.copies.wait(_COPY_WAIT * may_wait)
            return failures
        step, outputs = self._collect()
        if self._speculator and not (runner.steps_in_flight or self._speculator.is_drafting):
            self._launch()  # the device is idle, and would be for as long as the caller takes over the outputs
        self._observe(step)
        return failures + outputs

    def generate(self, prompts: Iterable[list[int]], sampling: SamplingParams | None = None) -> list[list[int]]:
        """Run prompts to their ends on an idle engine, and return the tokens generated for each."""
        if self.unfinished:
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
        """Empty every tier. Running requests go on. The lower tiers take a while, and their stats tell how it went."""
        self._resets += 1
        self.scheduler.cache.clear()

    def release_hold(self, hold: RemoteHold | str) -> None:
        """End a hold that no request will use: a peer's, or by its name one of ours."""
        if self._connector:
            self._connector.release(hold)

    def sleep(self) -> None:
        """Give back the memory of the weights, the arena and the KV pool. No request may be unfinished."""
        if self.unfinished:
            raise RuntimeError("an engine cannot sleep while requests are unfinished")
        self.pause(FLUSH_SECONDS)
        self._sleep.begin()

    def pause(self, seconds: float = 0.001) -> list[Output]:
        """Let go of all pages, once they are in the host tier; those below get `seconds`. Sequences resume by a hit."""
        outputs = []
        while self._runner.steps_in_flight:
            outputs += self._collect()[1]
        if self._speculator:
            self._speculator.before_step()
        for sequence in self.scheduler.running[::-1]:
            self.scheduler.requeue(sequence)
        if self._adapters:
            self._adapters.settle()
        self._tiers.evacuate(seconds)
        return outputs

    def wake_up(self) -> None:
        """Raises WakeError, and then sleeps on."""
        self._sleep.end()

    def stats(self) -> EngineStats:
        scheduler, runner = self.scheduler, self._runner
        return EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + sum(len(self.unfinished[each]) for each in self._unscheduled),
            is_sleeping=self.is_sleeping,
            kv_usage=scheduler.cache.usage,
            prefix_query_tokens=scheduler.prefix_query_tokens,
            prefix_hit_tokens=scheduler.prefix_hit_tokens,
            preemptions=scheduler.preemptions,
            resets=self._resets,
            replayed_steps=runner.replayed_steps,
            eager_steps=runner.eager_steps,
            step_tokens=runner.step_tokens,
            step_sizes=dict(runner.step_sizes),
            padding_tokens=runner.padding_tokens,
            peak_borrowed_bytes=runner.graphs.peak_borrowed,
            tiers=scheduler.cache.stats(),
            speculation=_snapshot(self._speculator.stats) if self._speculator else DraftStats(),
            hisparse=self._hisparse.stats() if self._hisparse else HiSparseStats(),
            adapters=self._adapters.stats() if self._adapters else AdapterStats(),
            experts=self._experts.stats() if self._experts else ExpertStats(),
            transfer=self._connector.stats() if self._connector else TransferStats(),
        )

    def close(self) -> None:
        """Write pending pages to the lower tiers, then let go of threads and locks."""
        if self._connector:
            for request_id in self.unfinished:
                self._connector.finish(request_id, completed=False)
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _unscheduled(self) -> Collection[str]:
        """The requests that wait for other machines, or for their adapter's content to be known."""
        remote = self._connector.waiting_for_remote if self._connector else {}
        return remote.keys() | self._adapters.waiting if self._adapters and self._adapters.waiting else remote

    def _look_up(self, request_id: str) -> None:
        if self._connector:
            choice, size = next(iter(self.unfinished[request_id].values())), self.info.block_size
            reusable = choice.seq_pages.keys(size)[: (len(choice.tokens) - 1) // size]
            self._connector.add(choice.request, reusable, self.scheduler.cache)
        else:
            self._enqueue(request_id)

    def _enqueue(self, request_id: str) -> None:
        for sequence in self.unfinished[request_id].values():
            if self._long_contexts:
                self._long_contexts.admit(sequence)
            self.scheduler.add(sequence)

    def _launch(self) -> None:
        """Take in what has become ready: remote pages, slow masks and drafts. Then launch the steps that can be."""
        for request_id in self._adapters.take_ready() if self._adapters else ():
            self._look_up(request_id)
        if self._connector:
            self._tiers.poll()
            self._connector.poll()
            for request_id in self._connector.take_ready():
                self._enqueue(request_id)
        self._slow_grammars.poll(self._runner.mask_builder.take_late())
        if self._speculator:
            self._speculator.before_step()
        depth = 1 if self._speculator and self._speculator.needs_results else MAX_STEPS_IN_FLIGHT
        while self._runner.steps_in_flight < depth and (batch := self.scheduler.schedule()):
            self._runner.launch(batch)
        if self._adapters:
            self._adapters.load_ahead()

    def _collect(self) -> tuple[Collected, list[Output]]:
        step = self._runner.collect()
        self._slow_grammars.poll(self._runner.mask_builder.take_late())
        outputs = self.scheduler.update(step.seq_results)
        self._runner.launch_sampling()
        self._after_step(step, outputs)
        return step, outputs

    def _after_step(self, step: Collected, outputs: list[Output]) -> None:
        if self._long_contexts:
            self._long_contexts.after_step(outputs)
        if self._speculator:
            self._speculator.after_step(step, last_in_flight=not self._runner.steps_in_flight)
        for output in outputs:
            if output.prefill and self._connector:
                self._connector.on_output(output)
            if output.finish_reason:
                self._forget(output.request_id, output.index, completed=not output.error)
        self._tiers.poll()

    def _observe(self, step: Collected) -> None:
        self.scheduler.observe(step.seconds)
        if step.prefilled:
            self._tiers.compute_pace.observe(step.seconds, step.tokens)
        if self._speculator:
            self._speculator.observe(step)

    def _failed_transfers(self) -> list[Output]:
        outputs = []
        for part in self._connector, self._adapters:
            for request_id, cause in part.failures() if part else ():
                outputs += [choice.failure(cause) for choice in self.unfinished[request_id].values()]
                self.abort(request_id)
        return outputs

    def _forget(self, request_id: str, index: int, completed: bool) -> None:
        del self.unfinished[request_id][index]
        if not self.unfinished[request_id]:
            del self.unfinished[request_id]
            if self._connector:
                self._connector.finish(request_id, completed)
            if self._adapters:
                self._adapters.finish(request_id)


def _snapshot(stats: DraftStats) -> DraftStats:
    return replace(stats, accepted_per_position=stats.accepted_per_position[:])


def _choice_seed(seed: int, index: int) -> int:
    """Choice 0 keeps the request's seed. The others are hashed, so that they repeat no nearby seed's answer."""
    return int.from_bytes(sha256(f"{seed}:{index}".encode()).digest()[:8]) if index else seed
