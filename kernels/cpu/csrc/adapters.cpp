// A task takes a few rows of one adapter through both A and B, so an adapted product adds one wait for the team.
// Each sum runs in the order of the tiles, however many rows share them.
#include "adapters.h"

#include <numeric>

#include "slots.h"

namespace ISA {
namespace {

constexpr int kRanks = 8, kColumns = 32, kTile = kRanks * kColumns, kVectors = kColumns / kLanes;
constexpr int kRows = std::min(3, kAccumulators / kVectors);  // that share a tile in registers
constexpr long kTaskRows = 12;                                // and in the cache
constexpr long kLeadBytes = 4096;

struct Entry {
  int32_t a, b, groups;
  float scale;
};

// Walks an adapter's tiles from page to page.
template <class W>
class Tiles {
 public:
  Tiles(const Adapters& all, long listed, long first)
      : pool_(static_cast<const W*>(all.tiles.data)), stride_(all.tiles.stride[0]), size_(all.tiles.shape[1]) {
    page_ = all.pages.data + listed + first * kTile / size_;
    turn();
    at_ += first * kTile % size_;
  }

  INLINE const W* next() {
    if (at_ == end_) [[unlikely]]
      turn();
    UNROLLED for (size_t line = 0; line < kTile * sizeof(W); line += 64)
        __builtin_prefetch(reinterpret_cast<const char*>(at_) + kLeadBytes + line, 0, 2);
    return std::exchange(at_, at_ + kTile);
  }

  void look_ahead(long tiles) {
    for (long left = tiles * kTile, run; left; left -= run, at_ += run) {
      if (at_ == end_) turn();
      lookahead.add(at_, at_ + (run = std::min(left, end_ - at_)));
    }
  }

 private:
  void turn() { at_ = pool_ + *page_++ * stride_, end_ = at_ + size_; }

  const W *pool_, *at_, *end_;
  const int32_t* page_;
  long stride_, size_;
};

template <class W>
Entry entry_of(const Adapters& all, long listed, long entry) {
  constexpr long kInTile = kTile * sizeof(W) / sizeof(Entry);
  const W* tile = Tiles<W>(all, listed, entry / kInTile).next();
  return read<Entry>(reinterpret_cast<const char*>(tile) + entry % kInTile * sizeof(Entry));
}

// low = scale * x @ A.T, with `entry.groups * kRanks` for each row.
template <int Rows, class W>
void shrink(float* low, const float* x, long stride, long inputs, const Entry& entry, Tiles<W> next) {
  constexpr int kPass = Rows * kRanks <= kAccumulators ? kRanks : kRanks / 2;  // ranks whose sums fit in registers
  const long ranks = entry.groups * kRanks;
  for (long rank = 0; rank < ranks; rank += kPass) {
    Vec sums[Rows][kPass] = {};
    Tiles<W> tiles = next;
    for (long first = 0; first < inputs; first += kColumns) {
      const W* tile = tiles.next() + rank % kRanks * kColumns;
      for (long at = 0; at < kColumns && first + at < inputs; at += kLanes) {
        Vec given[Rows];
        UNROLLED for (int r = 0; r < Rows; ++r) given[r] = load_words(x + r * stride + first + at, inputs - first - at);
        UNROLLED for (int k = 0; k < kPass; ++k) {
          const Vec weights = load(tile + k * kColumns + at);
          UNROLLED for (int r = 0; r < Rows; ++r) accumulate(sums[r][k], given[r], weights);
        }
      }
    }
    if ((rank + kPass) % kRanks == 0) next = tiles;
    UNROLLED for (int r = 0; r < Rows; ++r) {
      UNROLLED for (int k = 0; k < kPass; ++k) low[r * ranks + rank + k] = sum_of(sums[r][k]) * entry.scale;
    }
  }
}

// out += low @ B.T.
template <int Rows, class W>
void expand(float* out, long stride, long outputs, const float* low, const Entry& entry, Tiles<W> tiles) {
  for (long first = 0; first < outputs; first += kColumns) {
    Vec sums[Rows][kVectors] = {};
    for (long group = 0; group < entry.groups; ++group) {
      const W* tile = tiles.next();
      UNROLLED for (int k = 0; k < kRanks; ++k) {
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          const Vec weights = load(tile + k * kColumns + v * kLanes);
          UNROLLED for (int r = 0; r < Rows; ++r)
              accumulate(sums[r][v], splat(low[(r * entry.groups + group) * kRanks + k]), weights);
        }
      }
    }
    UNROLLED for (int r = 0; r < Rows; ++r) {
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        float* to = out + r * stride + first + v * kLanes;
        if (const long left = outputs - first - v * kLanes; left > 0) store(to, load(to, left) + sums[r][v], left);
      }
    }
  }
}

long list_of(const Adapters& all, long row) { return all.lists.data[all.tokens ? all.tokens->data[row] : row]; }

