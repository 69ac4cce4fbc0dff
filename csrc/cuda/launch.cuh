// Checked launches of grid-stride kernels.
#pragma once

#include <cuda_runtime.h>

#include "core/kernels.h"

namespace sparse_ext::cuda {

constexpr int kWarp = 32;
constexpr int kThreads = 256;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    cudaGetLastError();  // Clears it, or the next launch of any library would report it again.
    throw_fault("CUDA error: ", cudaGetErrorString(status));
  }
}

struct Launch {
  Stream stream;
  int64_t blocks;  // Wanted. The kernel loops if it gets fewer, and is not launched for none.
  int threads = kThreads;
  size_t shared_bytes = 0;
};

template <class... Parameters, class... Arguments>
void launch(const Launch& shape, void (*kernel)(Parameters...), const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "CUDA's limit on a kernel's arguments");
  if (shape.blocks <= 0) {
    return;
  }
  constexpr int kThreadsPerProcessor = 8192;  // Several waves, which evens out uneven work.
  int device = 0;
  int processors = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(
      smaller<int64_t>(shape.blocks, processors * (kThreadsPerProcessor / shape.threads))));
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(shape.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

inline Launch one_thread_each(Stream stream, int64_t count) {
  return {stream, ceil_div(larger<int64_t>(count, 0), kThreads)};
}

__device__ __forceinline__ int64_t thread_index() {
  return static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

__device__ __forceinline__ int64_t thread_count() {
  return static_cast<int64_t>(gridDim.x) * blockDim.x;
}

// A factor for sums. One of 1 is left out, since a complex product would turn an infinity into NaN.
template <class Sum>
struct Scale {
  explicit Scale(const Constant& scale) : applies(!scale.is_one()), factor(scale.as<Sum>()) {}

  __device__ Sum operator()(Sum sum) const { return applies ? sum * factor : sum; }

  bool applies;
  Sum factor;
};

// Values that one instruction loads or stores.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  T at[kCount];
};

template <class T>
constexpr int kPerVector = 16 / static_cast<int>(sizeof(T));

// Whether every row of `columns` elements can be read as whole 16-byte vectors.
template <class T>
bool has_vector_rows(const Matrices& matrices, int64_t columns) {
  int64_t strides = matrices.row_stride | columns;
  for (const int64_t stride : matrices.start.stride) {
    strides |= stride;
  }
  return matrices.column_stride == 1 && address_of(matrices.data) % 16 == 0 &&
         strides % kPerVector<T> == 0;
}

}  // namespace sparse_ext::cuda
