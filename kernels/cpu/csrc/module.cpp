// The Python module. Tensors are read through their Python attributes, so nothing links to libtorch.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "compressed.h"
#include "adapters.h"
#include "experts.h"
#include "slots.h"
#include "units.h"

namespace nb = nanobind;

namespace ISA {
namespace {

Type type_of(nb::handle tensor) {
  const std::string name = nb::repr(tensor.attr("dtype")).c_str();
  if (name == "torch.float32") return Type::f32;
  if (name == "torch.int32") return Type::i32;
  if (name == "torch.uint8") return Type::u8;
  if (name == "torch.int8") return Type::i8;
  if (name == "torch.float8_e4m3fn") return Type::e4m3;
  if (name == "torch.bfloat16") return Type::bf16;
  REQUIRE(name == "torch.float16");
  return Type::f16;
}

template <class T, int Axes>
void unwrap(nb::handle from, Tensor<T, Axes>& to) {
  const nb::object shape = from.attr("shape"), stride = from.attr("stride")();
  REQUIRE(nb::len(shape) == Axes && nb::cast<bool>(from.attr("is_cpu")));
  to.data = reinterpret_cast<T*>(nb::cast<uintptr_t>(from.attr("data_ptr")()));
  to.type = type_of(from);
  for (int axis = 0; axis < Axes; ++axis)
    to.shape[axis] = nb::cast<long>(shape[axis]), to.stride[axis] = nb::cast<long>(stride[axis]);
  REQUIRE(to.stride[Axes - 1] == 1 || to.shape[Axes - 1] == 1);
  REQUIRE(std::is_void_v<T> || to.type == (std::is_floating_point_v<T> ? Type::f32 : Type::i32));
}

template <class T>
void unwrap(nb::handle from, std::optional<T>& to);

#define FIELD(name) unwrap(from.attr(#name), to.name)
void unwrap(nb::handle, Unused&) {}
void unwrap(nb::handle from, float& to) { to = nb::cast<float>(from); }
void unwrap(nb::handle from, long& to) { to = nb::cast<long>(from); }
void unwrap(nb::handle from, bool& to) { to = nb::cast<bool>(from); }
void unwrap(nb::handle from, Routes& to) { FIELD(picks), FIELD(shares), FIELD(places), FIELD(sources), FIELD(starts); }
void unwrap(nb::handle from, Rows& to) { FIELD(live), FIELD(slots), FIELD(positions); }
void unwrap(nb::handle from, Batch& to) { FIELD(rows), FIELD(sequences), FIELD(row_starts); }
void unwrap(nb::handle from, Encoding& to) { to = Encoding(nb::cast<int>(from.attr("value"))); }
void unwrap(nb::handle from, KVFormat& to) { FIELD(keys), FIELD(values); }
void unwrap(nb::handle from, Norm& to) { FIELD(weight), FIELD(eps), FIELD(update_scale), FIELD(stream_scale); }
void unwrap(nb::handle from, HostKV& to) { FIELD(keys); }
void unwrap(nb::handle from, Selection& to) { FIELD(positions), FIELD(rows), FIELD(sources), FIELD(counts); }
void unwrap(nb::handle from, Stripe& to) { FIELD(rank), FIELD(count); }
void unwrap(nb::handle from, HotBuffers& to) { FIELD(state), FIELD(counts); }

void unwrap(nb::handle from, Widths& to) { to = nb::cast<Widths>(from); }
void unwrap(nb::handle from, Adapters& to) {
  FIELD(tiles), FIELD(pages), FIELD(lists), FIELD(tokens), FIELD(starts), FIELD(wave);
}
void unwrap(nb::handle from, Quantized& to) { FIELD(bits), FIELD(codes), FIELD(scales), FIELD(zeros); }

void unwrap(nb::handle from, ExpertSlots& to) {
  FIELD(memory), FIELD(usable), FIELD(places), FIELD(heat), FIELD(owners), FIELD(guessed), FIELD(loads), FIELD(counts);
}

void unwrap(nb::handle from, Wave& to) {
  FIELD(table), FIELD(starts), FIELD(first), FIELD(is_first), FIELD(inertia), FIELD(guess);
}

void unwrap(nb::handle from, BlockFormat& to) {
  FIELD(bits), FIELD(group), FIELD(zero), FIELD(block), FIELD(is_float), FIELD(has_mins);
  const auto table = nb::cast<std::vector<float>>(from.attr("table"));
  REQUIRE(table.empty() || (table.size() == 16 && to.bits == 4));
  to.has_table = !table.empty();
  std::ranges::copy(table, to.table);
}

void unwrap(nb::handle given, Matrix& to) {
  const nb::object from = nb::cast<int>(given.attr("data").attr("ndim")) == 4 ? nb::borrow(given) : given[nb::none()];
  REQUIRE(!nb::len(nb::object(from.attr("parts"))));
  FIELD(data), FIELD(scales), FIELD(zeros), FIELD(factors), FIELD(tops), FIELD(order), FIELD(form);
}

void unwrap(nb::handle from, Rotary& to) {
  FIELD(frequencies), FIELD(scale), FIELD(interleaved);
  FIELD(ramp), FIELD(ramp_span), FIELD(long_frequencies), FIELD(is_long), FIELD(axes), FIELD(shifts);
}

void unwrap(nb::handle from, Router& to) {
  FIELD(sigmoid), FIELD(bias), FIELD(groups), FIELD(open_groups), FIELD(normalize), FIELD(scale), FIELD(gains);
  FIELD(root_softplus), FIELD(given);
}

void unwrap(nb::handle from, PagedKV& to) {
  FIELD(keys), FIELD(values), FIELD(page_starts), FIELD(pages);
  FIELD(format), FIELD(key_scales), FIELD(value_scales), FIELD(key_centers), FIELD(host);
  FIELD(window), FIELD(chunked), FIELD(read_only), FIELD(seen_from), FIELD(stored_from), FIELD(stripe);
}

void unwrap(nb::handle from, PagedState& to) { FIELD(conv), FIELD(state), FIELD(sources), FIELD(targets); }
void unwrap(nb::handle from, Recurrence& to) { FIELD(rates), FIELD(step_bias), FIELD(skips); }
void unwrap(nb::handle from, Softmax& to) { FIELD(sinks), FIELD(cap); }

void unwrap(nb::handle from, Signals& to) {
  FIELD(queries), FIELD(keys), FIELD(values), FIELD(steps), FIELD(strengths);
}

void unwrap(nb::handle from, Activation& to) {
  FIELD(slope), FIELD(cubic), FIELD(ceiling), FIELD(up_limit), FIELD(up_offset);
}

void unwrap(nb::handle from, PagedIndex& to) {
  FIELD(keys), FIELD(page_starts), FIELD(pages), FIELD(scales), FIELD(centers);
}

void unwrap(nb::handle from, PagedRows& to) { FIELD(kv), FIELD(ratio), FIELD(page_size); }
void unwrap(nb::handle from, Pools& to) { FIELD(state), FIELD(sources), FIELD(targets); }
void unwrap(nb::handle from, Compressor& to) { FIELD(ratio), FIELD(bias), FIELD(overlaps); }
void unwrap(nb::handle from, Candidates& to) { FIELD(blocks), FIELD(size); }
void unwrap(nb::handle from, Picks& to) { FIELD(selection), FIELD(lasts); }

void unwrap(nb::handle from, Attending& to) {
  FIELD(rotary), FIELD(scale), FIELD(sinks), FIELD(window), FIELD(query_eps), FIELD(up_to);
}

void unwrap(nb::handle from, Mixer& to) {
  FIELD(weight), FIELD(bias), FIELD(scales), FIELD(norm_eps), FIELD(eps), FIELD(rounds);
}

template <class T>
void unwrap(nb::handle from, std::optional<T>& to) {
  if (!from.is_none()) unwrap(from, to.emplace());
}

struct Builder : Program {
  const Unit* unit = nullptr;

