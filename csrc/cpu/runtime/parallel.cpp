#include "cpu/runtime/parallel.h"

#include <ATen/Parallel.h>
#include <sys/mman.h>

#include <fstream>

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

namespace {

// sysconf would give the last cache's sum over a whole socket, of which a core may reach an eighth.
size_t cache_bytes(const char* index, size_t otherwise) {
  size_t kilobytes = 0;
  std::ifstream(std::string("/sys/devices/system/cpu/cpu0/cache/") + index + "/size") >> kilobytes;
  return kilobytes > 0 ? kilobytes * 1024 : otherwise;
}

}  // namespace

int64_t first_cache_bytes() {
  static const auto bytes = static_cast<int64_t>(cache_bytes("index0", 1 << 15));
  return bytes;
}

size_t last_cache_bytes() {
  static const size_t bytes = cache_bytes("index3", SIZE_MAX);
  return bytes;
}

// They could not stay in cache until the next call in any case. It is known to pay only on an EPYC.
bool should_pass_through([[maybe_unused]] size_t bytes) {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") && bytes > last_cache_bytes() / 4 * 3;
#else
  return false;
#endif
}

// The block comes from plain malloc, which then reuses freed ones as it does for torch's tensors.
// Its address is kept just before the data.
void* allocate_aligned(size_t bytes) {
  constexpr size_t kCacheLine = 64;
  const bool is_large = bytes >= kLargeAllocation;
  const size_t alignment = is_large ? kLargeAllocation : kCacheLine;
  if (is_large && bytes % kLargeAllocation >= kLargeAllocation / 8) {
    bytes += kLargeAllocation - bytes % kLargeAllocation;  // One more huge page is the cheaper.
  }
  void* block = nullptr;
  if (posix_memalign(&block, is_large ? sizeof(void*) : kCacheLine, bytes + alignment) != 0) {
    return nullptr;
  }
  char* data =
      static_cast<char*>(block) + (alignment - reinterpret_cast<uintptr_t>(block) % alignment);
  reinterpret_cast<void**>(data)[-1] = block;
#ifdef MADV_HUGEPAGE
  if (is_large) {
    madvise(data, bytes, MADV_HUGEPAGE);  // Only advice: failure changes nothing but speed.
  }
#endif
  return data;
}

void release_aligned(void* data) {
  if (data != nullptr) {
    std::free(static_cast<void**>(data)[-1]);
  }
}

}  // namespace sparse_ext::cpu
