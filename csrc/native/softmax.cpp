// Softmax along any dimension, as a softmax over rows that offsets mark out.
#include <ATen/ops/arange.h>

#include "common/value_rows.h"
#include "native/front.h"
#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

// `axis` is the dimension of the values that a row takes in, besides a line's entries; 0 for none.
Tensor softmax_of_lines(const Tensor& values, const Tensor& offsets, int64_t axis) {
  const SymIntArrayRef sizes = values.sym_sizes().slice(1);
  const SymDimVector shape = axis == 0 ? SymDimVector{1, 1, product(sizes)}
                                       : SymDimVector{product(sizes.slice(0, axis - 1)),
                                                      sizes[axis - 1], product(sizes.slice(axis))};
  return call::row_softmax(as_rows(values, values.sym_size(0), shape), offsets)
      .reshape_symint(values.sym_sizes());
}

Tensor along_lines(const Sparse& input) {
  const SymFormat& format = input.format;
  return softmax_of_lines(input.values, input.indices[0],
                          !format.is_blocked()       ? 0
                          : format.is_column_major() ? 1
                                                     : 2);
}

// Sorts the cells so that each row's are together. Memory follows the NSE, however many rows exist.
Tensor along_any_sparse_dim(const Sparse& input, int64_t dim) {
  const SymFormat& format = input.format;
  DimVector dims = identity_order(format.dim());
  std::rotate(dims.begin() + dim, dims.begin() + dim + 1, dims.begin() + format.sparse_dim());
  const SymIntArrayRef cells = format.sparse_shape();
  const SymInt rows = product(cells.slice(0, dim)) * product(cells.slice(dim + 1));
  const SymFormat by_row{Layout::Sparse, {rows, cells[dim], format.dense_size()}, 1};
  const Rearranged sorted =
      rearrange(input.values, input.indices, SymRearrangement{format, by_row, dims},
                {.unit = format.dense_size(), .with_maps = true});
  return call::spread_values(softmax_of_lines(sorted.values, offsets_of_runs(sorted.plain[0]), 0),
                             sorted.source, std::nullopt, sorted.source.sym_size(0))
      .reshape_symint(input.values.sym_sizes());
}

}  // namespace

Sparse softmaxed(const Sparse& original, int64_t requested_dim) {
  const int64_t dim = wrapped_dim("dim", requested_dim, original.format.dim());
  const Sparse input = coalesced(original);
  const SymFormat& format = input.format;
  input.check_contents();
  if (dim >= format.sparse_dim() || format.numel() == 0) {
    const Tensor each_entry =
        at::arange(at::Scalar(input.nse() + 1), input.values.options().dtype(at::kLong));
    const int64_t axis = dim >= format.sparse_dim() ? input.values.dim() - (format.dim() - dim) : 0;
    return input.with_values(softmax_of_lines(input.values, each_entry, axis));
  }
  if (format.is_coo() || dim < format.batch_dim()) {
    return input.with_values(along_any_sparse_dim(input, dim));
  }
  if (format.is_column_major() == (dim == format.batch_dim())) {
    return input.with_values(along_lines(input));
  }
  if (is_hypersparse(format.matrices() * format.width(), input.nse() + format.offset_count())) {
    return input.with_values(along_any_sparse_dim(input, dim));
  }
  const Sparse flipped = converted(
      input, {.layout = compressed_layout(format.is_blocked(), !format.is_column_major())});
  return input.with_values(rearranged(flipped.with_values(along_lines(flipped)), format).values);
}

Tensor softmax(const Tensor& s, int64_t dim) {
  const OperatorName scope("softmax");
  const Operand input("s", s, Zeros::Matter);
  const bool has_infinity = c10::isFloatingType(s.scalar_type()) && s.element_size() > 1;
  return on_pattern_of(input, has_infinity ? -INFINITY : 0, softmaxed, dim);
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define(m, "softmax(Tensor s, int dim=-1) -> Tensor", softmax);
  define_ragged(m, "softmax", "int dim", softmaxed);
}

}  // namespace sparse_ext
