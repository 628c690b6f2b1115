// Packs bf16 weights, and multiplies by them.
#include "ops.h"
#include "units.h"

namespace ISA {
namespace {

// A few rows take the weights straight from registers, and go round the panels.
constexpr int kFewRows = kTileRows * 2 / 3, kTurnInputs = 8;

template <int Rows>
void stream_tile(const PairTask& task, PanelReader* readers, long panels, float* totals) {
  for (long input = 0; input < task.inputs; input += kTurnInputs)
    for (long panel = 0; panel < panels; ++panel) {
      PanelReader reader = readers[panel];
      float* total = totals + panel * Rows * kPanel;
      Vec sums[Rows][2];
      UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int c = 0; c < 2; ++c) sums[r][c] =
          load(total + r * kPanel + c * kLanes);
      const auto add = [&](Vec low, Vec high, long at) INLINED {
        UNROLLED for (int r = 0; r < Rows; ++r) {
          const Vec x = splat(task.x[r * task.x_stride + at]);
          sums[r][0] = fma(x, low, sums[r][0]), sums[r][1] = fma(x, high, sums[r][1]);
        }
      };
      UNROLLED for (int at = 0; at < kTurnInputs; at += kGroupInputs) {
        Group words;
        reader.next<kStreamLead>(words);
        UNROLLED for (int i = 0; i < 4; i += 2) {
          add(first_of_pair(words[i]), first_of_pair(words[i + 1]), input + at + i);
          add(second_of_pair(words[i]), second_of_pair(words[i + 1]), input + at + i + 1);
        }
      }
      UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int c = 0; c < 2; ++c)
          store(total + r * kPanel + c * kLanes, sums[r][c]);
      readers[panel] = reader;
    }
}

template <int Rows = kFewRows>
void stream(const PairTask& task, PanelReader* readers, long panels, float* totals) {
  if constexpr (Rows > 1)
    if (task.rows < Rows) return stream<Rows - 1>(task, readers, panels, totals);
  stream_tile<Rows>(task, readers, panels, totals);
}

template <int Lead>
INLINE void expand(PanelReader& reader, uint32_t* to, long inputs) {
  PanelReader own = reader;
  for (long input = 0; input < inputs; input += kGroupInputs, to += 4 * kLanes) {
    Group words;
    own.next<Lead>(words);
    UNROLLED for (int i = 0; i < 4; ++i) store(reinterpret_cast<float*>(to) + i * kLanes, (Vec)words[i]);
  }
  reader = own;
}

// Some inputs of one panel, in plain pairs.
struct Piece {
  long panel, input, depth;
  const uint32_t* words;
  const char* ahead = nullptr;  // so many bytes here will be wanted next
  long ahead_bytes = 0;
};

// More rows share a piece through the cache. All panels take some inputs before any takes more, so that those stay in
// the L2 cache.
void for_pieces(const PairTask& task, PanelReader* readers, long panels, long most_inputs, auto multiply) {
  alignas(kCacheLine) uint32_t expanded[kMaxDepth / 2 * kPanel];
  const long most = round_up(ceil_div(task.inputs, ceil_div(task.inputs, most_inputs)), kPairDepth);
  for (long input = 0; input < task.inputs; input += most)
    for (long panel = 0, depth = std::min(most, task.inputs - input); panel < panels; ++panel) {
      PanelReader& reader = readers[panel];
      Piece piece{panel, input, depth, expanded};
      reader.is_compressed() ? expand<0>(reader, expanded, depth) : void(piece.words = reader.skip(depth));
      const bool is_last = panel + 1 == panels && input + depth == task.inputs;
      piece.ahead = is_last ? reinterpret_cast<const char*>(task.panels + panels * task.panel_stride)
                            : readers[(panel + 1) % panels].position();
      piece.ahead_bytes = most / kGroupInputs * reader.group_bytes();
      multiply(piece);
    }
}

// A unit makes short work of a few rows, so its pieces are small and are expanded from all the panels at once.
void for_small_pieces(const PairTask& task, PanelReader* readers, long panels, auto multiply) {
  constexpr long kWords = 1024, kInputs = 2 * kWords / kPanel;
  alignas(kCacheLine) uint32_t expanded[kStreams][kWords];
  for (long input = 0; input < task.inputs; input += kInputs) {
    const long depth = std::min(kInputs, task.inputs - input);
    for (long at = 0; at < depth; at += kTurnInputs)
      for (long panel = 0; panel < panels; ++panel)
        expand<kStreamLead>(readers[panel], expanded[panel] + at / 2 * kPanel, kTurnInputs);
    for (long panel = 0; panel < panels; ++panel) multiply(Piece{panel, input, depth, expanded[panel]});
  }
}

