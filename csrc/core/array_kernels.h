// The kernels behind arithmetic, reductions, indexing, joining and sparse x sparse products. The
// rules at the top of core/kernels.h hold for these too.
//
// "Starts" are int64 offsets, one for each line and one more. A kernel that counts writes a line's
// count to the start after its own, and a scan follows.
#pragma once

#include "core/tasks.h"

namespace sparse_ext {

enum class Negatives { Refused, CountFromTheEnd, BecomeTheSize };

struct FilterTask {
  const bool* keep = nullptr;
  int64_t count = 0;
  int64_t* kept_before = nullptr;  // For each chunk of KeyKernels' size, and one more.
};

// Line i of `out` is line lines[i] of `in`, or empty if that is negative.
struct LineSelection {
  Compressed in;
  const int64_t* lines = nullptr;
  Compressed out;
};

// Place i of each of the result's lines is places[i] of the same line of `in`. If `places` is null,
// it is first + i. Both widths are below 2^32.
struct PlaceSelection {
  Compressed in;
  const int64_t* places = nullptr;
  int64_t first = 0;
  int64_t count = 0;             // Not 0.
  const char* values = nullptr;  // If null, the result's values are its entries' int64 sources.
  int value_bytes = 0;           // A word size.
  int64_t* starts = nullptr;     // Gets the counts, which `allocate` then scans.
  std::function<AssemblyTask::Arrays()> allocate;
};

// The union or the intersection of two patterns of one size.
struct CombineTask {
  Compressed a;
  Compressed b;
  bool intersects = false;
  Compressed out;
  int64_t* shared_before = nullptr;  // For each entry of `a` and one more, where a device needs it.
  // Each entry's place in the operands, or -1. Null if there are values.
  int64_t* from_a = nullptr;
  int64_t* from_b = nullptr;
  // For the sum of single floats or doubles, with indices of one width. Only on the CPU.
  Element element = Element::Opaque;
  const void* a_values = nullptr;
  const void* b_values = nullptr;
  void* sums = nullptr;
};

struct EntryKernels {
  // Checks the indices against the size.
  void (*copy_indices)(Stream, IndexArray in, int64_t count, int64_t size, Negatives, int64_t* out);
  // The entry at each of the positions line * width + plain, or -1. Checks the offsets.
  void (*find)(Stream, const Compressed&, const int64_t* positions, int64_t count,
               int64_t* entries);
  // Copies a pattern to `corner` of a larger one. `entry` is the first that it gets there.
  void (*append)(Stream, const Compressed& part, Division corner, int64_t entry,
                 const Compressed& out);

  void (*count_kept)(Stream, const FilterTask&);
  // Checks the offsets' bounds.
  void (*starts_of_kept)(Stream, const FilterTask&, const Compressed& in, int64_t* starts);
  // Checks that there are `nse` of them.
  void (*list_kept)(Stream, const FilterTask&, int64_t nse, int64_t* source);

  // Checks the lines and their offsets.
  void (*count_selected)(Stream, const LineSelection&, int64_t* starts);
  void (*list_selected)(Stream, const LineSelection&, int64_t* source);

  // Null on the CPU, whose next two walk along the lines and check their offsets.
  void (*mark_shared)(Stream, const CombineTask&) = nullptr;
  void (*count_combined)(Stream, const CombineTask&, int64_t* starts) = nullptr;
  void (*combine)(Stream, const CombineTask&) = nullptr;
};

// Sums of rows of real floating-point numbers, in more than their precision.
struct GroupSums {
  Element element = Element::Float;
  const void* values = nullptr;
  int64_t count = 0;
  int64_t row_size = 0;
  void* out = nullptr;
  int64_t groups = 0;
};

// The k largest or smallest values of each line, of float, double or int64. Of equal ones the first
// count. NaN is the largest, and for `best` also the smallest.
struct TopTask {
  Element element = Element::Float;
  const void* values = nullptr;
  Compressed lines;  // Only its offsets.
  int64_t k = 1;
  bool largest = true;
  bool* keep = nullptr;     // Zeroed. Either this gets a flag for each,
  int64_t* best = nullptr;  // or this each line's one entry, or -1.
};

// out = x @ y, or x @ y^T, at the entries of `out`. Each pattern is one matrix of row-major blocks:
// (rows, depth) in x, (depth, columns) in y, whichever way its pattern runs.
struct SparseProductTask {
  Compressed x;
  Compressed y;
  Compressed out;
  bool transposes = false;
  Element element = Element::Float;  // One that with_wide_number takes.
  int64_t rows = 1;
  int64_t depth = 1;
  int64_t columns = 1;
  const void* x_values = nullptr;
  const void* y_values = nullptr;
  void* out_values = nullptr;  // Zeroed.
};

constexpr int kWinnersPerWord = 32;

// The arrays of a product whose rows take the largest or the smallest term. All are contiguous.
struct ExtremeTask {
  Element element = Element::Float;  // Float, Double or, for `extremes` alone, Int64.
  Compressed pattern;
  IndexArray order;  // Entry e has value and winners number order[e]; null for e.
  int64_t columns = 0;
  int64_t words = 0;            // Of an entry's winners.
  void* values = nullptr;       // (nse)
  void* dense = nullptr;        // (width, columns)
  void* rows = nullptr;         // (lines, columns)
  uint32_t* winners = nullptr;  // A bit for each term that equals its row's result, or is NaN.
};

// All check the bounds of their indices, but for the first two.
struct SparseProductKernels {
  // The pattern of x @ y. The CPU refuses one of far more than `most` entries before it has
  // counted.
  void (*count)(Stream, const SparseProductTask&, int64_t most, int64_t* starts);
  void (*write_pattern)(Stream, const SparseProductTask&);
  void (*multiply)(Stream, const SparseProductTask&);

  // Writes `rows` and, unless they are null, `winners` and their number for each result, at
  // least 1.
  void (*extremes)(Stream, const ExtremeTask&, bool smallest, void* ties);
  // Each writes one of the three arrays: the sums of the products of the other two at the winners.
  void (*winners_to_values)(Stream, const ExtremeTask&);
  void (*winners_to_rows)(Stream, const ExtremeTask&);
  // Null where the one before it has to run on the transpose.
  void (*winners_to_dense)(Stream, const ExtremeTask&);
};

}  // namespace sparse_ext
