// A thin vector type over the compiler's vector extensions. All that differs between instruction sets is here.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(USE_NEON)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))  // for a lambda
#define UNROLLED _Pragma("GCC unroll 32")

namespace ISA {

// kAccumulators is how many registers a matrix tile may keep sums in.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kAccumulators = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kAccumulators = 12;
#elif defined(USE_NEON)
constexpr int kLanes = 4, kAccumulators = 16;
#else
constexpr int kLanes = 4, kAccumulators = 8;
#endif

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low mantissa bits
constexpr int kRun = 32;               // inputs that a quantized product sums as integers

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));
typedef int16_t Halves __attribute__((vector_size(kLanes * 4)));
typedef uint16_t HalfBits __attribute__((vector_size(kLanes * 4)));
typedef uint16_t Shorts __attribute__((vector_size(kLanes * 2)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));

enum class bf16 : uint16_t {};
enum class f16 : uint16_t {};

constexpr long ceil_div(long a, long b) { return (a + b - 1) / b; }
constexpr long round_up(long a, long b) { return ceil_div(a, b) * b; }

template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & 0x7FFFFFFF); }

INLINE Ints lane_numbers() {
  return
      []<int... I>(std::integer_sequence<int, I...>) { return Ints{I...}; }(std::make_integer_sequence<int, kLanes>{});
}

INLINE Vec from_lanes(auto lane) {
  return [&]<int... I>(std::integer_sequence<int, I...>)
             INLINED { return Vec{lane(I)...}; }(std::make_integer_sequence<int, kLanes>{});
}

#if defined(__AVX2__) || defined(USE_NEON)
constexpr bool kFusesFma = true;
#else
constexpr bool kFusesFma = false;
#endif

INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(USE_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// In place. Left to itself, GCC moves a tile's sums from register to register until it has none left.
INLINE void accumulate(Vec& sum, Vec a, Vec b) {
#if defined(__AVX2__)
  Vec own = sum;
  asm("vfmadd231ps %2, %1, %0" : "+v"(own) : "v"(a), "v"(b));
  sum = own;
#else
  sum = fma(a, b, sum);
#endif
}

// Loads widen to float32, and stores round to nearest even.

INLINE Vec load(const float* from) { return read<Vec>(from); }
INLINE void store(float* to, Vec x) { std::memcpy(to, &x, sizeof x); }

INLINE Bits zero_extend(const void* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (Bits)_mm256_cvtepu16_epi32(read<__m128i>(from));  // GCC would split the generic form in two
#else
  return __builtin_convertvector(read<Shorts>(from), Bits);
#endif
}

INLINE void store_low_halves(void* to, Bits x) {
  const Shorts halves = __builtin_convertvector(x, Shorts);
  std::memcpy(to, &halves, sizeof halves);
}

INLINE Vec load(const bf16* from) { return (Vec)(zero_extend(from) << 16); }

INLINE void store(bf16* to, Vec x) {
  const Bits bits = (Bits)x, rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  store_low_halves(to, x == x ? rounded : Bits{} + 0x7FC0);
}

INLINE Vec load(const f16* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(USE_NEON)
  return vcvt_f32_f16(read<float16x4_t>(from));
#else
  // Shifted into place, a half is the right float but for its exponent's bias; that holds for subnormals too.
  const Bits half = zero_extend(from), magnitude = (half & 0x7FFF) << 13;
  const Bits widened = magnitude < 0x0F800000 ? (Bits)((Vec)magnitude * 0x1p112f) : magnitude | 0x7F800000;
  return (Vec)(widened | (half & 0x8000) << 16);
#endif
}

INLINE void store(f16* to, Vec x) {
#if defined(__AVX512F__)
  const auto halves = _mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  const auto halves = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(USE_NEON)
  const auto halves = vcvt_f16_f32(x);
#else
  const Bits magnitude = (Bits)x & 0x7FFFFFFF;
  const Bits subnormal = (Bits)((Vec)magnitude + 0.5f) - 0x3F000000;  // the addition rounds to units of 2^-24
  const Bits normal = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const Bits beyond = x == x ? Bits{} + 0x7C00 : Bits{} + 0x7E00;
  const Bits half = magnitude < 113u << 23 ? subnormal : magnitude < 143u << 23 ? normal : beyond;
  const Shorts halves = __builtin_convertvector(half | ((Bits)x >> 16 & 0x8000), Shorts);
#endif
  std::memcpy(to, &halves, sizeof halves);
}

// The same for the end of a row, where only `count` elements are left. Missing lanes read as zero.

template <class T>
INLINE Vec load(const T* from, long count) {
  if (count >= kLanes) [[likely]]
    return load(from);
  T padded[kLanes] = {};
  for (long i = 0; i < count; ++i) padded[i] = from[i];
  return load(padded);
}

template <class T>
INLINE void store(T* to, Vec x, long count) {
  if (count >= kLanes) [[likely]]
    return store(to, x);
  T padded[kLanes];
  store(padded, x);
  for (long i = 0; i < count; ++i) to[i] = padded[i];
}

// `count` words of 32 bits, whatever they hold.
INLINE Vec load_words(const void* from, long count) {
  if (count >= kLanes) [[likely]]
    return read<Vec>(from);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1 << count) - 1, from);
