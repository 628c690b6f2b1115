"""Runs one sequence through a model with no scheduler and no sampler, for a look at its cache or its logits."""

from array import array
from collections.abc import Sequence
from functools import partial
from typing import Self

import torch
from torch import Tensor

from spillgate.engine.batch import ScheduledSeq
from spillgate.engine.devices.arena import Arena, endless_arena, measure
from spillgate.engine.devices.base import Device
from spillgate.engine.models.cache_layout import PageLayout, StateLayout
from spillgate.engine.models.model import Model
from spillgate.engine.runner.graphs import record
from spillgate.engine.runner.inputs import Capacity
from spillgate.engine.runner.stages import Stages
from spillgate.kernels.interface import Kernels, Replay
from spillgate.kernels.tracing import trace
from spillgate.kernels.types import Launch, PagedKV

CHUNK = 128  # the most tokens in a step


class Probe:
    def __init__(self, model: Model, kernels: Kernels, device: Device, groups: list[PageLayout], context: int) -> None:
        self._kernels, self._device = kernels, device
        self._capacity = capacity = Capacity(CHUNK, 1, 1, context, groups[0].page_size, len(groups))
        self._length = 0
        self.bytes_per_token = sum(each.nbytes for each in groups if each.grows) // capacity.page_size

        static = endless_arena()
        pools = [endless_arena().take(each.nbytes, dtype=torch.uint8) for each in groups]
        forward = partial(Stages(model, capacity, static, groups, pools, ()).forward, rows=CHUNK)
        self._arena = device.allocate(measure(lambda arena: trace(kernels, partial(forward, arena=arena))))
        pages = [1 if isinstance(each, StateLayout) else self._pages_for(context) for each in groups]
        self._pools = [device.allocate(n * each.nbytes).view(n, -1) for n, each in zip(pages, groups, strict=True)]
        pools = [pool.flatten() for pool in self._pools]
        self._stages = Stages(model, capacity, Arena(device.allocate(static.peak)), groups, pools, ())

    @property
    def caches(self) -> list[list[PagedKV]]:
        """By group, then by layer. The sequence fills the pages in their order."""
        return list(self._stages.attention_inputs.caches.values())

    def extend(self, tokens: Sequence[int]) -> Self:
        """By at most CHUNK tokens."""
        self._bind(self._length, tokens, Launch.EAGER)
        self._stages.forward(self._kernels, Arena(self._arena), len(tokens))
        self._length += len(tokens)
        return self

    def logits(self) -> Tensor:
        """Of the tokens that came last."""
        stages = self._stages
        logits = stages.hidden.new_empty(int(stages.inputs["live_tokens"]), stages.model.head.outputs)
        self._project(self._kernels, logits)
        return logits

    def record_decode(self, context: int) -> Replay:
        """For timing only: the last token of `context`, up to its logits. Pages not yet filled repeat earlier ones."""
        filled = self._pages_for(self._length)
        for pool in self._pools:
            pool[filled:] = pool[torch.arange(len(pool))[filled:] % filled]
        self._bind(context - 1, [0], Launch.DECODES if self._kernels.records_decodes else Launch.RECORDED)
        logits = self.logits()

        def step(kernels: Kernels) -> None:
            self._stages.forward(kernels, Arena(self._arena), 1)
            self._project(kernels, logits)

        return (
            record(self._device, self._kernels, step) if self._stages.model.recordable else partial(step, self._kernels)
        )

    def _bind(self, start: int, tokens: Sequence[int], launch: Launch) -> None:
        stages, pages = self._stages, array("i", range(self._pages_for(start + len(tokens))))
        # The host gives a step its tokens in the way that it gives drafts.
        seq = ScheduledSeq(0, start, len(tokens), [pages] * len(self._pools), drafts=tuple(tokens))
        seq.source, seq.targets = 0 if start else -1, ((len(tokens) - 1, 0),)
        staged = torch.zeros(stages.layout.words, dtype=torch.int32)
        batch = stages.layout.encode([seq], staged.numpy())
        stages.inputs.buffer.copy_(staged)
        if stages.engram:
            stages.engram.before(lambda: None, staged.numpy(), len(tokens), [])()
        stages.attention_inputs.prepare_attention(self._kernels, batch, len(tokens), launch)

    def _project(self, kernels: Kernels, logits: Tensor) -> None:
        stages = self._stages
        stages.model.project(kernels, logits, stages.hidden[: len(logits)], stages.inputs["live_tokens"])

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._capacity.page_size)
