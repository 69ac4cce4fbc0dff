// The CUDA kernels. The contracts are in core/kernels.h.
#pragma once

#include "core/kernels.h"

namespace sparse_ext::cuda {

const Kernels& kernels();

KeyKernels key_kernels();
ValueKernels value_kernels();
ConversionKernels conversion_kernels();

// Blocks from this size on go through shared-memory tiles.
inline bool uses_tiles(int64_t block_rows, int64_t block_columns) {
  return block_rows >= 8 && block_columns >= 8;
}

// Whether the current GPU's code has pipelined tiles for these.
bool fits_pipelined_tiles(Element element, int64_t block_rows, int64_t block_columns);
// These two launch nothing, and return false, if they cannot read an operand in vectors.
bool multiply_in_pipelined_tiles(Stream stream, const SpmmTask& task);
bool sample_in_pipelined_tiles(Stream stream, const SddmmTask& task);

SpmmNeeds spmm_needs(const SpmmTask& task);
void spmm(Stream stream, const SpmmTask& task);
void sddmm(Stream stream, const SddmmTask& task);
void reduce_rows(Stream stream, const RowTask& task);

}  // namespace sparse_ext::cuda
