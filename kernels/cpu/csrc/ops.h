// The kernels of ../../interface.py. Each function checks its arguments and returns the op that does the work.
#pragma once

#include <bit>
#include <optional>
#include <stdexcept>

#include "program.h"
#include "simd.h"

namespace ISA {

enum class Type { f32, bf16, f16, i32, u8, i8, e4m3 };

constexpr long size_of(Type type) { return type == Type::f32 || type == Type::i32 ? 4 : type <= Type::f16 ? 2 : 1; }

// A borrowed tensor whose last axis is contiguous. Python keeps it alive for as long as the program.
template <class T, int Axes>
struct Tensor {
  T* data;
  Type type;
  long shape[Axes], stride[Axes];

  T* operator[](long row) const { return data + row * stride[0]; }
};

using Floats = Tensor<float, 2>;
using Heads = Tensor<float, 3>;
using FloatList = Tensor<float, 1>;
using IntList = Tensor<int32_t, 1>;
using Table = Tensor<int32_t, 2>;
using Panels = Tensor<void, 3>;  // [panels, inputs, kPanel]
using Stack = Tensor<void, 4>;   // the Panels of one matrix or more

struct BlockFormat {
  long bits, group, zero, block;
  bool is_float, has_mins, has_table;
  float table[16];
};

// bf16 is in words of pairs. With scales and no form, `data` holds words of 8-bit codes, or with zeros too, of 4-bit
// ones.
struct Matrix {
  Stack data;
  std::optional<Stack> scales, zeros, factors, tops;
  std::optional<Table> order;
  std::optional<BlockFormat> form;
};

struct Quantized {
  long bits;
  Tensor<void, 2> codes, zeros;
  Floats scales;
};

struct Rows {
  IntList live, slots, positions;
};

struct Batch {
  Rows rows;
  IntList sequences, row_starts;
};

enum class Encoding { plain, fp8, mxfp8, nvfp4, mxfp4 };

struct KVFormat {
  Encoding keys, values;
};

using Plane = Tensor<void, 4>;  // [pages, kv heads, page size, a row's codes or scales]

struct HostKV {
  Plane keys;  // the other planes are as far from their twins on the device as this is
};

struct Stripe {
  long rank = 0, count = 1;

