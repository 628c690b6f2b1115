// FlashInfer's FA2 scheduler for a card that is not there. It is host code, but for the calls that are replaced here.
#include <cuda_runtime.h>

#include <cstring>
#include <string>

static int processors;

static cudaError_t describe(int* value, cudaDeviceAttr what, int) {
  switch (what) {
    case cudaDevAttrMultiProcessorCount: *value = processors; break;
    case cudaDevAttrComputeCapabilityMajor: *value = 8; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = 99 << 10; break;
    default: *value = 0;
  }
  return cudaSuccess;
}

static cudaError_t first_device(int* device) { return *device = 0, cudaSuccess; }

static cudaError_t copy_now(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t) {
  return std::memcpy(to, from, size), cudaSuccess;
}

#define cudaDeviceGetAttribute describe
#define cudaGetDevice first_device
#define cudaMemcpyAsync copy_now
#include <flashinfer/attention/scheduler.cuh>

// Fills in the plan's fields, or returns why it was refused.
extern "C" const char* schedule(int64_t* fields, void* floats, void* ints, void* pinned, int32_t* row_starts,
                                int32_t* page_starts, size_t float_bytes, size_t int_bytes, int card, int rows,
                                int batch, int heads, int kv_heads, int head_size, int page, int graph, int window,
                                int split) {
  static std::string refusal;
  flashinfer::PrefillPlanInfo plan;
  processors = card;
  try {
    flashinfer::PrefillPlan(floats, float_bytes, ints, pinned, int_bytes, plan, row_starts, page_starts, rows, batch,
                            heads, kv_heads, head_size, head_size, page, graph, 2, window, split, false, 0, 0, false,
                            nullptr);
  } catch (const std::exception& error) {
    return (refusal = error.what()).c_str();
  }
  for (int64_t field : plan.ToVector()) *fields++ = field;
  return nullptr;
}
