cmake_minimum_required(VERSION 3.18)
project(spillgate LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP REQUIRED)

set(src kernels/cpu/csrc)

# One source, one module for each instruction set. Separate modules keep the linker from picking, say, the AVX-512
# copy of an inline function for a CPU without it.
function(add_kernels isa)
  nanobind_add_module(_${isa} NOMINSIZE ${src}/module.cpp ${src}/adapters.cpp ${src}/experts.cpp
                      ${src}/linear.cpp ${src}/rowwise.cpp ${src}/attention.cpp
                      ${src}/sampling.cpp ${src}/moe.cpp ${src}/mla.cpp ${src}/summaries.cpp
                      ${src}/sparse.cpp ${src}/quantize.cpp ${src}/recurrent.cpp ${src}/pairs.cpp
                      ${src}/blocks.cpp ${src}/encoder.cpp ${src}/compressed.cpp ${src}/indexer.cpp ${src}/streams.cpp)
  target_compile_definitions(_${isa} PRIVATE ISA=${isa} MODULE=_${isa})
  # Only the multiply-adds that we write are fused, so a sum does not depend on which tile computed it.
  target_compile_options(_${isa} PRIVATE -O3 -Wall -ffp-contract=off -fno-math-errno ${ARGN})
  if(NOT CMAKE_CXX_COMPILER_LAUNCHER)  # ccache would refuse to cache anything
    target_precompile_headers(_${isa} PRIVATE ${src}/ops.h)
  endif()
  target_link_libraries(_${isa} PRIVATE OpenMP::OpenMP_CXX)
  install(TARGETS _${isa} LIBRARY DESTINATION spillgate/kernels/cpu)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c -mno-avx256-split-unaligned-load -mno-avx256-split-unaligned-store)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  target_sources(_avx512 PRIVATE ${src}/amx.cpp ${src}/avx512_bf16.cpp)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -DUSE_NEON)
  target_sources(_neon PRIVATE ${src}/mmla.cpp)
endif()
