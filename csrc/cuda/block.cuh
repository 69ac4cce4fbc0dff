// A whole thread block as one team, for the rare item that is too long for a group.
#pragma once

#include "cuda/launch.cuh"

namespace sparse_ext::cuda {

// It has kThreads threads, and all of them make every call.
class Block {
  struct Shared {
    Word16 values[kThreads];
    unsigned flags[kThreads / kWarp];
  };

 public:
  static Launch each(Stream stream, int64_t count) {
    return {stream, count, kThreads, sizeof(Shared)};
  }

  __device__ int size() const { return kThreads; }
  __device__ int lane() const { return static_cast<int>(threadIdx.x); }

  // As Group's.
  template <class T, class Combine>
  __device__ T reduce(T value, Combine combine, int apart = 1) const {
    static_assert(sizeof(T) <= sizeof(Word16));
    T* values = reinterpret_cast<T*>(shared_memory<Shared>()->values);
    values[lane()] = value;
    __syncthreads();
#pragma unroll 1
    for (int step = kThreads / 2; step >= apart; step /= 2) {
      if (lane() < step) {
        values[lane()] = combine(values[lane()], values[lane() + step]);
      }
      __syncthreads();
    }
    value = values[lane() & (apart - 1)];
    __syncthreads();
    return value;
  }

  // All threads call f(lane) for each thread that `asks`.
  template <class F>
  __device__ void help(bool asks, const F& f) const {
    if (__syncthreads_or(asks ? 1 : 0) == 0) {
      return;
    }
    unsigned* flags = shared_memory<Shared>()->flags;
    const unsigned own = __ballot_sync(0xffffffffU, asks ? 1 : 0);
    if (lane() % kWarp == 0) {
      flags[lane() / kWarp] = own;
    }
    __syncthreads();
#pragma unroll 1
    for (int warp = 0; warp < kThreads / kWarp; ++warp) {
      for (unsigned rest = flags[warp]; rest != 0; rest &= rest - 1) {
        f(warp * kWarp + __ffs(static_cast<int>(rest)) - 1);
      }
    }
  }
};

}  // namespace sparse_ext::cuda
