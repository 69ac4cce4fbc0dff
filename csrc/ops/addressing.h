// Where a format's stored elements lie in a strided tensor, and in another format.
#pragma once

#include "common/rearrangement.h"
#include "core/tasks.h"

namespace sparse_ext {

// Sizes and strides, outermost first. Axes of size 1 vanish and adjoining ones merge.
class Axes {
 public:
  Axes() = default;
  Axes(IntArrayRef sizes, IntArrayRef strides);

  Axes& add(int64_t size, int64_t stride);
  // The length of the innermost axis if its stride is 1, else 1.
  int64_t run() const;
  // The same places in steps of `unit`, which divides run().
  Axes in_units(int64_t unit) const;
  // The same set of places, in rising order where they do not overlap.
  Axes in_memory_order() const;
  // The gcd of the strides, without that of the run.
  int64_t common_stride() const;
  IndexMap map() const;

 private:
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> axes_;
};

// A format laid over a tensor with the given strides, each element `element_size` positions long.
struct Addressing {
  Addressing(const Format& format, IntArrayRef strides, int64_t element_size = 1);

  // The longest pieces that are contiguous in both the values and the tensor, and aligned.
  int64_t unit() const;

  DimVector coo;
  Axes batch;
  Axes line;  // With the batch.
  int64_t line_stride = 0;
  int64_t plain_stride = 0;
  Axes inner;
};

// From a position in a format's row-major order to the place of its unit, were the format full.
KeyMap key_map(const Format& to, int64_t unit);

}  // namespace sparse_ext
