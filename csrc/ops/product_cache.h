// What products keep of a pattern that is used again, so that they read or launch less: 16-bit
// indices, a bitmap and the longest line. Each is made when it is asked for the second time, so a
// pattern that is used once pays for none.
#pragma once

#include <c10/util/FunctionRef.h>

#include <mutex>

#include "ops/device.h"
#include "ops/mailbox.h"

namespace sparse_ext {

// The pattern's lines are sorted.
Tensor bitmap_of(const Device& device, const Compressed& pattern);

class ProductCache {
 public:
  // A longest line that is out of date costs only time, so it is kept in any case.
  explicit ProductCache(bool keeps_arrays) : keeps_arrays_(keeps_arrays) {}

  // A bound on the entries of a line, which is exact once it has arrived. The host does not wait.
  int64_t longest_line(const Device& device, const SpmmTask& task);
  // These are as SpmmTask describes them, or undefined.
  Tensor short_plain(const Device& device, const Compressed& pattern);
  Tensor bitmap(const Device& device, const Compressed& pattern);

 private:
  struct Entry {
    std::optional<int64_t> asked_width;  // Formats of several widths may share the indices.
    Tensor tensor;
  };

  Tensor get(Entry& entry, int64_t width, c10::function_ref<Tensor()> make);

  const bool keeps_arrays_;
  std::mutex mutex_;
  int64_t requests_for_longest_ = 0;
  std::unique_ptr<Mailbox> longest_line_;
  Entry short_plain_;
  Entry bitmap_;
};

}  // namespace sparse_ext
