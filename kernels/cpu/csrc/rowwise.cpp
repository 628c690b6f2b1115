// The kernels between the matrix products, each one pass over a row.
#include "encodings.h"
#include "heads.h"
#include "slots.h"

namespace ISA {

Op gather(Floats out, Floats x, IntList index, IntList live) {
  REQUIRE(out.shape[0] == index.shape[0] && out.shape[1] == x.shape[1]);
  return for_rows(live, out.shape[0], [=](long row) { std::copy_n(x[*index[row]], x.shape[1], out[row]); });
}

Op put_tokens(Table slot_table, IntList tokens, Rows rows) {
  REQUIRE(tokens.shape[0] == rows.slots.shape[0]);
  return {[] { return 1L; },
          [=](long) {
            for (long row = 0; row < live_rows(rows.live, tokens.shape[0]); ++row)
              if (*tokens[row] != kNoToken)
                slot_of(slot_table, rows, row).tokens()[*rows.positions[row]] = *tokens[row];
          }};
}

Op spread(Floats out, Floats x, std::optional<Floats> extra, std::optional<IntList> columns, IntList live) {
  REQUIRE(out.shape[0] == x.shape[0] && out.shape[1] == (columns ? columns->shape[0] : x.shape[1]));
  REQUIRE(!extra || (extra->shape[0] == x.shape[0] && extra->shape[1] == x.shape[1]));
  return for_rows(live, out.shape[0], [=](long row) {
    for (long t = 0; t < out.shape[1]; ++t) {
      const long column = columns ? columns->data[t] : t;
      out[row][t] = column < 0 ? -kInfinity : x[row][column] + (extra ? (*extra)[row][column] : 0);
    }
  });
}

Op restrict_logits(Floats logits, Table masks, IntList masked, IntList live) {
  REQUIRE(masks.shape[0] == logits.shape[0] && masked.shape[0] == logits.shape[0]);
  REQUIRE(masks.shape[1] == ceil_div(logits.shape[1], 32));
  return for_rows(live, logits.shape[0], [=](long row) {
    if (!*masked[row]) return;
    for (long t = 0; t < logits.shape[1]; ++t)
      if (!(masks[row][t / 32] >> t % 32 & 1)) logits[row][t] = -kInfinity;
  });
}

Op add_rms_norm(Floats out, Floats residual, std::optional<Floats> update, Norm norm, IntList live) {
  const long size = norm.weight.shape[0];
  for (const Floats& each : {residual, update.value_or(out), out})
    REQUIRE(each.shape[0] == out.shape[0] && each.shape[1] == size);
  return for_rows(live, out.shape[0], [=](long row) {
    const auto add = [scale = norm.update_scale](float stream, float change) { return stream + change * scale; };
    if (update) std::transform(residual[row], residual[row] + size, (*update)[row], residual[row], add);
    for (long i = 0; update && norm.stream_scale && i < size; i += kLanes)
      store(residual[row] + i, load(residual[row] + i, size - i) * *norm.stream_scale->data, size - i);
    normalize(out[row], residual[row], size, norm);
  });
}

// The limits come first, so that a NaN passes.
static INLINE Vec activate(Vec gate, Vec up, const Activation& how) {
  const Vec opened = min(splat(how.ceiling), times_sigmoid(gate, gate * (how.slope + how.cubic * gate * gate)));
  return opened * (max(splat(-how.up_limit), min(splat(how.up_limit), up)) + how.up_offset);
}

Op gated_silu(Floats out, Floats gate_up, IntList live, std::optional<Activation> activation) {
  const long size = out.shape[1];
  REQUIRE(gate_up.shape[0] == out.shape[0] && gate_up.shape[1] == 2 * size);
  return for_rows(live, out.shape[0], [=](long row) {
    float* to = out[row];
    const float* from = gate_up[row];
    for (long i = 0; i < size; i += kLanes) {
      const Vec gate = load(from + i, size - i), up = load(from + size + i, size - i);
      store(to + i, activation ? activate(gate, up, *activation) : silu(gate) * up, size - i);
    }
  });
}

template <class Change>
static Op in_place(Floats x, IntList live, Change change) {
  return for_rows(live, x.shape[0], [=](long row) {
    for (long i = 0, size = x.shape[1]; i < size; i += kLanes)
      store(x[row] + i, change(load(x[row] + i, size - i)), size - i);
  });
}

Op squared_relu(Floats x, IntList live) {
  return in_place(x, live, [](Vec value) { return max(Vec{}, value) * value; });
}

Op soft_cap(Floats x, float cap, IntList live) {
  return in_place(x, live, [=](Vec value) { return (2 * sigmoid(value * (2 / cap)) - 1) * cap; });
}

Op gate(Floats x, Floats gates, IntList live) {
  const long size = x.shape[1], run = size / gates.shape[1];
  REQUIRE(gates.shape[0] == x.shape[0] && size % gates.shape[1] == 0);
  return for_rows(live, x.shape[0], [=](long row) {
    for (long i = 0; run == 1 && i < size; i += kLanes)
      store(x[row] + i, times_sigmoid(load(x[row] + i, size - i), load(gates[row] + i, size - i)), size - i);
    for (long i = 0; run > 1 && i < size; i += run) {
      const float factor = sigmoid(splat(gates[row][i / run]))[0];
      std::transform(x[row] + i, x[row] + i + run, x[row] + i, [=](float value) { return value * factor; });
    }
  });
}

Op rope_and_cache(Heads qkv, std::optional<Norm> q_norm, std::optional<Norm> k_norm, std::optional<Rotary> rotary,
                  PagedKV kv, Batch batch, std::optional<Heads> apart) {
  const long size = qkv.shape[2], kv_heads = kv.read_only ? 0 : kv.keys.shape[1];
  const long q_heads = qkv.shape[1] - (apart ? 1 : 2) * kv_heads;
  Heads values = apart.value_or(qkv);
  if (!apart) values.data += (q_heads + kv_heads) * qkv.stride[1];
  REQUIRE(!apart || (values.shape[0] == qkv.shape[0] && values.shape[1] == kv_heads));
  REQUIRE(!rotary || !rotary->is_long || rotary->long_frequencies.value().shape[0] == rotary->frequencies.shape[0]);
  REQUIRE(!rotary || !rotary->shifts ||
          (rotary->axes.value().shape[0] == rotary->frequencies.shape[0] && rotary->shifts->shape[1] >= qkv.shape[0]));
  REQUIRE(q_heads > 0 && (!rotary || rotary->frequencies.shape[0] * 2 <= size));
  REQUIRE(qkv.shape[0] == batch.sequences.shape[0]);
  REQUIRE(!kv.key_centers || (kv.key_centers->shape[0] == kv.keys.shape[1] && kv.key_centers->shape[1] == size));
  for (const auto& norm : {q_norm, k_norm}) REQUIRE(!norm || norm->weight.shape[0] == size);
  return for_format(kv, size, values.shape[2], [&]<class Keys, class Values>(Keys, Values) {
    return for_rows(batch.rows.live, qkv.shape[0], [=](long row) {
      const int position = *batch.rows.positions[row], sequence = *batch.sequences[row];
      Rotary own = rotary.value_or(Rotary{});
      if (own.is_long && *(*own.is_long)[sequence]) own.frequencies = *own.long_frequencies;
      const Turn turn(own, position, scratch(size), row);
      const float gain = own.ramp ? 1 + own.ramp * std::log1p(float((position + 1) / own.ramp_span)) : 1;
      const auto head = [&](long index) { return qkv[row] + index * qkv.stride[1]; };
      for (long h = 0; h < q_heads + kv_heads; ++h) {
        if (const auto& norm = h < q_heads ? q_norm : k_norm) normalize(head(h), head(h), size, *norm);
        turn(head(h));
        for (long i = 0; gain != 1 && h < q_heads && i < size; ++i) head(h)[i] *= gain;
        if (h >= q_heads && kv.key_centers)
          std::transform(head(h), head(h) + size, (*kv.key_centers)[h - q_heads], head(h), std::minus());
        if (kv.key_scales) mix(head(h), size);
      }
      if (!kv.stripe.has(position) || (kv.stored_from && position < *(*kv.stored_from)[sequence])) return;
      const long place = kv.stripe.place(position);
      for (long h = 0; h < kv_heads; ++h) {
        Keys::encode(CacheRows(kv.keys, kv.key_scales, kv, sequence, h)[place], head(q_heads + h), size);
        Values::encode(CacheRows(kv.values, kv.value_scales, kv, sequence, h)[place],
                       values[row] + h * values.stride[1], values.shape[2]);
      }
    });
  });
}

}  // namespace ISA
