// Lets a CPU with AVX-512 run AMX and VDPBF16PS. It catches each illegal instruction, decodes it, and does what the
// pseudo-code in Intel's Software Developer's Manual does. So the tests run the very machine code that is shipped.
#define _GNU_SOURCE
#include <cpuid.h>
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

typedef union {
  uint8_t u8[64];
  int8_t i8[64];
  uint16_t bf16[32];
  int32_t i32[16];
  float f32[16];
} Line;

static _Thread_local struct {
  struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t bytes[16];
    uint8_t rows[16];
  } config;
  Line tiles[8][16];
}* state __attribute__((tls_model("initial-exec")));

static struct sigaction before;
static unsigned offsets[8];  // of each part of the saved registers
_Atomic long emulated;

#define FAULT_UNLESS(holds) ((holds) ? (void)0 : (fputs("the CPU would fault unless " #holds "\n", stderr), abort()))

static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }
static float widened(uint16_t x) {
  return flushed((union {
                   uint32_t bits;
                   float value;
                 }){(uint32_t)x << 16}
                     .value);
}
static float add_product(float sum, uint16_t a, uint16_t b) {
  return flushed(fmaf(widened(a), widened(b), flushed(sum)));
}

// Decodes a memory operand, and moves `at` past it. A tile's index register is its stride, and not part of the address.
static uint8_t* address(const uint8_t** at, int extensions, const greg_t* registers, long* stride) {
  static const int kNumbers[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                 REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  const int modrm = *(*at)++, mod = modrm >> 6;
  int base = modrm & 7;
  int32_t displacement = 0;
  *stride = 0;
  if (base == 4) {
    const int sib = *(*at)++, index = (sib >> 3 & 7) | (extensions & 0x40) >> 3;
    base = sib & 7, *stride = index == 4 ? 0 : registers[kNumbers[index]] << (sib >> 6);
  }
  FAULT_UNLESS(mod != 3 && (mod || base != 5));
  if (mod == 1) displacement = (int8_t)*(*at)++;
  if (mod == 2) memcpy(&displacement, *at, 4), *at += 4;
  return (uint8_t*)registers[kNumbers[base | (extensions & 0x20) >> 2]] + displacement;
}

static void multiply_tiles(int c, int a, int b, int is_bf16, int a_signed, int b_signed) {
  const uint8_t* rows = state->config.rows;
  const uint16_t* bytes = state->config.bytes;
  FAULT_UNLESS(c != a && c != b && a != b && rows[c] == rows[a] && bytes[c] == bytes[b] && bytes[a] == 4 * rows[b]);
  for (int m = 0; m < rows[c]; ++m)
    for (int n = 0; n < bytes[c] / 4; ++n) {
      const Line *x = &state->tiles[a][m], *w = state->tiles[b];
      Line* out = &state->tiles[c][m];
      float halves[2] = {0, 0};
      for (int k = 0; is_bf16 && k < 2 * rows[b]; ++k)
        halves[k % 2] = add_product(halves[k % 2], x->bf16[k], w[k / 2].bf16[2 * n + k % 2]);
      if (is_bf16) out->f32[n] = flushed(flushed(out->f32[n]) + flushed(halves[0] + halves[1]));
      for (int k = 0; !is_bf16 && k < 4 * rows[b]; ++k)
        out->i32[n] +=
            (a_signed ? x->i8[k] : x->u8[k]) * (b_signed ? w[k / 4].i8[4 * n + k % 4] : w[k / 4].u8[4 * n + k % 4]);
    }
}

// Three bytes of VEX, in which register numbers are inverted, and then the opcode.
static const uint8_t* run_amx(const uint8_t* code, const greg_t* registers) {
  enum { kNone, k66, kF3, kF2 };
  const int extensions = ~code[1], prefix = code[2] & 3, opcode = code[3], tile = code[4] >> 3 & 7;
  const uint8_t* at = code + 4;
  long stride;
  if (!state) state = calloc(1, sizeof *state);
  if (opcode == 0x49 && prefix != kF2) {
    uint8_t* config = address(&at, extensions, registers, &stride);
    if (prefix == k66) return memcpy(config + stride, &state->config, 64), at;
    memset(state, 0, sizeof *state), memcpy(&state->config, config + stride, 64);
    FAULT_UNLESS(state->config.palette == 1 && !state->config.start_row);
    for (int i = 0; i < 16; ++i) {
      const int rows = state->config.rows[i], bytes = state->config.bytes[i];
      FAULT_UNLESS(rows <= (i < 8) * 16 && bytes <= 64 && !rows == !bytes && (i >= 14 || !state->config.reserved[i]));
    }
    return at;
  }
  FAULT_UNLESS(state->config.palette && state->config.rows[tile] && state->config.bytes[tile] % 4 == 0);
  if (opcode == 0x49) return memset(state->tiles[tile], 0, sizeof state->tiles[tile]), at + 1;
  if (opcode == 0x4B) {
    uint8_t* memory = address(&at, extensions, registers, &stride);
    for (int row = 0; row < state->config.rows[tile]; ++row, memory += stride) {
      void* line = &state->tiles[tile][row];
      memcpy(prefix == kF3 ? memory : line, prefix == kF3 ? line : memory, state->config.bytes[tile]);
    }
    return at;
  }
  FAULT_UNLESS(opcode == 0x5E || (opcode == 0x5C && prefix == kF3));
  multiply_tiles(tile, code[4] & 7, ~code[2] >> 3 & 7, opcode == 0x5C, prefix >= kF3, prefix == kF2 || prefix == k66);
  return at + 1;
}

// The kernel saves a vector register in up to three parts, and marks those that are all zero instead of writing them.
static void move_register(uint8_t* saved, int number, Line* line, int is_write) {
  const struct {
    int part, first, size, count;
  } kParts[] = {{1, 0, 16, 16}, {2, 16, 16, 16}, {6, 32, 32, 16}, {7, 0, 64, 16}};
  for (int i = number < 16 ? 0 : 3; i < (number < 16 ? 3 : 4); ++i) {
    uint8_t* all = saved + offsets[kParts[i].part];
    if (!(saved[512] >> kParts[i].part & 1))
      memset(all, 0, kParts[i].size * kParts[i].count), saved[512] |= 1 << kParts[i].part;
    uint8_t *theirs = all + number % 16 * kParts[i].size, *ours = line->u8 + kParts[i].first;
    memcpy(is_write ? theirs : ours, is_write ? ours : theirs, kParts[i].size);
  }
}

// Four bytes of EVEX, for three whole registers with no mask.
static const uint8_t* run_dot(const uint8_t* code, uint8_t* saved) {
  FAULT_UNLESS((code[2] & 0x87) == 6 && (code[3] & 0xF7) == 0x40 && code[4] == 0x52 && code[5] >> 6 == 3);
  const int high = ~code[1], target = (code[5] >> 3 & 7) | (high & 0x80) >> 4 | (high & 0x10);
  Line sums, a, b;
  move_register(saved, target, &sums, 0);
  move_register(saved, (~code[2] >> 3 & 15) | (~code[3] & 8) << 1, &a, 0);
  move_register(saved, (code[5] & 7) | (high & 0x60) >> 2, &b, 0);
  for (int i = 31; i >= 0; --i) sums.f32[i / 2] = add_product(sums.f32[i / 2], a.bf16[i], b.bf16[i]);
  move_register(saved, target, &sums, 1);
  return code + 6;
}

static void on_illegal(int signal, siginfo_t* info, void* context) {
  mcontext_t* machine = &((ucontext_t*)context)->uc_mcontext;
  const uint8_t* code = (const uint8_t*)machine->gregs[REG_RIP];
  FAULT_UNLESS((code[0] == 0xC4 || code[0] == 0x62) && (code[1] & 7) == 2);
  machine->gregs[REG_RIP] =
      (greg_t)(code[0] == 0xC4 ? run_amx(code, machine->gregs) : run_dot(code, (uint8_t*)machine->fpregs));
  ++emulated;
}

void begin(void) {
  unsigned size, ecx, edx;
  offsets[1] = 160;
  for (int part = 2; part < 8; ++part) __cpuid_count(0xD, part, size, offsets[part], ecx, edx);
  sigaction(SIGILL, &(struct sigaction){.sa_sigaction = on_illegal, .sa_flags = SA_SIGINFO}, &before);
}

void end(void) { sigaction(SIGILL, &before, NULL); }
