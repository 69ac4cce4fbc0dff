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
void check_offsets(const Compressed& pattern, Range lines);

SpmmNeeds spmm_needs(const SpmmTask& task);
void spmm(Stream, const SpmmTask& task);
void sddmm(Stream, const SddmmTask& task);
void reduce_rows(Stream, const RowTask& task);
void multiply_transposed(Stream, const SpmmTask& task);

// The products' kernels for special cases. Each returns false if the task is not for it.
bool multiply_few_vectors(const SpmmTask& task);
bool sample_by_panels(const SddmmTask& task);
// The words of a line's bits if the first would use a bitmap, or else 0.
int64_t bitmap_words(const SpmmTask& task);
void write_bitmap(Stream, const Compressed& pattern, int64_t words, uint64_t* bitmap);

void sort(Stream, int64_t* keys, int64_t* order, int64_t count, int64_t bound);
void sort_values(Stream, int64_t* keys, const char* values, char* sorted, int value_bytes,
                 int64_t count, int64_t bound);
void transpose(Stream, const TransposeTask& task);
void assemble(Stream, const AssemblyTask& task);
void count_blocks(Stream, const BlockingTask& task, int64_t* counts);
void fill_blocks(Stream, const BlockingTask& task);

}  // namespace sparse_ext::cpu
