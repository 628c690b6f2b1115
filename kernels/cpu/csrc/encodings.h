// The ways to store a KV row, as ../../reference/encodings.py defines them. Each offers:
//
//   encode(row, x, size)       writes a row
//   decoder(row, from)         reads kLanes channels, given their offset from `from` and how many the row has left
//   words(row, channel, left)  kLanes words of kPerWord channels each, still packed, so that a transpose moves more
//   unpack(words, i)           the i-th channel of each word, which is yet to be multiplied by...
//   unpack_scale(words, i)     ...the i-th scale in a word of them. One serves kBlock channels; with 0 there is none
#pragma once

#include <array>

#include "ops.h"

namespace ISA {

struct Row {
  uint8_t *codes, *scales;
};

// Finds one sequence's rows for one head, among a layer's keys or its values.
class CacheRows {
 public:
  CacheRows(const Plane& codes, const std::optional<Plane>& scales, const PagedKV& kv, int sequence, long head)
      : pages_(kv.pages[*kv.page_starts[sequence]]), shift_(std::countr_zero<uint64_t>(codes.shape[2])) {
    const long unit = codes.type == Type::u8 ? 1 : codes.type == Type::f32 ? 4 : 2;
    page_bytes_ = codes.stride[0] * unit, code_bytes_ = codes.stride[2] * unit;
    first_.codes = static_cast<uint8_t*>(codes.data) + head * codes.stride[1] * unit;
    first_.scales = scales ? static_cast<uint8_t*>(scales->data) + head * scales->stride[1] : first_.codes;
    scale_bytes_ = scales ? scales->stride[2] : 0;
    to_host_ = kv.host ? intptr_t(kv.host->keys.data) - intptr_t(kv.keys.data) : 0;
  }

  INLINE Row operator[](long position) const { return at(pages_[position >> shift_] * page_bytes_, position); }

  // By its number in a selection.
  INLINE Row numbered(int32_t number) const {
    const long within = number < 0 ? ~number : number;
    return at((within >> shift_) * page_bytes_ + (number < 0 ? to_host_ : 0), within);
  }

  void copy(int32_t target, int32_t source) const {
    const Row to = numbered(target), from = numbered(source);
    std::memcpy(to.codes, from.codes, code_bytes_), std::memcpy(to.scales, from.scales, scale_bytes_);
  }

  // `count` rows from `position` on, with one look-up a page.
  INLINE void list(Row* rows, long position, long count) const {
    const long code_step = code_bytes_, scale_step = scale_bytes_;
    for (long i = 0; i < count;) {
      Row row = (*this)[position + i];
      const long end = std::min(count, ((position + i) | ((1L << shift_) - 1)) + 1 - position);
      for (; i < end; ++i, row.codes += code_step, row.scales += scale_step) rows[i] = row;
    }
  }

 private:
  INLINE Row at(long page_offset, long position) const {
    const long row = position & ((1L << shift_) - 1);
    return {first_.codes + page_offset + row * code_bytes_, first_.scales + page_offset + row * scale_bytes_};
  }

  Row first_;
  const int32_t* pages_;
  long page_bytes_, code_bytes_, scale_bytes_, to_host_;
  int shift_;
};

template <class T>
struct Plain {
  static constexpr int kBits = 8 * sizeof(T), kPerWord = std::is_same_v<T, bf16> ? 2 : 1, kBlock = 0;

