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

  // For a tile of one row.
  template <class Lanes>
  SPARSE_HD void add_row(Vec<T> factor, const T* row, Lanes lanes) {
    SPARSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      at[0][v] = multiply_add(factor, lanes.load(row + v * kLanes<T>), at[0][v]);
    }
  }

  // Adds the products of rows of x with the rows `y`, lane by lane along their depth.
  SPARSE_HD void add_dots(const T* x, int64_t x_stride, const T* const (&y)[kVectors],
                          int64_t depth) {
    const auto step = [&](int64_t k, auto lanes) __attribute__((always_inline)) {
      SPARSE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Vec<T> factor = lanes.load(x + row * x_stride + k);
        SPARSE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          at[row][v] = multiply_add(factor, lanes.load(y[v] + k), at[row][v]);
        }
      }
    };
    int64_t k = 0;
    for (; k + kLanes<T> <= depth; k += kLanes<T>) {
      step(k, AllLanes<T>{});
    }
    if (k < depth) {
      step(k, FirstLanes<T>(depth - k));
    }
  }

  template <class Lanes>
  SPARSE_HD void load(const T* from, int64_t stride, Lanes lanes) {
    SPARSE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      SPARSE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        at[row][v] = lanes.load(from + row * stride + v * kLanes<T>);
      }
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

template <int kStep, int kHalf>
constexpr int folded_lane(int lane) {
  return (lane & ~kStep) + kHalf * kStep + ((lane & kStep) != 0 ? kLanes<float> : 0);
}

// Adds lanes that are kStep apart. Those with that bit clear then hold a's sums, and the others
// b's.
template <int kStep>
SPARSE_HD Vec<float> fold(Vec<float> a, Vec<float> b) {
  const auto lanes = std::make_integer_sequence<int, kLanes<float>>{};
  return shuffle<folded_lane<kStep, 0>>(a, b, lanes) + shuffle<folded_lane<kStep, 1>>(a, b, lanes);
}

// The sum over the lanes of each.
SPARSE_HD Short<float> sums_of_four(const Vec<float> (&v)[4]) {
  const Vec<float> folded = fold<2>(fold<1>(v[0], v[1]), fold<1>(v[2], v[3]));
  Short<float> parts[kLanes<float> / 4];
  std::memcpy(parts, &folded, sizeof(folded));
  SPARSE_UNROLL
  for (int i = 1; i < kLanes<float> / 4; ++i) {
    parts[0] += parts[i];
  }
  return parts[0];
}

}  // namespace
}  // namespace sparse_ext::cpu::simd
