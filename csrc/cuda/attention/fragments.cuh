// The two products of attention on a warp's tensor cores, over rows in shared memory.
#pragma once

#include "cuda/tile/sums.cuh"

namespace sparse_ext::cuda {

// Sums for 16 held rows and 16 columns. A lane has sums[j][i] of row_of(i) and column_of(j, i).
using Square = float[2][4];

__device__ __forceinline__ int row_of(int i) {
  return i / 2 * 8 + lane_index() / 4;
}

__device__ __forceinline__ int column_of(int j, int i) {
  return j * 8 + lane_index() % 4 * 2 + i % 2;
}

// Of a lane's held row n, which has four columns of each streamed slice.
template <int kHeld, int kStreamed>
__device__ float& element_of(Square (&squares)[kHeld][kStreamed], int n, int slice, int column) {
  return squares[n / 2][slice][column / 2][n % 2 * 2 + column % 2];
}

// Calls f(element, n, slice, column) for each of a lane's elements.
template <int kHeld, int kStreamed, class F>
__device__ void for_each(Square (&squares)[kHeld][kStreamed], const F& f) {
  SPARSE_UNROLL
  for (int n = 0; n < 2 * kHeld; ++n) {
    SPARSE_UNROLL
    for (int m = 0; m < 4 * kStreamed; ++m) {
      f(element_of(squares, n, m / 4, m % 4), n, m / 4, m % 4);
    }
  }
}

// Over the four lanes that share a row.
template <class Combine>
__device__ float across_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(~0U, value, 1));
  return combine(value, __shfl_xor_sync(~0U, value, 2));
}

// sums += a b. A float is the sum of two TF32 numbers to 22 bits, so three products give about the
// precision of float32. Tensor cores round their sums towards zero, so those are kept short.
template <class T>
__device__ void multiply_exactly(float (&sums)[4], const unsigned (&a)[4], const unsigned* b) {
  if constexpr (kIsHalf<T>) {
    multiply_fragments<T>(sums, a, b);
  } else {
    const auto high = [](unsigned bits) { return (bits + 0x1000) & 0xffffe000; };
    const auto low = [&](unsigned bits) {
      return __float_as_uint(__uint_as_float(bits) - __uint_as_float(high(bits)));
    };
    const unsigned a_high[4] = {high(a[0]), high(a[1]), high(a[2]), high(a[3])};
    const unsigned b_high[2] = {high(b[0]), high(b[1])};
    const unsigned b_low[2] = {low(b[0]), low(b[1])};
    float terms[4] = {};
    multiply_fragments<T>(terms, {low(a[0]), low(a[1]), low(a[2]), low(a[3])}, b_high);
    multiply_fragments<T>(terms, a_high, b_low);
    multiply_fragments<T>(terms, a_high, b_high);
    SPARSE_UNROLL
    for (int i = 0; i < 4; ++i) {
      sums[i] += terms[i];
    }
  }
}

// Slices of 16 rows of kWidth numbers, one after the other at a shared address.
template <class T, int kWidth>
struct Slices {
  static constexpr int kChunks = kWidth / kPerVector<T>;
  // The odd number of chunks spreads the rows over the banks.
  static constexpr int kPitch = (kChunks + 1) * kChunkBytes;
  static constexpr int kBytes = kFragment * kPitch;

  // A warp starts to copy a slice. It gets zeros after the first `rows` rows and `width` columns.
  static __device__ void load(unsigned to, const T* first, int64_t stride, int rows, int width) {
    constexpr int kAcross = smaller(kChunks, kWarp);
    const int row = lane_index() / kAcross;
    const int chunk = lane_index() % kAcross;
    const T* from = first + row * stride + chunk * kPerVector<T>;
    SPARSE_UNROLL
    for (int down = 0; down < kFragment; down += kWarp / kAcross) {
      SPARSE_UNROLL
      for (int across = 0; across < kChunks; across += kAcross) {
        copy_async(to + (row + down) * kPitch + (chunk + across) * kChunkBytes,
                   from + across * kPerVector<T>,
                   down < ((chunk + across) * kPerVector<T> < width ? rows - row : 0));
      }
      from += kWarp / kAcross * stride;
    }
  }

  // Adds the dot product of each held row with each streamed row.
  template <int kHeld, int kStreamed>
  static __device__ void add_dots(Square (&sums)[kHeld][kStreamed], unsigned held,
                                  unsigned streamed) {
    const int lane = lane_index();
    held += lane % 16 * kPitch + lane / 16 * kChunkBytes;
    streamed += (lane / 16 * 8 + lane % 8) * kPitch + lane / 8 % 2 * kChunkBytes;
#pragma unroll(kIsHalf <T> ? 8 : 2)
    for (int at = 0; at < kChunks * kChunkBytes; at += 2 * kChunkBytes) {
      unsigned left[kHeld][4];
      SPARSE_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        load_matrices<false>(left[i], held + i * kBytes + at);
      }
      SPARSE_UNROLL
      for (int slice = 0; slice < kStreamed; ++slice) {
        unsigned right[4];
        load_matrices<false>(right, streamed + slice * kBytes + at);
        SPARSE_UNROLL
        for (int n = 0; n < 2 * kHeld; ++n) {
          multiply_exactly<T>(sums[n / 2][slice][n % 2], left[n / 2], right + n % 2 * 2);
        }
      }
    }
  }

  // Adds the streamed rows, times their weights, from the column at `streamed` on.
  template <int kHeld, int kStreamed, int kEights>
  static __device__ void add_rows(float (&sums)[kHeld][kEights][4],
                                  const Square (&weights)[kHeld][kStreamed], unsigned streamed) {
    const int lane = lane_index();
    SPARSE_UNROLL
    for (int slice = 0; slice < kStreamed; ++slice) {
      if constexpr (kIsHalf<T>) {
        unsigned left[kHeld][4];
        SPARSE_UNROLL
        for (int n = 0; n < 4 * kHeld; ++n) {
          const float* pair = &weights[n / 4][slice][n % 4 / 2][n % 2 * 2];
          left[n / 4][n % 4] = pair_of<T>(pair[0], pair[1]);
        }
        SPARSE_UNROLL
        for (int j = 0; j < kEights; j += 2) {
          unsigned right[4];
          load_matrices<true>(right, streamed + slice * kBytes + lane % 16 * kPitch +
                                         (lane / 16 + j) * kChunkBytes);
          SPARSE_UNROLL
          for (int n = 0; n < 2 * kHeld; ++n) {
            multiply_fragments<T>(sums[n / 2][j + n % 2], left[n / 2], right + n % 2 * 2);
          }
        }
      } else {  // A lane's two weights of a row stand for the depths lane % 4 and that plus 4.
        static_assert(kHeld == 1);
        SPARSE_UNROLL
        for (int half = 0; half < 2; ++half) {
          const float* own = weights[0][slice][half];
          const unsigned left[4] = {__float_as_uint(own[0]), __float_as_uint(own[2]),
                                    __float_as_uint(own[1]), __float_as_uint(own[3])};
          const auto* rows = reinterpret_cast<const unsigned*>(
              shared_pointer(streamed + slice * kBytes + column_of(half, 0) * kPitch));
          SPARSE_UNROLL
          for (int j = 0; j < kEights; ++j) {
            const unsigned right[2] = {rows[j * 8 + lane / 4], rows[kPitch / 4 + j * 8 + lane / 4]};
            multiply_exactly<T>(sums[0][j], left, right);
          }
        }
      }
    }
  }
};

}  // namespace sparse_ext::cuda