// Where a task's sums are kept on their way: `height` rows for each panel.
struct Totals {
  const PairTask& task;
  float* sums;
  long height;

  float* of(long panel) const { return sums + panel * height * kPanel; }

  void begin(long panel) const {
    for (long c = 0, column = panel * kPanel; c < kPanel; c += kLanes, column += kLanes) {
      const Vec start = task.bias ? load(task.bias + column, task.columns - column) : Vec{};
      for (long r = 0; r < task.rows; ++r) store(of(panel) + r * kPanel + c, start);
    }
  }

  void end(long panel) const {
    for (long r = 0; r < task.rows; ++r)
      for (long c = 0, column = panel * kPanel; c < kPanel; c += kLanes, column += kLanes)
        store(task.out + r * task.out_stride + column, load(of(panel) + r * kPanel + c), task.columns - column);
  }
};

void multiply_widened(const PairTask& task, PanelReader* readers, long panels) {
  const Totals totals{task, scratch(panels * task.rows * kPanel), task.rows};
  if (task.rows <= kFewRows && task.inputs % kTurnInputs == 0) {
    for (long panel = 0; panel < panels; ++panel) totals.begin(panel);
    stream(task, readers, panels, totals.sums);
    for (long panel = 0; panel < panels; ++panel) totals.end(panel);
    return;
  }
  // Where few tiles share an expanded piece, it must not leave the L1 cache.
  const bool is_brief = readers->is_compressed() && task.rows <= 3 * kTileRows;
  for_pieces(task, readers, panels, is_brief ? kMaxDepth / 4 : kMaxDepth, [&](const Piece& piece) {
    float* sums = totals.of(piece.panel);
    Product<bf16> p{sums,
                    kPanel,
                    sums,
                    kPanel,
                    task.x + piece.input,
                    task.x_stride,
                    reinterpret_cast<const bf16*>(piece.words),
                    0,
                    piece.depth,
                    piece.ahead,
                    ceil_div(piece.ahead_bytes, piece.depth)};
    if (!piece.input) task.bias ? totals.begin(piece.panel) : void((p.start = kZeros, p.start_stride = 0));
    const bool is_last = piece.input + piece.depth == task.inputs,
               is_whole = task.columns >= (piece.panel + 1) * kPanel;
    if (is_last && is_whole) p.out = task.out + piece.panel * kPanel, p.out_stride = task.out_stride;
    multiply<true>(p, task.rows, 1);
    if (is_last && !is_whole) totals.end(piece.panel);
  });
}

void multiply_on(const Unit& unit, PairTask task, PanelReader* readers, long panels, bool is_rounded) {
  const long inputs = std::exchange(task.inputs, round_up(task.inputs, kPairDepth));
  const long height = task.rows + kSpareRows, stride = task.inputs | kPairDepth;  // an odd number of lines
  const Totals totals{task, scratch(height * (kStreams * kPanel + stride / 2)), height};
  auto* x = reinterpret_cast<bf16*>(totals.of(kStreams));
  for (long r = 0; !is_rounded && r < task.rows; ++r)
    for (long i = 0; i < task.inputs; i += kLanes)
      store(x + r * stride + i, load(task.x + r * task.x_stride + i, inputs - i));
  const auto multiply = [&](const Piece& piece) {
    float* sums = totals.of(piece.panel);
    if (!piece.input) totals.begin(piece.panel);
    unit.multiply(
        {sums, kPanel, sums, kPanel, x + piece.input, stride, piece.words, piece.depth, piece.ahead, piece.ahead_bytes},
        task.rows);
    if (piece.input + piece.depth == task.inputs) totals.end(piece.panel);
  };
  if (task.rows <= kSpareRows + 1) return for_small_pieces(task, readers, panels, multiply);
  for_pieces(task, readers, panels, kMaxDepth / 2, multiply);
}

