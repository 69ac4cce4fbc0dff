// The CUDA kernels. The contracts are in core/kernels.h.
#pragma once

#include "core/kernels.h"

namespace sparse_ext::cuda {

const Kernels& kernels();

PackingKernels packing_kernels();
KeyKernels key_kernels();
ValueKernels value_kernels();
ConversionKernels conversion_kernels();
EntryKernels entry_kernels();
AttentionKernels attention_kernels();
const SolverKernels& solver_kernels();

// Blocks from this size on go through shared-memory tiles.
inline bool uses_tiles(int64_t block_rows, int64_t block_columns) {
  return block_rows >= 8 && block_columns >= 8;
}

// The kernels that read a bitmap take whole rows. A few very long ones are better unpacked, and
// cut.
inline bool has_few_long_lines(const Compressed& pattern) {
  return pattern.width > 1 << 14 && pattern.width / 16 > pattern.lines;
}

// Whether the current GPU's code has pipelined tiles for these.
bool fits_pipelined_tiles(Element element, int64_t block_rows, int64_t block_columns);
// These launch nothing, and return false, if they cannot read an operand in vectors.
bool multiply_in_pipelined_tiles(Stream stream, const SpmmTask& task);
bool sample_in_pipelined_tiles(Stream stream, const SddmmTask& task);
bool sample_whole_tiles(Stream stream, const SddmmTask& task);
// For half types and operands that can be read in vectors. It is false where bands do not pay.
bool multiply_in_bands(Stream stream, const SpmmTask& task);

SpmmPlan plan_spmm(const SpmmTask& task);
void spmm(Stream stream, const SpmmTask& task, const SpmmPlan& plan);
bool prefers_bitmap(const SpmmTask& task);
void spmm_by_bitmap(Stream stream, const SpmmTask& task);
void sddmm(Stream stream, const SddmmTask& task);
bool samples_whole_tiles(const SddmmTask& task);
void sum_lines(Stream stream, const GroupSums& task, const Compressed& lines);
void reduce_rows(Stream stream, const RowTask& task);

void count_product(Stream stream, const SparseProductTask& task, int64_t most, int64_t* starts);
void write_product_pattern(Stream stream, const SparseProductTask& task);
void multiply_sparse(Stream stream, const SparseProductTask& task);
void extremes(Stream stream, const ExtremeTask& task, bool smallest, void* ties);
void winners_to_values(Stream stream, const ExtremeTask& task);
void winners_to_rows(Stream stream, const ExtremeTask& task);

}  // namespace sparse_ext::cuda
