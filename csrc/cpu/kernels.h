// The CPU's kernels. The contracts are in core/kernels.h.
#pragma once

#include "core/kernels.h"
#include "cpu/runtime/parallel.h"

namespace sparse_ext::cpu {

const Kernels& kernels();

// "portable", "avx2" or "avx512".
const char* instruction_set();

PatternKernels pattern_kernels();
PackingKernels packing_kernels();
KeyKernels key_kernels();
ValueKernels value_kernels();
ConversionKernels conversion_kernels();
EntryKernels entry_kernels();
AttentionKernels attention_kernels();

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
// For tasks that have experts.
void multiply_experts(const SpmmTask& task);
void sample_experts(const SddmmTask& task);

// The rows of a bitmap for some lines. `flags` is scratch, a byte for each bit of a row.
void write_bits(const Compressed& pattern, Range lines, uint8_t* flags, uint64_t* bits);
// For a packed task: plain indices that are within the width for these lines, whose offsets have
// been checked. They may be made in `scratch`.
const uint16_t* packed_plain(const SpmmTask& task, Range lines, Scratch<uint16_t>& scratch);

void sort(Stream, int64_t* keys, int64_t* order, int64_t count, int64_t bound);
void sort_values(Stream, int64_t* keys, const char* values, char* sorted, int value_bytes,
                 int64_t count, int64_t bound);
void transpose(Stream, const TransposeTask& task);
void assemble(Stream, const AssemblyTask& task);
void count_blocks(Stream, const BlockingTask& task, int64_t* counts);
void fill_blocks(Stream, const BlockingTask& task);

void copy_selected(Stream, const LineSelection& task, const char* in, char* out,
                   int64_t entry_bytes);
void count_combined(Stream, const CombineTask& task, int64_t* starts);
void combine(Stream, const CombineTask& task);
void add_at(Stream, const GroupSums& task, IndexArray index);
void sum_lines(Stream, const GroupSums& task, const Compressed& lines);

void count_product(Stream, const SparseProductTask& task, int64_t most, int64_t* starts);
void write_product_pattern(Stream, const SparseProductTask& task);
void multiply_sparse(Stream, const SparseProductTask& task);
void extremes(Stream, const ExtremeTask& task, bool smallest, void* ties);
void winners_to_values(Stream, const ExtremeTask& task);
void winners_to_rows(Stream, const ExtremeTask& task);
void winners_to_dense(Stream, const ExtremeTask& task);

}  // namespace sparse_ext::cpu
