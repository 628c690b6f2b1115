"""A step's inputs for tail-only prefill: a second batch, of the rows that go through the last layers."""

from array import array
from collections.abc import Callable, Iterable

from torch import Tensor

from spillgate.engine.batch import ScheduledBatch
from spillgate.engine.models.model import TailRows
from spillgate.kernels.types import Batch, Rows

_NARROWED = "slots", "positions", "sequences", "adapters"
_BY_ROW = *_NARROWED, "rows", "places"


def sizes(tokens: int, sequences: int) -> dict[str, int]:
    others = {"live": 1, "row_starts": sequences + 1, "seen_from": sequences}
    return {f"tail_{name}": size for name, size in (dict.fromkeys(_BY_ROW, tokens) | others).items()}


def encode(
    scheduled: ScheduledBatch, row_starts: list[int], fields: dict[str, Iterable[int]]
) -> "dict[str, array[int]]":
    """`fields` are the step's own."""
    columns = {name: array("i", fields[name]) for name in _NARROWED if name in fields}
    rows, places, starts = array("i"), array("i"), array("i", [0])
    for seq, first in zip(scheduled, row_starts, strict=False):
        places += array("i", [len(rows)]) * seq.skipped
        rows.extend(range(first + seq.skipped, first + seq.length))
        places.extend(range(starts[-1], len(rows)))
        starts.append(len(rows))
    if len(rows) < len(places):
        columns = {name: array("i", map(column.__getitem__, rows)) for name, column in columns.items()}
    values = columns | {"rows": rows, "places": places, "row_starts": starts, "live": starts[-1:]}
    values["seen_from"] = array("i", [seq.seen_from for seq in scheduled])
    return {f"tail_{name}": each for name, each in values.items()}


def view(field: Callable[[str], Tensor], rows: int, skipped: int) -> TailRows:
    slots, positions, sequences, adapters, taken = (field(f"tail_{name}")[: rows - skipped] for name in _BY_ROW[:-1])
    batch = Batch(Rows(field("tail_live"), slots, positions), sequences, field("tail_row_starts"))
    return TailRows(batch, taken, field("tail_places")[:rows], field("tail_seen_from"), adapters)