// The panel's exponents start here. A few huge weights must not push the many small ones out.
uint16_t choose_base(const uint32_t* words, long groups) {
  Bits sums = {};
  Vec tops = {};
  for (const uint32_t* end = words + groups * 4 * kLanes; words != end; words += kLanes) {
    const Bits first = read<Bits>(words) >> 7 & 0xFF, second = read<Bits>(words) >> 23 & 0xFF;
    sums += first + second, tops = max(tops, __builtin_convertvector((Ints)(first > second ? first : second), Vec));
  }
  const int mean = sum_of(__builtin_convertvector((Ints)sums, Vec)) / (groups * 8 * kLanes);
  return std::max(std::min<int>(max_of(tops), mean + 6) - 15, 0) << 7;
}

// Fails if the escapes would take over half a bit a weight, as those of a pruned or a padded panel do.
bool compress_panel(uint32_t* panel, const uint32_t* words, long groups) {
  const PanelHeader header{PanelHeader::kCompressed, choose_base(words, groups)};
  const long room = std::min(groups * sizeof(Bits) / 8, groups * sizeof(Bits) - kCacheLine);
  std::memcpy(panel, &header, sizeof header);
  auto* to = reinterpret_cast<char*>(panel) + kCacheLine;
  auto *escape = reinterpret_cast<Escape*>(to + groups * 3 * sizeof(Bits)), *last = escape + room / sizeof(Escape) - 1;
  for (uint32_t group = 0; group < groups; ++group, words += 4 * kLanes, to += 3 * sizeof(Bits)) {
    HalfBits codes[4], beyond = {};
    UNROLLED for (int i = 0; i < 4; ++i) {
      const HalfBits weights = read<HalfBits>(words + i * kLanes), sizes = (weights & 0x7FFF) - uint16_t(header.base);
      codes[i] = (sizes & (kCodeSpan - 1)) | (weights & 0x8000), beyond |= sizes >> 11;
    }
    const HalfBits d = codes[3];
    codes[0] |= (d & 0xF) << 11, codes[1] |= (d & 0xF0) << 7, codes[2] |= (d & 0x700) << 3 | (d & 0x8000) >> 1;
    std::memcpy(to, codes, 3 * sizeof(Bits));
    if (!max_of(__builtin_convertvector((Ints)beyond, Vec))) continue;
    for (uint16_t place = 0; place < 8 * kLanes; ++place) {
      const auto weight = read<uint16_t>(reinterpret_cast<const char*>(words) + 2 * place);
      if (uint16_t((weight & 0x7FFF) - header.base) < kCodeSpan) continue;
      if (escape == last) return false;
      *escape++ = {group, place, weight};
    }
  }
  *escape = {UINT32_MAX, 0, 0};
  return true;
}

}  // namespace

void multiply_pairs(const PairTask& task, const Unit* unit, bool is_rounded) {
  const long panels = ceil_div(task.columns, kPanel);
  PanelReader readers[kStreams];
  for (long panel = 0; panel < panels; ++panel) readers[panel] = {task.panels + panel * task.panel_stride, task.inputs};
  unit ? multiply_on(*unit, task, readers, panels, is_rounded) : multiply_widened(task, readers, panels);
}

void pack_pairs(uint32_t* panel, const bf16* weight, long stride, long rows, long inputs, bool compress) {
  const long depth = round_up(inputs, kPairDepth) / 2;
  float* words = scratch(depth * kPanel);
  for (long column = 0; column < kPanel; column += kLanes)
    for (long word = 0; word < depth; word += kLanes) {
      const long count = std::clamp<long>(inputs - 2 * word, 0, 2 * kLanes);
      Vec square[kLanes] = {};
      for (long i = 0; i < std::min<long>(kLanes, rows - column); ++i) {
        const bf16* from = weight + (column + i) * stride + 2 * word;
        if (count == 2 * kLanes) square[i] = read<Vec>(from);
        else std::memcpy(&square[i], from, count * sizeof(bf16));
      }
      transpose(square);
      UNROLLED for (int i = 0; i < kLanes; ++i) store(words + (word + i) * kPanel + column, square[i]);
    }
  if (compress && compress_panel(panel, reinterpret_cast<uint32_t*>(words), 2 * depth / kGroupInputs)) return;
  std::memcpy(panel, words, depth * kPanel * sizeof *panel);
  if (*panel == PanelHeader::kCompressed) *panel ^= 0x8000;  // another NaN
}

}  // namespace ISA
