// Everything that touches packed weights.
#include "blocks.h"
#include "experts.h"
#include "slots.h"
#include "units.h"

namespace ISA {
namespace {

constexpr long kTaskRows = 96;  // their inputs stay in the L2 cache while panels pass by

template <class T>
T* panel_of(const Stack& stack, long matrix, long panel) {
  return static_cast<T*>(stack.data) + matrix * stack.stride[0] + panel * stack.stride[1];
}

bool has_pairs(const Matrix& weight) { return !weight.scales && weight.data.type == Type::i32; }

bool takes(const Matrix& weight, long inputs) {
  if (weight.order && weight.order->shape[1] != inputs) return false;
  if (weight.form) return block_kernel(weight, inputs);
  if (has_pairs(weight)) return round_up(inputs, kPairDepth) == 2 * weight.data.shape[2];
  return inputs == weight.data.shape[2] * (weight.zeros ? 8 : weight.scales ? 4 : 1);
}

struct Operands {
  Floats out, x;
  Matrix weight;
  const float* bias;
  const Unit* unit;
};

// Where each matrix is in the stack, if not at its own number. One that is nowhere is passed over.
struct Places {
  long matrices;
  const int32_t* table = nullptr;

  long operator[](long matrix) const { return table ? table[matrix] : matrix; }
};

// Some rows, by some panels of one matrix of the stack.
struct Task {
  long matrix, row, rows, panel, panels;
};

template <class W>
void multiply_floats(const Operands& all, const Task& task) {
  const auto& [out, x, weight, bias, unit] = all;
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
  float padded_bias[kStreams * kPanel] = {};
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
thread_local const float* rounded_rows;

bool is_rounded(const float* rows) { return std::exchange(rounded_rows, rows) == rows; }

void multiply_bf16(const Operands& all, const Task& task) {
  const auto& [out, x, weight, bias, unit] = all;
  const long column = task.panel * kPanel;
  multiply_pairs({out[task.row] + column, out.stride[0], std::min(task.panels * kPanel, out.shape[1] - column),
                  bias ? bias + column : nullptr, x[task.row], x.stride[0], task.rows, x.shape[1],
                  panel_of<uint32_t>(weight.data, task.matrix, task.panel), weight.data.stride[1]},
                 unit, is_rounded(x[task.row]));
}

Floats in_weights_order(const Operands& all, const Task& task) {
  Floats rows = all.x;
  rows.data = rows[task.row];
  if (!all.weight.order) return rows;
  thread_local Scratch memory;
  const long inputs = rows.shape[1];
  float* copy = memory.take(task.rows * inputs);
  const int32_t* order = (*all.weight.order)[task.matrix];
  for (long r = 0; r < task.rows; ++r)
    for (long i = 0; i < inputs; ++i) copy[r * inputs + i] = rows[r][order[i]];
  return {copy, rows.type, {task.rows, inputs}, {inputs, 1}};
}

template <class Dot>
void multiply_quantized(const Operands& all, const Task& task) {
  const auto& [out, x, weight, bias, unit] = all;
  auto* multiply = multiply_integers<Dot>;
  long height = kIntegerRows;
  if constexpr (std::is_same_v<Dot, NativeDot<Dot::kBits>>)
    if (unit && unit->integer_rows && task.rows >= unit->least_integer_rows) {
      height = unit->integer_rows;
      if constexpr (Dot::kBits == 8) multiply = unit->multiply_int8;
      else multiply = unit->multiply_int4;
    }
  const long runs = x.shape[1] / kRun, groups = weight.scales->shape[2];
  auto* rounded = reinterpret_cast<Run<Dot>*>(scratch((task.rows * runs + kSpareRows) * sizeof(Run<Dot>) / 4));
  if (!is_rounded(x[task.row])) {
    const Floats rows = in_weights_order(all, task);
    round_rows<Dot>(rounded, rows.data, rows.stride[0], task.rows, runs, height);
  }
  const auto product = [&, &out = out, &weight = weight, bias = bias](long panel, long panels) -> IntegerProduct<Dot> {
    const auto at = [&](const Stack& plane) { return task.matrix * plane.stride[0] + panel * groups * kPanel; };
    const long column = panel * kPanel;
    const bool short_scales = weight.scales->type == Type::bf16;
    return {
        .out = out[task.row] + column,
        .out_stride = out.stride[0],
        .columns = std::min(panels * kPanel, out.shape[1] - column),
        .bias = bias ? bias + column : nullptr,
        .x = rounded,
        .codes = panel_of<uint32_t>(weight.data, task.matrix, panel),
        .scales = static_cast<char*>(weight.scales->data) + at(*weight.scales) * (short_scales ? 2 : 4),
        .short_scales = short_scales,
        .zeros = weight.zeros ? static_cast<uint8_t*>(weight.zeros->data) + at(*weight.zeros) : nullptr,
        .groups = groups,
        .runs_in_group = runs / groups,
    };
  };
  if (task.rows <= kIntegerRows) return stream_integers(product(task.panel, task.panels), task.rows);
  for (long panel = task.panel; panel < task.panel + task.panels; ++panel) multiply(product(panel, 1), task.rows);
}

void multiply_blocks(BlockKernel kernel, const Operands& all, const Task& task) {
  const auto& [out, x, weight, bias, unit] = all;
  const long column = task.panel * kPanel;
  kernel({out[task.row] + column, out.stride[0], std::min(task.panels * kPanel, out.shape[1] - column),
          bias ? bias + column : nullptr, x[task.row], x.stride[0], task.rows, x.shape[1], weight, task.matrix,
          task.panel, is_rounded(x[task.row])});
}

// Into how many strips each block of rows is cut, during this op.
thread_local long strips;

// Matrix m of the stack takes rows_of(m) rows. `move_on` turns one matrix's operands into the next one's.
Op product(const Operands& all, Places places, auto rows_of, auto move_on) {
  const Matrix& weight = all.weight;
  const long panels = weight.data.shape[1];
  REQUIRE(all.out.shape[0] == all.x.shape[0] && takes(weight, all.x.shape[1]));
  REQUIRE(ceil_div(all.out.shape[1], kPanel) == panels && weight.data.shape[3] == kPanel);
  const long task_rows = all.unit && has_pairs(weight) ? 2 * kTaskRows : kTaskRows;  // in half the bytes each
  const auto blocks_of = [=](long matrix) { return places[matrix] < 0 ? 0 : ceil_div(rows_of(matrix), task_rows); };
  const auto with = [&](auto multiply) -> Op {
    return {[=] {
              long blocks = 0;
              for (long matrix = 0; matrix < places.matrices; ++matrix) blocks += blocks_of(matrix);
              if (!blocks) return blocks;
              // As wide as may be, while every thread gets as many.
              const long tasks = round_up(blocks * ceil_div(panels, kStreams), omp_get_num_threads());
              rounded_rows = nullptr, strips = std::min(panels, ceil_div(tasks, blocks));
              return blocks * strips;
            },
            [=](long task) {
              Operands own = all;
              long matrix = 0, block = task / strips, blocks;
              while (block >= (blocks = blocks_of(matrix))) block -= blocks, move_on(own, rows_of(matrix++));
              const long rows = rows_of(matrix), first = rows * block / blocks, last = rows * (block + 1) / blocks;
              const long panel = task % strips * panels / strips, end = (task % strips + 1) * panels / strips;
              multiply(own, Task{places[matrix], first, last - first, panel, end - panel});
            }};
  };
  if (weight.form) return with(std::bind_front(multiply_blocks, block_kernel(weight, all.x.shape[1])));
  REQUIRE(!weight.scales || all.x.shape[1] % (weight.scales->shape[2] * kRun) == 0);
  REQUIRE(!weight.scales || weight.scales->type == Type::f32 || weight.scales->type == Type::bf16);
  if (has_pairs(weight)) return with(multiply_bf16);
  static const bool native = has_native_dot();
  if (weight.zeros) return with(native ? multiply_quantized<NativeDot<4>> : multiply_quantized<FallbackDot<4>>);
  if (weight.scales) return with(native ? multiply_quantized<NativeDot<8>> : multiply_quantized<FallbackDot<8>>);
  REQUIRE(weight.data.type == Type::f16 || weight.data.type == Type::f32);
  return with(weight.data.type == Type::f16 ? multiply_floats<f16> : multiply_floats<float>);
}

void read_pairs(float* out, long inputs, const Matrix& table, long row) {
  PanelReader reader(panel_of<uint32_t>(table.data, 0, row / kPanel), inputs);
  for (long first = 0; first < inputs; first += kGroupInputs) {
    Group words;
    reader.next<kStreamLead>(words);
    for (long i = 0; i < std::min<long>(kGroupInputs, inputs - first); ++i) {
      const Bits pairs = words[i / 2 * 2 + row % kPanel / kLanes];
      out[first + i] = (i % 2 ? second_of_pair(pairs) : first_of_pair(pairs))[row % kLanes];
    }
  }
}

template <class Scale>
void dequantize_row(float* out, const Matrix& table, long row) {
  const long panel = row / kPanel, column = row % kPanel, bits = table.zeros ? 4 : 8, in_word = 32 / bits;
  const long groups = table.scales->shape[2], words = table.data.shape[2] / groups;
  const uint32_t* word = panel_of<uint32_t>(table.data, 0, panel) + column;
  for (long at = 0, input = 0; at < groups * kPanel; at += kPanel) {
    const float scale = load(panel_of<Scale>(*table.scales, 0, panel) + at + panel_index<Scale>(column), 1)[0];
    const int zero = table.zeros ? panel_of<uint8_t>(*table.zeros, 0, panel)[at + column] : 128;
    for (long w = 0; w < words; ++w, word += kPanel)
      for (long i = 0; i < in_word; ++i, ++input)
        out[table.order ? table.order->data[input] : input] =
            (int(*word >> i * bits & ((1 << bits) - 1)) - zero) * scale;
  }
}

Op grouped_product(const Operands& all, Places places, IntList starts, std::optional<Floats> bias) {
  REQUIRE(!bias || (bias->shape[0] == places.matrices && bias->shape[1] == all.out.shape[1]));
  REQUIRE(starts.shape[0] == places.matrices + 1);
  return product(
      all, places, [=](long at) { return long(starts.data[at + 1]) - starts.data[at]; },
      [=](Operands& own, long rows) {
        own.out.data = own.out[rows], own.x.data = own.x[rows];
        if (own.bias) own.bias += bias->stride[0];
      });
}

}  // namespace

Op linear(const Unit* unit, Floats out, Floats x, Matrix weight, std::optional<FloatList> bias, IntList live) {
  REQUIRE(weight.data.shape[0] == 1 && (!bias || bias->shape[0] == out.shape[1]));
  return product(
      {out, x, weight, bias ? bias->data : nullptr, unit}, {1}, [=](long) { return live_rows(live, x.shape[0]); },
      [](Operands&, long) {});
}

Op grouped_linear(const Unit* unit, Floats out, Floats x, Matrix weights, IntList starts, std::optional<Floats> bias) {
  return grouped_product({out, x, weights, bias ? bias->data : nullptr, unit}, {weights.data.shape[0]}, starts, bias);
}

Op slotted_linear(const Unit* unit, Floats out, Floats x, Matrix weights, IntList starts, std::optional<Floats> bias,
                  IntList table) {
  const Places places{table.shape[0], table.data};
  return grouped_product({out, x, weights, bias ? bias->data : nullptr, unit}, places, starts, bias);
}

Op linear_heads(const Unit* unit, Heads out, Heads x, Matrix weights, IntList live) {
  REQUIRE(out.shape[1] == weights.data.shape[0] && x.shape[1] == out.shape[1]);
  const auto first = [](const Heads& of) {
    return Floats{of.data, of.type, {of.shape[0], of.shape[2]}, {of.stride[0], 1}};
  };
  return product(
      {first(out), first(x), weights, nullptr, unit}, {out.shape[1]}, [=](long) { return live_rows(live, x.shape[0]); },
      [=](Operands& own, long) { own.out.data += out.stride[1], own.x.data += x.stride[1]; });
}

// Each panel is written by the thread that will read it, which puts it on that thread's NUMA node.
Op pack(Panels out, Tensor<void, 2> weight, bool compress) {
  const long rows = weight.shape[0], inputs = weight.shape[1];
  REQUIRE(out.shape[0] == ceil_div(rows, kPanel) && out.shape[2] == kPanel);
  if (out.type == Type::i32 && weight.type == Type::bf16) {
    REQUIRE(2 * out.shape[1] == round_up(inputs, kPairDepth));
    return {[=] { return out.shape[0]; },
            [=](long panel) {
              pack_pairs(static_cast<uint32_t*>(out.data) + panel * out.stride[0],
                         static_cast<const bf16*>(weight.data) + panel * kPanel * weight.stride[0], weight.stride[0],
                         rows - panel * kPanel, inputs, compress);
            },
            Op::kOwnShare};
  }
  REQUIRE(out.type == weight.type && out.shape[1] == inputs);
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
            },
            Op::kOwnShare};
  };
  return out.type == Type::i32 ? make(int32_t{}) : size_of(out.type) == 1 ? make(uint8_t{}) : for_type(out.type, make);
}

