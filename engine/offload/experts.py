"""Brings experts into their slots: from pinned host memory, from disk, or from disk through host memory."""

import logging
import time
from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor

from spillgate.engine.api import ExpertStats
from spillgate.engine.errors import StartupError
from spillgate.engine.offload.direct_io import ReadQueue
from spillgate.engine.offload.expert_files import ExpertFiles
from spillgate.kernels.expert_slots import FULL_HEAT, UNUSED, ExpertSlots, Wave
from spillgate.kernels.interface import Kernels

logger = logging.getLogger(__name__)

_DEPTH = 256  # reads in flight

Users = Callable[[slice], list[int]] | None  # as for the cache's `Source`
Repack = Callable[[int], Tensor]  # an expert's record, on the host, from the checkpoint


class LostExpertError(Exception):
    """Neither its file nor the checkpoint can supply it."""


class FromHost:
    """All experts are in pinned memory, so a kernel fetches them and no step waits for the host."""

    def __init__(self, slots: ExpertSlots, host: Tensor) -> None:
        self._slots, self._host = slots, host

    def fill(self, kernels: Kernels, wave: Wave, users: object) -> Iterator[None]:
        kernels.fetch_experts(self._slots, self._host, wave.guess is not None)
        yield


class Reader:
    """Reads experts' files straight into rows of host memory. A row is checked only once it is needed."""

    def __init__(self, files: ExpertFiles, memory: Tensor, repack: Repack, stats: ExpertStats) -> None:
        self.unready: dict[int, int] = {}  # by row: the expert that it was last asked to hold
        self._files, self._memory, self._repack, self._stats = files, memory, repack, stats
        self._rows = [row.data for row in memory.numpy()]
        self._address, self._stride = memory.data_ptr(), memory.stride(0)
        self._queue = ReadQueue(_DEPTH)
        self._sizes: dict[int, int] = {}  # by row: the bytes that have arrived
        self._reported: set[int] = set()

    def start(self, loads: list[tuple[int, int]]) -> None:
        """Each is an expert and its row."""
        files, reads = self._files, []
        for expert, row in loads:
            self._wait(row)  # for a wrong guess
            self.unready[row], self._sizes[row] = expert, 0
            reads.append((row, files.paths[expert], 0, files.sizes[expert], self._address + row * self._stride))
            self._stats.read_bytes += files.sizes[expert]
        self._stats.reads += len(reads)
        for at in range(0, len(reads), _DEPTH):
            some = reads[at : at + _DEPTH]
            self._sizes |= self._queue.ended(max(0, len(self._queue.in_flight) + len(some) - _DEPTH))
            self._queue.submit(some)

    def in_flight(self) -> set[int]:
        self._sizes |= self._queue.ended(0)
        return set(self._queue.in_flight)

    def finish(self, row: int) -> None:
        self._wait(row)
        files, expert, record = self._files, self.unready.pop(row), self._rows[row]
        if files.is_whole(expert, record, self._sizes[row]) or not (fault := files.read(expert, record)):
            return
        self._stats.damaged += 1
        fault = f"the expert's file {files.paths[expert]} is {fault}"
        try:
            record[:] = self._repack(expert).numpy().data
        except (StartupError, OSError) as error:
            if expert not in self._reported:
                logger.error("Requests that need an expert will fail: %s, and %s", fault, error)
            self._reported.add(expert)
            name = files.paths[expert].rpartition("/")[2]  # the paths are not for clients to see
            raise LostExpertError(f"the file of {name} is damaged or missing, and cannot be made again") from error
        logger.warning("Making an expert again from the checkpoint, as %s", fault)
        try:
            files.write(expert, record)
        except OSError as error:
            logger.warning("It could not be written back: %s", error)

    def abandon(self) -> list[int]:
        """The rows that were never checked, once no read is left."""
        self._queue.ended(len(self._queue.in_flight))
        rows, self.unready = list(self.unready), {}
        return rows

    def close(self) -> None:
        self._queue.close()

    def _wait(self, row: int) -> None:
        while row in self._queue.in_flight:
            self._sizes |= self._queue.ended(1)


