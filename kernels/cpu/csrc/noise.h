// The sampler's two sources of noise. Each gives a token a uniform draw, and low draws win.
#pragma once

#include <array>

#include "slots.h"

namespace ISA {

// A hash of the seed, the position and the token.
class SeededNoise {
 public:
  SeededNoise(const Slot& slot, int position)
      : first_(mix(slot.seed_low ^ mix(position))), second_(mix(slot.seed_high ^ mix(first_ ^ 0x9E3779B9))) {}

  float operator()(int32_t token) const {
    return std::min((mix(mix(token ^ first_) ^ second_) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
  }

  float coin() const { return (second_ >> 8) * 0x1p-24f; }

 private:
  static uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x7FEB352D;
    x = (x ^ x >> 15) * 0x846CA68B;
    return x ^ x >> 16;
  }

  uint32_t first_, second_;
};

// The watermark: ../../philox.py's function of the key, the last few tokens and the token.
class KeyedNoise {
 public:
  KeyedNoise(const uint32_t (&key)[2], const int32_t* context, int width)
      : state_{0x574D4358, uint32_t(width), 0, 0}, low_(key[0]), high_(key[1]) {
    for (int offset = 0; offset < width; offset += 4) {
      for (int word = 0; word < 4; ++word) state_[word] ^= offset + word < width ? context[offset + word] : ~word;
      state_ = philox(state_, low_ ^ offset, high_);
    }
  }

  // Four neighbours share a block of bits, so ask in order.
  float operator()(int32_t token) {
    if (const uint32_t block = token >> 2; block != std::exchange(block_, block))
      bits_ = philox({block, state_[0], state_[1], state_[2]}, low_ ^ state_[3], high_ ^ 0x574D544B);
    return 1 - ((bits_[token & 3] >> 8) + 1) * (0x1p-24f - 0x1p-48f);  // rounds as dividing by 2^24 + 1 does
  }

 private:
  using Words = std::array<uint32_t, 4>;

  static INLINE Words philox(Words x, uint32_t low, uint32_t high) {
    UNROLLED for (int round = 0; round < 10; ++round, low += 0x9E3779B9, high += 0xBB67AE85) {
      const uint64_t first = x[0] * uint64_t{0xD2511F53}, second = x[2] * uint64_t{0xCD9E8D57};
      x = {uint32_t(second >> 32) ^ x[1] ^ low, uint32_t(second), uint32_t(first >> 32) ^ x[3] ^ high, uint32_t(first)};
    }
    return x;
  }

  Words state_, bits_{};
  uint32_t low_, high_, block_ = ~0u;
};

// Another row may be replacing a rejected draft among these tokens. They are only compared and hashed, never used as
// an index, and the rows after a rejected draft are discarded.
inline bool is_marked(Slot& slot, int position) {
  const int width = slot.mark_width, start = position - width;
  if (width == 0 || start < slot.prompt_length) return false;
  const int32_t *tokens = slot.tokens(), *context = tokens + start, *last = context + width - 1;
  return std::search(tokens + std::max(slot.mark_search_from, start - slot.mark_history), last, context, last + 1) ==
         last;
}

}  // namespace ISA