#else
  Vec words = {};
  std::memcpy(&words, from, 4 * count);
  return words;
#endif
}

INLINE Ints sign_extend_bytes(const void* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xFFFF, read<__m128i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from)));
#elif defined(USE_NEON)
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(from)))));
#else
  return __builtin_convertvector(read<Bytes>(from), Ints);
#endif
}

INLINE void store_low_bytes(void* to, Bits x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const Ints halves = (Ints)_mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0C080400));
  const int64_t bytes = _mm_cvtsi128_si64(
      _mm256_castsi256_si128(_mm256_permutevar8x32_epi32((__m256i)halves, (__m256i)Ints{0, 4})));  // GCC goes by lane
#else
  const Bytes bytes = __builtin_convertvector(x, Bytes);
#endif
  std::memcpy(to, &bytes, sizeof bytes);
}

// Lane i gets the i-th nibble in its low bits, and garbage above them.
INLINE Bits spread_nibbles(const uint8_t* from) {
  Bits words = Bits{} + read<std::conditional_t<kLanes == 4, uint16_t, uint32_t>>(from);
  if constexpr (kLanes == 16) words = lane_numbers() < 8 ? words : Bits{} + read<uint32_t>(from + 4);
  return words >> (Bits)(lane_numbers() % 8 * 4);
}

// The e2m1 in each lane's low four bits.
INLINE Vec widen_e2m1(Bits codes) {
#if defined(__AVX512F__)
  constexpr Vec kAll = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0., -0.5, -1, -1.5, -2, -3, -4, -6};
  return _mm512_maskz_permutexvar_ps(0xFFFF, (__m512i)codes, kAll);
#elif defined(__AVX2__)
  // The sign comes with three bits of the code below it, which the table cancels.
  const Bits table = (Bits)Vec{0, 0.5, 1, 1.5, 2, 3, 4, 6} ^ (Bits)lane_numbers() << 28;
  return (Vec)((Bits)_mm256_permutevar8x32_epi32((__m256i)table, (__m256i)codes) ^ codes << 28);
#else
  const Vec normal = (Vec)(((codes & 7) << 22) + 0x3F000000), subnormal = normal + normal - 1;
  return (Vec)((Bits)(subnormal < normal ? subnormal : normal) | codes >> 3 << 31);
#endif
}

// The same for an e4m3 in the low byte. It never passes through a subnormal float, which would be slow.
INLINE Vec widen_e4m3(Bits codes) {
  const Vec normal = (Vec)(((codes & 0x7F) << 20) + (120 << 23)), subnormal = normal + normal - 0x1p-6f;
  return (Vec)((Bits)min(subnormal, normal) | (codes << 24 & 0x80000000));
}

INLINE Vec widen_e8m0(Bits codes) { return (Vec)((codes & 0xFF) << 23); }

// Sixteen bytes, in each 128 bits of a vector.
using ByteTable = Bits;

