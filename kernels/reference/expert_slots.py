"""The kernels of a cache of experts."""

from itertools import pairwise

import torch
from torch import Tensor

from spillgate.kernels.expert_slots import FULL_HEAT, UNUSED, WAITING, ExpertSlots, Wave
from spillgate.kernels.interface import Kernels
from spillgate.kernels.types import Matrix


class ReferenceSlots(Kernels):
    def resolve_experts(self, slots: ExpertSlots, wave: Wave) -> None:
        table, following = wave.table, wave.first + len(wave.table)
        places = slots.places[wave.first : following]
        if wave.is_first:
            copies, heat = wave.starts.diff().long(), slots.heat[wave.first : following]
            heat[:] = (heat.long() * wave.inertia + copies * FULL_HEAT) // (wave.inertia + copies.sum())
            table[:] = torch.where(copies > 0, WAITING, UNUSED)
            found = places[(copies > 0) & (places > 0)]
            guessed = slots.guessed[found - 1].sum()
            slots.counts[:3] += torch.stack([len(found) - guessed, guessed, (copies > 0).sum() - len(found)]).int()
        table[table != WAITING] = UNUSED
        worth = torch.where(slots.owners > 0, slots.heat[slots.owners - 1] + 2 * FULL_HEAT * slots.guessed, -1)
        free = worth[: int(slots.usable)].argsort(stable=True).tolist()
        slots.guessed.zero_()

        needed = _load(slots, (table == WAITING).nonzero().flatten() + wave.first, free)
        table[:] = torch.where((table == WAITING) & (places > 0), places - 1, table)
        guesses = [] if wave.guess is None else _load(slots, wave.guess.diff().nonzero().flatten() + following, free)
        slots.guessed[[slot for _, slot in guesses]] = 1
        slots.counts[3] += len(guesses)
        loads = [(len(needed), len(needed) + len(guesses)), *needed, *guesses]
        slots.loads[: len(loads)] = slots.loads.new_tensor(loads)

    def fetch_experts(self, slots: ExpertSlots, host: Tensor, has_guesses: bool = False) -> None:
        for expert, slot in slots.loads[1 : 1 + int(slots.loads[0, 1])].tolist():
            slots.memory[slot] = host[expert]

    def slotted_linear(
        self,
        out: Tensor,
        x: Tensor,
        weights: Matrix,
        starts: Tensor,
        bias: Tensor | None,
        table: Tensor,
        scratch: Tensor | None = None,
    ) -> None:
        for expert, (slot, (start, end)) in enumerate(zip(table.tolist(), pairwise(starts.tolist()), strict=True)):
            if slot >= 0 and start < end:
                added, live = None if bias is None else bias[expert], starts.new_tensor([end - start])
                self.linear(out[start:end], x[start:end], weights[slot], added, live)


def _load(slots: ExpertSlots, experts: Tensor, free: list[int]) -> list[tuple[int, int]]:
    """Take the experts' slots out of `free`, and give its first ones to those that have none."""
    kept = set((slots.places[experts] - 1).tolist())
    free[:] = [slot for slot in free if slot not in kept]
    loads = list(zip(experts[slots.places[experts] == 0].tolist(), free, strict=False))
    del free[: len(loads)]
    for expert, slot in loads:
        if owner := int(slots.owners[slot]):
            slots.places[owner - 1] = 0
        slots.owners[slot], slots.places[expert] = expert + 1, slot + 1
    return loads
