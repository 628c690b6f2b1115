// Weights in the block formats of ../../blocks.py. Each of a matrix's planes is cut into panels.
#pragma once

#include "ops.h"

namespace ISA {

// out = bias + x @ some panels of one matrix of a stack.
struct BlockProduct {
  float* out;
  long out_stride, columns;
  const float *bias, *x;
  long x_stride, rows, inputs;
  const Matrix& weight;
  long matrix, panel;
  bool is_rounded;  // whether this thread's scratch memory still has these rows
};

using BlockKernel = void (*)(const BlockProduct&);

// Checks the planes, too.
BlockKernel block_kernel(const Matrix& weight, long inputs);

void read_block_row(float* out, long inputs, const Matrix& table, long row);

}  // namespace ISA
