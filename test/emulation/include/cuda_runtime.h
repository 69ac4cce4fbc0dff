// A stand-in for the part of CUDA that csrc/cuda/ uses. It is included ahead of every file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>

#define __global__
#define __device__
#define __host__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline

// A device-side assert ends the kernel, and its launch then fails with the rule.
#define SPARSE_FAIL(rule, ...) ::emulation::fail("device-side assert: " rule)

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

using cudaStream_t = struct CUstream_st*;
enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulation {

// The one stream that launches may name, so that work on any other is caught.
cudaStream_t current_stream();
int64_t launch_count();
cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);
[[noreturn]] void fail(const char* reason);

// Waits for the lanes in `mask`, which must all come with the same mask from the same `site`, and
// returns their 32 values.
const unsigned* meet_warp(unsigned mask, unsigned value, int site);
void meet_block(int site);

}  // namespace emulation

const char* cudaGetErrorString(cudaError_t);
cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream);

inline cudaError_t cudaGetLastError() {
  return cudaSuccess;
}

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

// One processor, so that grid-stride loops go round at small sizes.
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 1;
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  const std::tuple<Parameters...> copies(arguments...);
  return emulation::run_grid(*config, [&] { std::apply(kernel, copies); });
}

inline void __syncthreads(int site = __builtin_LINE()) {
  emulation::meet_block(site);
}

inline unsigned __shfl_sync(unsigned mask, unsigned value, int lane, int width = 32,
                            int site = __builtin_LINE()) {
  const unsigned source = (threadIdx.x % 32 & ~(width - 1)) + (lane & (width - 1));
  if (width > 32 || (width & (width - 1)) != 0 || (mask >> source & 1) == 0) {
    emulation::fail("a shuffle has a bad width, or reads a lane outside its mask");
  }
  return emulation::meet_warp(mask, value, site)[source];
}

inline unsigned __ballot_sync(unsigned mask, int predicate, int site = __builtin_LINE()) {
  const unsigned* votes = emulation::meet_warp(mask, predicate != 0 ? 1 : 0, site);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) {
    ballot |= (votes[lane] & 1) << lane;
  }
  return ballot & mask;
}

inline int __popc(unsigned word) {
  return __builtin_popcount(word);
}

inline int __ffs(int word) {
  return __builtin_ffs(word);
}

// Threads switch only where they wait, so these are atomic as they stand.
inline unsigned atomicOr(unsigned* place, unsigned bits) {
  const unsigned old = *place;
  *place = old | bits;
  return old;
}

inline unsigned long long atomicMax(unsigned long long* place, unsigned long long value) {
  const unsigned long long old = *place;
  *place = old < value ? value : old;
  return old;
}