  explicit Builder(const std::string& unit_name) {
    for (const Unit* each : kUnits)
      if (each->name == unit_name) unit = each;
    REQUIRE(unit || unit_name.empty());
  }
};

// Those left out are None.
template <class... Args>
std::tuple<Args...> unwrap_all(const nb::args& given) {
  REQUIRE(given.size() <= sizeof...(Args));
  std::tuple<Args...> args;
  size_t index = 0;
  std::apply([&](Args&... each) { (unwrap(index < given.size() ? given[index++] : nb::handle(Py_None), each), ...); },
             args);
  return args;
}

// A method that appends the op that `make` builds from the method's arguments.
template <class... Args>
auto appender(Op (*make)(Args...)) {
  return [make](Builder& program, nb::args given) { program.add(std::apply(make, unwrap_all<Args...>(given))); };
}

template <class... Args>
auto appender(Op (*make)(const Unit*, Args...)) {
  return [make](Builder& program, nb::args given) {
    program.add(std::apply(std::bind_front(make, program.unit), unwrap_all<Args...>(given)));
  };
}

std::vector<std::string> usable_units() {
  std::vector<std::string> names;
  for (const Unit* unit : kUnits)
    if (unit->is_usable()) names.push_back(unit->name);
  return names;
}

// The modules that this CPU can run, best first.
std::vector<std::string> runnable() {
  std::vector<std::string> names;
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
  if (HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl")) names.push_back("avx512");
  if (HAS("avx2") && HAS("fma")) names.push_back("avx2");
#elif defined(__aarch64__)
  names.push_back("neon");
#endif
  names.push_back("portable");
  return names;
}

}  // namespace
}  // namespace ISA

#define DEFINE_MODULE(name, variable) NB_MODULE(name, variable)  // expands MODULE before it is pasted

DEFINE_MODULE(MODULE, module) {
  using namespace ISA;
  module.attr("PANEL") = kPanel;
  module.attr("PAIR_DEPTH") = kPairDepth;
  module.attr("RECORD_SIZES") = nb::make_tuple(sizeof(Slot), sizeof(Score));
  module.def("runnable", runnable);
  module.def("usable_units", usable_units);
  nb::class_<Team>(module, "Team").def(nb::init<int, std::vector<std::vector<int>>>());
  nb::class_<Builder>(module, "Program")
      .def(nb::init<std::string>())
      .def("barriers", &Program::barriers)
      .def("run", &Program::run, nb::call_guard<nb::gil_scoped_release>())
      .def("pack", appender(pack))
      .def("quantize", appender(quantize))
      .def("embed", appender(embed))
      .def("gather", appender(gather))
      .def("linear", appender(linear))
      .def("grouped_linear", appender(grouped_linear))
      .def("adapt", appender(adapt))
      .def("adapt_embedding", appender(adapt_embedding))
      .def("slotted_linear", appender(slotted_linear))
      .def("resolve_experts", appender(resolve_experts))
      .def("fetch_experts", appender(fetch_experts))
      .def("pick_experts", appender(pick_experts))
      .def("group_by_expert", appender(group_by_expert))
      .def("combine_experts", appender(combine_experts))
      .def("add_rms_norm", appender(add_rms_norm))
      .def("gated_silu", appender(gated_silu))
      .def("squared_relu", appender(squared_relu))
      .def("soft_cap", appender(soft_cap))
      .def("gate", appender(gate))
      .def("convolve", appender(convolve))
      .def("recur", appender(recur))
      .def("gated_norm", appender(gated_norm))
      .def("rope_and_cache", appender(rope_and_cache))
      .def("attend", appender(attend))
      .def("merge_attention", appender(merge_attention))
      .def("linear_heads", appender(linear_heads))
      .def("store_latent", appender(store_latent))
      .def("attend_latent", appender(attend_latent))
      .def("store_index", appender(store_index))
      .def("score_index", appender(score_index))
      .def("store_summaries", appender(store_summaries))
      .def("score_summaries", appender(score_summaries))
      .def("select", appender(select_positions))
      .def("resolve", appender(resolve))
      .def("fetch", appender(fetch))
      .def("attend_selected", appender(attend_selected))
      .def("store_rows", appender(store_rows))
      .def("compress", appender(compress))
      .def("score_entries", appender(score_entries))
      .def("pick_entries", appender(pick_entries))
      .def("attend_compressed", appender(attend_compressed))
      .def("weigh_streams", appender(weigh_streams))
      .def("collapse_streams", appender(collapse_streams))
      .def("update_streams", appender(update_streams))
      .def("look_up_tokens", appender(look_up_tokens))
      .def("add_engram", appender(add_engram))
      .def("put_tokens", appender(put_tokens))
      .def("spread", appender(spread))
      .def("apply_token_mask", appender(restrict_logits))
      .def("sample", appender(sample))
      .def("score", appender(score))
      .def("add_layer_norm", appender(add_layer_norm))
      .def("gelu", appender(gelu))
      .def("attend_both_ways", appender(attend_both_ways));
}
