// A warp's part of a tile, in registers: kRows by kWarpColumns sums. `add` adds the product of two
// panels, and `for_each` gives visit(row, column, sums) each run of kRun sums along a row.
#pragma once

#include "cuda/tile/loader.cuh"

namespace sparse_ext::cuda {

constexpr int kFragment = 16;
constexpr int kWarpColumns = 64;

__device__ __forceinline__ int lane_index() {
  return static_cast<int>(threadIdx.x % kWarp);
}

// Of one slice, the `index`th 16 places from `first` on, in the registers that mma.sync wants.
template <class Layout, bool kIsLeft>
__device__ void load_fragment(unsigned (&to)[4], const char* panel, int first, int index,
                              int slice) {
  using T = typename Layout::Element;
  const auto free_half = [](int matrix) { return kIsLeft ? matrix % 2 : matrix / 2; };
  const auto depth_half = [](int matrix) { return kIsLeft ? matrix / 2 : matrix % 2; };
  const int lane = lane_index();
  if constexpr (Layout::kAlongDepth) {
    const unsigned own =
        Layout::offset(first + free_half(lane / 8) * 8 + lane % 8, depth_half(lane / 8));
    load_matrices<false>(to,
                         shared_address(panel) + Layout::moved(own, index * kFragment, slice * 2));
  } else if constexpr (kIsHalf<T>) {
    const unsigned own =
        Layout::offset(depth_half(lane / 8) * 8 + lane % 8, first / 8 + free_half(lane / 8));
    load_matrices<true>(
        to, shared_address(panel) + Layout::moved(own, slice * kSliceDepth<T>, index * 2));
  } else {  // ldmatrix transposes only 16-bit values.
    const unsigned own = Layout::offset(lane % 4, first / 4 + lane / 16) + lane / 4 % 4 * 4;
    SPARSE_UNROLL
    for (int i = 0; i < 4; ++i) {
      to[i] = *reinterpret_cast<const unsigned*>(
          panel + Layout::moved(own, slice * kSliceDepth<T> + depth_half(i) * 4,
                                index * 4 + free_half(i) * 2));
    }
  }
  if constexpr (!kIsHalf<T>) {
    SPARSE_UNROLL
    for (unsigned& bits : to) {
      round_to_tf32(bits);
    }
  }
}

template <int kRows, int kColumns = kWarpColumns>
class TensorCoreSums {
 public:
  static constexpr int kRun = 2;

  __device__ TensorCoreSums(int row, int column) : row_(row), column_(column) {}

  template <class A, class B>
  __device__ void add(const char* a, const char* b) {
    SPARSE_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      unsigned left[kDown][4];
      unsigned right[kAcross / 2][4];
      SPARSE_UNROLL
      for (int i = 0; i < kDown; ++i) {
        load_fragment<A, true>(left[i], a, row_, i, slice);
      }
      SPARSE_UNROLL
      for (int j = 0; j < kAcross / 2; ++j) {
        load_fragment<B, false>(right[j], b, column_, j, slice);
      }
      SPARSE_UNROLL
      for (int n = 0; n < kDown * kAcross; ++n) {
        const int j = n / kDown;
        multiply_fragments<typename A::Element>(sums_[n % kDown][j], left[n % kDown],
                                                &right[j / 2][j % 2 * 2]);
      }
    }
  }

