// Everything that touches packed weights.
#include "slots.h"
#include "tile.h"

namespace ISA {
namespace {

constexpr long kTaskRows = 96;    // their inputs stay in the L2 cache while panels pass by
constexpr long kTaskPanels = 4;   // the widest tile
constexpr long kMaxDepth = 1024;  // inputs summed in one pass, where rows share a panel through the cache
static_assert(kTaskPanels * kPanel <= std::size(kZeros));

template <class W>
void linear_task(Floats out, Floats x, Panels weight, const float* bias, long row, long rows, long panel, long panels) {
  const long inputs = x.shape[1], column = panel * kPanel, columns = std::min(panels * kPanel, out.shape[1] - column);
  Product<W> p{out[row] + column,
               out.stride[0],
               kZeros,
               0,
               x[row],
               x.stride[0],
               static_cast<const W*>(weight.data) + panel * weight.stride[0],
               weight.stride[0],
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

}  // namespace

Op linear(Floats out, Floats x, Panels weight, std::optional<FloatList> bias, IntList live) {
  REQUIRE(out.shape[0] == x.shape[0] && x.shape[1] == weight.shape[1] && weight.shape[2] == kPanel);
  REQUIRE(ceil_div(out.shape[1], kPanel) == weight.shape[0] && (!bias || bias->shape[0] == out.shape[1]));
  const long groups = ceil_div(weight.shape[0], kTaskPanels);
  return for_type(weight.type, [&]<class W>(W) -> Op {
    return {[=] { return ceil_div(live_rows(live, x.shape[0]), kTaskRows) * groups; },
            [=](long task) {
              const long rows = live_rows(live, x.shape[0]), blocks = ceil_div(rows, kTaskRows);
              const long block = task / groups, panel = task % groups * kTaskPanels;
              const long first = rows * block / blocks, last = rows * (block + 1) / blocks;
              linear_task<W>(out, x, weight, bias ? bias->data : nullptr, first, last - first, panel,
                             std::min(kTaskPanels, weight.shape[0] - panel));
            }};
  });
}

Op grouped_linear(Floats out, Floats x, Tensor<void, 4> weights, IntList starts) {
  const long experts = weights.shape[0], panels = weights.shape[1], groups = ceil_div(panels, kTaskPanels);
  REQUIRE(out.shape[0] == x.shape[0] && x.shape[1] == weights.shape[2] && weights.shape[3] == kPanel);
  REQUIRE(ceil_div(out.shape[1], kPanel) == panels && starts.shape[0] == experts + 1);
  const auto rows_of = [=](long expert) { return long(starts.data[expert + 1]) - starts.data[expert]; };
  return for_type(weights.type, [&]<class W>(W) -> Op {
    return {[=] {
              long blocks = 0;
              for (long expert = 0; expert < experts; ++expert) blocks += ceil_div(rows_of(expert), kTaskRows);
              return blocks * groups;
            },
            [=](long task) {
              long expert = 0, block = task / groups, blocks;
              while (block >= (blocks = ceil_div(rows_of(expert), kTaskRows))) block -= blocks, ++expert;
              const long rows = rows_of(expert), panel = task % groups * kTaskPanels;
              const long first = rows * block / blocks, last = rows * (block + 1) / blocks;
              const Panels weight{
                  static_cast<W*>(weights.data) + expert * weights.stride[0], weights.type, {}, {weights.stride[1]}};
              linear_task<W>(out, x, weight, nullptr, starts.data[expert] + first, last - first, panel,
                             std::min(kTaskPanels, panels - panel));
            }};
  });
}

Op pack(Panels out, Tensor<void, 2> weight) {
  REQUIRE(out.type == weight.type && out.shape[0] == ceil_div(weight.shape[0], kPanel));
  REQUIRE(out.shape[1] == weight.shape[1] && out.shape[2] == kPanel);
  return for_type(out.type, [&]<class W>(W) -> Op {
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
  });
}

// Reads the packed form, so a tied output head needs no second copy.
Op embed(Floats out, Panels table, Table slot_table, Rows rows) {
  REQUIRE(out.shape[1] == table.shape[1] && out.shape[0] == rows.slots.shape[0]);
  return for_type(table.type, [&]<class W>(W) {
    return for_rows(rows.live, out.shape[0], [=](long row) {
      const long token = slot_of(slot_table, rows, row).tokens()[*rows.positions[row]];
      const W* column =
          static_cast<const W*>(table.data) + token / kPanel * table.stride[0] + panel_index<W>(token % kPanel);
      for (long k = 0; k < out.shape[1]; ++k) out[row][k] = load(column + k * kPanel, 1)[0];
    });
  });
}

}  // namespace ISA
