// The seam between operators and devices: every kernel, over pointers and a stream.
//
// Operators check shapes and allocate. A kernel that takes a Placement or a Check stays within its
// arrays whatever the indices hold. Others trust theirs unless their comment speaks of checks, so
// operators run check_compressed first. Empty input launches nothing.
#pragma once

#include "core/array_kernels.h"
#include "core/attention.h"
#include "core/tasks.h"

namespace sparse_ext {

struct PatternKernels {
  // Checks that offsets rise from 0 to nse and, if given, that each line's plain indices are
  // within the width and, with `sorted`, rise strictly.
  void (*check_compressed)(Stream, const Compressed&, bool sorted);
  // Checks that coordinates are in range and, with `sorted`, strictly in row-major order.
  void (*check_coordinates)(Stream, const Coordinates&, bool sorted);
  // Checks that the task's `out`, with `order`, is the transpose of its `in`. Null on a GPU, where
  // a failed check is fatal.
  void (*check_transpose)(Stream, const TransposeTask&, IndexArray order);
  // Writes the task's sums, or with `compares` checks that they still hold.
  void (*checksum)(Stream, const ChecksumTask&);
  // Between torch's (matrices, lines + 1) offsets and the stacked ones of `stacked`, whose
  // matrices have equal NSEs. Both check that each matrix has its share.
  void (*stack_offsets)(Stream, IndexArray batched, const Compressed& stacked);
  void (*split_offsets)(Stream, const Compressed& stacked, IndexArray batched);
  // Writes {total, largest per matrix} to zeroed `sizes`, from `per_matrix` starts a matrix.
  void (*measure)(Stream, IndexArray starts, int64_t matrices, int64_t per_matrix, int64_t* sizes);
  // Writes out.offsets from `segments` starts a line. With `padded`, each matrix gets an equal
  // share of out.nse, which is checked to be enough.
  void (*write_offsets)(Stream, IndexArray starts, int64_t segments, bool padded,
                        const Compressed& out);
  // Writes the padded out.plain, and each entry's new place.
  void (*pad_plain)(Stream, const Compressed& in, const Compressed& out, int64_t* target);
  // Checks that `count` ends never fall and lie within `total`, and writes ExpertTokens::bounds.
  void (*write_expert_bounds)(Stream, IndexArray ends, int64_t count, int64_t total,
                              int64_t* bounds);
};

// Between plain indices and their two smaller forms. Each checks the bounds of what it reads.
struct PackingKernels {
  void (*shorten_plain)(Stream, const Compressed&, uint16_t* plain);  // For a width that fits.
  void (*widen_plain)(Stream, const uint16_t* plain, const Compressed& out);
  void (*write_bitmap)(Stream, const Compressed&, uint64_t* bitmap);  // For a sorted pattern.
  // Also checks that each line has as many bits as entries.
  void (*read_bitmap)(Stream, const uint64_t* bitmap, const Compressed& out);
};

struct KeyKernels {
  int64_t chunk;  // Keys per chunk of SortedKeys.
  void (*write_keys)(Stream, const Placement&, const KeyMap&, int64_t* keys);
  void (*reshape_to_coo)(Stream, const Placement&, const Divisor& unit, const PatternOutput&);
  // Stays within its arrays whatever the indices hold.
  void (*reshape_lines)(Stream, const Compressed& in, const Compressed& out);
  // Writes each chunk's number of entries, to be scanned, and entry_before.
  void (*count_entries)(Stream, const SortedKeys&);
  // Unless they are null, it also writes `sizes` as measure does, with a search for each matrix.
  void (*offsets_from_keys)(Stream, const SortedKeys&, const Compressed& out, int64_t* sizes);
  // Writes the indices. When merging, it replaces each key by its unit's place in the values;
  // otherwise it checks that a compressed result's keys rise strictly.
  void (*indices_from_keys)(Stream, const SortedKeys&, const PatternOutput&);
  // That for a compressed result, and a merge of units that do not repeat, in one launch. The
  // places go to entry_before. Null where a launch costs nothing.
  void (*place_units)(Stream, const SortedKeys&, const Compressed& out, const MoveTask&) = nullptr;
};

struct ValueKernels {
  void (*zero)(Stream, void* data, int64_t bytes);
  // Between contiguous words and the byte positions of a Placement.
  void (*gather)(Stream, const Placement&, int word_bytes, const char* dense, char* values);
  void (*scatter)(Stream, const Placement&, int word_bytes, const char* values, char* dense);
  void (*scatter_rows)(Stream, const KeyedRows&, int word_bytes, const char* values, char* dense);
  // out[target[i]] += in[source[i]] into zeros, in the order of i and in more than the values'
  // precision. Checks both maps.
  void (*merge)(Stream, const MoveTask&);
  // Its adjoint, out[source[i]] = in[target[i]], with zeros elsewhere. Checks both maps, and that
  // no source repeats, with `owner`: zeroed scratch, one per source.
  void (*spread)(Stream, const MoveTask&, int64_t* owner);
};

struct ConversionKernels {
  MarkLayout (*layout)(const BlockGrid&);
  // Sets a bit for each block with a nonzero, and writes each segment's count over a zero.
  void (*mark)(Stream, const BlockGrid&, uint64_t* bits, int64_t* counts);
  // Writes the offsets as write_offsets does, and the entries, of which there are some.
  void (*fill)(Stream, const BlockGrid&, const FillTask&);
};

// What a copy of an operand should have contiguous, if the kernels want one.
enum class Contiguous { AsItIs, Rows, Columns };

struct ComputeKernels {
  // For products of these blocks with a strided operand of `columns` columns.
  Contiguous (*wanted_order)(Element, int64_t block_rows, int64_t block_columns, const Matrices&,
                             int64_t columns);
  SpmmPlan (*plan_spmm)(const SpmmTask&);  // A pure function of the task's sizes and forms.
  void (*spmm)(Stream, const SpmmTask&, const SpmmPlan&);
  void (*sddmm)(Stream, const SddmmTask&);
  void (*reduce_rows)(Stream, const RowTask&);
  // A group has the rows of a line, or those that `lines.plain` names there. Checks both arrays.
  void (*sum_lines)(Stream, const GroupSums&, const Compressed& lines);