  bool has(long position) const { return (position & (count - 1)) == rank; }
  long place(long position) const { return position >> std::countr_zero<uint64_t>(count); }
  long held(long length) const { return place(length - rank + count - 1); }
};

struct PagedKV {
  Plane keys, values;
  IntList page_starts, pages;
  KVFormat format;
  std::optional<Plane> key_scales, value_scales;
  std::optional<Floats> key_centers;
  std::optional<HostKV> host;
  long window;
  bool chunked, read_only;
  std::optional<IntList> seen_from, stored_from;
  Stripe stripe;
};

struct PagedState {
  Tensor<float, 3> conv;
  Tensor<float, 4> state;
  IntList sources, targets;
};

struct Recurrence {
  FloatList rates, step_bias;
  std::optional<FloatList> skips;
};

struct Signals {
  Heads queries, keys, values;
  Floats steps;
  std::optional<Floats> strengths;
};

struct PagedIndex {
  Plane keys;
  IntList page_starts, pages;
  std::optional<Tensor<void, 3>> scales;
  std::optional<Floats> centers;
};

struct Selection {
  Table positions, rows, sources;
  std::optional<IntList> counts;
};

struct HotBuffers {
  Tensor<int32_t, 3> state;
  IntList counts;
};

struct Norm {
  FloatList weight;
  float eps, update_scale;
  std::optional<FloatList> stream_scale;
};

struct Rotary {
  FloatList frequencies;
  float scale;
  bool interleaved;
  float ramp;
  long ramp_span;
  std::optional<FloatList> long_frequencies;
  std::optional<IntList> is_long, axes;
  std::optional<Table> shifts;
};

struct Softmax {
  std::optional<FloatList> sinks;
  float cap;
};

struct Activation {
  float slope, cubic, ceiling, up_limit, up_offset;
};

struct Router {
  bool sigmoid, normalize, root_softplus, given;
  std::optional<FloatList> bias, gains;
  long groups, open_groups;
  float scale;
};

struct Routes {
  Table picks, places;
  Floats shares;
  IntList sources, starts;
};

// The scratch tensor that GPU kernels need. Ours have `scratch()`.
struct Unused {};

#define REQUIRE(holds) ((holds) ? void() : throw std::invalid_argument("kernel arguments must satisfy " #holds))

inline long live_rows(const IntList& live, long capacity) { return std::min<long>(*live.data, capacity); }

inline long live_rows_from(long first, const Batch& batch, long capacity) {
  return std::clamp<long>(*batch.rows.live.data - first, 0, capacity);
}

// An op with one task for each live row.
template <class Task>
Op for_rows(IntList live, long capacity, Task task) {
  return {[=] { return live_rows(live, capacity); }, task};
}

// Calls `make` with a value of the C++ type that `type` names.
template <class Make>
Op for_type(Type type, Make make) {
  REQUIRE(type == Type::f32 || size_of(type) == 2);
  return type == Type::bf16 ? make(bf16{}) : type == Type::f16 ? make(f16{}) : make(float{});
}

// Working memory, aligned to a cache line.
class Scratch {
 public:
  float* take(long floats) {
    if (long(lines_.size()) * 16 < floats) lines_.resize(ceil_div(floats, 16));
    return reinterpret_cast<float*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::vector<Line> lines_;
};

// This thread's. It is the caller's until its task ends.
inline float* scratch(long floats) {
  thread_local Scratch memory;
  return memory.take(floats);
}

// An op that takes a unit is given its program's, which may be null.
struct Unit;

Op pack(Panels out, Tensor<void, 2> weight, bool compress);
Op quantize(Quantized out, Tensor<void, 2> weight);
Op embed(Floats out, Matrix table, Table slot_table, Rows rows);
Op linear(const Unit*, Floats out, Floats x, Matrix weight, std::optional<FloatList> bias, IntList live);
Op grouped_linear(const Unit*, Floats out, Floats x, Matrix weights, IntList starts, std::optional<Floats> bias);
Op pick_experts(Routes routes, Floats logits, Router router, IntList live);
Op group_by_expert(Routes routes, IntList live);
Op combine_experts(Floats out, Floats x, std::optional<Floats> shared, Routes routes, IntList live);
Op gather(Floats out, Floats x, IntList index, IntList live);
Op add_rms_norm(Floats out, Floats residual, std::optional<Floats> update, Norm norm, IntList live);
Op gated_silu(Floats out, Floats gate_up, IntList live, std::optional<Activation> activation);
Op squared_relu(Floats x, IntList live);
Op soft_cap(Floats x, float cap, IntList live);
Op gate(Floats x, Floats gates, IntList live);
Op convolve(Floats out, Floats x, Floats weight, std::optional<FloatList> bias, PagedState paged, Batch batch);
Op recur(Heads out, Signals signals, Recurrence recurrence, PagedState paged, Batch batch, Unused);
Op gated_norm(Heads x, std::optional<Floats> gates, Norm norm, bool gate_first, IntList live);
Op rope_and_cache(Heads qkv, std::optional<Norm> q_norm, std::optional<Norm> k_norm, std::optional<Rotary> rotary,
                  PagedKV kv, Batch batch, std::optional<Heads> values);
Op attend(const Unit*, Heads out, Heads queries, PagedKV kv, Batch batch, float scale, Unused,
          std::optional<Softmax> softmax, std::optional<Floats> sums);
Op merge_attention(Heads out, Tensor<float, 4> parts, Heads sums, std::optional<FloatList> sinks, IntList live);
Op linear_heads(const Unit*, Heads out, Heads x, Matrix weights, IntList live);
Op store_latent(Floats compressed, Norm norm, Rotary rotary, PagedKV kv, Batch batch);
Op attend_latent(const Unit*, Heads latents, Heads queries, Rotary rotary, PagedKV kv,
                 std::optional<Selection> selection, Batch batch, float scale, Unused, std::optional<Floats> sums);
Op store_index(Floats keys, Norm norm, FloatList bias, Rotary rotary, PagedIndex index, Batch batch);
Op score_index(Heads scores, Heads queries, Floats weights, Rotary rotary, PagedIndex index, Batch batch, long first);
Op store_summaries(PagedIndex index, PagedKV kv, Batch batch);
Op score_summaries(Heads scores, Heads queries, bool mixed, PagedIndex index, Batch batch, float scale, long first);
Op select_positions(Selection selection, Heads scores, long leading, long recent, Batch batch, long first);
Op resolve(Selection selection, PagedKV kv, std::optional<HotBuffers> hot, Batch batch, Unused);
Op fetch(Selection selection, PagedKV kv, HotBuffers hot, Batch batch);
Op attend_selected(const Unit*, Heads out, Heads queries, PagedKV kv, Selection selection, Batch batch, float scale,
                   Unused, std::optional<Floats> sums);
Op put_tokens(Table slot_table, IntList tokens, Rows rows);
Op spread(Floats out, Floats x, std::optional<Floats> extra, std::optional<IntList> columns, IntList live);
Op restrict_logits(Floats logits, Table masks, IntList masked, IntList live);
Op sample(IntList tokens, std::optional<Table> kept, Floats logits, Table slot_table, Rows rows, Unused);
Op score(Table scores, Floats logits, Table slot_table, Rows rows, Unused);

Op add_layer_norm(Floats out, Floats residual, std::optional<Floats> update, FloatList weight,
                  std::optional<FloatList> bias, float eps);
Op gelu(Floats x, std::optional<Floats> factors);
Op attend_both_ways(Heads out, Heads queries, Heads keys, Heads values, Table blocks, long block_rows, long reach);

}  // namespace ISA
