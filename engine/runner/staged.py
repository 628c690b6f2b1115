"""The device work of a pipeline's stages, where it differs from one rank's."""

from torch import Tensor

from spillgate.engine.devices.arena import Arena
from spillgate.engine.models.cache_layout import PageLayout
from spillgate.engine.models.drafters.base import Drafter
from spillgate.engine.runner.drafting import DraftStages
from spillgate.engine.runner.inputs import HostBatch
from spillgate.engine.runner.stages import Stages
from spillgate.kernels.interface import Kernels


class EarlyStages(Stages):
    """Before the last, a stage has no logits."""

    samples = False

    def sample(self, kernels: Kernels, arena: Arena, rows: int) -> None:
        pass

    def score_prompt(self, kernels: Kernels, arena: Arena, rows: range) -> None:
        pass

    def take_masks(self, masks: Tensor) -> None:
        pass


class PipelinedDraftStages(DraftStages):
    """A first draft starts from the state that its row left, which a later microbatch would write over."""

    def __init__(
        self, drafter: Drafter, kernels: Kernels, target: Stages, static: Arena, layout: PageLayout, pool: Tensor
    ) -> None:
        super().__init__(drafter, kernels, target, static, layout, pool)
        has_all_rows = drafter.follows_target and len(self._states) == target.capacity.tokens
        self._of_step = static.take(*self._states.shape, dtype=self._states.dtype) if has_all_rows else None

    def join_step(self, batch: HostBatch) -> None:
        """Put the states of the step's microbatches so far at their rows in the step."""
        if self._of_step is not None:
            stop = batch.first_row + batch.tokens
            self._of_step[batch.first_row : stop] = self._states[: batch.tokens]
            if batch.first_row:
                self._states[:stop] = self._of_step[:stop]
