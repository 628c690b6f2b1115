"""Calls into a request's Constraint. It is the caller's code, so what it raises fails that request alone."""

import logging
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING

from spillgate.engine.api import Constraint
from spillgate.engine.plan import Plan

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

logger = logging.getLogger(__name__)


def accepts(constraint: Constraint, token: int) -> bool:
    try:
        return constraint.accept(token)
    except Exception as error:
        _report(error)
        return False


def allowed_prefix(constraint: Constraint, drafts: list[int]) -> list[int]:
    allowed = list(takewhile(partial(accepts, constraint), drafts))
    try:
        if allowed:
            constraint.rollback(len(allowed))
    except Exception as error:
        _report(error)
        return drafts  # `fill_masks` then meets the same fault, and fails the request
    return allowed


def fill_masks(plan: Plan, masks: "NDArray[np.int32]") -> None:
    """Write the mask of each constrained row that is sampled."""
    row = 0
    for work in plan:
        if work.constraint:
            try:
                work.constraint.fill_mask(masks[row])
                for at, token in enumerate(work.drafts, row + 1):
                    work.constraint.accept(token)
                    work.constraint.fill_mask(masks[at])
                if work.drafts:
                    work.constraint.rollback(len(work.drafts))
            except Exception as error:
                _report(error)
                masks[row : row + work.samples] = 0
        row += work.samples


def _report(error: Exception) -> None:
    logger.warning("A request's constraint raised %s", type(error).__name__)  # its text could quote the prompt
