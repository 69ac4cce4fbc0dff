// Single-threaded hot loops, compiled once per instruction set and chosen at run time.
#pragma once

#include <array>
#include <tuple>

#include "core/array_kernels.h"

namespace sparse_ext::cpu::simd {

constexpr int kWideVectors = 8;        // In a row of sums, or of x, that stays in registers.
constexpr int64_t kMostLines = 128;    // Of a PanelSample, or a LineProduct but by a vector.
constexpr int64_t kVectorsAtOnce = 4;  // For BlockDots.
constexpr int64_t kListedWords = 1024;
constexpr int64_t kListSlack = 32;
constexpr int64_t kRunColumns = 192;  // The most that a strip takes at a time.
constexpr int kRunWords = kRunColumns / 64;
constexpr int64_t kMostStripLines = 192;

template <class T>
struct Tile {
  T* data;
  int64_t row_stride;
  int64_t column_stride;

  Tile transposed() const { return {data, column_stride, row_stride}; }
};

// The rows of a result that may be written past the caches.
enum class Streamed { None, EmptyLines, All };

// out = (lines [begin, end) of a BSR matrix) @ dense, over `columns` contiguous columns.
template <class T>
struct LineProduct {
  IndexArray offsets;
  IndexArray plain;
  const uint16_t* short_plain;  // Stands in for `plain`, unless null.
  IndexArray order{};           // Only for blocks.
  int64_t nse;
  int64_t width;
  int64_t run;  // As from run_length.
  int64_t begin;
  int64_t end;
  int64_t longest_line;  // A line with more entries gives zeros, and is left to the caller.
  int64_t block_rows;
  int64_t block_columns;
  Tile<const T> block{};  // Of `first_entry`.
  int64_t first_entry = 0;
  const T* dense;
  int64_t dense_stride;
  int64_t columns;
  T* out;  // The first row of line `begin`.
  int64_t out_stride;
  Streamed streamed = Streamed::None;
  bool passes_through = false;   // As from should_pass_through, for the entries.
  bool prefetches_runs = false;  // Whether the next run of `dense` is beyond the L2 cache.

