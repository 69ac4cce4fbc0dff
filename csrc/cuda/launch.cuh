// Checked launches of grid-stride kernels.
#pragma once

#include <cuda_runtime.h>

#include <cstring>

#include "core/kernels.h"

alignas(128) extern __shared__ unsigned char sparse_ext_shared[];

namespace sparse_ext::cuda {

constexpr int kWarp = 32;
constexpr int kThreads = 256;
constexpr int kInFlight = 4;  // Scattered loads that a thread starts before it waits for one.

// Blocks on a processor, for the __launch_bounds__ of kernels that gather. Told nothing, ptxas
// saves registers by waiting for one load before it starts the next.
template <class T>
constexpr int kResidentBlocks = sizeof(T) <= 4 ? 3 : 2;

// Other dtypes get only the most general form of each kernel.
template <class T>
constexpr bool kIsTuned = kIsHalf<T> || std::is_floating_point_v<T>;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    cudaGetLastError();  // Clears it, or the next launch of any library would report it again.
    throw_fault("CUDA error: ", cudaGetErrorString(status));
  }
}

inline int current_device() {
  int device = 0;
  check(cudaGetDevice(&device));
  return device;
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, current_device()));
  return value;
}

inline int processors() {
  return device_attribute(cudaDevAttrMultiProcessorCount);
}

// For one thread block. Every GPU from Ampere on offers 99 KB.
inline int most_shared_bytes() {
  return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
}

struct Launch {
  Stream stream;
  int64_t blocks;  // Wanted. The kernel loops if it gets fewer, and is not launched for none.
  int threads = kThreads;
  size_t shared_bytes = 0;
  bool loops = true;
};

// For a kernel with no registers to spare for a loop over its items.
inline Launch one_block_each(Stream stream, int64_t count, int threads, size_t shared_bytes) {
  SPARSE_REQUIRE(count <= INT32_MAX, "the result has too many tiles for one launch", "");
  return {stream, count, threads, shared_bytes, /*loops=*/false};
}

template <class... Parameters, class... Arguments>
void launch(const Launch& shape, void (*kernel)(Parameters...), const Arguments&... arguments) {
  // NOLINTNEXTLINE(bugprone-sizeof-expression): some parameters are pointers.
  static_assert((sizeof(Parameters) + ...) <= 32764, "the limit on arguments since CUDA 12.1");
  if (shape.blocks <= 0) {
    return;
  }
  constexpr int kThreadsPerProcessor = 8192;  // Several waves, which evens out uneven work.
  constexpr size_t kSharedWithoutAsking = size_t{48} * 1024;
  if (shape.shared_bytes > kSharedWithoutAsking) {
    check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel),
                               cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(shape.shared_bytes)));
  }
  cudaLaunchConfig_t config{};
  const int most = shape.loops ? processors() * (kThreadsPerProcessor / shape.threads) : INT32_MAX;
  config.gridDim = dim3(static_cast<unsigned>(smaller<int64_t>(shape.blocks, most)));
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

// The launch's shared_bytes.
template <class T>
__device__ __forceinline__ T* shared_memory() {
  return reinterpret_cast<T*>(sparse_ext_shared);
}

// For a pointer to global memory that a loop adds offsets to. The compiler would otherwise hold it
// as an index, and add the array's start at every use.
template <class T>
__device__ __forceinline__ const T* in_registers(const T* pointer) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
#endif
  return pointer;
}

// What is computed from the result is computed anew, and not held in registers from earlier.
__device__ __forceinline__ int64_t unknown_to_the_compiler(int64_t value) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+l"(value));
#endif
  return value;
}

// Where one step of a product's depth lies in the two operands.
struct alignas(16) DepthOffsets {
  int64_t a;
  int64_t b;
};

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
struct alignas(sizeof(T) * kCount) Bundle {
  T at[kCount];
};

// These two go through a word, which keeps the compiler from splitting the access.
template <int kCount, class T>
__device__ __forceinline__ Bundle<T, kCount> load_bundle(const T* from) {
  Bundle<T, kCount> bundle;
  if constexpr (sizeof(bundle) == sizeof(uint4)) {
    const uint4 word = *reinterpret_cast<const uint4*>(from);
    memcpy(static_cast<void*>(&bundle), &word, sizeof(bundle));
  } else {
    bundle = *reinterpret_cast<const Bundle<T, kCount>*>(from);
  }
  return bundle;
}

template <int kCount, class T>
__device__ __forceinline__ void store_bundle(T* to, const Bundle<T, kCount>& bundle) {
  if constexpr (sizeof(bundle) == sizeof(uint4)) {
    uint4 word;
    memcpy(&word, &bundle, sizeof(bundle));
    *reinterpret_cast<uint4*>(to) = word;
  } else {
    *reinterpret_cast<Bundle<T, kCount>*>(to) = bundle;
  }
}

template <class T>
constexpr int kPerVector = 16 / static_cast<int>(sizeof(T));

inline Matrices transposed(const Matrices& matrices) {
  return {matrices.data, matrices.start, matrices.column_stride, matrices.row_stride};
}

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
