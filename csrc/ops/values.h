// Moves of values that several operators share.
#pragma once

#include "ops/pattern.h"

namespace sparse_ext {

// The task that merges contiguous `in` into `out`, both cut into rows of `row_size` > 0 elements.
// One of the maps may be undefined.
MoveTask move_task(const Tensor& in, const Tensor& out, const Tensor& source, const Tensor& target,
                   int64_t row_size);

// The values that `pattern` stores, of the memory of `dense` seen with `format` and `strides`.
Tensor gathered(const Device& device, const Pattern& pattern, const Format& format,
                const Tensor& dense, IntArrayRef strides);

}  // namespace sparse_ext
