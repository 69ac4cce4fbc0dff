#include "core/portable/solvers.h"
#include "cuda/executor.cuh"
#include "cuda/group.cuh"
#include "cuda/kernels.h"
#include "cuda/triangular.cuh"

namespace sparse_ext::cuda {

// A thread block.
struct Team {
  static constexpr int kWarps = kThreads / kWarp;
  static constexpr size_t kLargestSum = 32;

  __device__ bool is_first() const { return threadIdx.x == 0; }

  template <class F>
  __device__ void each(Range places, const F& f) const {
#pragma unroll 2
    for (int64_t i = places.begin + threadIdx.x; i < places.end; i += kThreads) {
      f(i);
    }
  }

  template <class F>
  __device__ auto sum(Range places, const F& f) const {
    using Sum = decltype(f(0));
    static_assert(sizeof(Sum) <= kLargestSum);
    Sum own{};
    each(places, [&](int64_t i) { own = own + f(i); });
    own = Group(kWarp).sum(own);
    Sum* of_warps = shared_memory<Sum>();
    if (threadIdx.x % kWarp == 0) {
      of_warps[threadIdx.x / kWarp] = own;
    }
    __syncthreads();
    Sum total = of_warps[0];
    for (int warp = 1; warp < kWarps; ++warp) {
      total = total + of_warps[warp];
    }
    __syncthreads();
    return total;
  }
};

template <class F>
__global__ void __launch_bounds__(kThreads, 2)
    for_each_team_kernel(int64_t count, const __grid_constant__ F f) {
  for (int64_t i = blockIdx.x; i < count; i += gridDim.x) {
    f(Team{}, i);
  }
}

struct TeamExecutor : Executor {
  using Team = cuda::Team;

  template <class F>
  static void for_each_team(Stream stream, int64_t count, int64_t /*weight*/, const F& f) {
    launch({stream, count, kThreads, Team::kWarps * Team::kLargestSum}, for_each_team_kernel<F>,
           count, f);
  }
};

const SolverKernels& solver_kernels() {
  static const SolverKernels table = portable::solver_kernels<TeamExecutor>(solve_triangular);
  return table;
}

}  // namespace sparse_ext::cuda
