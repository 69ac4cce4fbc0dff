// The loops of FrontLoops. Vectors run down the columns.
#pragma once

#include "cpu/simd/vector.h"

namespace sparse_ext::cpu::simd {
namespace {

constexpr int kFrontColumns = 4;
template <class T>
constexpr int kFrontVectors = kIsComplex<T>      ? 1
                              : kRegisters == 32 ? 4
                                                 : 3;

// A tile in registers, of whose last vector only `last` exists.
template <int kVectors, int kColumns, class T, class Lanes>
SPARSE_HD void subtract_tile(const FrontProduct<T>& task, int64_t row, int64_t column, Lanes last) {
  Vec<T> sums[kColumns][kVectors] = {};
  const T* a = task.a + row;
  const T* b = task.b.data + column * task.b.column_stride;
  const int64_t a_stride = task.a_stride;
  const Tile<const T> right = task.b;
  for (int64_t k = task.depth; k > 0; --k, a += a_stride, b += right.row_stride) {
    Vec<T> left[kVectors];
    SPARSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      left[v] = v + 1 < kVectors ? load(a + v * kLanes<T>) : last.load(a + v * kLanes<T>);
    }
    SPARSE_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      const T value = b[j * right.column_stride];
      const Vec<T> factor = splat(kIsComplex<T> && task.conjugates_b ? conjugate(value) : value);
      SPARSE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[j][v] = multiply_add(left[v], factor, sums[j][v]);
      }
    }
  }
  const int64_t out_stride = task.out_stride;
  T* const corner = task.out + row + column * out_stride;
  const bool overwrites = task.overwrites;
  SPARSE_UNROLL
  for (int j = 0; j < kColumns; ++j) {
    SPARSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      T* out = corner + j * out_stride + v * kLanes<T>;
      if (v + 1 < kVectors) {
        store(out, (overwrites ? Vec<T>{} : load(out)) - sums[j][v]);
      } else {
        last.store(out, (overwrites ? Vec<T>{} : last.load(out)) - sums[j][v]);
      }
    }
  }
}

// The rows from `row` on that kVectors vectors hold.
template <int kVectors, class T, class Lanes>
__attribute__((noinline)) void subtract_strip(const FrontProduct<T>& task, int64_t row,
                                              int64_t rows) {
  Lanes last = [&] {
    if constexpr (std::is_same_v<Lanes, AllLanes<T>>) {
      return Lanes{};
    } else {
      return Lanes(rows - (kVectors - 1) * kLanes<T>);
    }
  }();
  const int64_t columns = task.is_lower ? smaller(task.columns, row + rows) : task.columns;
  int64_t column = 0;
  for (; column + kFrontColumns <= columns; column += kFrontColumns) {
    subtract_tile<kVectors, kFrontColumns>(task, row, column, last);
  }
  if (column + 2 <= columns) {
    subtract_tile<kVectors, 2>(task, row, column, last);
    column += 2;
  }
  if (column < columns) {
    subtract_tile<kVectors, 1>(task, row, column, last);
  }
}

// The rows that fill no vector are the first ones, which are short in a lower triangle.
template <class T>
void subtract_product(const FrontProduct<T>& task) {
  constexpr int kRows = kFrontVectors<T> * kLanes<T>;
  const int64_t odd = task.rows % kRows;
  if constexpr (kRows > 1) {
    if (odd > 0) {
      with_count<kFrontVectors<T>>(ceil_div(odd, kLanes<T>), [&](auto vectors) {
        odd % kLanes<T> == 0 ? subtract_strip<vectors, T, AllLanes<T>>(task, 0, odd)
                             : subtract_strip<vectors, T, FirstLanes<T>>(task, 0, odd);
      });
    }
  }
  for (int64_t row = odd; row < task.rows; row += kRows) {
    subtract_strip<kFrontVectors<T>, T, AllLanes<T>>(task, row, kRows);
  }
}

template <class T>
void divide_columns(T* x, int64_t stride, int64_t rows, int64_t columns, const T* upper) {
  with_count<kNarrowTriangle>(columns, [&]<int kCount>(std::integral_constant<int, kCount>) {
    T triangle[kNarrowTriangle * kNarrowTriangle];  // A copy, which no store can change.
    std::copy_n(upper, kCount * kNarrowTriangle, triangle);
    for_each_vector_of<T>(rows, [&](int64_t row, auto lanes) {
      Vec<T> solved[kNarrowTriangle];
      SPARSE_UNROLL
      for (int j = 0; j < kCount; ++j) {
        Vec<T> rest = lanes.load(x + row + j * stride);
        SPARSE_UNROLL
        for (int k = 0; k < j; ++k) {
          rest = multiply_add(solved[k], splat(-triangle[k * kNarrowTriangle + j]), rest);
        }
        solved[j] = rest * splat(triangle[j * kNarrowTriangle + j]);
        lanes.store(x + row + j * stride, solved[j]);
      }
    });
  });
}

template <class T>
void subtract_columns(const T* a, int64_t stride, int64_t rows, int64_t columns, const T* x, T* y) {
  for (int64_t column = 0; column < columns; column += kFrontColumns) {
    with_count<kFrontColumns>(
        columns - column, [&]<int kCount>(std::integral_constant<int, kCount>) {
          const T* first = a + column * stride;
          Vec<T> factors[kFrontColumns];
          for (int j = 0; j < kCount; ++j) {
            factors[j] = splat(-x[column + j]);
          }
          for_each_vector_of<T>(rows, [&](int64_t row, auto lanes) {
            Vec<T> sum = lanes.load(y + row);
            SPARSE_UNROLL
            for (int j = 0; j < kCount; ++j) {
              sum = multiply_add(lanes.load(first + row + j * stride), factors[j], sum);
            }
            lanes.store(y + row, sum);
          });
        });
  }
}

template <class T>
void subtract_dots(const T* a, int64_t stride, int64_t rows, int64_t columns, const T* x, T* y) {
  for (int64_t column = 0; column < columns; column += kFrontColumns) {
    with_count<kFrontColumns>(
        columns - column, [&]<int kCount>(std::integral_constant<int, kCount>) {
          const T* first = a + column * stride;
          Vec<T> sums[kFrontColumns] = {};
          for_each_vector_of<T>(rows, [&](int64_t row, auto lanes) {
            const Vec<T> factor = lanes.load(x + row);
            SPARSE_UNROLL
            for (int j = 0; j < kCount; ++j) {
              sums[j] = multiply_add(lanes.load(first + row + j * stride), factor, sums[j]);
            }
          });
          for (int j = 0; j < kCount; ++j) {
            y[column + j] = y[column + j] - sum_of_lanes<T>(sums[j]);
          }
        });
  }
}

template <class... T>
void install_fronts(Routines& routines) {
  ((std::get<FrontLoops<T>>(routines.fronts) = {subtract_product<T>, divide_columns<T>,
                                                subtract_columns<T>, subtract_dots<T>}),
   ...);
}

}  // namespace
}  // namespace sparse_ext::cpu::simd