long expert_of(const Adapters& all, long row) {
  if (!all.starts) return 0;
  const int32_t* ends = all.starts->data + 1;
  return std::upper_bound(ends, ends + all.starts->shape[0] - 1, row) - ends;
}

// A late thread may ask when `tokens` has been written over, so they are not followed.
bool may_have_any(const Adapters& all, long rows) {
  return all.tokens || std::any_of(all.lists.data, all.lists.data + rows, [](int32_t listed) { return listed >= 0; });
}

// Rows of unlike adapters read much and compute little, and the product before them does the opposite.
template <class W>
void look_ahead(const Adapters& all, long rows, long first_entry, long inputs, const Widths& widths) {
  const long threads = omp_get_num_threads(), me = omp_get_thread_num();
  for (long row = rows * me / threads, before = -1; row < rows * (me + 1) / threads; before = list_of(all, row++)) {
    const long listed = list_of(all, row);
    for (size_t part = 0; listed >= 0 && listed != before && part < widths.size(); ++part) {
      const Entry entry = entry_of<W>(all, listed, first_entry + part);
      Tiles<W>(all, listed, entry.a).look_ahead(entry.groups * ceil_div(inputs, kColumns));
      Tiles<W>(all, listed, entry.b).look_ahead(entry.groups * ceil_div(widths[part], kColumns));
    }
  }
}

}  // namespace

// A task for each part of each row. Of neighbours that have the same entry, the first works for all.
Op adapt(Heads out, Heads x, Adapters all, long first_entry, Widths widths, IntList live, Unused) {
  const long parts = widths.size(), heads = x.shape[1];
  REQUIRE(out.shape[0] == x.shape[0] && out.shape[1] == heads && all.tiles.shape[1] % kTile == 0);
  REQUIRE(std::accumulate(widths.begin(), widths.end(), 0L) == out.shape[2]);
  const auto count = [=] {
    const long rows = live_rows(live, x.shape[0]);
    return may_have_any(all, rows) ? rows * heads * parts : 0;
  };
  return for_type(all.tiles.type, [&]<class W>(W) -> Op {
    Op op{
        count, [=](long task) {
          const long first = task / (heads * parts), head = task / parts % heads, part = task % parts;
          const long listed = list_of(all, first), expert = expert_of(all, first);
          const auto is_alike = [&](long row) { return list_of(all, row) == listed && expert_of(all, row) == expert; };
          if (listed < 0 || (first % kTaskRows && is_alike(first - 1))) return;
          if (all.wave && all.wave->data[expert] < 0) return;
          const Entry entry = entry_of<W>(all, listed, first_entry + (expert + head) * parts + part);
          if (!entry.groups) return;
          const long limit = std::min(live_rows(live, x.shape[0]), round_up(first + 1, kTaskRows));
          long end = first + 1;
          while (end < limit && is_alike(end)) ++end;

          const long column = std::accumulate(widths.begin(), widths.begin() + part, head * out.stride[1]);
          float* low = scratch(kRows * entry.groups * kRanks);
          const auto run = [&]<int Rows>(long row) {
            shrink<Rows>(low, x[row] + head * x.stride[1], x.stride[0], x.shape[2], entry,
                         Tiles<W>(all, listed, entry.a));
            expand<Rows>(out[row] + column, out.stride[0], widths[part], low, entry, Tiles<W>(all, listed, entry.b));
          };
          long row = first;
          for (; row + kRows <= end; row += kRows) run.template operator()<kRows>(row);
          for (; row < end; ++row) run.template operator()<1>(row);
        }};
    if (heads == 1 && !all.tokens)
      op.look_ahead = [=] { look_ahead<W>(all, live_rows(live, x.shape[0]), first_entry, x.shape[2], widths); };
    return op;
  });
}

Op adapt_embedding(Floats out, Adapters all, long own_entry, Table slot_table, Rows rows) {
  REQUIRE(out.shape[0] == rows.slots.shape[0] && all.tiles.shape[1] % kTile == 0);
  return for_type(all.tiles.type, [&]<class W>(W) {
    return for_rows(rows.live, out.shape[0], [=](long row) {
      const long listed = list_of(all, row);
      const Entry entry = listed < 0 ? Entry{} : entry_of<W>(all, listed, own_entry);
      if (!entry.groups) return;
      const long token = slot_of(slot_table, rows, row).tokens()[*rows.positions[row]];
      const long across = (entry.b - entry.a) / entry.groups;
      float* low = scratch(entry.groups * kRanks);
      for (long group = 0; group < entry.groups; ++group) {
        const W* tile = Tiles<W>(all, listed, entry.a + group * across + token / kColumns).next();
        for (long k = 0; k < kRanks; ++k)
          low[group * kRanks + k] = load(tile + k * kColumns + token % kColumns, 1)[0] * entry.scale;
      }
      expand<1>(out[row], 0, out.shape[1], low, entry, Tiles<W>(all, listed, entry.b));
    });
  });
}

}  // namespace ISA
