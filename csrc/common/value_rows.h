// Small compositions over entries, whose number may be symbolic.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/searchsorted.h>

#include "common/sizes.h"

namespace sparse_ext {

inline at::Tensor as_rows(const at::Tensor& values, const SymInt& rows, SymIntArrayRef row_shape) {
  return values.reshape_symint(joined(SymIntArrayRef(rows), row_shape));
}

// Offsets with one line for each of the sorted `keys`, so that the host need not learn how many
// differ. The last line of each run of equal keys spans that run, and the others are empty.
inline at::Tensor offsets_of_runs(const at::Tensor& keys) {
  return at::cat({at::searchsorted(keys, keys), keys.new_full({1}, at::Scalar(keys.sym_size(0)))});
}

// 0, step, 2 * step, ..., with the options of `like`.
inline at::Tensor multiples_of(const SymInt& step, const SymInt& count, const at::Tensor& like) {
  return at::arange(at::Scalar(count), like.options()).mul(at::Scalar(step));
}

// The offsets of `copies` of a pattern, end to end.
inline at::Tensor repeated_offsets(const at::Tensor& offsets, const SymInt& nse,
                                   const SymInt& copies) {
  const at::Tensor before = multiples_of(nse, copies, offsets).unsqueeze(1);
  return at::cat({offsets.slice(0, 0, 1), offsets.slice(0, 1).add(before).flatten()});
}

// The line of each entry, as int64: the number of lines that end at or before it.
inline at::Tensor line_of_each(const at::Tensor& offsets, const SymInt& nse) {
  const at::Tensor ends = offsets.slice(0, 1).to(at::kLong).clamp(0, at::Scalar(nse));
  return ends.new_zeros_symint({nse + 1})
      .scatter_add(0, ends, ends.new_ones({}).expand_as(ends))
      .slice_symint(0, 0, nse)
      .cumsum(0);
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
