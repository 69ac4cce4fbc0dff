// Single-threaded hot loops, compiled once per instruction set and chosen at run time.
#pragma once

#include <tuple>

#include "core/tasks.h"

namespace sparse_ext::cpu::simd {

template <class T>
struct Tile {
  T* data;
  int64_t row_stride;
  int64_t column_stride;
};

// out = (lines [begin, end) of a BSR matrix) @ dense, over `columns` contiguous columns.
template <class T>
struct LineProduct {
  IndexArray offsets;
  IndexArray plain;
  const int64_t* order;
  int64_t nse;
  int64_t begin;
  int64_t end;
  int64_t longest_line;  // A line with more entries gives zeros, and is left to the caller.
  int64_t block_rows;
  int64_t block_columns;
  int64_t entry_stride;
  Tile<const T> block;  // Of entry 0.
  const T* dense;
  int64_t dense_stride;
  int64_t columns;
  T* out;  // The first row of line `begin`.
  int64_t out_stride;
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
  void (*reduce_line)(const LineRows<T>&);  // Real floating-point types only.
};

struct Routines {
  const char* name;
  // The checks of check_compressed on lines [begin, end), but for the first and last offset.
  bool (*lines_are_valid)(const Compressed&, int64_t begin, int64_t end, bool sorted);
  // Sets bit i of `bits` where element i, of 1, 2, 4 or 8 bytes, has any bit of `mask`.
  void (*mark_nonzero)(const char* data, int64_t count, int64_t bytes, uint64_t mask,
                       uint64_t* bits);
  // The set bits in each row, and in each column, of a matrix with `words` words a row.
  void (*count_bits)(const uint64_t* bits, int64_t rows, int64_t words, int64_t* counts);
  void (*count_bit_columns)(const uint64_t* bits, int64_t rows, int64_t words, int64_t columns,
                            int64_t* counts);
  // Unless `from` is null, copies a block's runs end to end, and prefetches those of `upcoming`.
  void (*copy_runs)(const char* from, const IndexMap& runs, int64_t run_bytes, char* to,
                    const char* upcoming);
  std::tuple<Arithmetic<float>, Arithmetic<double>, Arithmetic<c10::Half>,
             Arithmetic<c10::BFloat16>, Arithmetic<Complex<float>>, Arithmetic<Complex<double>>,
             Arithmetic<uint8_t>, Arithmetic<uint16_t>, Arithmetic<uint32_t>, Arithmetic<uint64_t>>
      arithmetic;
};

// Each overwrites the routines that it has. The portable set has them all.
void install_portable(Routines& routines);
void install_avx2(Routines& routines);
void install_avx512(Routines& routines);

// The best that this CPU runs and ATEN_CPU_CAPABILITY allows.
const Routines& routines();

template <class Stored>
const Arithmetic<Stored>& arithmetic() {
  return std::get<Arithmetic<Stored>>(routines().arithmetic);
}

}  // namespace sparse_ext::cpu::simd
