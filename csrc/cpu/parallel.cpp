#include "cpu/parallel.h"

#include <ATen/Parallel.h>
#include <sys/mman.h>

namespace sparse_ext::cpu {

int threads_for(double cost) {
  constexpr double kCostPerThread = 12000;  // Several times what it takes to wake one.
  if (cost < 2 * kCostPerThread || at::in_parallel_region()) {
    return 1;
  }
  return static_cast<int>(smaller<double>(at::get_num_threads(), cost / kCostPerThread));
}

void run_on_threads(int threads, void (*body)(const void*, int), const void* context) {
  at::parallel_for(0, threads, 1, [&](int64_t begin, int64_t end) {
    for (int64_t thread = begin; thread < end; ++thread) {
      body(context, static_cast<int>(thread));
    }
  });
}

void* allocate_aligned(size_t bytes) {
  const bool is_large = bytes >= kLargeAllocation;
  if (is_large && bytes % kLargeAllocation >= kLargeAllocation / 8) {
    bytes += kLargeAllocation - bytes % kLargeAllocation;  // One more huge page is the cheaper.
  }
  void* data = nullptr;
  if (posix_memalign(&data, is_large ? kLargeAllocation : 64, bytes) != 0) {
    return nullptr;
  }
#ifdef MADV_HUGEPAGE
  if (is_large) {
    madvise(data, bytes, MADV_HUGEPAGE);  // Only advice: failure changes nothing but speed.
  }
#endif
  return data;
}

}  // namespace sparse_ext::cpu
