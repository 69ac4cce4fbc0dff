// One thread block multiplies a (kRows, depth) by a (depth, kColumns) matrix through shared memory.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>

#include "cuda/launch.cuh"

alignas(128) extern __shared__ unsigned char sparse_ext_shared[];

namespace sparse_ext::cuda {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool kHasTensorCores = false;  // Not for bfloat16.
#else
constexpr bool kHasTensorCores = true;
#endif

constexpr int kFragment = 16;

template <class T>
bool fits_tensor_cores(int64_t block_rows, int64_t block_columns) {
  return kIsHalf<T> && block_rows % kFragment == 0 && block_columns % kFragment == 0;
}

// A matrix that has `size` rows (or columns) along its free axis, and the depth along the other.
template <class T>
struct TileOperand {
  const T* data;
  int64_t stride;
  int size;
};

// Where one step of the depth lies in the two operands.
struct DepthOffsets {
  int64_t a;
  int64_t b;
};

template <class T, int kRows, int kColumns, bool kTensorCores>
class Tile {
 public:
  // Eight sums for each thread, and so one fragment for each warp.
  static constexpr int kBlockThreads = kRows * kColumns / 8;
  static constexpr int kStep = kTensorCores ? 32 : 16;
  static_assert(kRows % kFragment == 0 && kColumns % kFragment == 0 && kBlockThreads >= kStep);

  using Sum = Accumulator<T>;
  using Staged = std::conditional_t<kTensorCores, T, Sum>;
  // Both operands are staged depth-major. The padding spreads a column over the banks.
  static constexpr int kPadding = kTensorCores ? 8 : 1;

  struct Shared {
    alignas(32) Staged a[kStep][kRows + kPadding];
    alignas(32) Staged b[kStep][kColumns + kPadding];
    alignas(32) Sum out[kRows][kColumns + (kTensorCores ? 4 : 1)];
    DepthOffsets offsets[kStep];
  };

  // Calls store(row, column, sum) for the first a.size rows and b.size columns, with neighbouring
  // threads on neighbouring rows if `rows_are_adjacent`, and else on columns.
  template <class Offsets, class Store>
  static __device__ void multiply(TileOperand<T> a, TileOperand<T> b, int64_t depth,
                                  const Offsets& offsets, bool rows_are_adjacent,
                                  const Store& store) {
    Shared& shared = *reinterpret_cast<Shared*>(sparse_ext_shared);
    const int thread = static_cast<int>(threadIdx.x);
    std::conditional_t<kTensorCores, FragmentSums, RegisterSums> sums;
    for (int64_t first = 0; first < depth; first += kStep) {
      const auto steps = static_cast<int>(smaller<int64_t>(kStep, depth - first));
      if (thread < steps) {
        shared.offsets[thread] = offsets(first + thread);
      }
      __syncthreads();
      stage<kRows>(a, shared.offsets, &DepthOffsets::a, steps, shared.a);
      stage<kColumns>(b, shared.offsets, &DepthOffsets::b, steps, shared.b);
      __syncthreads();
      sums.add(shared);
    }
    sums.store(shared);
    __syncthreads();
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
                               Staged (&to)[kStep][kSize + kPadding]) {
#pragma unroll 4
    for (int i = static_cast<int>(threadIdx.x); i < kStep * kSize; i += kBlockThreads) {
      const int free = from.stride == 1 ? i % kSize : i / kStep;
      const int k = from.stride == 1 ? i / kSize : i % kStep;
      to[k][free] = k < steps && free < from.size
                        ? static_cast<Staged>(from.data[offsets[k].*which + free * from.stride])
                        : Staged{};
    }
  }

  // Two rows by four columns, interleaved with the other threads'.
  struct RegisterSums {
    Sum at[2][4] = {};
    int row = static_cast<int>(threadIdx.x) / (kColumns / 4);
    int column = static_cast<int>(threadIdx.x) % (kColumns / 4);

    __device__ void add(const Shared& shared) {
#pragma unroll 4
      for (int k = 0; k < kStep; ++k) {
        SPARSE_UNROLL
        for (int i = 0; i < 8; ++i) {
          at[i / 4][i % 4] +=
              shared.a[k][row + i / 4 * (kRows / 2)] * shared.b[k][column + i % 4 * (kColumns / 4)];
        }
      }
    }

    __device__ void store(Shared& shared) const {
      SPARSE_UNROLL
      for (int i = 0; i < 8; ++i) {
        shared.out[row + i / 4 * (kRows / 2)][column + i % 4 * (kColumns / 4)] = at[i / 4][i % 4];
      }
    }
  };

  struct FragmentSums {
    using Native = std::conditional_t<std::is_same_v<T, c10::Half>, __half, __nv_bfloat16>;

    nvcuda::wmma::fragment<nvcuda::wmma::accumulator, kFragment, kFragment, kFragment, float> sums;
    int row = static_cast<int>(threadIdx.x) / kWarp / (kColumns / kFragment) * kFragment;
    int column = static_cast<int>(threadIdx.x) / kWarp % (kColumns / kFragment) * kFragment;

    __device__ FragmentSums() { nvcuda::wmma::fill_fragment(sums, 0.0F); }

    __device__ void add(const Shared& shared) {
      namespace wmma = nvcuda::wmma;
      SPARSE_UNROLL
      for (int k = 0; k < kStep; k += kFragment) {
        wmma::fragment<wmma::matrix_a, kFragment, kFragment, kFragment, Native, wmma::col_major> a;
        wmma::fragment<wmma::matrix_b, kFragment, kFragment, kFragment, Native, wmma::row_major> b;
        wmma::load_matrix_sync(a, reinterpret_cast<const Native*>(&shared.a[k][row]),
                               kRows + kPadding);
        wmma::load_matrix_sync(b, reinterpret_cast<const Native*>(&shared.b[k][column]),
                               kColumns + kPadding);
        wmma::mma_sync(sums, a, b, sums);
      }
    }

    __device__ void store(Shared& shared) const {
      nvcuda::wmma::store_matrix_sync(&shared.out[row][column], sums, kColumns + 4,
                                      nvcuda::wmma::mem_row_major);
    }
  };
};

// A launch that suits the tile whether or not the GPU turns out to have tensor cores.
template <class T, int kRows, int kColumns, bool kTensorCores>
Launch one_tile_each(Stream stream, int64_t count) {
  using Plain = Tile<T, kRows, kColumns, false>;
  constexpr size_t kBytes = larger(sizeof(typename Plain::Shared),
                                   sizeof(typename Tile<T, kRows, kColumns, kTensorCores>::Shared));
  static_assert(kBytes <= 48 * 1024, "more shared memory needs an opt-in");
  return {stream, count, Plain::kBlockThreads, kBytes};
}

}  // namespace sparse_ext::cuda
