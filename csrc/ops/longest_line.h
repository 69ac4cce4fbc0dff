// The most entries in any line of a pattern, which the host learns without waiting for a GPU.
#pragma once

#include <mutex>

#include "ops/device.h"

namespace sparse_ext {

class LongestLine {
 public:
  // `bound` until it is known. The second call starts to measure: a pattern used once pays nothing.
  int64_t at_most(int64_t bound, const Device& device, const Compressed& pattern) {
    const std::lock_guard lock(mutex_);
    if (std::exchange(was_asked_, true) && !sizes_.defined()) {
      const Tensor sizes = device.zeros({2});
      device.run(device.kernels().patterns.measure, pattern.offsets, pattern.all_lines(), 1,
                 sizes.mutable_data_ptr<int64_t>());
      sizes_ = device.send_to_host(sizes);
    }
    const int64_t longest =
        sizes_.defined() ? __atomic_load_n(sizes_.const_data_ptr<int64_t>() + 1, __ATOMIC_RELAXED)
                         : -1;
    return longest < 0 ? bound : longest;
  }

 private:
  std::mutex mutex_;
  bool was_asked_ = false;
  Tensor sizes_;
};

}  // namespace sparse_ext
