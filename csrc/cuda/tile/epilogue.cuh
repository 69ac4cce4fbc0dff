// Finishes a tile's sums, and hands them out in vectors that lie along the result's
// memory.
#pragma once

#include "cuda/tile/main_loop.cuh"

namespace sparse_ext::cuda {

// Stores the sums as they are. place_of(row, column) gives a pointer, or null for none.
template <class Sums, class PlaceOf>
__device__ void store_floats(const Sums& sums, const PlaceOf& place_of) {
  sums.for_each([&](int row, int column, const float* run) {
    if (float* to = place_of(row, column); to != nullptr) {
      Bundle<float, Sums::kRun> bundle;
      memcpy(bundle.at, run, sizeof(bundle));
      store_bundle(to, bundle);
    }
  });
}

// finish(sum, row) gives an element. Calls store(row, column, bundle), where a bundle runs down a
// column or along a row. It goes through the stages' memory, and all threads are done with that
// when it returns.
template <class Shape, bool kDownColumns, class Finish, class Store>
__device__ void store_tile(const typename Shape::Sums& sums, const Finish& finish,
                           const Store& store) {
  using T = typename Shape::Element;
  constexpr int kVector = kPerVector<T>;
  constexpr int kLength = kDownColumns ? Shape::kRows : Shape::kColumns;
  constexpr int kLines = kDownColumns ? Shape::kColumns : Shape::kRows;
  constexpr int kPitch = kLength + kVector;  // The padding spreads a warp over the banks.
  constexpr int kRun = Shape::Sums::kRun;
  static_assert(sizeof(T) * kPitch * kLines <= Shape::kSharedBytes);

  T* staged = shared_memory<T>();
  sums.for_each([&](int row, int column, const float* run) {
    Bundle<T, kRun> bundle;
    SPARSE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      bundle.at[i] = finish(run[i], row);
      if constexpr (kDownColumns) {
        staged[(column + i) * kPitch + row] = bundle.at[i];
      }
    }
    if constexpr (!kDownColumns) {
      *reinterpret_cast<Bundle<T, kRun>*>(staged + row * kPitch + column) = bundle;
    }
  });
  __syncthreads();
#pragma unroll 1
  for (unsigned i = threadIdx.x * kVector; i < kLines * kLength;
       i += Shape::kBlockThreads * kVector) {
    const auto line = static_cast<int>(i / kLength);
    const auto place = static_cast<int>(i % kLength);
    store(kDownColumns ? place : line, kDownColumns ? line : place,
          load_bundle<kVector>(staged + line * kPitch + place));
  }
  __syncthreads();
}

}  // namespace sparse_ext::cuda
