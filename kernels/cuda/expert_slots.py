"""Triton kernels that find slots for a layer's experts, and fill them from pinned host memory."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from spillgate.kernels import expert_slots
from spillgate.kernels.expert_slots import ExpertSlots, Wave
from spillgate.kernels.interface import Kernels, Replay

_UNUSED, _WAITING = tl.constexpr(expert_slots.UNUSED), tl.constexpr(expert_slots.WAITING)
_FULL_HEAT, _KEPT = tl.constexpr(expert_slots.FULL_HEAT), tl.constexpr(2**31 - 1)
_COPIERS = 32  # programs: enough to fill the bus, and few enough to leave the card to the layer beside them
_COPIED_WORDS = 4096  # by a program at a time


class _Aside:
    """A stream for the next layer's guesses. A graph captures its fork and its join."""

    def __init__(self) -> None:
        self._stream: torch.cuda.Stream | None = None
        self._is_busy = False

    def fork(self, launch: Callable[[], None]) -> None:
        self._stream, self._is_busy = self._stream or torch.cuda.Stream(), True
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            launch()

    def join(self) -> None:
        if self._stream and self._is_busy:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._is_busy = False


class TritonSlots(Kernels):
    def __init__(self) -> None:
        super().__init__()
        self._aside = _Aside()

    def record(self, step: Callable[[Kernels], None]) -> Replay:
        launch = super().record(step)

        def replay() -> None:
            launch()
            self._aside.join()  # if the layer that was guessed for did not run

        return replay

    def resolve_experts(self, slots: ExpertSlots, wave: Wave) -> None:
        self._aside.join()
        experts, guesses = len(wave.table), 0 if wave.guess is None else len(wave.guess) - 1
        block = triton.next_power_of_2(len(slots.owners))
        _resolve_experts[(1,)](
            slots.usable, slots.places, slots.heat, slots.owners, slots.guessed, slots.loads, slots.counts,
            wave.table, wave.starts, wave.guess, wave.first, wave.inertia, wave.is_first,
            experts, guesses, triton.next_power_of_2(max(experts, guesses)), block,
            num_warps=min(32, max(4, block // 512)),
        )  # fmt: skip

    def fetch_experts(self, slots: ExpertSlots, host: Tensor, has_guesses: bool = False) -> None:
        def copy(guesses: bool) -> None:
            words = slots.memory.view(torch.int32), host.view(torch.int32)
            _fetch_experts[(_COPIERS,)](*words, slots.loads, guesses, words[1].shape[1], _COPIED_WORDS)

        copy(guesses=False)
        if has_guesses and slots.memory.is_cuda:
            self._aside.fork(lambda: copy(guesses=True))
        elif has_guesses:
            copy(guesses=True)


@triton.jit(do_not_specialize=["first", "inertia"], do_not_specialize_on_alignment=["starts", "guess"])
def _resolve_experts(
    usable, places, heat, owners, guessed, loads, counts, table, starts, guess, first, inertia, IS_FIRST: tl.constexpr,
    EXPERTS: tl.constexpr, GUESSES: tl.constexpr, BLOCK: tl.constexpr, SLOT_BLOCK: tl.constexpr,
):  # fmt: skip
    """One program. Its threads meet at a barrier wherever one reads what another may have written."""
    experts, slots = tl.arange(0, BLOCK), tl.arange(0, SLOT_BLOCK)
    real = experts < EXPERTS
    found = tl.load(places + first + experts, real, 0) - 1
    if IS_FIRST:
        copies = tl.load(starts + experts + 1, real, 0) - tl.load(starts + experts, real, 0)
        warmth = tl.load(heat + first + experts, real, 0).to(tl.int64) * inertia + copies.to(tl.int64) * _FULL_HEAT
        waiting = copies > 0
        foreseen = tl.sum(tl.load(guessed + found, waiting & (found >= 0), 0))
        present = tl.sum((waiting & (found >= 0)).to(tl.int32))
        tl.debug_barrier()
        tl.store(heat + first + experts, warmth // (inertia + tl.sum(copies)), real)
        tl.atomic_add(counts, present - foreseen)
        tl.atomic_add(counts + 1, foreseen)
        tl.atomic_add(counts + 2, tl.sum(waiting.to(tl.int32)) - present)
    else:
        waiting = tl.load(table + experts, real, _UNUSED) == _WAITING
    tl.debug_barrier()
    is_usable = slots < tl.load(usable)
    owner = tl.load(owners + slots, is_usable, 0) - 1
    worth = tl.load(heat + owner, owner >= 0, -1) + tl.load(guessed + slots, owner >= 0, 0) * (2 * _FULL_HEAT)
    tl.store(table + experts, tl.where(waiting, _WAITING, _UNUSED), real)
    tl.debug_barrier()
    tl.store(guessed + slots, 0, is_usable)
    is_kept = tl.load(table + owner - first, (owner >= first) & (owner < first + EXPERTS), _UNUSED) == _WAITING
    worth = tl.where(is_usable & ~is_kept, worth, _KEPT)
    worth, needed = _load(worth, waiting & (found < 0), first, tl.zeros([], tl.int32), places, owners, None, loads)
    found = tl.load(places + first + experts, real, 0) - 1
    tl.store(table + experts, found, waiting & (found >= 0))
    total = needed
    if guess is not None:
        following = first + EXPERTS
        theirs, held = experts < GUESSES, (owner >= following) & (owner < following + GUESSES)
        is_wanted = tl.load(guess + experts, theirs, 0) < tl.load(guess + experts + 1, theirs, 0)
        is_kept = tl.load(guess + owner - following, held, 0) < tl.load(guess + owner - following + 1, held, 0)
        missing = is_wanted & (tl.load(places + following + experts, theirs, 1) == 0)
        _, total = _load(tl.where(is_kept, _KEPT, worth), missing, following, needed, places, owners, guessed, loads)
        tl.atomic_add(counts + 3, total - needed)
    tl.store(loads, needed)
    tl.store(loads + 1, total)


@triton.jit
def _load(worth, missing, first, done, places, owners, guessed, loads):
    """Give the missing experts the slots of least worth. Returns the worth of each after that, and the loads so far."""
    experts, slots = tl.arange(0, missing.shape[0]), tl.arange(0, worth.shape[0])
    for _ in range(tl.minimum(tl.sum(missing.to(tl.int32)), tl.sum((worth != _KEPT).to(tl.int32)))):
        expert, slot = tl.min(tl.where(missing, experts, _KEPT)), tl.argmin(worth, 0, tie_break_left=True)
        evicted = tl.load(owners + slot)
        tl.debug_barrier()
        tl.store(places + evicted - 1, 0, evicted > 0)
        tl.store(places + first + expert, slot + 1)
        tl.store(owners + slot, first + expert + 1)
        if guessed is not None:
            tl.store(guessed + slot, 1)
        done += 1
        tl.store(loads + 2 * done, first + expert)
        tl.store(loads + 2 * done + 1, slot)
        missing, worth = missing & (experts != expert), tl.where(slots == slot, _KEPT, worth)
    tl.debug_barrier()
    return worth, done


@triton.jit
def _fetch_experts(memory, host, loads, GUESSES: tl.constexpr, WORDS: tl.constexpr, BLOCK: tl.constexpr):
    PIECES: tl.constexpr = (WORDS + BLOCK - 1) // BLOCK
    begin, end = (tl.load(loads), tl.load(loads + 1)) if GUESSES else (tl.zeros([], tl.int32), tl.load(loads))
    for piece in range(begin * PIECES + tl.program_id(0), end * PIECES, tl.num_programs(0)):
        load, words = loads + 2 + piece // PIECES * 2, piece % PIECES * BLOCK + tl.arange(0, BLOCK)
        stored = tl.load(host + tl.load(load).to(tl.int64) * WORDS + words, words < WORDS)
        tl.store(memory + tl.load(load + 1).to(tl.int64) * WORDS + words, stored, words < WORDS)
