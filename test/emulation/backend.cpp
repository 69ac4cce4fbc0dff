// The emulated GPU as a backend, for the tests to install through ctypes.
#include "core/backend.h"

#include <algorithm>
#include <atomic>

#include "cuda/kernels.h"

namespace {

std::atomic<int64_t> host_waits = 0;

}  // namespace

extern "C" {

SPARSE_API const sparse_ext::Backend* emulation_backend() {
  static const sparse_ext::Backend backend{
      .kernels = &sparse_ext::cuda::kernels(),
      .faults_are_fatal = true,
      .current_stream = [](int) -> sparse_ext::Stream { return emulation::current_stream(); },
      .is_capturing = nullptr,
      .on_host_wait = [] { ++host_waits; },
      // Fresh memory holds NaN as a value, and -1 as an index.
      .on_allocate =
          [](void* data, size_t bytes) {
            std::fill_n(static_cast<unsigned char*>(data), bytes, 0xff);
          }};
  return &backend;
}

SPARSE_API int64_t emulation_host_waits() {
  return host_waits;
}

SPARSE_API int64_t emulation_launches() {
  return emulation::launch_count();
}
}