  // Its kernel checks the indices' bounds as it goes.
  bool is_by_a_vector() const {
    return block_rows * block_columns * columns == 1 && dense_stride == 1;
  }
};

// In these two, `count` vectors take turns, a register of each. `out` has a row for each.
template <class Stored, class T = Accumulator<Stored>>
struct BitmapProduct {
  const uint64_t* bitmap;
  int64_t words;  // Of a row.
  int64_t rows;
  const Stored* const* values;  // Of each row. They can be read for a register past its last.
  const T* vectors;
  int64_t count;
  T* out;  // With room for a multiple of four rows.
  int64_t out_stride;
};

// How a product in strips is cut.
struct StripShape {
  int64_t lines;  // Half of them are still whole groups and whole vectors.
  int64_t panels;
  int64_t run_columns;  // A multiple of 64.
  double preparing;     // A cell of a bitmap, over the cost of staging a dense element.
};

using RunBits = std::array<uint64_t, kRunWords>;

// The columns of a run that one line stores, and their values end to end.
struct MarkedLine {
  RunBits bits;
  const float* values;
};

// The columns of a run that a group of rows stores. Those of kind k are from ends[k - 1] to
// ends[k].
struct RowGroup {
  uint8_t ends[16];
  uint8_t columns[kRunColumns + 8];
};

// Some lines of entries that are one row high, in a run of columns.
// The pattern is read from the bitmap, else from the short indices, else from the plain ones.
template <class Stored>
struct RunSource {
  Compressed pattern;
  const uint16_t* short_plain;
  const uint64_t* bitmap;
  IndexArray order;
  int64_t block_columns;  // Divides the run's length.
  const Stored* values;
  Range lines;
  Range columns;     // May reach past the matrix.
  int64_t* cursors;  // Each line's first entry of this run. They move on to the next run.
  // These get the prepared run, as the instruction set's multiply_run reads it.
  float* tile;  // (lines, columns)
  RowGroup* groups;
  MarkedLine* marked;
};

// sums = (a prepared run) @ panel, or `sums` plus that. Rows of both have `vectors` vectors, and
// `sums` has room for whole groups.
struct RunProduct {
  const RowGroup* groups;
  const MarkedLine* marked;
  const float* tile;
  int64_t rows;
  int64_t columns;
  double density;  // Of the whole pattern.
  const float* panel;
  int64_t vectors;
  float* sums;
  bool adds;
  // Memory to ask for on the way: one stretch, and some bytes from a place for each row.
  const void* upcoming_panel;
  int64_t upcoming_panel_bytes;
  const void* const* upcoming_values;
  Range upcoming_bytes;
};

// Each entry within `places` adds its line's row of `dense`, times its value, to its place's row of
// `sums`. Rows of both have up to kWideVectors vectors.
template <class Stored, class T = Accumulator<Stored>>
struct RowScatter {
  IndexArray plain;
  const Stored* values;
  Range* entries;  // What is left of each line. Their starts move past the places.
  int64_t lines;
  Range places;
  const T* dense;
  int64_t vectors;
  T* sums;  // Of the first place.
};

// One line of row-major blocks. If they are narrower than a register, a vector fills one with
// copies of what they need.
template <class Stored, class T = Accumulator<Stored>>
struct BlockDots {
  IndexArray plain;
  Range entries;
  const Stored* values;  // Of entry 0.
  int64_t block_rows;
  int64_t block_columns;
  const T* vectors;
  int64_t count;
  T* out;
  int64_t out_stride;
};

// Adds to each entry's sum the product of a row of x and one of y. Rows have 2, 4 or 8 vectors.
struct PanelSample {
  IndexArray offsets;
  IndexArray plain;
  Range lines;
  int64_t width;
  int64_t run;
  int64_t depth;
  const float* x;
  const float* y;
  float* sums;  // Of the first line's first entry.
};

// The blocks of x @ y for entries [begin, end), which lie in the lines from `line` on.
template <class T>
struct LineSample {
  IndexArray offsets;
  IndexArray plain;
  int64_t line;
  int64_t begin;
  int64_t end;
  int64_t block_rows;
  int64_t block_columns;
  int64_t depth;
  const T* x;  // The first row of `line`.
  int64_t x_stride;
  // sample_dots: y's columns as rows, y_stride apart.
  // sample_blocks: for each column of blocks, slabs of (depth, lanes), y_stride apart.
  const T* y;
  int64_t y_stride;
  T* out;  // The block of entry `begin`.
};

// One line of a RowTask. `out` may be `a`.
template <class T>
struct LineRows {
  RowOperation operation;
  int64_t size;
  int64_t outer;
  int64_t reduced;
  int64_t inner;
  const T* a;
  const T* b;
  T* out;
  T* scratch;  // outer * reduced * inner
};

// out = a @ b, or `out` plus that. An element's terms are added in order.
template <class T>
struct DenseProduct {
  Tile<const T> a;
  const T* b;
  int64_t b_stride;
  T* out;
  int64_t out_stride;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  bool adds;
};

// The dot product of each row of `keys` with each of `queries`. `out` has a row for each query.
template <class T>
struct RowDots {
  Tile<const T> keys;
  int64_t key_count;
  const T* queries;
  int64_t query_count;
  int64_t depth;
  T* out;
  Tile<const T> upcoming;  // Rows, one for each key, to ask for on the way.
  int64_t upcoming_width;
};

// A row for each key, of whole vectors of queries. Or else a row for each query.
template <class T>
struct ScoreTile {
  T* scores;
  int64_t keys;
  int64_t queries;
  bool is_by_queries;
};

// out -= a @ b, or out = -(a @ b). Columns of `out` and `a` are contiguous.
template <class T>
struct FrontProduct {
  T* out;
  int64_t out_stride;
  const T* a;
  int64_t a_stride;
  Tile<const T> b;
  bool conjugates_b;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  bool overwrites;
  bool is_lower;  // Whether anything may be left above the diagonal.
};

constexpr int kNarrowTriangle = 4;

// The pieces of a sparse factorization that are too small for BLAS. Matrices are column-major.
template <class T>
struct FrontLoops {
  void (*subtract_product)(const FrontProduct<T>&);
  // x = x @ U^-1 for up to kNarrowTriangle columns. U is row-major with that stride, and has the
  // reciprocals on its diagonal.
  void (*divide_columns)(T* x, int64_t stride, int64_t rows, int64_t columns, const T* upper);
  // y -= a @ x, and y -= a^T @ x.
  void (*subtract_columns)(const T* a, int64_t stride, int64_t rows, int64_t columns, const T* x,
                           T* y);
  void (*subtract_dots)(const T* a, int64_t stride, int64_t rows, int64_t columns, const T* x,
                        T* y);
};

template <class Stored>
struct Arithmetic {
  using T = Accumulator<Stored>;

  int64_t lanes;
  // Copies that convert, and that transpose in registers where the two strides differ.
  void (*widen)(Tile<const Stored> from, Tile<T> to, int64_t rows, int64_t columns);
  void (*narrow)(Tile<const T> from, Tile<Stored> to, int64_t rows, int64_t columns);
  void (*multiply_lines)(const LineProduct<T>&);
  void (*sample_dots)(const LineSample<T>&);
  void (*sample_blocks)(const LineSample<T>&);
  void (*scale_or_fill)(T* values, int64_t count, T scale, const bool* keep, T fill);
  // By a factor and by each row's number, where those are not null.
  void (*scale_and_shift)(Tile<T> sums, int64_t rows, int64_t columns, const T* scale,
                          const Stored* shifts);

