// A power-of-two part of a warp whose lanes work on one item together.
#pragma once

#include "cuda/launch.cuh"

namespace sparse_ext::cuda {

// The smallest group with a lane for each of `work` things, or a whole warp.
inline int group_size_for(int64_t work) {
  int size = 1;
  while (size < kWarp && size < work) {
    size *= 2;
  }
  return size;
}

inline Launch one_group_each(Stream stream, int64_t count, int size, size_t thread_bytes = 0) {
  return {stream, ceil_div(count, kThreads / size), kThreads, kThreads * thread_bytes};
}

class Group {
 public:
  __device__ explicit Group(int size)
      : size_(size),
        lane_(static_cast<int>(threadIdx.x) & (size - 1)),
        mask_(0xffffffffU >> (kWarp - size) << (threadIdx.x % kWarp - lane_)) {}

  __device__ int size() const { return size_; }
  __device__ int lane() const { return lane_; }
  // For a grid-stride loop with one item for each group.
  __device__ int64_t index() const { return thread_index() >> (__ffs(size_) - 1); }
  __device__ int64_t count() const { return thread_count() >> (__ffs(size_) - 1); }

  // Of a word with a bit for each lane.
  __device__ bool has_bit(unsigned bits) const { return (bits >> lane_ & 1) != 0; }
  __device__ int bits_before(unsigned bits) const { return __popc(bits & ((1U << lane_) - 1)); }

  // Orders the lanes' accesses to memory.
  __device__ void sync() const { __syncwarp(mask_); }

  // The `value` of another lane of the group.
  template <class T>
  __device__ T from_lane(T value, int lane) const {
    unsigned words[sizeof(T) / 4];
    memcpy(words, &value, sizeof(T));
    SPARSE_UNROLL
    for (unsigned& word : words) {
      word = __shfl_sync(mask_, word, lane, size_);
    }
    memcpy(&value, words, sizeof(T));
    return value;
  }

  // Combines all lanes' values with a commutative function, in a fixed tree. With a power of two
  // for `apart`, only those of lanes that are a multiple of it apart.
  template <class T, class Combine>
  __device__ T reduce(T value, Combine combine, int apart = 1) const {
    for (int step = size_ / 2; step >= apart; step /= 2) {
      value = combine(value, from_lane(value, lane_ ^ step));
    }
    return value;
  }

  template <class T>
  __device__ T sum(T value, int apart = 1) const {
    return reduce(
        value, [](T a, T b) { return a + b; }, apart);
  }

  // The sum over the lanes before this one.
  __device__ int sum_before(int value) const {
    int sum = value;
    for (int step = 1; step < size_; step *= 2) {
      const int earlier = from_lane(sum, larger(lane_ - step, 0));
      sum += lane_ >= step ? earlier : 0;
    }
    return sum - value;
  }

 private:
  int size_;
  int lane_;
  unsigned mask_;
};

}  // namespace sparse_ext::cuda
