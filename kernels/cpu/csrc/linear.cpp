// Everything that touches packed weights.
#include "integer_tile.h"
#include "mxfp4_tile.h"
#include "slots.h"

namespace ISA {
namespace {

constexpr long kTaskRows = 96;    // their inputs stay in the L2 cache while panels pass by
constexpr long kTaskPanels = 4;   // the widest tile
constexpr long kMaxDepth = 1024;  // inputs summed in one pass, where rows share a panel through the cache
static_assert(kTaskPanels * kPanel <= std::size(kZeros));

template <class T>
T* panel_of(const Stack& stack, long matrix, long panel) {
  return static_cast<T*>(stack.data) + matrix * stack.stride[0] + panel * stack.stride[1];
}

bool is_mxfp4(const Matrix& weight) { return weight.scales && weight.scales->type == Type::u8; }

long inputs_of(const Matrix& weight) {
  return weight.data.shape[2] * (weight.zeros || is_mxfp4(weight) ? 8 : weight.scales ? 4 : 1);
}

struct Operands {
  Floats out, x;
  Matrix weight;
  const float* bias;
};

// Some rows, by some panels of one matrix of the stack.
struct Task {
  long matrix, row, rows, panel, panels;
};

template <class W>
void multiply_floats(const Operands& all, const Task& task) {
  const auto& [out, x, weight, bias] = all;
  const auto [matrix, row, rows, panel, panels] = task;
  const long inputs = x.shape[1], column = panel * kPanel, columns = std::min(panels * kPanel, out.shape[1] - column);
  Product<W> p{out[row] + column,
               out.stride[0],
               kZeros,
               0,
               x[row],
               x.stride[0],
               panel_of<W>(weight.data, matrix, panel),
               weight.data.stride[1],
               0};
  // The last panel may be wider than what is left of the output.
  const bool ragged = columns % kPanel;
  if (ragged) p.out = scratch(rows * panels * kPanel), p.out_stride = panels * kPanel;
  float padded_bias[kTaskPanels * kPanel] = {};
  if (bias) std::copy_n(bias + column, columns, padded_bias), p.start = padded_bias;

  const long depth = rows <= kTileRows ? inputs : ceil_div(inputs, ceil_div(inputs, kMaxDepth));
  for (long done = 0; done < inputs; done += depth) {
    p.depth = std::min(depth, inputs - done);
    multiply<true>(p, rows, panels);
    p.x += depth, p.panels += depth * kPanel, p.start = p.out, p.start_stride = p.out_stride;
  }
  if (ragged)
    for (long r = 0; r < rows; ++r) std::copy_n(p.out + r * p.out_stride, columns, out[row + r] + column);
}

// The first of the rows that this thread has rounded into its scratch memory, during this op. Each thread rounds the
// rows that it needs, which costs less than waiting for another to do it.
thread_local long rounded_row;

template <class Dot>
void multiply_quantized(const Operands& all, const Task& task) {
  const auto& [out, x, weight, bias] = all;
  const long runs = x.shape[1] / kRun, groups = weight.scales->shape[2];
  auto* rounded = reinterpret_cast<Run<Dot>*>(scratch(task.rows * runs * sizeof(Run<Dot>) / sizeof(float)));
  if (std::exchange(rounded_row, task.row) != task.row) round_rows(rounded, x[task.row], x.stride[0], task.rows, runs);
  const bool short_scales = weight.scales->type == Type::bf16;
  for (long panel = task.panel, column = panel * kPanel; panel < task.panel + task.panels; ++panel, column += kPanel) {
    const long at = (task.matrix * weight.data.shape[1] + panel) * groups * kPanel;  // of its first scale and zero
    const IntegerProduct<Dot> p{
        .out = out[task.row] + column,
        .out_stride = out.stride[0],
        .columns = out.shape[1] - column,
        .bias = bias ? bias + column : nullptr,
        .x = rounded,
        .codes = panel_of<uint32_t>(weight.data, task.matrix, panel),
        .scales = static_cast<char*>(weight.scales->data) + at * (short_scales ? 2 : 4),
        .short_scales = short_scales,
        .zeros = weight.zeros ? static_cast<uint8_t*>(weight.zeros->data) + at : nullptr,
        .groups = groups,
        .runs_in_group = runs / groups,
    };
    multiply_integers(p, task.rows);
  }
}

void multiply_microscaled(const Operands& all, const Task& task) {
  const auto& [out, x, weight, bias] = all;
  for (long panel = task.panel, column = panel * kPanel; panel < task.panel + task.panels; ++panel, column += kPanel)
    multiply_mxfp4({out[task.row] + column, out.stride[0], out.shape[1] - column, bias ? bias + column : nullptr,
                    x[task.row], x.stride[0], panel_of<uint32_t>(weight.data, task.matrix, panel),
                    panel_of<uint8_t>(*weight.scales, task.matrix, panel), x.shape[1] / kRun},
                   task.rows);
}

// Matrix m of the stack takes the next rows_of(m) rows, and the m-th row of the bias.
Op product(const Operands& all, auto rows_of) {
  const Matrix& weight = all.weight;
  const long matrices = weight.data.shape[0], panels = weight.data.shape[1], strips = ceil_div(panels, kTaskPanels);
  REQUIRE(all.out.shape[0] == all.x.shape[0] && all.x.shape[1] == inputs_of(weight));
  REQUIRE(ceil_div(all.out.shape[1], kPanel) == panels && weight.data.shape[3] == kPanel);
  REQUIRE(!weight.scales || all.x.shape[1] % (weight.scales->shape[2] * kRun) == 0);
  REQUIRE(!weight.scales || weight.scales->type == Type::f32 || weight.scales->type == Type::bf16 || is_mxfp4(weight));
  const auto with = [&](auto multiply) -> Op {
    return {[=] {
              rounded_row = -1;
              long blocks = 0;
              for (long matrix = 0; matrix < matrices; ++matrix) blocks += ceil_div(rows_of(matrix), kTaskRows);
              return blocks * strips;
            },
            [=](long task) {
              long matrix = 0, start = 0, block = task / strips, rows, blocks;
              while (block >= (blocks = ceil_div(rows = rows_of(matrix), kTaskRows)))
                block -= blocks, start += rows, ++matrix;
              const long first = rows * block / blocks, last = rows * (block + 1) / blocks;
              const long panel = task % strips * kTaskPanels;
              Operands own = all;
              if (own.bias) own.bias += matrix * all.out.shape[1];
              multiply(own, {matrix, start + first, last - first, panel, std::min(kTaskPanels, panels - panel)});
            }};
  };
  if (is_mxfp4(weight)) return with(multiply_microscaled);
  static const bool native = has_native_dot();
  if (weight.zeros) return with(native ? multiply_quantized<NativeDot<4>> : multiply_quantized<FallbackDot<4>>);
  if (weight.scales) return with(native ? multiply_quantized<NativeDot<8>> : multiply_quantized<FallbackDot<8>>);
  return for_type(weight.data.type, [&]<class W>(W) { return with(multiply_floats<W>); });
}

template <class Scale>
void dequantize_row(float* out, const Matrix& table, long row) {
  const long panel = row / kPanel, column = row % kPanel, bits = table.zeros ? 4 : 8, in_word = 32 / bits;
  const long groups = table.scales->shape[2], words = table.data.shape[2] / groups;
  const uint32_t* word = panel_of<uint32_t>(table.data, 0, panel) + column;
  for (long at = 0; at < groups * kPanel; at += kPanel) {
    const float scale = load(panel_of<Scale>(*table.scales, 0, panel) + at + panel_index<Scale>(column), 1)[0];
    const int zero = table.zeros ? panel_of<uint8_t>(*table.zeros, 0, panel)[at + column] : 128;
    for (long w = 0; w < words; ++w, word += kPanel)
      for (long i = 0; i < in_word; ++i) *out++ = (int(*word >> i * bits & ((1 << bits) - 1)) - zero) * scale;
  }
}

}  // namespace

Op linear(Floats out, Floats x, Matrix weight, std::optional<FloatList> bias, IntList live) {
  REQUIRE(weight.data.shape[0] == 1 && (!bias || bias->shape[0] == out.shape[1]));
  return product({out, x, weight, bias ? bias->data : nullptr}, [=](long) { return live_rows(live, x.shape[0]); });
}

Op grouped_linear(Floats out, Floats x, Matrix weights, IntList starts, std::optional<Floats> bias) {
  REQUIRE(!bias || (bias->shape[0] == weights.data.shape[0] && bias->stride[0] == out.shape[1]));
  REQUIRE(starts.shape[0] == weights.data.shape[0] + 1);
  return product({out, x, weights, bias ? bias->data : nullptr},
                 [=](long at) { return long(starts.data[at + 1]) - starts.data[at]; });
}

Op pack(Panels out, Tensor<void, 2> weight) {
  REQUIRE(out.type == weight.type && out.shape[0] == ceil_div(weight.shape[0], kPanel));
  REQUIRE(out.shape[1] == weight.shape[1] && out.shape[2] == kPanel);
  const auto make = [&]<class W>(W) -> Op {
    return {[=] { return out.shape[0]; },
            [=](long panel) {
              constexpr long kStrip = 64;  // inputs at a time, so that the scattered writes stay in the L1 cache
              W* to = static_cast<W*>(out.data) + panel * out.stride[0];
              for (long first = 0; first < out.shape[1]; first += kStrip)
                for (long column = 0, row = panel * kPanel; column < kPanel; ++column, ++row) {
                  const W* from = static_cast<const W*>(weight.data) + row * weight.stride[0];
                  for (long k = first, end = std::min(first + kStrip, out.shape[1]); k < end; ++k)
                    to[k * kPanel + panel_index<W>(column)] = row < weight.shape[0] ? from[k] : W{};
                }
            }};
  };
  return out.type == Type::i32 ? make(int32_t{}) : out.type == Type::u8 ? make(uint8_t{}) : for_type(out.type, make);
}

// Reads the packed form, so a tied output head needs no second copy.
Op embed(Floats out, Matrix table, Table slot_table, Rows rows) {
  REQUIRE(out.shape[1] == inputs_of(table) && out.shape[0] == rows.slots.shape[0]);
  const auto token_of = [=](long row) -> long { return slot_of(slot_table, rows, row).tokens()[*rows.positions[row]]; };
  if (table.scales)
    return for_type(table.scales->type, [&]<class Scale>(Scale) {
      return for_rows(rows.live, out.shape[0],
                      [=](long row) { dequantize_row<Scale>(out[row], table, token_of(row)); });
    });
  return for_type(table.data.type, [&]<class W>(W) {
    return for_rows(rows.live, out.shape[0], [=](long row) {
      const long token = token_of(row);
      const W* column = panel_of<W>(table.data, 0, token / kPanel) + panel_index<W>(token % kPanel);
      for (long k = 0; k < out.shape[1]; ++k) out[row][k] = load(column + k * kPanel, 1)[0];
    });
  });
}

}  // namespace ISA
