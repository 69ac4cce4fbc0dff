// A small tile for any dtype, strides and GPU. It serves where the pipelined ones cannot.
#pragma once

#include "cuda/launch.cuh"

namespace sparse_ext::cuda {

// A matrix that has `size` rows (or columns) along its free axis, and the depth along the other.
template <class T>
struct TileOperand {
  const T* data;
  int64_t stride;
  int size;
};

// One thread block multiplies a (kRows, depth) by a (depth, kColumns) matrix.
template <class T, int kRows, int kColumns>
class GeneralTile {
  using Sum = Accumulator<T>;
  static constexpr int kBlockThreads = kRows * kColumns / 8;
  static constexpr int kStep = 16;
  static_assert(kBlockThreads % kWarp == 0);

  // Both operands are staged depth-major. The padding spreads a column over the banks.
  struct Shared {
    Sum a[kStep][kRows + 1];
    Sum b[kStep][kColumns + 1];
    Sum out[kRows][kColumns + 1];
    DepthOffsets offsets[kStep];
  };

 public:
  static Launch one_each(Stream stream, int64_t count) {
    return {stream, count, kBlockThreads, sizeof(Shared)};
  }

  // Calls store(row, column, sum) for the first a.size rows and b.size columns, with neighbouring
  // threads on neighbouring rows if `rows_are_adjacent`, and else on columns.
  template <class Offsets, class Store>
  static __device__ void multiply(TileOperand<T> a, TileOperand<T> b, int64_t depth,
                                  const Offsets& offsets, bool rows_are_adjacent,
                                  const Store& store) {
    Shared& shared = *shared_memory<Shared>();
    const int thread = static_cast<int>(threadIdx.x);
    // A thread has two rows by four columns, interleaved with the others'.
    const auto row_of = [&](int i) { return thread / (kColumns / 4) + i / 4 * (kRows / 2); };
    const auto column_of = [&](int i) { return thread % (kColumns / 4) + i % 4 * (kColumns / 4); };
    Sum sums[8] = {};
    for (int64_t first = 0; first < depth; first += kStep) {
      const auto steps = static_cast<int>(smaller<int64_t>(kStep, depth - first));
      if (thread < steps) {
        shared.offsets[thread] = offsets(first + thread);
      }
      __syncthreads();
      stage<kRows>(a, shared.offsets, &DepthOffsets::a, steps, shared.a);
      stage<kColumns>(b, shared.offsets, &DepthOffsets::b, steps, shared.b);
      __syncthreads();
#pragma unroll 4
      for (int k = 0; k < kStep; ++k) {
        SPARSE_UNROLL
        for (int i = 0; i < 8; ++i) {
          sums[i] += shared.a[k][row_of(i)] * shared.b[k][column_of(i)];
        }
      }
    }
    SPARSE_UNROLL
    for (int i = 0; i < 8; ++i) {
      shared.out[row_of(i)][column_of(i)] = sums[i];
    }
    __syncthreads();
#pragma unroll 1
    for (int i = thread; i < kRows * kColumns; i += kBlockThreads) {
      const int row = rows_are_adjacent ? i % kRows : i / kColumns;
      const int column = rows_are_adjacent ? i / kRows : i % kColumns;
      if (row < a.size && column < b.size) {
        store(row, column, shared.out[row][column]);
      }
    }
    __syncthreads();
  }

 private:
  // Threads follow the axis that is contiguous. What lies outside the operand is zero.
  template <int kSize>
  static __device__ void stage(TileOperand<T> from, const DepthOffsets* offsets,
                               int64_t DepthOffsets::*which, int steps,
                               Sum (&to)[kStep][kSize + 1]) {
#pragma unroll 2
    for (int i = static_cast<int>(threadIdx.x); i < kStep * kSize; i += kBlockThreads) {
      const int free = from.stride == 1 ? i % kSize : i / kStep;
      const int k = from.stride == 1 ? i / kSize : i % kStep;
      to[k][free] = k < steps && free < from.size
                        ? static_cast<Sum>(from.data[offsets[k].*which + free * from.stride])
                        : Sum{};
    }
  }
};

}  // namespace sparse_ext::cuda
