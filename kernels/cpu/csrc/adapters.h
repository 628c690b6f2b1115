// LoRA adapters. ../../adapters.py describes their tiles.
#pragma once

#include "ops.h"

namespace ISA {

struct Adapters {
  Tensor<void, 2> tiles;
  IntList pages, lists;
  std::optional<IntList> tokens, starts, wave;
};

using Widths = std::vector<long>;

Op adapt(Heads out, Heads x, Adapters adapters, long entry, Widths widths, IntList live, Unused);
Op adapt_embedding(Floats out, Adapters adapters, long entry, Table slot_table, Rows rows);

}  // namespace ISA
