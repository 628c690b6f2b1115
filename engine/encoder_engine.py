"""The engine of an encoder. It is driven as `Engine` is, but a request is done in the one step that takes it."""

import logging
import time
from collections import OrderedDict
from concurrent.futures import Future
from contextlib import ExitStack, closing
from typing import Self

import torch

from spillgate.engine.api import Constraint, EngineStats, Output, Prefill, RemoteHold, Request
from spillgate.engine.config import EngineConfig
from spillgate.engine.devices.arena import Arena
from spillgate.engine.devices.base import Device
from spillgate.engine.errors import RequestError
from spillgate.engine.pooling.head import NOT_FINITE
from spillgate.engine.pooling.recipe import Recipe
from spillgate.engine.sleep import Sleep
from spillgate.engine.startup.encoder import start_encoder
from spillgate.engine.startup.launch import open_own_device

logger = logging.getLogger(__name__)


class EncoderEngine:
    def __init__(self, config: EngineConfig, recipe: Recipe, device: Device | None = None) -> None:
        with ExitStack() as resources:
            self._device = device = device or resources.enter_context(closing(open_own_device(config)))
            self.info, self._forward, self._arena, self.sleepables = start_encoder(config, recipe, device)
            self._resources = resources.pop_all()
        device.settle()
        self.lost: Future[str] = Future()  # it has no ranks to lose
        self._sleep = Sleep(None, self.sleepables)
        self.unfinished: dict[str, list[int]] = {}  # as a decoder's choices are
        self._waiting: dict[str, Request] = {}
        self._queues: dict[int, OrderedDict[str, Request]] = {}  # the same, by priority
        self._steps = self._step_tokens = self._resets = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def add(self, request: Request, constraint: Constraint | None = None) -> None:
        self.info.check(request)
        if request.id in self._waiting:
            raise RequestError("id", f"a request with the id {request.id!r} is still unfinished")
        self.wake_up()
        self.unfinished[request.id] = [0]
        self._waiting[request.id] = self._queues.setdefault(request.priority, OrderedDict())[request.id] = request

    def abort(self, request_id: str, index: int | None = None) -> None:
        if request := self._waiting.pop(request_id, None):
            del self.unfinished[request_id], self._queues[request.priority][request_id]
            if not self._queues[request.priority]:
                del self._queues[request.priority]

    def step(self, may_wait: bool = True) -> list[Output]:
        if not (batch := self._schedule()):
            return []
        prefill = Prefill(scheduled_at=time.monotonic(), cached_tokens=0)
        results: list[torch.Tensor] = []

        def run() -> None:
            with torch.inference_mode():
                results.append(self._forward(Arena(self._arena), batch).cpu())

        try:
            self._device.submit(run)()  # after the steps of the models beside it
        except (torch.OutOfMemoryError, MemoryError) as error:
            logger.error("A step ran out of memory, which fails its requests. %s", error)
            return [_failure(request, "the device ran out of memory") for request in batch]
        (pooled,) = results
        return [
            Output(request.id, 0, [], prefill=prefill, finish_reason="length", pooled=row.tobytes())
            if is_finite
            else _failure(request, NOT_FINITE)
            for request, row, is_finite in zip(batch, pooled.numpy(), pooled.isfinite().all(1).tolist(), strict=True)
        ]

    def pause(self, seconds: float = 0) -> list[Output]:
        """Nothing is ever in flight."""
        return []

    def reset_prefix_cache(self) -> None:
        self._resets += 1

    def release_hold(self, hold: RemoteHold | str) -> None:
        """It keeps no pages."""

    def sleep(self) -> None:
        if self._waiting:
            raise RuntimeError("an engine cannot sleep while requests are unfinished")
        self._sleep.begin()

    def wake_up(self) -> None:
        self._sleep.end()

    def stats(self) -> EngineStats:
        return EngineStats(
            waiting=len(self._waiting),
            is_sleeping=self._sleep.is_sleeping,
            resets=self._resets,
            eager_steps=self._steps,
            step_tokens=self._step_tokens,
        )

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _schedule(self) -> list[Request]:
        """By priority, then by arrival. Nobody overtakes a prompt that does not fit, so long ones cannot starve."""
        batch: list[Request] = []
        tokens = 0
        for request in (each for priority in sorted(self._queues) for each in self._queues[priority].values()):
            if batch and (
                tokens + len(request.prompt) > self.info.max_num_batched_tokens or len(batch) == self.info.max_num_seqs
            ):
                break
            batch.append(request)
            tokens += len(request.prompt)
        for request in batch:
            self.abort(request.id)
        self._steps, self._step_tokens = self._steps + bool(batch), self._step_tokens + tokens
        return batch


def _failure(request: Request, cause: str) -> Output:
    return Output(request.id, 0, [], finish_reason="error", error=cause)
