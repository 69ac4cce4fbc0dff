#include "core/portable/solvers.h"

#include "cpu/kernels.h"
#include "cpu/linalg/solvers.h"
#include "cpu/runtime/executor.h"

namespace sparse_ext::cpu {
namespace {

struct TeamExecutor : Executor {
  // One thread. Vectors that a pass writes are never read at another place in that pass.
  struct Team {
    static bool is_first() { return true; }

    template <class F>
    static void each(Range places, F f) {
#pragma omp simd
      for (int64_t i = places.begin; i < places.end; ++i) {
        f(i);
      }
    }

    template <class F>
    static auto sum(Range places, F f) {
      constexpr int kSums = 4;
      decltype(f(0)) sums[kSums] = {};
      int64_t i = places.begin;
      for (; i + kSums <= places.end; i += kSums) {
        for (int k = 0; k < kSums; ++k) {
          sums[k] = sums[k] + f(i + k);
        }
      }
      for (; i < places.end; ++i) {
        sums[0] = sums[0] + f(i);
      }
      return (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
  };

  // A thread gets the same stretch in every pass, and so finds it in its own cache.
  template <class F>
  static void for_each_team(Stream, int64_t count, int64_t weight, const F& f) {
    const int threads = threads_for(static_cast<double>(count) * static_cast<double>(weight));
    on_threads_with_own_tasks(threads, count, [&](const auto& for_each_task) {
      for_each_task([&](int64_t i) { f(Team{}, i); });
    });
  }
};

}  // namespace

const SolverKernels& solver_kernels() {
  static const SolverKernels table = [] {
    SolverKernels kernels = portable::solver_kernels<TeamExecutor>(solve_triangular);
    kernels.factor = factor;
    kernels.factor_incompletely = factor_incompletely;
    kernels.multiply_whole = multiply_whole;
    kernels.multiply_tall = multiply_tall;
    kernels.correlate_tall = correlate_tall;
    return kernels;
  }();
  return table;
}

}  // namespace sparse_ext::cpu
