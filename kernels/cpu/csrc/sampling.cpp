// Sampling and scoring, one task a row. Cuts are found by bisection, so nothing sorts the vocabulary.
#include "noise.h"

namespace ISA {
namespace {

// A row's tokens that are still in the running. Arrays are padded to whole vectors with values that never count.
class Candidates {
 public:
  Candidates(const float* row, long vocabulary) : size(vocabulary) {
    const long capacity = round_up(vocabulary, kLanes);
    logits = scratch(3 * capacity);
    weights = logits + capacity;
    ids = reinterpret_cast<int32_t*>(weights + capacity);
    std::copy_n(row, size, logits);
    pad();
  }

  // The largest logit, or NaN if there is one.
  float peak() const {
    Vec peaks = splat(-kInfinity), nans = {};
    for (long i = 0; i < size; i += kLanes) {
      const Vec x = load(logits + i);
      peaks = max(peaks, x), nans = x == x ? nans : x;
    }
    return max_of(peaks) + sum_of(nans);
  }

  // Sets each weight to the token's probability relative to the peak's, and returns their sum.
  float weigh(float peak, float temperature) {
    for (long i = 0; i < size; i += kLanes)
      store(weights + i, exp_nonpositive((load(logits + i) - peak) / temperature));
    return tally<true>(-kInfinity);
  }

