// Views of values whose first size, the NSE, may be symbolic.
#pragma once

#include <ATen/core/Tensor.h>

namespace sparse_ext {

inline at::Tensor as_rows(const at::Tensor& values, const c10::SymInt& rows,
                          at::IntArrayRef row_shape) {
  c10::SymDimVector shape{rows};
  shape.append(row_shape.begin(), row_shape.end());
  return values.reshape_symint(shape);
}

// Zeroes the values where `keep`, whose shape is the start of theirs, is false.
inline at::Tensor kept(const at::Tensor& values, at::Tensor keep) {
  while (keep.dim() < values.dim()) {
    keep = keep.unsqueeze(-1);
  }
  return values.where(keep, values.new_zeros({}));
}

}  // namespace sparse_ext
