// Register tiles for sparse @ dense. Every output element adds its terms in the order of the
// entries, whatever tile it falls in.
#pragma once

#include "cpu/simd/vector.h"

namespace sparse_ext::cpu::simd {
namespace {

// A tile of sums that fills the registers, less those for one step's operands.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;
constexpr int kBlocksAhead = 24;
constexpr int kOutputRowsAhead = 2;

template <class T, int kRows, int kVectors>
struct Sums {
  Vec<T> at[kRows][kVectors];

  SPARSE_HD Sums() {
    SPARSE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      SPARSE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        at[row][v] = Vec<T>{};
      }
    }
  }

  // Adds the outer product of a strided column and a row of vectors.
  SPARSE_HD void add(const T* column, int64_t stride, const Vec<T> (&vectors)[kVectors]) {
    SPARSE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Vec<T> factor = splat(column[row * stride]);
      SPARSE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        at[row][v] = multiply_add(factor, vectors[v], at[row][v]);
      }
    }
  }

  template <class Lanes>
  SPARSE_HD void add(const T* column, int64_t stride, const T* row, Lanes lanes) {
    Vec<T> vectors[kVectors];
    SPARSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      vectors[v] = lanes.load(row + v * kLanes<T>);
    }
    add(column, stride, vectors);
  }

  template <class Lanes>
  SPARSE_HD void store(T* out, int64_t stride, Lanes lanes) const {
    SPARSE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      SPARSE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        lanes.store(out + row * stride + v * kLanes<T>, at[row][v]);
      }
    }
  }
};

// Calls tile<n>(first row) over [0, rows), in nearly equal strips of at most kTileRows.
template <class Tiles>
SPARSE_HD void for_each_strip(int64_t rows, const Tiles& tiles) {
  int64_t row = 0;
  for (int64_t left = ceil_div(rows, kTileRows); left > 0; --left) {
    const int64_t height = ceil_div(rows - row, left);
    switch (height) {
      case 1:
        tiles.template strip<1>(row);
        break;
      case 2:
        tiles.template strip<2>(row);
        break;
      case 3:
        tiles.template strip<3>(row);
        break;
      case 4:
        tiles.template strip<4>(row);
        break;
      case 5:
        tiles.template strip<5>(row);
        break;
      default:
        tiles.template strip<kTileRows>(row);
    }
    row += height;
  }
}

template <class T>
SPARSE_HD int64_t end_of_line(const LineProduct<T>& p, int64_t line, int64_t begin) {
  const int64_t end = p.offsets[line + 1];
  return end - begin > p.longest_line ? begin : end;
}

template <class T, int kVectors, class Lanes>
struct BlockTiles {
  const LineProduct<T>& p;
  int64_t line;
  int64_t column;
  Lanes lanes;

  template <int kRows>
  __attribute__((noinline)) void strip(int64_t row) const {
    Sums<T, kRows, kVectors> sums;
    const int64_t begin = p.offsets[line];
    const int64_t end = end_of_line(p, line, begin);
    const T* first_block = p.block.data;
    const int64_t row_stride = p.block.row_stride;
    const int64_t column_stride = p.block.column_stride;
    const int64_t dense_stride = p.dense_stride;
    const int64_t depth = p.block_columns;
    const int64_t height = p.block_rows;
    T* out = p.out + ((line - p.begin) * p.block_rows + row) * p.out_stride + column;
    SPARSE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      for (int byte = 0; byte < kVectors * kVectorBytes; byte += 64) {
        prefetch(out + i * p.out_stride, byte);
      }
    }
    const auto block_of = [&](int64_t entry) {
      return first_block + (p.order != nullptr ? p.order[entry] : entry) * p.entry_stride;
    };
    for (int64_t entry = begin; entry < end; ++entry) {
      const T* a = block_of(entry) + row * row_stride;
      const T* b = p.dense + p.plain[entry] * depth * dense_stride + column;
      // Between them, a line's strips ask for all of a block that is some way ahead.
      const T* upcoming = block_of(smaller(entry + kBlocksAhead, p.nse - 1)) + row;
      for (int64_t k = 0; k < depth; ++k) {
        prefetch<kToL2>(upcoming, k * height * sizeof(T));
        sums.add(a + k * column_stride, row_stride, b + k * dense_stride, lanes);
      }
    }
    sums.store(out, p.out_stride, lanes);
  }
};

template <class T, int kVectors, class Lanes>
__attribute__((noinline)) void multiply_elements(const LineProduct<T>& product, int64_t column,
                                                 Lanes lanes) {
  const LineProduct<T> p = product;
  for (int64_t line = p.begin; line < p.end; ++line) {
    T* out = p.out + (line - p.begin) * p.out_stride + column;
    SPARSE_UNROLL
    for (int byte = 0; byte < kVectors * kVectorBytes; byte += 64) {
      prefetch(out, kOutputRowsAhead * p.out_stride * sizeof(T) + byte);
    }
    Sums<T, 1, kVectors> sums;
    const int64_t begin = p.offsets[line];
    const int64_t end = end_of_line(p, line, begin);
    for (int64_t entry = begin; entry < end; ++entry) {
      const int64_t source = p.order != nullptr ? p.order[entry] : entry;
      sums.add(p.block.data + source, 0, p.dense + p.plain[entry] * p.dense_stride + column, lanes);
    }
    sums.store(out, 0, lanes);
  }
}

