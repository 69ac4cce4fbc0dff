// The bookkeeping of a stable counting sort whose input is shared among threads in order.
#pragma once

#include <bit>
#include <utility>
#include <vector>

#include "core/portability.h"

namespace sparse_ext::cpu {

// The bits that any number in [0, bound) needs.
inline int bits_below(int64_t bound) {
  return bound <= 1 ? 0 : static_cast<int>(std::bit_width(static_cast<uint64_t>(bound - 1)));
}

class Partition {
 public:
  // A cache line lies between two threads' counters.
  Partition(int threads, int64_t buckets)
      : threads_(threads), buckets_(buckets), stride_(buckets + 8), cursors_(threads * stride_) {}

  // A thread's count for each bucket, and after start_at() where its next item goes.
  int64_t* cursors(int thread) { return &cursors_[thread * stride_]; }

  // Returns where each bucket starts, and where the last ends.
  std::vector<int64_t> start_at(int64_t place) {
    std::vector<int64_t> starts(buckets_ + 1);
    for (int64_t bucket = 0; bucket < buckets_; ++bucket) {
      starts[bucket] = place;
      for (int thread = 0; thread < threads_; ++thread) {
        place += std::exchange(cursors(thread)[bucket], place);
      }
    }
    starts[buckets_] = place;
    return starts;
  }

 private:
  int threads_;
  int64_t buckets_;
  int64_t stride_;
  std::vector<int64_t> cursors_;
};

}  // namespace sparse_ext::cpu