class HostTier:
    """A `Reader` for a GPU's slots. The host keeps as many experts as it has rows for, and drops the coldest."""

    def __init__(self, slots: ExpertSlots, reader: Reader, memory: Tensor) -> None:
        self.unready: dict[int, int] = {}
        self.rows: dict[int, int] = {}  # by expert
        self._slots, self._reader, self._memory = slots, reader, memory
        self._owners = np.full(len(memory), -1)

    def start(self, loads: list[tuple[int, int]]) -> None:
        self.unready |= {slot: expert for expert, slot in loads}
        self._read([expert for expert, _ in loads])

    def in_flight(self) -> set[int]:
        rows = self._reader.in_flight()
        return {slot for slot, expert in self.unready.items() if self.rows.get(expert) in rows}

    def finish(self, slot: int) -> None:
        self._read([expert := self.unready.pop(slot)])  # a small pool may have dropped it since
        if (row := self.rows[expert]) in self._reader.unready:
            try:
                self._reader.finish(row)
            except LostExpertError:
                self._owners[self.rows.pop(expert)] = -1
                raise
        self._slots.memory[slot].copy_(self._memory[row])

    def abandon(self) -> list[int]:
        slots, self.unready = list(self.unready), {}
        return slots

    def _read(self, experts: list[int]) -> None:
        if not (missing := [expert for expert in experts if expert not in self.rows]):
            return
        heat = np.append(self._slots.heat.cpu().numpy(), -1)  # the last is for an empty row
        heat[list(self.unready.values())] += 2 * FULL_HEAT
        loads = list(zip(missing, heat[self._owners].argsort(kind="stable").tolist(), strict=False))
        for expert, row in loads:
            self.rows.pop(int(self._owners[row]), None)
            self.rows[expert], self._owners[row] = row, expert
        self._reader.start(loads)


class FromDisk:
    """A wave runs twice: first the experts that are there, while the disk works, and then the others."""

    def __init__(self, slots: ExpertSlots, table: Tensor, below: Reader | HostTier, stats: ExpertStats) -> None:
        self.faults: dict[int, str] = {}  # by the slot of a sequence that needed a lost expert
        self._slots, self._below, self._stats = slots, below, stats
        # On a CPU the books are read in place, as each call into torch would hand the GIL to the scheduler's thread.
        self._mirrors = [(each.cpu(), each) for each in (table, slots.loads)] if isinstance(below, HostTier) else []
        table, loads = (mirror for mirror, _ in self._mirrors) if self._mirrors else (table, slots.loads)
        self._table, self._loads = table.numpy().data, loads.view(-1).numpy().data
        self._late: list[tuple[int, int]] = []  # of the wave's experts, with their slots
        self._guesses: list[tuple[int, int]] = []
        self._asked_at = 0.0

    def fill(self, kernels: Kernels, wave: Wave, users: Users) -> Iterator[None]:
        kernels.call(self._begin, wave, wave.table.shape[0], users)
        yield
        kernels.call(self._end, wave, users)
        yield

    def _begin(self, wave: Wave, experts: int, users: Users) -> None:
        for mirror, books in self._mirrors:
            mirror.copy_(books)
        table, below, needed = self._table, self._below, self._loads[0]
        numbers, self._asked_at = self._loads[2 : 2 + 2 * self._loads[1]].tolist(), time.perf_counter()
        loads = list(zip(numbers[::2], numbers[1::2], strict=True))
        self._start_guesses()  # if a step failed half way
        below.start(loads[:needed])
        unready = [(at, slot) for at, slot in enumerate(table[:experts]) if slot in below.unready]
        in_flight = below.in_flight() if unready else ()
        self._late = [(at, slot) for at, slot in unready if slot in in_flight]
        self._guesses = loads[needed:]
        if not self._late:  # or they would take the disk from the reads that this layer waits for
            self._start_guesses()
        for at, slot in unready:
            if slot in in_flight:
                table[at] = UNUSED
            else:
                self._finish(wave, at, slot, users)
        self._publish()

    def _end(self, wave: Wave, users: Users) -> None:
        table, began = self._table, time.perf_counter()
        for at, slot in enumerate(table):
            if slot >= 0:
                table[at] = UNUSED
        for at, slot in self._late:
            table[at] = slot
            self._finish(wave, at, slot, users)
        self._publish()
        self._stats.wait_seconds += bool(self._late) * (time.perf_counter() - began)
        self._stats.load_seconds += self._loads[0] * (time.perf_counter() - self._asked_at)
        self._start_guesses()

    def _start_guesses(self) -> None:
        if self._guesses:
            self._below.start(self._guesses)
            self._guesses = []

    def _finish(self, wave: Wave, at: int, slot: int, users: Users) -> None:
        try:
            self._below.finish(slot)
        except LostExpertError as error:
            if not users:
                raise
            self._table[at] = UNUSED
            self._slots.places[wave.first + at] = self._slots.owners[slot] = 0
            self.faults |= dict.fromkeys(users(slice(*wave.starts[at : at + 2].tolist())), str(error))

    def _publish(self) -> None:
        for mirror, books in self._mirrors[:1]:
            books.copy_(mirror)