  static void encode(Row row, const float* x, long size) {
    for (long i = 0; i < size; i += kLanes) store(reinterpret_cast<T*>(row.codes) + i, load(x + i, size - i), size - i);
  }
  static INLINE auto decoder(Row row, long from) {
    const T* values = reinterpret_cast<const T*>(row.codes) + from;
    return [=](int at, long left) INLINED { return load(values + at, left); };
  }
  static INLINE Vec words(Row row, long channel, long left) {
    return kPerWord == 1 ? decoder(row, channel)(0, left) : load_words(row.codes + 2 * channel, left / 2);
  }
  static INLINE Vec unpack(Vec words, int i) {
    return kPerWord == 1 ? words : (Vec)(i ? (Bits)words & 0xFFFF0000 : (Bits)words << 16);
  }
};

inline float peak_of(const float* x, long size) {
  Vec peaks = {};
  for (long i = 0; i < size; i += kLanes) peaks = max(magnitude(load(x + i)), peaks);
  return max_of(peaks);
}

// A float of a few bits, with subnormals and no infinity.
template <int ExponentBits, int MantissaBits, int Largest>
struct Minifloat {
  Vec size;    // the nearest magnitude that it has; a tie goes to the even code
  Bits codes;  // with the sign

  explicit INLINE Minifloat(Vec x) {
    constexpr uint32_t kLeastNormal = (129 - (1 << (ExponentBits - 1))) << 23;
    const Vec clamped = magnitude(x) < float(Largest) ? magnitude(x) : splat(Largest);
    const Bits binade = (Bits)max(clamped, (Vec)(Bits{} + kLeastNormal)) & 0x7F800000;
    const Vec magic = (Vec)(binade + ((23 - MantissaBits) << 23)), sum = clamped + magic;  // its ulp is our step
    size = sum - magic;
    codes = (Bits)sum - (Bits)magic + ((binade - kLeastNormal) >> (23 - MantissaBits));
    codes |= (Bits)x >> 31 << (ExponentBits + MantissaBits);
  }
};
using E4m3 = Minifloat<4, 3, 448>;
using E2m1 = Minifloat<2, 1, 6>;

// Shifted into place, an e4m3 is the right float but for its exponent's bias, which goes into the scale for free.
template <bool PowersOfTwo>
struct EightBit {
  static constexpr int kBits = 8, kPerWord = 4, kBlock = PowersOfTwo ? 32 : 1 << 30;
  static constexpr uint32_t kFields = 0x87F00000;
  static constexpr auto kPowers = [] {  // by an exponent's byte; a load is cheaper than building and spreading one
    std::array<float, 256> all = {};
    for (uint32_t exponent = 0; exponent + 120 < 255; ++exponent)
      all[exponent] = std::bit_cast<float>((exponent + 120) << 23);
    return all;
  }();

  static void encode(Row row, const float* x, long size) {
    for (long start = 0, count = std::min<long>(kBlock, size); start < size; start += count) {
      float scale = std::clamp(peak_of(x + start, count), 1e-4f, 448.f * 128) / 448;
      if constexpr (PowersOfTwo) {
        const uint32_t exponent = (std::bit_cast<uint32_t>(scale) + 0x7FFFFF) >> 23;
        row.scales[start / kBlock] = exponent, scale = std::bit_cast<float>(exponent << 23);
      } else {
        std::memcpy(row.scales, &scale, sizeof scale);
      }
      for (long i = start; i < start + count; i += kLanes)
        store_low_bytes(row.codes + i, E4m3(load(x + i) / scale).codes);
    }
  }
  static INLINE auto decoder(Row row, size_t from) {
    const Vec whole_row = PowersOfTwo ? Vec{} : splat(read<float>(row.scales)) * 0x1p120f;
    return [=](int at, long) INLINED {
      const Vec scale = PowersOfTwo ? splat(kPowers[row.scales[from / kBlock + at / kBlock]]) : whole_row;
      return (Vec)((Bits)sign_extend_bytes(row.codes + from + at) << 20 & kFields) * scale;
    };
  }
  static INLINE Vec unpack_scale(Vec words, int i) {
    return (PowersOfTwo ? (Vec)(((Bits)words >> 8 * i & 0xFF) << 23) : words) * 0x1p120f;
  }
  static INLINE Vec words(Row row, long channel, long left) { return load_words(row.codes + channel, left / 4); }
  static INLINE Vec unpack(Vec words, int i) {
    return (Vec)((Bits)((Ints)((Bits)words << (24 - 8 * i)) >> 4) & kFields);
  }
};
using Fp8 = EightBit<false>;
using Mxfp8 = EightBit<true>;

struct Nvfp4 {
  static constexpr int kBits = 4, kPerWord = 8, kBlock = 16;
  static constexpr auto kScales = [] {  // every e4m3; a scale has no sign
    std::array<float, 256> all = {};
    for (uint32_t code = 0; code < 128; ++code)
      all[code] = code < 8 ? code * 0x1p-9f : std::bit_cast<float>((code + (120 << 3)) << 20);
    return all;
  }();