INLINE ByteTable byte_table(const uint8_t* entries) {
  return (Bits)from_lanes([&](int lane) { return read<float>(entries + lane % 4 * 4); });
}

// The entry for each byte, which is below 16.
INLINE Bits look_up(ByteTable table, Bits bytes) {
#if defined(__AVX512F__)
  return (Bits)_mm512_shuffle_epi8((__m512i)table, (__m512i)bytes);
#elif defined(__AVX2__)
  return (Bits)_mm256_shuffle_epi8((__m256i)table, (__m256i)bytes);
#elif defined(USE_NEON)
  return (Bits)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)bytes);
#else
  typedef uint8_t Octets __attribute__((vector_size(kLanes * 4)));
  Octets found = (Octets)bytes;
  for (int i = 0; i < kLanes * 4; ++i) found[i] = ((Octets)table)[found[i]];
  return (Bits)found;
#endif
}

// Lane i of the result is lane Pick(i) of a followed by b.
template <auto Pick>
INLINE Vec shuffle(Vec a, Vec b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) INLINED {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick(I)...);
#else
    return __builtin_shuffle(a, b, Ints{Pick(I)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

template <int Span>
constexpr int partner(int i) {
  return i ^ Span;
}
template <int Span>
constexpr int upper_blocks(int i) {
  return i & Span ? kLanes + i - Span : i;
}
template <int Span>
constexpr int lower_blocks(int i) {
  return i & Span ? kLanes + i : i + Span;
}

template <int Span = kLanes / 2>
INLINE float sum_of(Vec x) {
  if constexpr (Span == 0) return x[0];
  else return sum_of<Span / 2>(x + shuffle<partner<Span>>(x, x));
}

template <int Span = kLanes / 2>
INLINE float max_of(Vec x) {
  if constexpr (Span == 0) return x[0];
  else return max_of<Span / 2>(max(x, shuffle<partner<Span>>(x, x)));
}

// Swaps the off-diagonal blocks of each size in turn.
template <int Span = kLanes / 2>
INLINE void transpose(Vec (&rows)[kLanes]) {
  UNROLLED for (int i = 0; i < kLanes; ++i) {
    if (i & Span) continue;
    const Vec a = rows[i], b = rows[i | Span];
    rows[i] = shuffle<upper_blocks<Span>>(a, b);
    rows[i | Span] = shuffle<lower_blocks<Span>>(a, b);
  }
  if constexpr (Span > 1) transpose<Span / 2>(rows);
}

// Lane i of the result combines the lanes of rows[i].
template <int Span = kLanes / 2>
INLINE Vec reduce_each(Vec (&rows)[kLanes], auto combine) {
  UNROLLED for (int i = 0; i < Span; ++i) {
    const Vec a = rows[i], b = rows[i + Span];
    rows[i] = combine(shuffle<upper_blocks<Span>>(a, b), shuffle<lower_blocks<Span>>(a, b));
  }
  if constexpr (Span > 1) return reduce_each<Span / 2>(rows, combine);
  return rows[0];
}

// e^x for x <= 0, within two ulps. It is exactly 1 at 0, exactly 0 below -80 (so no subnormal slows a later
// product), and NaN for NaN.
INLINE Vec exp_nonpositive(Vec x) {
  const Vec shifted = fma(x, splat(1.44269504f), splat(kRounder)), n = shifted - kRounder;
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));  // x - n ln 2, in two parts
  Vec series = splat(1.f / 5040);
  UNROLLED for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series =
      fma(series, r, splat(term));
  const Vec power = (Vec)(((Bits)shifted + 127) << 23);
  return x < -80.f ? Vec{} : series * power;
}

// x * sigmoid(of).
INLINE Vec times_sigmoid(Vec x, Vec of) {
  const Vec decay = exp_nonpositive(-max(of, -of));  // never overflows
  return (of < 0 ? x * decay : x) / (1 + decay);
}

INLINE Vec sigmoid(Vec x) { return times_sigmoid(splat(1), x); }
INLINE Vec silu(Vec x) { return times_sigmoid(x, x); }

}  // namespace ISA
