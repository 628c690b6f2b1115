"""Fetches a step's rows of Engram's tables, which are on the host, into a buffer that its recording reads.

Rows depend on tokens alone. A prompt's are fetched while the step before runs. A sampled token may still be on the
device then, so its rows are fetched in the stream's order, between the two steps.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spillgate.engine.devices.arena import Arena
from spillgate.engine.models.decoder import Decoder
from spillgate.engine.models.hyper_stack import HyperStack
from spillgate.engine.models.layers.engram import Table
from spillgate.engine.models.model import Model
from spillgate.engine.runner.inputs import InputLayout
from spillgate.kernels.interface import Replay
from spillgate.kernels.slots import HEADER_WORDS, NO_TOKEN

_READERS = 16  # a disk is quick only with many reads under way
_FEW = 8  # tokens, whose rows are not worth waking a thread for
_DECODED_AT_ONCE = 512  # tokens; their bytes are on the device for a moment, outside the arena

Ints = NDArray[np.int32]
Stored = dict[int, list[Tensor]]  # by table and plane: [tokens, lookups, bytes]


def tables_of(model: Model) -> dict[int, Table]:
    """By their places in the spec's."""
    layers = cast(HyperStack, cast(Decoder, model).stack).layers
    return {layer.engram.index: layer.engram.table for layer in layers if layer.engram}


class EngramLookups:
    def __init__(self, model: Model, layout: InputLayout, slot_table: Tensor, static: Arena) -> None:
        assert model.spec.engram
        self._spec = spec = model.spec.engram
        self._tables, self._fields, self._tokens = tables_of(model), layout.fields, slot_table[:, HEADER_WORDS:]
        shape = len(spec.layers), layout.capacity.tokens, spec.lookups * spec.head_size
        self.values = static.take(*shape, dtype=model.activation_dtype).transpose(0, 1)
        self._back = np.arange(spec.longest, dtype=np.int32)
        self._known: dict[int, Ints] = {}  # by slot: the tokens that its sequence came with
        self._readers = ThreadPoolExecutor(_READERS, "spillgate-engram")

    def before(self, forward: Replay, inputs: Ints, tokens: int, new_seqs: list[tuple[int, Ints]]) -> Replay:
        """Begin on an encoded step. The result fetches the rest, and then runs its forward pass."""
        for file in (file for table in self._tables.values() for file in table.files):
            file.require_unchanged()
        self._known |= {slot: state[HEADER_WORDS:] for slot, state in new_seqs}
        slots, positions, drafts = (inputs[self._fields[name]][:tokens] for name in ("slots", "positions", "drafts"))
        places = positions[:, None] - self._back  # of each row's token and of those before it
        recent, is_late = np.full(places.shape, NO_TOKEN, np.int32), np.ones(tokens, bool)
        for start, stop in pairwise([*np.flatnonzero(np.diff(slots, prepend=-1)), tokens]):
            known = self._known.get(slots[start], ())
            if (count := min(stop - start, len(known) - positions[start])) > 0:
                run = slice(start, start + count)
                recent[run], is_late[run] = np.take(known, places[run], mode="clip"), False

        staging = partial(torch.empty, tokens, self._spec.lookups, dtype=torch.uint8, pin_memory=self.values.is_cuda)
        stored = {at: [staging(plane.shape[1]) for plane in table.planes] for at, table in self._tables.items()}
        early, late = np.flatnonzero(~is_late), np.flatnonzero(is_late)
        reads = self._read(stored, early, recent[early], places[early])
        # A draft is not in the slot table yet. It is the token of its own row, so many rows back.
        rows, late_slots = late[:, None] - self._back, slots[late, None]
        is_ours = (rows >= 0) & (slots.take(rows, mode="clip") == late_slots)
        given = np.where(is_ours, drafts.take(rows, mode="clip"), NO_TOKEN)

        def run_all() -> None:
            if len(late):
                sampled = self._tokens[torch.from_numpy(late_slots), torch.from_numpy(places[late].clip(0))].cpu()
                reads.extend(
                    self._read(stored, late, np.where(given == NO_TOKEN, sampled.numpy(), given), places[late])
                )
            for read in reads:
                read.result()
            for at, table in self._tables.items():
                for part in (slice(row, row + _DECODED_AT_ONCE) for row in range(0, tokens, _DECODED_AT_ONCE)):
                    table.decode(self.values[:tokens, at][part], [plane[part] for plane in stored[at]])
            forward()

        return run_all

    def _read(self, stored: Stored, rows: NDArray[np.intp], recent: Ints, places: Ints) -> list[Future[None]]:
        """For some of a step's rows, given the tokens at their `places`."""
        if not len(rows):
            return []
        found = self._spec.rows_for(np.where(places < 0, self._spec.pad_token, recent))

        def read(part: slice) -> None:
            for at, table in self._tables.items():
                table.read([plane.numpy() for plane in stored[at]], rows[part], found[at, part])

        if len(rows) > _FEW:
            size = -(-len(rows) // _READERS)
            return [self._readers.submit(read, slice(at, at + size)) for at in range(0, len(rows), size)]
        for at, table in self._tables.items():
            for file in () if self._spec.resident else table.files:
                file.ask_for(found[at])
        read(slice(None))
        return []