// 16 bytes of from[index[i]]. Gather instructions are no faster, and on some CPUs slow.
template <class T, class Index>
SPARSE_HD auto gather_short(const T* from, const Index* index) {
  typename VectorOf<T, 16 / sizeof(T)>::type vector;
  SPARSE_UNROLL
  for (size_t lane = 0; lane < 16 / sizeof(T); ++lane) {
    vector[lane] = from[index[lane]];
  }
  return vector;
}

template <class T, class Index, bool kOrdered>
SPARSE_HD void make_terms(const LineProduct<T>& p, const Index* plain, int64_t begin, int64_t end,
                          T* __restrict terms) {
  constexpr int64_t kGroup = 64 / sizeof(Index);
  constexpr int64_t kEntriesAhead = 4096;  // Past the lines whose indices are checked next.
  const T* values = p.block.data;
  int64_t entry = begin;
  if constexpr (!kIsComplex<T>) {
    for (; p.dense_stride == 1 && entry + kGroup <= end; entry += kGroup) {
      prefetch<kToL2>(plain + entry, kEntriesAhead * sizeof(Index));
      prefetch<kToL2>(values + entry, kStreamAhead);
      SPARSE_UNROLL
      for (int64_t i = 0; i < kGroup; i += 16 / sizeof(T)) {
        auto products = gather_short(p.dense, plain + entry + i);
        auto factors = products;
        if constexpr (kOrdered) {
          factors = gather_short(values, p.order + entry + i);
        } else {
          std::memcpy(&factors, values + entry + i, sizeof(factors));
        }
        products *= factors;
        std::memcpy(terms + entry + i - begin, &products, sizeof(products));
      }
    }
  }
  for (; entry < end; ++entry) {
    terms[entry - begin] =
        values[kOrdered ? p.order[entry] : entry] * p.dense[plain[entry] * p.dense_stride];
  }
}

// One column. The terms of many lines are made first, in a loop with no branch that depends on
// the lines, and each line's are then added as vectors.
template <class T, class Index, bool kOrdered>
void multiply_vector(const LineProduct<T>& product) {
  constexpr int64_t kTerms = 2048;
  const LineProduct<T> p = product;
  const auto* plain = static_cast<const Index*>(p.plain.data);
  alignas(64) T terms[kTerms];
  int64_t first = 0;  // `terms` holds entries [first, last).
  int64_t last = 0;
  for (int64_t line = p.begin; line < p.end; ++line) {
    int64_t entry = p.offsets[line];
    const int64_t end = end_of_line(p, line, entry);
    Vec<T> sum{};
    while (entry < end) {
      if (smaller(end, entry + kTerms) > last) {
        first = entry;
        last = smaller(first + kTerms, p.offsets[p.end]);
        make_terms<T, Index, kOrdered>(p, plain, first, last, terms);
      }
      const int64_t stop = smaller(end, last);
      for (; entry + 2 * kLanes<T> < stop; entry += 2 * kLanes<T>) {
        sum += load(terms + entry - first) + load(terms + entry - first + kLanes<T>);
      }
      const int64_t low = smaller<int64_t>(stop - entry, kLanes<T>);
      sum += FirstLanes<T>(low).load(terms + entry - first) +
             FirstLanes<T>(stop - entry - low).load(terms + entry - first + low);
      entry = stop;
    }
    p.out[(line - p.begin) * p.out_stride] = sum_of_lanes<T>(sum);
  }
}

template <class T, int kVectors, class Lanes>
void multiply_columns(const LineProduct<T>& p, int64_t column, Lanes lanes) {
  if (p.block_rows * p.block_columns == 1) {
    multiply_elements<T, kVectors>(p, column, lanes);
  } else if constexpr (kVectors <= kTileVectors) {
    for (int64_t line = p.begin; line < p.end; ++line) {
      for_each_strip(p.block_rows, BlockTiles<T, kVectors, Lanes>{p, line, column, lanes});
    }
  }
}

// Covers the columns from `column` on with the widest tiles that fit, then with narrower ones.
template <class T, int kVectors>
void multiply_from(const LineProduct<T>& p, int64_t column) {
  constexpr int64_t kWidth = int64_t{kVectors} * kLanes<T>;
  for (; column + kWidth <= p.columns; column += kWidth) {
    multiply_columns<T, kVectors>(p, column, AllLanes<T>{});
  }
  if constexpr (kVectors > 1) {
    multiply_from<T, kVectors / 2>(p, column);
  } else if (column < p.columns) {
    multiply_columns<T, 1>(p, column, FirstLanes<T>(p.columns - column));
  }
}

template <class T>
void multiply_lines(const LineProduct<T>& p) {
  if (p.block_rows * p.block_columns > 1) {
    multiply_from<T, kTileVectors>(p, 0);
  } else if (p.columns > 1) {
    multiply_from<T, 8>(p, 0);
  } else if (p.order != nullptr) {
    (p.plain.wide ? multiply_vector<T, int64_t, true> : multiply_vector<T, int32_t, true>)(p);
  } else {
    (p.plain.wide ? multiply_vector<T, int64_t, false> : multiply_vector<T, int32_t, false>)(p);
  }
}

}  // namespace
}  // namespace sparse_ext::cpu::simd
