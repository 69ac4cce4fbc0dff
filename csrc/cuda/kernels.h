// The CUDA kernels. The contracts are in core/kernels.h.
#pragma once

#include "core/kernels.h"

namespace sparse_ext::cuda {

const Kernels& kernels();

KeyKernels key_kernels();
ValueKernels value_kernels();
ConversionKernels conversion_kernels();

// Blocks from this size on go through shared-memory tiles, which read any strides well.
inline bool uses_tiles(int64_t block_rows, int64_t block_columns) {
  return block_rows >= 8 && block_columns >= 8;
}

void spmm(Stream stream, const SpmmTask& task);
void sddmm(Stream stream, const SddmmTask& task);
void reduce_rows(Stream stream, const RowTask& task);

}  // namespace sparse_ext::cuda