  static void encode(Row row, const float* x, long size) {
    for (long start = 0; start < size; start += kBlock) {
      const float scale = kScales[row.scales[start / kBlock] = best_scale(x + start)];
      uint8_t codes[kBlock];
      for (int i = 0; i < kBlock; i += kLanes) store_low_bytes(codes + i, E2m1(load(x + start + i) / scale).codes);
      for (int i = 0; i < kBlock; i += 2) row.codes[(start + i) / 2] = codes[i] | codes[i + 1] << 4;
    }
  }
  static INLINE auto decoder(Row row, size_t from) {
    const uint8_t *codes = row.codes + from / 2, *scales = row.scales + from / kBlock;
    return [=](int at, long)
               INLINED { return widen_e2m1(spread_nibbles(codes + at / 2)) * kScales[scales[at / kBlock]]; };
  }
  static INLINE Vec unpack_scale(Vec words, int i) { return Fp8::unpack(words, i) * 0x1p120f; }
  static INLINE Vec words(Row row, long channel, long left) { return load_words(row.codes + channel / 2, left / 8); }
  static INLINE Vec unpack(Vec words, int i) { return widen_e2m1((Bits)words >> 4 * i); }

 private:
  static int best_scale(const float* block) {
    const int fitted = E4m3(splat(peak_of(block, kBlock) / 6)).codes[0];
    int best = 1;
    float least = kInfinity;
    UNROLLED for (int step = -2; step < 6; ++step) {
      const int code = std::clamp(fitted + step, 1, 126);
      Vec squares = {};
      for (int i = 0; i < kBlock; i += kLanes) {
        const Vec x = magnitude(load(block + i)), miss = E2m1(x / kScales[code]).size * kScales[code] - x;
        squares = fma(miss, miss, squares);
      }
      if (const float error = sum_of(squares); error < least) least = error, best = code;
    }
    return best;
  }
};

// Calls `make` with a value of the keys' encoding and one of the values'.
template <class Make>
Op for_format(const PagedKV& kv, long key_size, long value_size, Make make) {
  REQUIRE(std::has_single_bit<uint64_t>(kv.keys.shape[2]));
  const auto [keys, values] = kv.format;
  if (keys == Encoding::plain) {
    REQUIRE(kv.keys.shape[3] == key_size && kv.values.shape[3] == value_size && (key_size | value_size) % 2 == 0);
    return for_type(kv.keys.type, [&]<class T>(T) { return make(Plain<T>{}, Plain<T>{}); });
  }
  REQUIRE(kv.key_scales && kv.value_scales && (key_size | value_size) % (keys == Encoding::mxfp8 ? 32 : 16) == 0);
  REQUIRE(kv.keys.type == Type::u8 && kv.keys.shape[3] * (keys == Encoding::nvfp4 ? 2 : 1) == key_size);
  REQUIRE(kv.values.shape[3] * (values == Encoding::nvfp4 ? 2 : 1) == value_size);
  REQUIRE(keys == values || (keys == Encoding::fp8 && values == Encoding::nvfp4));
  if (keys != values) return make(Fp8{}, Nvfp4{});
  if (keys == Encoding::nvfp4) return make(Nvfp4{}, Nvfp4{});
  return keys == Encoding::fp8 ? make(Fp8{}, Fp8{}) : make(Mxfp8{}, Mxfp8{});
}

}  // namespace ISA
