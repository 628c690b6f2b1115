"""The parts of a model's device memory. Each keeps its addresses while some of it is given back."""

import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from torch import Tensor

from spillgate.engine.devices.arena import round_up
from spillgate.engine.devices.base import Device, Sleepable
from spillgate.engine.kv.groups.full import AnyGroup
from spillgate.engine.offload.format import crc32
from spillgate.engine.startup.experts import OffloadedExperts
from spillgate.engine.startup.loading import SameWeights
from spillgate.engine.startup.memory import SlabDivision

logger = logging.getLogger(__name__)


class Whole:
    """Memory that is given back all at once. `held` is what the budget counts, and `settle` makes it so."""

    def __init__(self, sleepables: Sequence[Sleepable], nbytes: int) -> None:
        self.held = self.nbytes = self._present = nbytes
        self._sleepables = sleepables

    def give(self, nbytes: int) -> None:
        self.held = 0

    def settle(self) -> None:
        if self.held != self._present:
            self._present = -1  # until it is known to have worked
            for each in self._sleepables:
                each.restore() if self.held else each.release()
            self._present = self.held


class ParkedWeights(Whole):
    """Only as much leaves as is asked for. It waits in a nameless file, which the OS keeps in host memory if it can.

    The file is in the kernels' layout, so it comes back as fast as it is read. The checkpoint is the tier below it.
    """

    def __init__(self, weights: SameWeights, device: Device, folder: Path, threads: Executor) -> None:
        super().__init__([weights], len(weights.memory))
        self._weights, self._device, self._folder, self._threads = weights, device, folder, threads
        self._file: BinaryIO | None = None
        self._checksums: dict[int, int] = {}  # of the granules in the file, by where they begin

    def give(self, nbytes: int) -> None:
        self.held = max(0, self.held - nbytes) // self._device.granule * self._device.granule

    def settle(self) -> None:
        try:
            if 0 <= self._present < self.held:
                self._read(self._present)
            elif self.held < self._present:
                self._write(self.held, self._present)
            elif self._present < 0 and self.held == self.nbytes:
                self._reload()
        except OSError as error:
            logger.warning("Weights will come from their checkpoint, not from %s: %s", self._folder, error)
            self.close()
            self._present = -1
            self._weights.release()
            self.settle()

    def close(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()
        self._file, self._checksums = None, {}

    def _write(self, start: int, stop: int) -> None:
        self._weights.remember()
        if not self._file:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        descriptor = self._file.fileno()

        def write(at: int, granule: Tensor) -> None:
            if at not in self._checksums:
                data = granule.cpu().numpy().data
                if os.pwrite(descriptor, data, at) < len(data):
                    raise OSError("the disk is full")
                self._checksums[at] = crc32(data)

        self._for_granules(write, start, stop)
        self._device.vacate(self._weights.memory[start:stop])
        self._present = start

    def _read(self, start: int) -> None:
        assert self._file
        descriptor, device = self._file.fileno(), self._device

        def read(at: int, granule: Tensor) -> None:
            landing = granule if granule.is_cpu else device.allocate_staging(len(granule))
            os.preadv(descriptor, [data := landing.numpy().data], at)
            if crc32(data) != self._checksums[at]:
                raise OSError("their copy is damaged")
            if landing is not granule:
                device.copy_aside([(granule, landing)])

        self._present = self.nbytes  # so that all of it is given back if this fails
        device.reoccupy(self._weights.memory[start:])
        self._for_granules(read, start, self.nbytes)

    def _reload(self) -> None:
        try:
            self._weights.restore()
        except BaseException as error:
            self._weights.release()
            raise RuntimeError(str(error)) from error
        finally:
            self._device.settle()
        self._present = self.nbytes

    def _for_granules(self, work: Callable[[int, Tensor], None], start: int, stop: int) -> None:
        size, memory = self._device.granule, self._weights.memory
        jobs = [self._threads.submit(work, at, memory[at : at + size]) for at in range(start, stop, size)]
        for error in [job.exception() for job in jobs]:  # none may still be running when one's error is raised
            if error:
                raise error


class SpareSlots:
    """A mixture's slots for experts, beyond those that a step needs. It only runs the slower without them."""

    def __init__(self, experts: OffloadedExperts, granule: int) -> None:
        self._experts, self._granule, cache = experts, granule, experts.cache
        experts.when_awake = min(experts.held, round_up(cache.least_slots * cache.slot_bytes, granule))
        self.held = self.most = experts.held - experts.when_awake

    def within(self, nbytes: int) -> int:
        return self.most if nbytes >= self.most else max(0, nbytes) // self._granule * self._granule

    def resize(self, nbytes: int) -> None:
        if (nbytes := self.within(nbytes)) != self.held:
            self._experts.resize(self._experts.when_awake + nbytes)
            self.held = nbytes


class KVMemory:
    """A pool with addresses for the whole budget. Only its first slabs have memory behind them."""

    def __init__(self, division: SlabDivision, device: Device) -> None:
        self.division, self.slabs, self._device = division, division.slabs, device
        self.memory, self.held = device.reserve(division.nbytes), 0
        self.resize(self.bytes_for(1))  # padding rows read page 0

    def bytes_for(self, slabs: int) -> int:
        return round_up(slabs * self.slabs.size, self._device.granule)

    def slabs_in(self, nbytes: int) -> int:
        return min(self.slabs.most, nbytes // self._device.granule * self._device.granule // self.slabs.size)

    def limit(self, nbytes: int) -> None:
        """To what the model would have if all others gave way."""
        self.slabs.most = self.slabs_in(max(0, nbytes))
        for pool in self.slabs.pools:
            pool.size = self.slabs.most * pool.per_slab
        self.slabs.cut(0)

    def slabs_to_admit(self, groups: list[AnyGroup], tokens: int, spare_pages: int = 0) -> int:
        return self.division.slabs_for([each.pages_to_prefill(each.pages_for(tokens)) + spare_pages for each in groups])

    def resize(self, nbytes: int) -> None:
        """The cached pages beyond are dropped. It stops short of pages that are held."""
        if nbytes > self.held:
            self._device.reoccupy(self.memory[self.held : nbytes])
        else:
            nbytes = self.bytes_for(self.slabs.cut(self.slabs_in(nbytes)))
            self._device.vacate(self.memory[nbytes : self.held])
        self.held = nbytes
