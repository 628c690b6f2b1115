// The kernels of a cache of experts. ../../expert_slots.py describes the records.
#pragma once

#include "ops.h"

namespace ISA {

struct ExpertSlots {
  Tensor<void, 2> memory;
  IntList usable, places, heat, owners, guessed, counts;
  Table loads;
};

struct Wave {
  IntList table, starts;
  long first, inertia;
  bool is_first;
  std::optional<IntList> guess;
};

Op resolve_experts(ExpertSlots slots, Wave wave);
Op fetch_experts(ExpertSlots slots, Tensor<void, 2> host, Unused);
Op slotted_linear(const Unit*, Floats out, Floats x, Matrix weights, IntList starts, std::optional<Floats> bias,
                  IntList table);

}  // namespace ISA
