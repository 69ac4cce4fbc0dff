// The only file that sees both torch and the CUDA runtime.
#include "core/backend.h"

#ifdef SPARSE_EXT_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include "cuda/kernels.h"
#include "cuda/scratch.h"
#endif

namespace sparse_ext {

#ifdef SPARSE_EXT_WITH_CUDA
void* cuda::allocate_scratch(Stream stream, size_t bytes) {
  return c10::cuda::CUDACachingAllocator::raw_alloc_with_stream(bytes,
                                                                static_cast<cudaStream_t>(stream));
}

void cuda::release_scratch(void* data) noexcept {
  c10::cuda::CUDACachingAllocator::raw_delete(data);
}
#endif

const Backend* cuda_backend() {
#ifdef SPARSE_EXT_WITH_CUDA
  static const Backend backend{
      .kernels = &cuda::kernels(),
      .traits = kGpuTraits,
      .current_stream = [](int device) -> Stream {
        return c10::cuda::getCurrentCUDAStream(static_cast<c10::DeviceIndex>(device)).stream();
      },
      .is_capturing =
          [](Stream stream) {
            cudaStreamCaptureStatus status{};
            C10_CUDA_CHECK(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status));
            return status != cudaStreamCaptureStatusNone;
          },
      .memory_bytes =
          [] {
            size_t unused = 0;
            size_t total = 0;
            C10_CUDA_CHECK(cudaMemGetInfo(&unused, &total));
            return total;
          }};
  return &backend;
#else
  return nullptr;
#endif
}

}  // namespace sparse_ext
