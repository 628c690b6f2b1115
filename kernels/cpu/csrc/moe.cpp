// Sends rows to their experts, and brings the results back. The grouped product between is in linear.cpp.
#include <numeric>

#include "ops.h"

namespace ISA {
namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();

void score_experts(float* scores, const float* logits, long experts, const Router& router) {
  if (router.root_softplus) {
    for (long e = 0; e < experts; ++e)
      scores[e] = std::sqrt(std::max(logits[e], 0.f) + std::log1p(std::exp(-std::abs(logits[e]))));
    return;
  }
  if (router.sigmoid) {
    for (long e = 0; e < experts; ++e) scores[e] = 1 / (1 + std::exp(-logits[e]));
    return;
  }
  const float top = *std::max_element(logits, logits + experts);
  for (long e = 0; e < experts; e += kLanes)
    store(scores + e, exp_nonpositive(load(logits + e, experts - e) - top), experts - e);
  const float total = std::accumulate(scores, scores + experts, 0.f);
  for (long e = 0; e < experts; ++e) scores[e] /= total;
}

// The first of the largest values, which is then out of the running.
long take_best(float* values, long count) {
  float* best = std::max_element(values, values + count);
  *best = -kInfinity;
  return best - values;
}

void close_groups(float* merits, long experts, const Router& router, float* worth) {
  const long size = experts / router.groups;
  for (long group = 0; group < router.groups; ++group) {
    float best = kLowest, second = kLowest;
    for (long e = group * size; e < (group + 1) * size; ++e)
      second = std::max(second, std::min(best, merits[e])), best = std::max(best, merits[e]);
    worth[group] = std::max(best + second, kLowest);
  }
  for (long open = 0; open < router.open_groups; ++open) take_best(worth, router.groups);
  for (long group = 0; group < router.groups; ++group)
    if (worth[group] != -kInfinity) std::fill_n(merits + group * size, size, -kInfinity);
}

}  // namespace

Op pick_experts(Routes routes, Floats logits, Router router, IntList live) {
  const long experts = logits.shape[1], picks = routes.picks.shape[1];
  REQUIRE(routes.picks.shape[0] == logits.shape[0] && routes.starts.shape[0] == experts + 1);
  REQUIRE(experts % router.groups == 0 && picks <= experts / router.groups * router.open_groups);
  for (const auto& each : {router.bias, router.gains}) REQUIRE(!each || each->shape[0] == experts);
  return for_rows(live, logits.shape[0], [=](long row) {
    float *scores = scratch(3 * experts), *merits = scores + experts, *shares = routes.shares[row];
    score_experts(scores, logits[row], experts, router);
    for (long e = 0; e < experts; ++e) {
      const float merit = scores[e] + (router.bias ? router.bias->data[e] : 0);
      merits[e] = merit > kLowest ? merit : kLowest;  // a row of NaN still picks distinct experts
    }
    if (router.open_groups < router.groups) close_groups(merits, experts, router, merits + experts);
    for (long k = 0; !router.given && k < picks; ++k) routes.picks[row][k] = take_best(merits, experts);
    for (long k = 0; k < picks; ++k) shares[k] = scores[routes.picks[row][k]];
    const float total = router.normalize ? std::accumulate(shares, shares + picks, 0.f) + 1e-20f : 1;
    for (long k = 0; k < picks; ++k) shares[k] = shares[k] / total * router.scale;
    for (long k = 0; router.gains && k < picks; ++k) shares[k] *= router.gains->data[routes.picks[row][k]];
  });
}

// A counting sort. Filling each expert's run from its end turns the ends into the starts.
Op group_by_expert(Routes routes, IntList live) {
  const long picks = routes.picks.shape[1], experts = routes.starts.shape[0] - 1;
  REQUIRE(routes.sources.shape[0] == routes.picks.shape[0] * picks);
  return {[] { return 1L; },
          [=](long) {
            const long rows = live_rows(live, routes.picks.shape[0]);
            int32_t* starts = routes.starts.data;
            std::fill_n(starts, experts + 1, 0);
            for (long row = 0; row < rows; ++row)
              for (long k = 0; k < picks; ++k) ++starts[routes.picks[row][k]];
            std::partial_sum(starts, starts + experts + 1, starts);
            for (long row = rows; row--;)
              for (long k = 0; k < picks; ++k)
                *routes.sources[routes.places[row][k] = --starts[routes.picks[row][k]]] = row;
          }};
}

Op combine_experts(Floats out, Floats x, std::optional<Floats> shared, Routes routes, IntList live) {
  const long size = out.shape[1], picks = routes.places.shape[1], experts = routes.starts.shape[0] - 1;
  REQUIRE(out.shape[0] == routes.places.shape[0] && x.shape[0] == out.shape[0] * picks && x.shape[1] == size);
  REQUIRE(!shared || (shared->shape[0] == out.shape[0] && shared->shape[1] == size));
  return for_rows(live, out.shape[0], [=](long row) {
    for (long i = 0; i < size; i += kLanes) {
      Vec sum = shared ? load((*shared)[row] + i, size - i) : Vec{};
      for (long k = 0; k < picks; ++k)
        if (routes.picks[row][k] < experts)
          sum = fma(splat(routes.shares[row][k]), load(x[routes.places[row][k]] + i, size - i), sum);
      store(out[row] + i, sum, size - i);
    }
  });
}

}  // namespace ISA
