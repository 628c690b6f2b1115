// A residual in several streams, Engram's gate on them, and hash routing's look-up.
#include "compressed.h"
#include "slots.h"

namespace ISA {
namespace {

constexpr long kMostStreams = 8;

float logistic(float x) { return sigmoid(splat(x))[0]; }

// Four rows of the weight at a time, as one sum alone would wait for itself.
void project(float* out, const float* x, const Floats& weight) {
  const long outputs = weight.shape[0], size = weight.shape[1];
  for (long first = 0; first < outputs; first += 4) {
    Vec sums[4] = {};
    const float* rows[4];
    for (long o = 0; o < 4; ++o) rows[o] = weight[std::min(first + o, outputs - 1)];
    for (long i = 0; i < size; i += kLanes) {
      const Vec value = load(x + i, size - i);
      UNROLLED for (int o = 0; o < 4; ++o) sums[o] = fma(value, load(rows[o] + i, size - i), sums[o]);
    }
    for (long o = 0; o < std::min(4L, outputs - first); ++o) out[first + o] = sum_of(sums[o]);
  }
}

// `Count` is a constant for the usual four, which keeps the matrix in registers.
template <class Count>
void sinkhorn(float* logits, Count count, const Mixer& mixer) {
  float comb[kMostStreams][kMostStreams];
  for (long i = 0; i < count; ++i) {
    const float *row = logits + i * count, top = *std::max_element(row, row + count);
    for (long j = 0; j < count; ++j) comb[i][j] = std::exp(row[j] - top);
    const float total = std::accumulate(comb[i], comb[i] + count, 0.f);
    for (long j = 0; j < count; ++j) comb[i][j] = comb[i][j] / total + mixer.eps;
  }
  const auto balance = [&](auto at) INLINED {
    for (long line = 0; line < count; ++line) {
      float total = mixer.eps;
      for (long k = 0; k < count; ++k) total += at(line, k);
      const float factor = 1 / total;
      for (long k = 0; k < count; ++k) at(line, k) *= factor;
    }
  };
  for (long round = 0; round < mixer.rounds; ++round) {
    if (round) balance([&](long i, long j) -> float& { return comb[i][j]; });
    balance([&](long j, long i) -> float& { return comb[i][j]; });
  }
  for (long i = 0; i < count; ++i) std::copy_n(comb[i], long(count), logits + i * count);
}

}  // namespace

Op weigh_streams(Floats mixes, Heads streams, Mixer mixer, IntList live, Unused) {
  const long count = streams.shape[1], size = count * streams.shape[2], outputs = mixer.weight.shape[0];
  REQUIRE(count <= kMostStreams && (count == 1 || streams.stride[1] == streams.shape[2]));
  REQUIRE(mixer.weight.shape[1] == size && mixer.bias.shape[0] == outputs && mixes.shape[1] >= outputs);
  REQUIRE(mixes.shape[0] == streams.shape[0]);
  REQUIRE(outputs == count || (outputs == (2 + count) * count && mixer.scales.shape[0] == 3));
  return for_rows(live, streams.shape[0], [=](long row) {
    float* own = mixes[row];
    project(own, streams[row], mixer.weight);
    const float scale = inverse_rms(streams[row], size, mixer.norm_eps);
    for (long o = 0; o < outputs; ++o) {
      const long part = std::min(o / count, 2L);
      const float logit = own[o] * scale * mixer.scales.data[part] + mixer.bias.data[o];
      own[o] = part == 0 ? logistic(logit) + mixer.eps : part == 1 ? 2 * logistic(logit) : logit;
    }
    if (outputs == count) return;
    count == 4 ? sinkhorn(own + 8, std::integral_constant<long, 4>{}, mixer) : sinkhorn(own + 2 * count, count, mixer);
  });
}

Op collapse_streams(Floats out, Heads streams, Floats mixes, std::optional<Norm> norm, IntList live) {
  const long count = streams.shape[1], size = streams.shape[2];
  REQUIRE(out.shape[0] == streams.shape[0] && out.shape[1] == size && (!norm || norm->weight.shape[0] == size));
  REQUIRE(mixes.shape[0] >= out.shape[0] && mixes.shape[1] >= count);
  return for_rows(live, out.shape[0], [=](long row) {
    for (long i = 0; i < size; i += kLanes) {
      Vec sum = {};
      for (long s = 0; s < count; ++s)
        sum = fma(splat(mixes[row][s]), load(streams[row] + s * streams.stride[1] + i, size - i), sum);
      store(out[row] + i, sum, size - i);
    }
    if (norm) normalize(out[row], out[row], size, *norm);
  });
}

Op update_streams(Heads streams, Floats update, Floats mixes, IntList live) {
  const long count = streams.shape[1], size = streams.shape[2];
  REQUIRE(update.shape[0] == streams.shape[0] && update.shape[1] == size && count <= kMostStreams);
  REQUIRE(mixes.shape[0] >= update.shape[0] && mixes.shape[1] == (2 + count) * count);
  return for_rows(live, streams.shape[0], [=](long row) {
    const float *post = mixes[row] + count, *comb = post + count;
    for (long i = 0; i < size; i += kLanes) {
      Vec old[kMostStreams];
      for (long s = 0; s < count; ++s) old[s] = load(streams[row] + s * streams.stride[1] + i, size - i);
      for (long to = 0; to < count; ++to) {
        Vec sum = load(update[row] + i, size - i) * post[to];
        for (long s = 0; s < count; ++s) sum = fma(splat(comb[s * count + to]), old[s], sum);
        store(streams[row] + to * streams.stride[1] + i, sum, size - i);
      }
    }
  });
}

Op look_up_tokens(Table out, Table table, Table slot_table, Rows rows) {
  REQUIRE(out.shape[0] == rows.slots.shape[0] && out.shape[1] == table.shape[1]);
  return for_rows(rows.live, out.shape[0], [=](long row) {
    std::copy_n(table[slot_of(slot_table, rows, row).tokens()[*rows.positions[row]]], out.shape[1], out[row]);
  });
}

Op add_engram(Heads streams, Floats projected, Floats weight, float eps, IntList live) {
  const long count = streams.shape[1], size = streams.shape[2];
  REQUIRE(projected.shape[0] == streams.shape[0] && projected.shape[1] == (count + 1) * size);
  REQUIRE(weight.shape[0] == count && weight.shape[1] == size);
  return for_rows(live, streams.shape[0], [=](long row) {
    for (long s = 0; s < count; ++s) {
      float* stream = streams[row] + s * streams.stride[1];
      const float *key = projected[row] + s * size, *value = projected[row] + count * size;
      Vec sum = {};
      for (long i = 0; i < size; i += kLanes)
        sum = fma(load(stream + i, size - i) * load(key + i, size - i), load(weight[s] + i, size - i), sum);
      const float match = sum_of(sum) * inverse_rms(stream, size, eps) * inverse_rms(key, size, eps) / std::sqrt(size);
      const float gate = logistic(std::copysign(std::sqrt(std::max(std::abs(match), 1e-6f)), match));
      for (long i = 0; i < size; ++i) stream[i] += gate * value[i];
    }
  });
}

}  // namespace ISA
