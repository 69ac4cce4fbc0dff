#pragma once

#include "ops/device.h"

namespace sparse_ext {

// The task that merges contiguous `in` into `out`, both cut into rows of `row_size` > 0 elements.
// One of the maps may be undefined.
MoveTask move_task(const Tensor& in, const Tensor& out, const Tensor& source, const Tensor& target,
                   int64_t row_size);

}  // namespace sparse_ext