  // The number, or the weight, of the tokens at or above `floor`.
  template <bool Weighted>
  float tally(float floor) const {
    Vec sums[4] = {};  // several chains, to hide the addition's latency
    const auto add = [&](Vec& sum, long i) {
      sum += load(logits + i) >= floor ? (Weighted ? load(weights + i) : splat(1)) : Vec{};
    };
    long i = 0;
    for (; i + 4 * kLanes <= size; i += 4 * kLanes)
      UNROLLED for (int chain = 0; chain < 4; ++chain) add(sums[chain], i + chain * kLanes);
    for (; i < size; i += kLanes) add(sums[0], i);
    return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  // The highest floor whose tally reaches `goal`, built bit by bit in an encoding that orders as floats do.
  template <bool Weighted>
  float cut(float goal) const {
    const auto decode = [](uint32_t key) { return std::bit_cast<float>(key >> 31 ? key ^ 0x80000000 : ~key); };
    uint32_t key = 0;
    for (uint32_t bit = 0x80000000; bit; bit >>= 1) {
      const float reached = tally<Weighted>(decode(key | bit));
      if (reached >= goal) key |= bit;
      if (!Weighted && reached == goal) break;
    }
    return key ? decode(key) : -kInfinity;
  }

  // Drops the tokens below `floor`, and gives the rest their ids. Called once.
  void keep(float floor) {
    long kept = 0;
    for (long token = 0; token < size; ++token)
      if (logits[token] >= floor) logits[kept] = logits[token], ids[kept++] = token;
    size = kept;
    pad();
  }

  float *logits, *weights;
  int32_t* ids;
  long size;

 private:
  void pad() { std::fill(logits + size, logits + round_up(size, kLanes), -kInfinity); }
};

void apply_penalties(Candidates& all, Slot& slot, int position) {
  if (slot.repetition_penalty == 1 && slot.frequency_penalty == 0 && slot.presence_penalty == 0) return;
  int32_t* counts = all.ids;  // free until `keep`; only the entries of tokens seen are touched
  const int32_t* tokens = slot.tokens();
  for (int i = 0; i < position; ++i) counts[tokens[i]] = 0;
  for (int i = slot.prompt_length; i < position; ++i) ++counts[tokens[i]];
  for (int i = 0; i < position; ++i) {
    const int32_t count = std::exchange(counts[tokens[i]], -1);
    if (count < 0) continue;
    float& logit = all.logits[tokens[i]];
    logit = logit > 0 ? logit / slot.repetition_penalty : logit * slot.repetition_penalty;
    if (count) logit -= count * slot.frequency_penalty + slot.presence_penalty;
  }
}

// Gumbel-max as a race: each token draws an exponential time, divided by its weight, and the earliest wins.
template <class Noise>
int32_t race(const Candidates& field, float floor, Noise noise) {
  float earliest = kInfinity;
  int32_t winner = kNoToken;
  for (long i = 0; i < field.size; ++i) {
    if (field.logits[i] < floor) continue;
    const float uniform = noise(field.ids[i]);
    if (uniform >= earliest * field.weights[i]) continue;  // the draw is at least `uniform`: few need the logarithm
    const float time = -std::log1p(-uniform) / field.weights[i];
    if (time < earliest) earliest = time, winner = field.ids[i];
  }
  return winner;
}

void set_bit(int32_t* bits, int32_t token) { bits[token / 32] |= 1u << token % 32; }

// The token for `position`. Its rivals' bits are set in `kept`, if that is not null.
int32_t pick(Candidates field, Slot& slot, int position, int32_t* kept) {
  for (int i = 0; i < slot.bias_count; ++i) field.logits[slot.bias_tokens[i]] += slot.bias_values[i];
  if (position < slot.ban_before)
    for (int i = 0; i < slot.ban_count; ++i) field.logits[slot.ban_tokens[i]] = -kInfinity;
  apply_penalties(field, slot, position);

  const float peak = field.peak();
  if (!std::isfinite(peak)) return kNoToken;
  if (slot.temperature == 0) return std::find(field.logits, field.logits + field.size, peak) - field.logits;

  float floor = peak + slot.temperature * std::log(slot.min_p);
  if (0 < slot.top_k && slot.top_k < field.size) floor = std::max(floor, field.cut<false>(slot.top_k));
  field.keep(floor);
  const float total = field.weigh(peak, slot.temperature);
  // The peak weighs 1, so a goal of 1 keeps it however small top-p is.
  if (slot.top_p < 1) floor = field.cut<true>(std::max(total * slot.top_p, 1.f));
  if (kept)
    for (long i = 0; i < field.size; ++i)
      if (field.logits[i] >= floor && field.logits[i] > -kInfinity) set_bit(kept, field.ids[i]);

  const SeededNoise seeded(slot, position);
  if (!is_marked(slot, position)) return race(field, floor, seeded);
  const auto& key = slot.mark_keys[seeded.coin() < slot.mark_share];
  return race(field, floor, KeyedNoise(key, slot.tokens() + position - slot.mark_width, slot.mark_width));
}

void write_score(Score& out, Candidates field, int32_t token, long wanted) {
  const float peak = field.peak(), log_total = std::log(field.weigh(peak, 1)), logit = field.logits[token];
  out = {logit - peak - log_total, int32_t(field.tally<false>(std::nextafter(logit, kInfinity))) + 1};
  wanted = std::min(wanted, field.size);
  if (wanted == 0 || std::isnan(peak)) return;
  field.keep(field.cut<false>(wanted));
  for (long i = 0; i < wanted; ++i) {
    long best = -1;  // a token that has been listed is marked with NaN, as masked ones are already -inf
    for (long j = 0; j < field.size; ++j)
      if (best < 0 ? !std::isnan(field.logits[j]) : field.logits[j] > field.logits[best]) best = j;
    out.top_ids[i] = field.ids[best];
    out.top_logprobs[i] = std::exchange(field.logits[best], NAN) - peak - log_total;
  }
}

}  // namespace

Op sample(IntList tokens, std::optional<Table> kept, Floats logits, Table slot_table, Rows rows, Unused) {
  REQUIRE(tokens.shape[0] == logits.shape[0] && rows.slots.shape[0] == logits.shape[0]);
  REQUIRE(!kept || (kept->shape[0] == logits.shape[0] && kept->shape[1] == ceil_div(logits.shape[1], 32)));
  return for_rows(rows.live, logits.shape[0], [=](long row) {
    Slot& slot = slot_of(slot_table, rows, row);
    const int next = *rows.positions[row] + 1;
    int32_t* bits = kept && slot.reports_kept ? (*kept)[row] : nullptr;
    if (bits) std::fill_n(bits, kept->shape[1], 0);
    const int32_t token = *tokens[row] = pick({logits[row], logits.shape[1]}, slot, next, bits);
    if (bits && token != kNoToken) set_bit(bits, token);
    slot.tokens()[next] = std::max(token, 0);
  });
}

Op score(Table scores, Floats logits, Table slot_table, Rows rows, Unused) {
  REQUIRE(scores.shape[0] == logits.shape[0] && rows.slots.shape[0] == logits.shape[0] &&
          scores.shape[1] * 4 == sizeof(Score));
  return for_rows(rows.live, logits.shape[0], [=](long row) {
    Slot& slot = slot_of(slot_table, rows, row);
    const int next = *rows.positions[row] + 1,
              wanted = next < slot.prompt_length ? slot.prompt_logprobs : slot.logprobs;
    if (wanted >= 0)
      write_score(*reinterpret_cast<Score*>(scores[row]), {logits[row], logits.shape[1]}, slot.tokens()[next], wanted);
  });
}

}  // namespace ISA
