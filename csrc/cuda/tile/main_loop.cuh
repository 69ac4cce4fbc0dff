// One thread block multiplies a (kRows, depth) by a (depth, kColumns) matrix. While it adds one
// pair of panels, the next ones are on their way.
#pragma once

#include "cuda/tile/sums.cuh"

namespace sparse_ext::cuda {

// load(step, shared address) starts a step's copies to a stage, and use(step, stage) reads them.
// The stages start shared memory, and all threads are done with it when this returns.
template <int kStages, int kStageBytes, class Load, class Use>
__device__ void run_stages(int steps, const Load& load, const Use& use) {
  const auto start = [&](int step, int stage) {
    if (step < steps) {
      load(step, shared_address(shared_memory<char>()) + stage * kStageBytes);
    }
    commit_copies();
  };
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) {
    start(step, step);
  }
  int stage = 0;
  int spent = kStages - 1;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    start(step + kStages - 1, spent);
    use(step, shared_memory<char>() + stage * kStageBytes);
    spent = stage;
    stage = stage == kStages - 1 ? 0 : stage + 1;
  }
  __syncthreads();
}

template <class T, bool kUsesTensorCores, int kTileRows, int kTileColumns>
struct Tile {
  using Element = T;
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = kTileColumns;
  // A warp has 64 rows only where that leaves four warps.
  static constexpr int kWarpRows = smaller(kRows, kRows* kColumns >= 128 * 128 ? 64 : 32);
  static constexpr int kWarpsAcross = kColumns / kWarpColumns;
  static constexpr int kBlockThreads = kRows / kWarpRows * kWarpsAcross * kWarp;
  static constexpr int kStageBytes = (kRows + kColumns) * kPanelDepthBytes;
  static constexpr int kStages = kStageBytes <= 16 * 1024 ? 4 : 3;
  // The stages start shared memory. A kernel's own tables come after them.
  static constexpr int kSharedBytes = kStages * kStageBytes;

  using Sums = std::conditional_t<kUsesTensorCores, TensorCoreSums<kWarpRows>, FmaSums<kWarpRows>>;

  static __device__ Sums zeros() {
    const int warp = static_cast<int>(threadIdx.x / kWarp % (kBlockThreads / kWarp));
    return {warp / kWarpsAcross * kWarpRows, warp % kWarpsAcross * kWarpColumns};
  }

  // load(step, a, b) starts the copies of a step to two panels.
  template <class A, class B, class Load>
  static __device__ void accumulate(Sums& sums, int steps, const Load& load) {
    constexpr int kRight = kRows * kPanelDepthBytes;
    run_stages<kStages, kStageBytes>(
        steps, [&](int step, unsigned panels) { load(step, panels, panels + kRight); },
        [&](int, const char* panels) { sums.template add<A, B>(panels, panels + kRight); });
  }
};

// Calls f(A, B) with the Panels of a tile's two operands.
template <class Shape, class F, class T = typename Shape::Element>
__device__ void with_panels(bool a_is_along_depth, bool b_is_along_depth, const F& f) {
  const auto with_b = [&](auto a) {
    b_is_along_depth ? f(a, Panel<T, Shape::kColumns, true>{})
                     : f(a, Panel<T, Shape::kColumns, false>{});
  };
  a_is_along_depth ? with_b(Panel<T, Shape::kRows, true>{})
                   : with_b(Panel<T, Shape::kRows, false>{});
}

// Calls f(T, uses tensor cores) for a dtype that tiles take.
template <class F>
void with_tile_arithmetic(Element element, bool allows_tf32, const F& f) {
  if (element == Element::Half) {
    f(c10::Half{}, std::true_type{});
  } else if (element == Element::BFloat16) {
    f(c10::BFloat16{}, std::true_type{});
  } else if (allows_tf32) {
    f(float{}, std::true_type{});
  } else {
    f(float{}, std::false_type{});
  }
}

// Calls `f` with the tallest Tile of kWarpColumns columns that divides a block's rows.
template <class T, bool kUsesTensorCores, class F>
void with_narrow_tile(int64_t block_rows, const F& f) {
  if (block_rows % 64 == 0) {
    f(Tile<T, kUsesTensorCores, 64, kWarpColumns>{});
  } else if (block_rows % 32 == 0) {
    f(Tile<T, kUsesTensorCores, 32, kWarpColumns>{});
  } else {
    f(Tile<T, kUsesTensorCores, 16, kWarpColumns>{});
  }
}

}  // namespace sparse_ext::cuda