  // For 16 columns. Each slice has a bit for each 16 rows, and leaves out those with none.
  template <class A, class B>
  __device__ void add_stored(const char* a, const char* b, Bundle<unsigned, kSlices> stored) {
    constexpr int kAtOnce = 8;  // Loads that are under way before the first is used.
    static_assert(kAcross == 2);
    unsigned left[kAtOnce][4] = {};
    unsigned right[kSlices][4];
    SPARSE_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      load_fragment<B, false>(right[slice], b, column_, 0, slice);
    }
    SPARSE_UNROLL
    for (int n = 0; n < kSlices * kDown; n += kAtOnce) {
      const int slice = n / kDown;
      const unsigned bits = stored.at[slice] >> n % kDown;
      SPARSE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if ((bits >> i & 1) != 0) {
          load_fragment<A, true>(left[i], a, row_, n % kDown + i, slice);
        }
      }
      SPARSE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if ((bits >> i & 1) != 0) {
          multiply_fragments<typename A::Element>(sums_[n % kDown + i][0], left[i], right[slice]);
          multiply_fragments<typename A::Element>(sums_[n % kDown + i][1], left[i],
                                                  right[slice] + 2);
        }
      }
    }
  }

  template <class Visit>
  __device__ void for_each(const Visit& visit) const {
    SPARSE_UNROLL
    for (int n = 0; n < kDown * kAcross * 2; ++n) {
      const int i = n / 2 / kAcross;
      const int j = n / 2 % kAcross;
      visit(row_ + lane_index() / 4 + i * kFragment + n % 2 * 8,
            column_ + lane_index() % 4 * 2 + j * 8, &sums_[i][j][n % 2 * 2]);
    }
  }

 private:
  static constexpr int kDown = kRows / kFragment;
  static constexpr int kAcross = kColumns / 8;

  int row_;
  int column_;
  float sums_[kDown][kAcross][4] = {};
};

// For float32 in full precision. The lanes stand in 4 rows and 8 columns.
template <int kRows>
class FmaSums {
 public:
  static constexpr int kRun = 1;

  __device__ FmaSums(int row, int column)
      : rows_{row, lane_index() / 8}, columns_{column, lane_index() % 8} {}

  template <class A, class B>
  __device__ void add(const char* a, const char* b) {
    rows_.is_along_depth = A::kAlongDepth;
    columns_.is_along_depth = B::kAlongDepth;
#pragma unroll 1
    for (int quarter = 0; quarter < 4; ++quarter) {
      float left[kDown][4];
      float right[kAcross][4];
      rows_.template load<A>(left, a, quarter);
      columns_.template load<B>(right, b, quarter);
      SPARSE_UNROLL
      for (int n = 0; n < 4 * kDown * kAcross; ++n) {
        const int i = n / kAcross % kDown;
        const int depth = n / kAcross / kDown;
        sums_[i][n % kAcross] += left[i][depth] * right[n % kAcross][depth];
      }
    }
  }

  template <class Visit>
  __device__ void for_each(const Visit& visit) const {
    SPARSE_UNROLL
    for (int n = 0; n < kDown * kAcross; ++n) {
      visit(rows_.place(n / kAcross), columns_.place(n % kAcross),
            &sums_[n / kAcross][n % kAcross]);
    }
  }

 private:
  static constexpr int kDown = kRows / 4;
  static constexpr int kAcross = kWarpColumns / 8;

  // A lane's kCount places on one axis. They are chosen so that it loads whole chunks, and no two
  // lanes meet in a bank.
  template <int kLanes, int kCount>
  struct Axis {
    int first;
    int lane;
    bool is_along_depth = true;

    __device__ int place(int n) const {
      return first + (is_along_depth ? lane + n * kLanes : lane * 4 + n % 4 + n / 4 * 4 * kLanes);
    }

    // Each place's values at four steps of the depth.
    template <class Layout>
    __device__ void load(float (&to)[kCount][4], const char* panel, int quarter) const {
      const unsigned own = Layout::kAlongDepth ? Layout::offset(first + lane, quarter)
                                               : Layout::offset(quarter * 4, first / 4 + lane);
      SPARSE_UNROLL
      for (int n = 0; n < kCount; ++n) {
        const auto bundle = *reinterpret_cast<const Bundle<float, 4>*>(
            panel + (Layout::kAlongDepth ? Layout::moved(own, n * kLanes, 0)
                                         : Layout::moved(own, n % 4, n / 4 * kLanes)));
        SPARSE_UNROLL
        for (int k = 0; k < 4; ++k) {
          (Layout::kAlongDepth ? to[n][k] : to[n / 4 * 4 + k][n % 4]) = bundle.at[k];
        }
      }
    }
  };

  Axis<4, kDown> rows_;
  Axis<8, kAcross> columns_;
  float sums_[kDown][kAcross] = {};
};

}  // namespace sparse_ext::cuda
