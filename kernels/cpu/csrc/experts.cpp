// Finds slots for a layer's experts. Their product is in linear.cpp.
#include "experts.h"

#include <climits>
#include <cstring>

namespace ISA {
namespace {

constexpr int kUnused = -1, kWaiting = -2, kFullHeat = 1 << 24, kKept = INT_MAX;
enum { kHits, kGuessed, kMisses, kGuesses };

void count(const ExpertSlots& slots, int what) { ++reinterpret_cast<uint32_t&>(slots.counts.data[what]); }

void begin_layer(const ExpertSlots& slots, const Wave& wave) {
  const long experts = wave.table.shape[0], total = wave.starts.data[experts];
  for (long e = 0; e < experts; ++e) {
    const long copies = wave.starts.data[e + 1] - wave.starts.data[e], slot = slots.places.data[wave.first + e] - 1;
    int32_t& heat = slots.heat.data[wave.first + e];
    heat = (heat * wave.inertia + copies * kFullHeat) / (wave.inertia + total);
    wave.table.data[e] = copies ? kWaiting : kUnused;
    if (copies) count(slots, slot < 0 ? kMisses : slots.guessed.data[slot] ? kGuessed : kHits);
  }
}

void resolve_wave(const ExpertSlots& slots, const Wave& wave) {
  const long experts = wave.table.shape[0], usable = *slots.usable.data, next = wave.first + experts;
  int32_t *table = wave.table.data, *places = slots.places.data, *owners = slots.owners.data;
  int32_t* worth = reinterpret_cast<int32_t*>(scratch(usable));
  if (wave.is_first) begin_layer(slots, wave);
  for (long slot = 0; slot < usable; ++slot) {
    const int32_t was_guessed = std::exchange(slots.guessed.data[slot], 0);
    worth[slot] = owners[slot] ? slots.heat.data[owners[slot] - 1] + was_guessed * 2 * kFullHeat : -1;
  }
  long loads = 0;
  const auto load = [&](long expert) -> long {
    const long slot = std::min_element(worth, worth + usable) - worth;
    if (worth[slot] == kKept) return kWaiting;
    if (owners[slot]) places[owners[slot] - 1] = 0;
    owners[slot] = expert + 1, places[expert] = slot + 1, worth[slot] = kKept;
    ++loads, slots.loads[loads][0] = expert, slots.loads[loads][1] = slot;
    return slot;
  };

  for (long e = 0; e < experts; ++e)
    if (table[e] != kWaiting) table[e] = kUnused;
    else if (places[wave.first + e]) worth[table[e] = places[wave.first + e] - 1] = kKept;
  for (long e = 0; e < experts; ++e)
    if (table[e] == kWaiting) table[e] = load(wave.first + e);
  slots.loads[0][0] = loads;

  const long guesses = wave.guess ? wave.guess->shape[0] - 1 : 0;
  const auto is_guessed = [&](long e) { return wave.guess->data[e] < wave.guess->data[e + 1]; };
  for (long e = 0; e < guesses; ++e)
    if (is_guessed(e) && places[next + e]) worth[places[next + e] - 1] = kKept;
  for (long e = 0, slot; e < guesses; ++e)
    if (is_guessed(e) && !places[next + e] && (slot = load(next + e)) >= 0)
      slots.guessed.data[slot] = 1, count(slots, kGuesses);
  slots.loads[0][1] = loads;
}

}  // namespace

Op resolve_experts(ExpertSlots slots, Wave wave) {
  const long experts = wave.table.shape[0], both = experts + (wave.guess ? wave.guess->shape[0] - 1 : 0);
  REQUIRE(wave.starts.shape[0] == experts + 1 && wave.inertia > 0);
  REQUIRE(wave.first + both <= slots.places.shape[0] && both < slots.loads.shape[0]);
  return {[] { return 1L; }, [=](long) { resolve_wave(slots, wave); }};
}

Op fetch_experts(ExpertSlots slots, Tensor<void, 2> host, Unused) {
  REQUIRE(host.type == Type::u8 && host.shape[0] == slots.places.shape[0] && host.shape[1] == slots.memory.shape[1]);
  return {[=] { return long(slots.loads[0][1]); },
          [=](long at) {
            const int32_t* load = slots.loads[1 + at];
            std::memcpy(static_cast<char*>(slots.memory.data) + load[1] * slots.memory.stride[0],
                        static_cast<const char*>(host.data) + load[0] * host.stride[0], host.shape[1]);
          }};
}

}  // namespace ISA
