// From scores to the rows that sparse attention reads: select, resolve and fetch.
#include <numeric>

#include "encodings.h"
#include "ranks.h"

namespace ISA {
namespace {

long picks_of(const Selection& selection, const Batch& batch, long row) {
  if (selection.counts) return *(*selection.counts)[row];
  return std::min<long>(selection.positions.shape[1], *batch.rows.positions[row] + 1);
}

// Returns how many of the `picks` are left.
long keep_stripe(int32_t* positions, long picks, const Stripe& stripe) {
  long kept = 0;
  for (long i = 0; i < picks; ++i)
    if (stripe.has(positions[i])) positions[kept++] = stripe.place(positions[i]);
  return kept;
}

void locate(const Selection& selection, const PagedKV& kv, const Batch& batch, long row) {
  if (selection.counts) {
    const long picks = std::min<long>(selection.positions.shape[1], *batch.rows.positions[row] + 1);
    *(*selection.counts)[row] = keep_stripe(selection.positions[row], picks, kv.stripe);
  }
  const int32_t* table = kv.pages[*kv.page_starts[*batch.sequences[row]]];
  const int shift = std::countr_zero<uint64_t>(kv.keys.shape[2]);
  for (long i = 0, picks = picks_of(selection, batch, row); i < picks; ++i) {
    const int32_t position = selection.positions[row][i], page = table[position >> shift];
    const int32_t place = position & ((1 << shift) - 1);
    selection.rows[row][i] = page < 0 ? ~(~page << shift | place) : page << shift | place;
    selection.sources[row][i] = -1;
  }
}

// Redirects one sequence's host rows to its hot buffer.
void use_hot_buffer(const Selection& selection, const PagedKV& kv, const HotBuffers& hot, const Batch& batch,
                    int sequence) {
  const long first = *batch.row_starts[sequence], end = *batch.row_starts[sequence + 1];
  const long size = hot.state.shape[2], length = *batch.rows.positions[end - 1] + 1, page_size = kv.keys.shape[2];
  int32_t *tags = hot.state[*batch.rows.slots[first]], *order = tags + hot.state.stride[1];
  const int32_t* pages = kv.pages[*kv.page_starts[sequence + 1] - ceil_div(size, page_size)];
  int32_t *entry_of = reinterpret_cast<int32_t*>(scratch(length + 3 * size)), *is_hit = entry_of + length;
  int32_t *cold = is_hit + size, *hits = cold + size;
  const auto for_host_rows = [&](auto visit) {
    for (long row = first; row < end; ++row)
      for (long i = 0, picks = picks_of(selection, batch, row); i < picks; ++i)
        if (selection.rows[row][i] < 0) visit(row, i, entry_of[selection.positions[row][i]]);
  };

  long picks = 0, away = 0, colds = 0, misses = 0;
  for (long row = first; row < end; ++row) picks += picks_of(selection, batch, row);
  for_host_rows([&](long, long, int32_t& entry) { entry = -1, ++away; });
  if (away) {
    std::fill_n(is_hit, size, 0);
    for (long entry = 0; entry < size; ++entry)
      if (tags[entry] && tags[entry] <= length) entry_of[tags[entry] - 1] = entry;
    for_host_rows([&](long, long, int32_t entry) { entry < 0 || (is_hit[entry] = 1); });
    for (long age = 0; age < size; ++age) {
      const int32_t entry = order[age] + age;
      (is_hit[entry] ? hits[age - colds] : cold[colds++]) = entry;
    }
    for_host_rows([&](long row, long i, int32_t& entry) {
      if (entry < 0) {
        entry = cold[misses++], tags[entry] = selection.positions[row][i] + 1;
        selection.sources[row][i] = ~selection.rows[row][i];
      }
      selection.rows[row][i] =
          pages[entry >> std::countr_zero<uint64_t>(page_size)] * page_size + (entry & (page_size - 1));
    });
    std::copy_n(hits, size - colds, std::rotate_copy(cold, cold + misses, cold + colds, order));
    for (long age = 0; age < size; ++age) order[age] -= age;
  }
  const long counts[] = {picks - away, away - misses, misses};
  for (int i = 0; i < 3; ++i) __atomic_fetch_add(hot.counts[i], counts[i], __ATOMIC_RELAXED);
}

bool fits(const Selection& selection, const HotBuffers& hot, const Batch& batch, int sequence) {
  const long rows = *batch.row_starts[sequence + 1] - *batch.row_starts[sequence];
  return rows * selection.positions.shape[1] <= hot.state.shape[2];
}

}  // namespace

Op select_positions(Selection selection, Heads scores, long leading, long recent, Batch batch, long first) {
  const long wanted = selection.positions.shape[1];
  REQUIRE(first + scores.shape[0] <= selection.positions.shape[0]);
  return {[=] { return live_rows_from(first, batch, scores.shape[0]); },
          [=](long task) {
            const long row = first + task, length = *batch.rows.positions[row] + 1;
            if (length <= wanted) return std::iota(selection.positions[row], selection.positions[row] + length, 0);
            int32_t* ranks = reinterpret_cast<int32_t*>(scratch(2 * length + kLanes));
            for (long i = 0; i < length; i += kLanes) {
              Vec merits = {};
              for (long plane = 0; plane < scores.shape[1]; ++plane)
                merits += load(scores[task] + plane * scores.stride[1] + i, length - i);
              const Ints lanes = lane_numbers() + int(i);
              merits = (lanes < int(leading)) | (lanes >= int(length - recent)) ? splat(kInfinity) : merits;
              const Ints ranked = ranks_of(merits);
              std::memcpy(ranks + i, &ranked, sizeof ranked);
            }
            keep_best(selection.positions[row], wanted, ranks, length);
          }};
}

Op resolve(Selection selection, PagedKV kv, std::optional<HotBuffers> hot, Batch batch, Unused) {
  REQUIRE(selection.rows.shape[0] == batch.sequences.shape[0] && std::has_single_bit<uint64_t>(kv.keys.shape[2]));
  return for_rows(batch.rows.live, batch.sequences.shape[0], [=](long row) {
    const int sequence = *batch.sequences[row];
    if (!hot || !fits(selection, *hot, batch, sequence)) return locate(selection, kv, batch, row);
    if (row != *batch.row_starts[sequence]) return;  // the first row's task has the whole run
    for (; row < *batch.row_starts[sequence + 1]; ++row) locate(selection, kv, batch, row);
    use_hot_buffer(selection, kv, *hot, batch, sequence);
  });
}

Op fetch(Selection selection, PagedKV kv, HotBuffers hot, Batch batch) {
  REQUIRE(kv.host && selection.rows.shape[0] == batch.sequences.shape[0]);
  const long heads = kv.keys.shape[1];
  return {[=] { return live_rows(batch.rows.live, batch.sequences.shape[0]) * heads; },
          [=](long task) {
            const long row = task / heads, head = task % heads, picks = picks_of(selection, batch, row);
            const int sequence = *batch.sequences[row];
            if (!fits(selection, hot, batch, sequence)) return;
            for (const CacheRows& plane : {CacheRows(kv.keys, kv.key_scales, kv, sequence, head),
                                           CacheRows(kv.values, kv.value_scales, kv, sequence, head)})
              for (long i = 0; i < picks; ++i)
                if (const int32_t source = selection.sources[row][i]; source >= 0)
                  plane.copy(selection.rows[row][i], ~source);
          }};
}

}  // namespace ISA
