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
const SolverKernels& solver_kernels();

// For a product to call on the lines that it is about to read. It also checks the last offset.
void check_lines(const Compressed& pattern, Range lines, Check check);
void check_offsets(const Compressed& pattern, Range lines);

// The first of a line's entries whose index is at least `place`. The search starts where that would
// be if they were spread evenly, and so touches few cache lines.
inline int64_t near_first_at_least(const Compressed& pattern, Range line, int64_t place) {
  if (place == 0 || place >= pattern.width || line.size() == 0) {
    return place == 0 ? line.begin : line.end;
  }
  const double share = static_cast<double>(place) / static_cast<double>(pattern.width);
  const int64_t guess = line.begin + static_cast<int64_t>(share * static_cast<double>(line.size()));
  Range near{guess, guess};
  for (int64_t step = 8; near.begin > line.begin && pattern.plain[near.begin - 1] >= place;
       step *= 2) {
    near = {larger(near.begin - step, line.begin), near.begin - 1};
  }
  for (int64_t step = 8; near.end < line.end && pattern.plain[near.end] < place; step *= 2) {
    near = {near.end + 1, smaller(near.end + step, line.end)};
  }
  return first_at_least(pattern.plain, near.begin, near.end, place);
}

SpmmPlan plan_spmm(const SpmmTask& task);
void spmm(Stream, const SpmmTask& task, const SpmmPlan& plan);
void sddmm(Stream, const SddmmTask& task);
void reduce_rows(Stream, const RowTask& task);
bool needs_no_transpose(const SpmmTask& task);
void multiply_transposed(Stream, const SpmmTask& task);
void multiply_vector_transposed(const SpmmTask& task);
// How many rows of its result, of so many bytes each, multiply_transposed adds to at a time.
int64_t scattered_run(const Compressed& pattern, int64_t row_bytes);

// The kernels between which plan_spmm chooses.
void multiply_by_lines(const SpmmTask& task);
void multiply_in_strips(const SpmmTask& task);
void multiply_by_block_dots(const SpmmTask& task);
bool multiply_by_bitmap(const SpmmTask& task);  // False if the strided operand is not finite.
// False if the task is not for this kernel.
bool sample_by_panels(const SddmmTask& task);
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
void merge_sorted(Stream, const SortedKeys&, const Compressed& out, const MoveTask&);
void transpose(Stream, const TransposeTask& task);
void assemble(Stream, const AssemblyTask& task);
void count_blocks(Stream, const BlockingTask& task, int64_t* counts);
void fill_blocks(Stream, const BlockingTask& task);

void copy_selected(Stream, const LineSelection& task, const char* in, char* out,
                   int64_t entry_bytes);
void select_places(Stream, const PlaceSelection& task);
void find_top(Stream, const TopTask& task);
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
