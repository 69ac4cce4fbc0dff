// Softmax along any dimension, as a softmax over rows that offsets mark out.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/searchsorted.h>

#include <numeric>

#include "native/sparse.h"
#include "ops/dispatch.h"
#include "ops/value_rows.h"

namespace sparse_ext {
namespace {

// `axis` is the dimension of the values that a row takes in, besides a line's entries; 0 for none.
Tensor softmax_of_lines(const Tensor& values, const Tensor& offsets, int64_t axis) {
  const DimVector entry = concrete(values.sym_sizes().slice(1));
  const IntArrayRef sizes = entry;
  const DimVector shape = axis == 0 ? DimVector{1, 1, product(sizes)}
                                    : DimVector{product(sizes.slice(0, axis - 1)), sizes[axis - 1],
                                                product(sizes.slice(axis))};
  return call::row_softmax(as_rows(values, values.sym_size(0), shape), offsets)
      .view_symint(values.sym_sizes());
}

Tensor along_lines(const Sparse& input) {
  const Format& format = input.format;
  return softmax_of_lines(input.values, input.indices[0],
                          !format.is_blocked()       ? 0
                          : format.is_column_major() ? 1
                                                     : 2);
}

// Sorts the cells so that each row's are together. Memory follows the NSE, however many rows exist.
Tensor along_any_sparse_dim(const Sparse& input, int64_t dim) {
  const Format& format = input.format;
  DimVector dims(format.dim());
  std::iota(dims.begin(), dims.end(), 0);
  std::rotate(dims.begin() + dim, dims.begin() + dim + 1, dims.begin() + format.sparse_dim());
  const int64_t unit = format.dense_size();
  const Format rows{
      Layout::Sparse, {format.numel() / unit / format.shape[dim], format.shape[dim], unit}, 1};
  const auto [values, none, indices, order, target, largest] =
      call::rearrange(input.values, input.indices, format.encode(), rows.encode(), dims, unit,
                      /*merge=*/false, /*with_maps=*/true, at::kLong);
  // Each cell gives its row's start: the last line of each row then spans it, and the rest are
  // empty.
  const Tensor row = indices[0];
  const Tensor offsets =
      at::cat({at::searchsorted(row, row), row.new_full({1}, at::Scalar(row.sym_size(0)))});
  return call::spread_values(softmax_of_lines(values, offsets, 0), order, std::nullopt,
                             row.sym_size(0))
      .view_symint(input.values.sym_sizes());
}

}  // namespace

Sparse softmaxed(const Sparse& original, int64_t requested_dim) {
  const int64_t dim = wrapped_dim("dim", requested_dim, original.format.dim());
  const Sparse input = coalesced(original);
  const Format& format = input.format;
  input.check_contents();
  if (dim >= format.sparse_dim() || format.numel() == 0) {
    const Tensor each_entry =
        at::arange(at::Scalar(input.nse() + 1), input.values.options().dtype(at::kLong));
    const int64_t axis = dim >= format.sparse_dim() ? input.values.dim() - (format.dim() - dim) : 0;
    return input.with_values(softmax_of_lines(input.values, each_entry, axis));
  }
  if (format.is_coo() || dim < format.sparse_dim() - 2) {
    return input.with_values(along_any_sparse_dim(input, dim));
  }
  if (format.is_column_major() == (dim == format.sparse_dim() - 2)) {
    return input.with_values(along_lines(input));
  }
  const Sparse flipped = converted(
      input, {.layout = compressed_layout(format.is_blocked(), !format.is_column_major())});
  return input.with_values(rearranged(flipped.with_values(along_lines(flipped)), format).values);
}

}  // namespace sparse_ext
