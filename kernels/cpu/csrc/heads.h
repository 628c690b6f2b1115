// What is done to one vector in place: norms, RoPE and the Hadamard transform.
#pragma once

#include <numeric>

#include "ops.h"

namespace ISA {

inline float sum_of_squares(const float* x, long size) {
  Vec squares = {};
  for (long i = 0; i < size; i += kLanes) {
    const Vec value = load(x + i, size - i);
    squares = fma(value, value, squares);
  }
  return sum_of(squares);
}

inline void normalize(float* out, const float* x, long size, const Norm& norm) {
  const float scale = 1 / std::sqrt(sum_of_squares(x, size) / size + norm.eps);
  for (long i = 0; i < size; ++i) out[i] = x[i] * scale * norm.weight.data[i];
}

// RoPE at one position, for a head's leading channels. It borrows two floats for each pair of those.
class Turn {
 public:
  Turn(const Rotary& rotary, int position, float* memory, long row = 0)
      : pairs_(rotary.frequencies.shape[0]), interleaved_(rotary.interleaved), cos_(memory), sin_(memory + pairs_) {
    for (long i = 0; i < pairs_; ++i) {
      const int shift = rotary.shifts ? (*rotary.shifts)[*(*rotary.axes)[i]][row] : 0;
      const float angle = (position + shift) * rotary.frequencies.data[i];
      cos_[i] = std::cos(angle) * rotary.scale, sin_[i] = std::sin(angle) * rotary.scale;
    }
  }

  void operator()(float* head) const { interleaved_ ? turn<2>(head, head + 1) : turn<1>(head, head + pairs_); }

 private:
  template <int Step>
  void turn(float* firsts, float* seconds) const {
    for (long i = 0; i < pairs_; ++i) {
      const float first = firsts[Step * i], second = seconds[Step * i];
      firsts[Step * i] = first * cos_[i] - second * sin_[i];
      seconds[Step * i] = second * cos_[i] + first * sin_[i];
    }
  }

  long pairs_;
  bool interleaved_;
  float *cos_, *sin_;
};

// The Hadamard transform's steps between the lanes of one vector, for spans below `run`.
template <int Span = 1>
INLINE Vec mix_lanes(Vec x, long run) {
  if constexpr (Span < kLanes)
    if (Span < run) return mix_lanes<2 * Span>(shuffle<partner<Span>>(x, x) + (lane_numbers() & Span ? -x : x), run);
  return x;
}

// `mix` of ../../reference/encodings.py.
inline void mix(float* head, long size) {
  const long half = size / 2, run = half & -half;
  const auto step = [=](long span, float scale) {
    for (float* pair = head; pair < head + size; pair += 2 * span)
      for (long i = 0; i < span; i += kLanes) {
        const Vec first = load(pair + i, span - i), second = load(pair + span + i, span - i);
        store(pair + i, (first + second) * scale, span - i), store(pair + span + i, (first - second) * scale, span - i);
      }
  };
  for (long i = 0; i < size; i += kLanes) store(head + i, mix_lanes(load(head + i), run));
  for (long span = kLanes; span < run; span *= 2) step(span, 1);
  step(half, 1 / std::sqrt(2.0 * run));
}

}  // namespace ISA
