// The CPU's kernels. The contracts are in core/kernels.h.
#pragma once

#include "core/kernels.h"

namespace sparse_ext::cpu {

const Kernels& kernels();

// "portable", "avx2" or "avx512".
const char* instruction_set();

PatternKernels pattern_kernels();
KeyKernels key_kernels();
ValueKernels value_kernels();
ConversionKernels conversion_kernels();

// For a product to call on the lines that it is about to read. It also checks the last offset.
void check_lines(const Compressed& pattern, Range lines, Check check);

void spmm(Stream, const SpmmTask& task);
void sddmm(Stream, const SddmmTask& task);
void reduce_rows(Stream, const RowTask& task);

void sort(Stream, int64_t* keys, int64_t* order, int64_t count, int64_t bound);
void sort_values(Stream, int64_t* keys, const char* values, char* sorted, int value_bytes,
                 int64_t count, int64_t bound);
void transpose(Stream, const TransposeTask& task);
void count_blocks(Stream, const BlockingTask& task, int64_t* counts);
void fill_blocks(Stream, const BlockingTask& task);

}  // namespace sparse_ext::cpu