  // A second kernel for products, null on the CPU. It reads a bitmap in place of the plain indices,
  // and checks it. The task has no `order`, and the strided operand's columns and the values start
  // on 16-byte vectors and have no gaps. The choice rests on sizes, and on a packed bitmap.
  bool (*prefers_bitmap)(const SpmmTask&) = nullptr;
  void (*spmm_by_bitmap)(Stream, const SpmmTask&) = nullptr;
  // Whether sddmm computes whole tiles of a pattern of single elements, and so wants its operands
  // as it does for blocks of 16x16. Null on the CPU.
  bool (*samples_whole_tiles)(const SddmmTask&) = nullptr;
};

// Faster ways for special cases. Each may be null, and operators then use ATen's scan and sort, or
// their general route.
struct OptionalKernels {
  void (*inclusive_scan)(Stream, int64_t* data, int64_t count);
  // A stable sort in place of keys in [0, bound). `order` gets each key's former place.
  void (*sort)(Stream, int64_t* keys, int64_t* order, int64_t count, int64_t bound);
  // The same, but values of 1, 2 or 4 bytes travel with their keys, which saves fetching them.
  void (*sort_values)(Stream, int64_t* keys, const char* values, char* sorted, int value_bytes,
                      int64_t count, int64_t bound);
  // indices_from_keys and merge in one pass, for a compressed result whose entries are single
  // words. It leaves the keys as they are, and they stand for the task's targets.
  void (*merge_sorted)(Stream, const SortedKeys&, const Compressed& out, const MoveTask&);
  void (*transpose)(Stream, const TransposeTask&);
  // CSR to BSR. A device has both of these or neither.
  void (*count_blocks)(Stream, const BlockingTask&, int64_t* counts);
  void (*fill_blocks)(Stream, const BlockingTask&);
  // Does nothing, and so allocates nothing, unless the triplets are nearly sorted. Checks them.
  void (*assemble)(Stream, const AssemblyTask&);
  // An SpmmTask of single, real elements with the transpose of its pattern, and whether its sizes
  // make that the faster way. With several columns the pattern must have been validated.
  bool (*needs_no_transpose)(const SpmmTask&);
  void (*multiply_transposed)(Stream, const SpmmTask&);
  // For a validated pattern with entries. Checks the places.
  void (*select_places)(Stream, const PlaceSelection&);
  void (*find_top)(Stream, const TopTask&);
  // Copies the entries' bytes.
  void (*copy_selected)(Stream, const LineSelection&, const char* in, char* out,
                        int64_t entry_bytes);
  // Row i goes to group index[i], or to none if that is negative. Checks the index.
  void (*add_at)(Stream, const GroupSums&, IndexArray index);
};

struct SolverKernels;  // In core/solver_kernels.h.

struct Kernels {
  PatternKernels patterns;
  PackingKernels packing;
  KeyKernels keys;
  ValueKernels values;
  ConversionKernels conversion;
  ComputeKernels compute;
  EntryKernels entries;
  SparseProductKernels sparse_products;
  AttentionKernels attention;
  const SolverKernels* solvers;
  OptionalKernels optional;
};

}  // namespace sparse_ext
