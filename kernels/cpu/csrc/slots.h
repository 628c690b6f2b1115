// The layouts of ../../slots.py. Python compares their sizes at import.
#pragma once

#include "ops.h"

namespace ISA {

struct Slot {
  float temperature, top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty;
  int32_t top_k;
  uint32_t seed_low, seed_high;
  int32_t prompt_length, logprobs, prompt_logprobs, bias_count, ban_count, ban_before, reports_kept;
  int32_t mark_width, mark_search_from, mark_history;
  float mark_share;
  uint32_t mark_keys[2][2];
  int32_t bias_tokens[1024];
  float bias_values[1024];
  int32_t ban_tokens[256];

  int32_t* tokens() { return reinterpret_cast<int32_t*>(this + 1); }
};

struct Score {
  float logprob;
  int32_t rank, top_ids[20];
  float top_logprobs[20];
};

constexpr int32_t kNoToken = -1;

inline Slot& slot_of(const Table& slot_table, const Rows& rows, long row) {
  return *reinterpret_cast<Slot*>(slot_table[*rows.slots[row]]);
}

}  // namespace ISA