// Reads the packed form, so a tied output head needs no second copy.
Op embed(Floats out, Matrix table, Table slot_table, Rows rows) {
  REQUIRE(takes(table, out.shape[1]) && out.shape[0] == rows.slots.shape[0]);
  const auto token_of = [=](long row) -> long { return slot_of(slot_table, rows, row).tokens()[*rows.positions[row]]; };
  if (has_pairs(table))
    return for_rows(rows.live, out.shape[0],
                    [=](long row) { read_pairs(out[row], out.shape[1], table, token_of(row)); });
  if (table.form)
    return for_rows(rows.live, out.shape[0],
                    [=](long row) { read_block_row(out[row], out.shape[1], table, token_of(row)); });
  if (table.scales)
    return for_type(table.scales->type, [&]<class Scale>(Scale) {
      return for_rows(rows.live, out.shape[0],
                      [=](long row) { dequantize_row<Scale>(out[row], table, token_of(row)); });
    });
  return for_type(table.data.type, [&]<class W>(W) {
    return for_rows(rows.live, out.shape[0], [=](long row) {
      const long token = token_of(row);
      const W* column = panel_of<W>(table.data, 0, token / kPanel) + token % kPanel;
      for (long k = 0; k < out.shape[1]; ++k) out[row][k] = load(column + k * kPanel, 1)[0];
    });
  });
}

}  // namespace ISA
