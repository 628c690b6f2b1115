// Integer dot products of quantized weights with rounded inputs. Each lane has a 32-bit word of one output's codes.
//
// A Dot splits a word into kParts parts, of which the second has the odd codes. It multiplies each with a word of as
// many Inputs, the same in all lanes, and adds that to a sum. `total` turns the sum of a run of inputs into int32.
#pragma once

#include "simd.h"

#if defined(USE_NEON) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(USE_NEON)
#include <sys/auxv.h>
#elif defined(__AVX2__)
#include <cpuid.h>
#endif

namespace ISA {

template <int WeightBits>
struct ByteDot {
  using Input = int8_t;
  static constexpr int kBits = WeightBits, kParts = 8 / kBits;
  static constexpr float kLargestInput = 127;
  static constexpr float kZero = 128;  // of an 8-bit code, as `part` gives it

  static INLINE Bits part(Bits word, int index) { return kBits == 8 ? word : word >> 4 * index & 0x0F0F0F0F; }
  static INLINE Ints total(Ints sum) { return sum; }
};

// Any CPU can do this. The product of an unsigned byte and a signed one fits in 16 bits.
template <int WeightBits>
struct PlainDot : ByteDot<WeightBits> {
  static INLINE Ints add(Ints sum, Bits codes, Bits inputs) {
    const Bits even = (Bits)((Halves)(codes & 0x00FF00FF) * ((Halves)((HalfBits)inputs << 8) >> 8));
    const Bits odd = (Bits)((Halves)((HalfBits)codes >> 8) * ((Halves)inputs >> 8));
    return sum + ((Ints)even >> 16) + ((Ints)(even << 16) >> 16) + ((Ints)odd >> 16) + ((Ints)(odd << 16) >> 16);
  }
};

// The instructions below are in assembly, so that one module serves CPUs with and without them.
#if defined(__AVX2__)

inline bool has_native_dot() {
  unsigned eax = 0, ebx, ecx = 0, edx;
  __get_cpuid_count(7, kLanes == 16 ? 0 : 1, &eax, &ebx, &ecx, &edx);
  return kLanes == 16 ? ecx >> 11 & 1 : eax >> 4 & 1;  // AVX-512 VNNI, or AVX-VNNI
}

template <int WeightBits>
struct NativeDot : ByteDot<WeightBits> {
  static INLINE Ints add(Ints sum, Bits codes, Bits inputs) {
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(inputs));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(inputs));
#endif
    return sum;
  }
};

#if defined(__AVX512F__)
INLINE Halves add_byte_pairs(Bits a, Bits b) { return (Halves)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
INLINE Ints add_half_pairs(Halves a, Halves b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
#else
INLINE Halves add_byte_pairs(Bits a, Bits b) { return (Halves)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
INLINE Ints add_half_pairs(Halves a, Halves b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#endif

// Without this, the compiler reorders a run's additions and runs out of registers.
INLINE Ints in_order(Ints sum) {
  asm("" : "+v"(sum));
  return sum;
}

template <int WeightBits>
struct FallbackDot;

// Each half of a lane sums 16 products of at most 15 * 127, which fits.
template <>
struct FallbackDot<4> : ByteDot<4> {
  static INLINE Ints add(Ints sum, Bits codes, Bits inputs) {
    return in_order((Ints)((Halves)sum + add_byte_pairs(codes, inputs)));
  }
  static INLINE Ints total(Ints sum) { return add_half_pairs((Halves)sum, Halves{} + 1); }
};

// Two products of whole bytes would overflow 16 bits. Widened codes are as fast as any way round that, and the inputs
// then get 16 bits for nothing.
template <>
struct FallbackDot<8> : ByteDot<8> {
  using Input = int16_t;
  static constexpr int kParts = 2;
  static constexpr float kLargestInput = 127 * 256;

  static INLINE Bits part(Bits word, int index) { return index ? (Bits)((HalfBits)word >> 8) : word & 0x00FF00FF; }
  static INLINE Ints add(Ints sum, Bits codes, Bits inputs) {
    return in_order(sum + add_half_pairs((Halves)codes, (Halves)inputs));
  }
};

// For inputs that stay bytes. A pair of products fits in 16 bits if the codes have 7.
template <int WeightBits, int Largest>
struct WideningDot : ByteDot<WeightBits> {
  static INLINE Ints add(Ints sum, Bits codes, Bits inputs) {
    if (Largest < 128) return in_order(sum + add_half_pairs(add_byte_pairs(codes, inputs), Halves{} + 1));
    sum += add_half_pairs((Halves)(codes & 0x00FF00FF), (Halves)((HalfBits)inputs << 8) >> 8);
    return in_order(sum + add_half_pairs((Halves)((HalfBits)codes >> 8), (Halves)inputs >> 8));
  }
};

// For sums of so many inputs, by bytes up to Largest.
template <int WeightBits, int Largest, int Inputs>
using FallbackDotUpTo =
    std::conditional_t<Largest * 127 * Inputs / 2 < 32768, FallbackDot<4>, WideningDot<WeightBits, Largest>>;

#elif defined(USE_NEON)

#if defined(__APPLE__)
inline bool has_feature(const char* name) {
  int has = 0;
  size_t size = sizeof has;
  return !sysctlbyname(name, &has, &size, nullptr, 0) && has;
}
inline bool has_native_dot() { return has_feature("hw.optional.arm.FEAT_DotProd"); }
#else
inline bool has_native_dot() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#endif

// Both of its operands are signed.
template <int WeightBits>
struct NativeDot : ByteDot<WeightBits> {
  static constexpr float kZero = 0;

  static INLINE Bits part(Bits word, int index) {
    return WeightBits == 8 ? word ^ 0x80808080 : ByteDot<WeightBits>::part(word, index);
  }
  static INLINE Ints add(Ints sum, Bits codes, Bits inputs) {
    asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(codes), "w"(inputs));
    return sum;
  }
};

template <int WeightBits>
using FallbackDot = PlainDot<WeightBits>;

#else

inline bool has_native_dot() { return false; }
template <int WeightBits>
using NativeDot = PlainDot<WeightBits>;
template <int WeightBits>
using FallbackDot = PlainDot<WeightBits>;

#endif

#if !defined(__AVX2__)
template <int WeightBits, int Largest, int Inputs>
using FallbackDotUpTo = PlainDot<WeightBits>;
#endif

}  // namespace ISA
