"""One rank's part in the passes of engines that share their experts."""

from collections.abc import Callable
from dataclasses import dataclass

from spillgate.engine.devices.arena import Arena, endless_arena
from spillgate.engine.models.layers.divided import ExchangedExperts, exchanges_in
from spillgate.engine.runner.drafting import DraftStages
from spillgate.engine.runner.graphs import GraphPool, Stage, frozen_garbage
from spillgate.engine.runner.stages import Stages
from spillgate.kernels.interface import Kernels
from spillgate.kernels.tracing import trace

Meet = Callable[[int, int], tuple[int, int]]  # from the stage and the tokens that this engine wants, to those agreed


@dataclass(frozen=True, eq=False)
class _Pass:
    kernels: Kernels
    stage: Stage
    most: int  # rows
    layers: list[tuple[ExchangedExperts, int]]
    target: Stages

    def serve(self, kernels: Kernels, arena: Arena, rows: int) -> None:
        """The stage's experts alone. It writes only to the arena, so it may come between any two of our own stages."""
        step = self.target.attention_inputs.step(kernels, arena, rows)
        for layer, most in self.layers:
            layer.serve(step, min(rows, most))


class Turns:
    def __init__(
        self, meet: Meet, graphs: GraphPool, kernels: Kernels, stages: Stages, drafting: DraftStages | None
    ) -> None:
        def traced(kernels: Kernels, stage: Stage, most: int) -> _Pass:
            arena = endless_arena()
            layers = exchanges_in(trace(kernels, lambda tracer: stage(tracer, arena, most)))
            return _Pass(kernels, stage, most, layers, stages)

        # The target's comes last, so that engines which draft less wait for the others, and all verify together.
        drafts = [traced(drafting.kernels, *each) for each in drafting.most_rows.items()] if drafting else []
        drafts.sort(key=lambda each: not drafting or each.stage != drafting.ingest)
        self._passes = [each for each in drafts if each.layers]
        self._passes.append(traced(kernels, stages.forward, stages.capacity.tokens))
        self._numbers = {each.stage: number for number, each in enumerate(self._passes)}
        self._meet, self._graphs = meet, graphs
        graphs.agree = self._agree

    def record(self) -> None:
        """On the device's stream, once the stages themselves have been."""
        with frozen_garbage():
            for each in self._passes:
                for rows in reversed(self._graphs.sizes(each.stage)):
                    self._graphs.record(each.kernels, each.serve, rows)

    def help(self, number: int, tokens: int) -> None:
        """Run the experts of a stage that others want, if `number` is that of one."""
        if number < len(self._passes):
            each = self._passes[number]
            self._graphs.run(each.kernels, each.serve, self._rows(each, tokens))

    def _agree(self, stage: Stage, tokens: int) -> int | None:
        ours = self._numbers.get(stage, self._numbers.get(getattr(stage, "func", stage)))  # images come by `partial`
        if ours is None:
            return None
        while (agreed := self._meet(ours, tokens))[0] != ours:
            self.help(*agreed)
        return self._rows(self._passes[ours], agreed[1])

    def _rows(self, each: _Pass, tokens: int) -> int:
        return self._graphs.bucket(each.stage, tokens) or min(each.most, tokens + -tokens % each.kernels.row_multiple)
