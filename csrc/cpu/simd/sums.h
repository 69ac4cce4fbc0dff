// A tile of sums in registers.
#pragma once

#include "cpu/simd/vector.h"

namespace sparse_ext::cpu::simd {
namespace {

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
  SPARSE_HD void load(const T* from, int64_t stride, Lanes lanes) {
    SPARSE_UNROLL
    for (int n = 0; n < kRows * kVectors; ++n) {
      at[n / kVectors][n % kVectors] =
          lanes.load(from + n / kVectors * stride + n % kVectors * kLanes<T>);
    }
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

}  // namespace
}  // namespace sparse_ext::cpu::simd
