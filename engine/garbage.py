"""Python's cycle collector, set for a process that does nothing but run an engine."""

import gc


def calm_collector() -> None:
    """Call it once the engine has started."""
    gc.freeze()  # a full collection of torch's objects would stall every stream
    gc.set_threshold(50_000)  # a step's objects are in no cycle, and should be gone before a collection sees them


def collect_frozen_too() -> None:
    """A plain collection passes over whatever was there at a freeze, even if it was dead by then."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()
    if was_frozen:
        gc.freeze()
