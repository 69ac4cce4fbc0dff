// Strided operands in the form that the product loops read: rows of the accumulator type.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd/routines.h"

namespace sparse_ext::cpu {

template <class T>
simd::Tile<T> tile_at(const Matrices& matrices, int64_t matrix, int64_t row, int64_t column) {
  return {static_cast<T*>(matrices.data) + matrix * matrices.matrix_stride +
              row * matrices.row_stride + column * matrices.column_stride,
          matrices.row_stride, matrices.column_stride};
}

template <class Stored>
bool is_usable_in_place(const Matrices& matrices, int64_t columns) {
  return std::is_same_v<Stored, Accumulator<Stored>> &&
         (matrices.column_stride == 1 || columns == 1);
}

// A row length that keeps rows aligned, and off the same few cache sets.
template <class T>
int64_t packed_stride(int64_t columns) {
  constexpr auto kLine = static_cast<int64_t>(64 / sizeof(T));
  return columns < kLine ? columns : (ceil_div(columns, kLine) | 1) * kLine;
}

// Copies matrices [first, first + count) into `buffer` with all threads, and returns the copy.
template <class Stored, class T>
Matrices pack_rows(const Matrices& from, int64_t first, int64_t count, int64_t rows,
                   int64_t columns, Scratch<T>& buffer) {
  constexpr int64_t kStrip = 64;
  const int64_t stride = packed_stride<T>(columns);
  const int64_t distinct = from.matrix_stride == 0 ? 1 : count;
  const Matrices to{buffer.reserve(distinct * rows * stride), distinct == 1 ? 0 : rows * stride,
                    stride, 1};
  const int64_t strips = ceil_div(rows, kStrip);
  parallel_ranges(
      distinct * strips, 1 + smaller(rows, kStrip) * columns / 8, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          const int64_t row = i % strips * kStrip;
          simd::arithmetic<Stored>().widen(tile_at<const Stored>(from, first + i / strips, row, 0),
                                           tile_at<T>(to, i / strips, row, 0),
                                           smaller(kStrip, rows - row), columns);
        }
      });
  return to;
}

template <class Stored, class T>
void widen_run(const Stored* from, T* to, int64_t count) {
  simd::arithmetic<Stored>().widen({from, 0, 1}, {to, 0, 1}, 1, count);
}

template <class Stored, class T>
void narrow_run(const T* from, Stored* to, int64_t count) {
  simd::arithmetic<Stored>().narrow({from, 0, 1}, {to, 0, 1}, 1, count);
}

}  // namespace sparse_ext::cpu