  // For real floating-point types only.
  void (*reduce_line)(const LineRows<T>&) = nullptr;
  void (*multiply_block_dots)(const BlockDots<Stored>&) = nullptr;
  // Adds each line's values, times its factor, to the sums that its indices name.
  void (*scatter_lines)(const Compressed&, Range lines, const Stored* values, const Stored* factors,
                        int64_t factor_stride, T* sums) = nullptr;
  void (*scatter_rows)(const RowScatter<Stored>&) = nullptr;
  // For float and double. The first checks the indices' bounds.
  void (*take_extremes)(const ExtremeTask&, Range lines, bool smallest, T* ties) = nullptr;
  void (*multiply_dense)(const DenseProduct<T>&) = nullptr;
  void (*multiply_rows)(const RowDots<T>&) = nullptr;
  // Writes -infinity over the scores of up to 32 keys, where a query's word lacks the key's bit.
  void (*hide_scores)(Tile<T> scores, int64_t keys, int64_t queries,
                      const uint32_t* visible) = nullptr;
  // Makes each score s cap * tanh(s / cap). Unless `slopes` is null, it gets the derivatives.
  void (*cap_scores)(T* scores, int64_t count, T cap, T* slopes) = nullptr;
  // Makes the scores weights, and brings a running softmax up to date, with its `width` results for
  // each query. Those lie as the scores do.
  void (*advance_softmax)(const ScoreTile<T>&, T* largest, T* sums, T* results,
                          int64_t width) = nullptr;
  // Makes the scores probabilities, and `grads`, which is their gradient, that of the scores.
  void (*differentiate_softmax)(const ScoreTile<T>&, const T* log_sums, const T* deltas,
                                T* grads) = nullptr;
  // For those that are summed in float. The first two need vectors of more than four lanes.
  bool (*are_finite)(const T* values, int64_t count) = nullptr;
  void (*multiply_bitmap)(const BitmapProduct<Stored>&) = nullptr;
  void (*prepare_run)(const RunSource<Stored>&) = nullptr;
  void (*sample_panel)(const PanelSample&) = nullptr;
};

struct Routines {
  const char* name;
  // The checks of check_compressed on lines [begin, end), but for the first and last offset.
  bool (*lines_are_valid)(const Compressed&, int64_t begin, int64_t end, bool sorted);
  // The least and the greatest of some indices, of which there is at least one.
  Range (*extremes)(IndexArray indices, Range entries);
  // Sets bit i of `bits` where element i, of 1, 2, 4 or 8 bytes, has any bit of `mask`.
  void (*mark_nonzero)(const char* data, int64_t count, int64_t bytes, uint64_t mask,
                       uint64_t* bits);
  // The set bits in each row, and in each column, of a matrix with `words` words a row.
  void (*count_bits)(const uint64_t* bits, int64_t rows, int64_t words, int64_t* counts);
  void (*count_bit_columns)(const uint64_t* bits, int64_t rows, int64_t words, int64_t columns,
                            int64_t* counts);
  // Writes the numbers of the set bits of at most kListedWords words, and up to kListSlack numbers
  // more. Returns how many bits are set.
  int64_t (*list_bits)(const uint64_t* bits, int64_t words, uint16_t* numbers);
  uint16_t (*greatest_short)(const uint16_t* numbers, int64_t count);
  // Unless `from` is null, copies a block's runs end to end, and prefetches those of `upcoming`.
  void (*copy_runs)(const char* from, const IndexMap& runs, int64_t run_bytes, char* to,
                    const char* upcoming);
  int64_t bitmap_vectors;  // The most that multiply_bitmap takes.
  StripShape (*strip_shape)(int64_t vectors, int64_t l1_bytes);
  void (*multiply_run)(const RunProduct&);
  std::tuple<Arithmetic<float>, Arithmetic<double>, Arithmetic<c10::Half>,
             Arithmetic<c10::BFloat16>, Arithmetic<Complex<float>>, Arithmetic<Complex<double>>,
             Arithmetic<uint8_t>, Arithmetic<uint16_t>, Arithmetic<uint32_t>, Arithmetic<uint64_t>>
      arithmetic;
  std::tuple<FrontLoops<float>, FrontLoops<double>, FrontLoops<Complex<float>>,
             FrontLoops<Complex<double>>>
      fronts;
};

// Each overwrites the routines that it has. The portable set has those for every dtype.
void install_portable(Routines& routines);
void install_avx2(Routines& routines);
void install_avx512(Routines& routines);

// The best that this CPU runs and ATEN_CPU_CAPABILITY allows.
const Routines& routines();

template <class Stored>
const Arithmetic<Stored>& arithmetic() {
  return std::get<Arithmetic<Stored>>(routines().arithmetic);
}

template <class T>
const FrontLoops<T>& front_loops() {
  static const FrontLoops<T>& loops = std::get<FrontLoops<T>>(routines().fronts);
  return loops;
}

}  // namespace sparse_ext::cpu::simd
