// Panels of bf16 weights. A 32-bit word holds two neighbouring inputs of one column, as every matrix unit wants them.
//
// Trained weights span few binades, so a panel is usually compressed, with no loss, to 12 bits a weight: the sign, the
// mantissa, and the exponent less the panel's base. The few weights outside those 16 binades are listed as escapes.
// It keeps the room of a plain panel, as that is handed out before any weight is read:
//
//   a line for the header | three vectors for each group of four | the escapes, in order
#pragma once

#include "tile.h"

namespace ISA {

constexpr int kPairDepth = 32;  // inputs are padded with zeros to a multiple of this
constexpr int kGroupInputs = 4;
using Group = Bits[4];  // two inputs of a panel's low and high columns, then the next two

struct PanelHeader {
  static constexpr uint32_t kCompressed = 0xFFFFFFFF;  // two NaNs, with which no plain panel is allowed to begin
  uint32_t mark, base;
};

struct Escape {
  uint32_t group;
  uint16_t place, value;
};

// A code lies where a bf16 has its sign and its 11 low bits. The four bits between hold a third of another code.
constexpr uint16_t kCodeBits = 0x87FF, kCodeSpan = 0x800;

// Gives a panel's groups in order.
class PanelReader {
 public:
  PanelReader() = default;
  PanelReader(const uint32_t* panel, long inputs) : at_(reinterpret_cast<const char*>(panel)) {
    const auto header = read<PanelHeader>(panel);
    if (header.mark != PanelHeader::kCompressed) return;
    at_ += kCacheLine, base_ = header.base * 0x10001;
    escape_ = reinterpret_cast<const Escape*>(at_ + round_up(inputs, kPairDepth) / kGroupInputs * group_bytes(true));
  }

  bool is_compressed() const { return escape_; }
  const char* position() const { return at_; }
  long group_bytes() const { return group_bytes(is_compressed()); }

  // Of a plain panel: passes over so many inputs, and says where they are.
  const uint32_t* skip(long inputs) {
    return reinterpret_cast<const uint32_t*>(std::exchange(at_, at_ + inputs * kPanel * sizeof(bf16)));
  }

  // Also asks for the memory that lies `Lead` bytes on.
  template <int Lead = 0>
  INLINE void next(Group& words) {
    if (!is_compressed()) {
      UNROLLED for (int i = 0; i < 4; ++i) words[i] = take<Lead>(i);
      at_ += group_bytes(false);
      return;
    }
    const HalfBits a = (HalfBits)take<Lead>(0), b = (HalfBits)take<Lead>(1), c = (HalfBits)take<Lead>(2);
    const HalfBits d = (a >> 11 & 0xF) | (b >> 7 & 0xF0) | (c >> 3 & 0x700) | (c << 1 & 0x8000);
    const Bits base = Bits{} + base_;
    words[0] = (Bits)(a & kCodeBits) + base, words[1] = (Bits)(b & kCodeBits) + base;
    words[2] = (Bits)(c & kCodeBits) + base, words[3] = (Bits)d + base;
    for (; escape_->group == group_; ++escape_) {
      __builtin_prefetch(escape_ + kCacheLine / sizeof(Escape));
      const Ints place = lane_numbers() - escape_->place / 2;
      const int shift = escape_->place % 2 * 16;
      UNROLLED for (int i = 0; i < 4; ++i) {
        const Bits patched = (words[i] & ~(0xFFFFu << shift)) | uint32_t(escape_->value) << shift;
        words[i] = place == -i * kLanes ? patched : words[i];
      }
    }
    at_ += group_bytes(true), ++group_;
  }

 private:
  static constexpr long group_bytes(bool compressed) { return (compressed ? 3 : 4) * sizeof(Bits); }

  template <int Lead>
  INLINE Bits take(int index) const {
    const char* from = at_ + index * sizeof(Bits);
    if (Lead && index * sizeof(Bits) % kCacheLine == 0) __builtin_prefetch(from + Lead, 0, 2);
    return read<Bits>(from);
  }

  const char* at_;
  const Escape* escape_ = nullptr;
  uint32_t base_ = 0, group_ = 0;
};

// Some rows, by up to kStreams panels: out = bias + x @ panels.
struct PairTask {
  float* out;
  long out_stride, columns;
  const float* bias;
  const float* x;
  long x_stride, rows, inputs;
  const uint32_t* panels;
  long panel_stride;
};

struct Unit;

// With a unit, `x` is rounded to bf16 first, unless `is_rounded` says that this thread's last task had the same rows.
void multiply_pairs(const PairTask& task, const Unit* unit, bool is_rounded);

// Fills a panel from up to kPanel rows of a weight.
void pack_pairs(uint32_t* panel, const bf16* weight, long stride, long rows, long inputs, bool compress);

}  // namespace ISA
