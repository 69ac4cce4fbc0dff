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
  const at::ScalarType dtype = values.scalar_type();
  if (c10::isBarebonesUnsignedType(dtype)) {  // where() lacks these in torch 2.11.
    const auto same_size = dtype == at::kUInt16   ? at::kShort
                           : dtype == at::kUInt32 ? at::kInt
                                                  : at::kLong;
    return kept(values.view(same_size), keep).view(dtype);
  }
  return values.where(keep, values.new_zeros({}));
}

}  // namespace sparse_ext
