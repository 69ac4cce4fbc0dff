// Softmax and its logarithm along any dimension, over rows that offsets mark out.
#include <ATen/ops/arange.h>

#include "common/value_rows.h"
#include "native/front.h"
#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

// `axis` is the dimension of the values that a row takes in, besides a line's entries; 0 for none.
Tensor on_lines(const Tensor& values, const Tensor& offsets, int64_t axis, RowFunction function) {
  const SymIntArrayRef sizes = values.sym_sizes().slice(1);
  const SymDimVector shape = axis == 0 ? SymDimVector{1, 1, product(sizes)}
                                       : SymDimVector{product(sizes.slice(0, axis - 1)),
                                                      sizes[axis - 1], product(sizes.slice(axis))};
  return function(as_rows(values, values.sym_size(0), shape), offsets)
      .reshape_symint(values.sym_sizes());
}

Tensor along_lines(const Sparse& input, RowFunction function) {
  const SymFormat& format = input.format;
  return on_lines(input.values, input.indices[0],
                  !format.is_blocked()       ? 0
                  : format.is_column_major() ? 1
                                             : 2,
                  function);
}

// Sorts the cells so that each row's are together. Memory follows the NSE, however many rows exist.
Tensor along_any_sparse_dim(const Sparse& input, int64_t dim, RowFunction function) {
  const SymFormat& format = input.format;
  DimVector dims = identity_order(format.dim());
  std::rotate(dims.begin() + dim, dims.begin() + dim + 1, dims.begin() + format.sparse_dim());
  const SymIntArrayRef cells = format.sparse_shape();
  const SymInt rows = product(cells.slice(0, dim)) * product(cells.slice(dim + 1));
  const SymFormat by_row{Layout::Sparse, {rows, cells[dim], format.dense_size()}, 1};
  const Rearranged sorted =
      rearrange(input.values, input.indices, SymRearrangement{format, by_row, dims},
                {.unit = format.dense_size(), .with_maps = true});
  return call::spread_values(on_lines(sorted.values, offsets_of_runs(sorted.plain[0]), 0, function),
                             sorted.source, std::nullopt, sorted.source.sym_size(0))
      .reshape_symint(input.values.sym_sizes());
}

Tensor log_softmax_of_rows(const Tensor& rows, const Tensor& offsets) {
  const Tensor weights = call::row_softmax(rows.detach(), offsets).to(at::kDouble);
  // The mean under those weights is within log(n) of the largest. A second pass takes out what
  // rounding left of it.
  Tensor shifted = rows.to(at::kDouble);
  const Tensor total = call::row_sum(weights, offsets).clamp_min(0.5);
  for (int pass = 0; pass < 2; ++pass) {
    const Tensor terms = shifted.detach().masked_fill(weights.eq(0), 0).mul(weights);
    shifted = shifted.sub(call::row_sum(terms, offsets).div(total));
  }
  const Tensor sums = call::row_sum(shifted.exp(), offsets);
  return shifted.sub(sums.masked_fill(sums.eq(0), 1).log()).to(rows.scalar_type());
}

Sparse log_softmaxed(const Sparse& original, int64_t dim) {
  const Sparse input = coalesced(original);
  return input.with_values(along_dim(input, dim, log_softmax_of_rows));
}

Tensor on_scores(const char* name, const Tensor& s, int64_t dim, decltype(softmaxed)* function) {
  const OperatorName scope(name);
  const Operand input("s", s, Zeros::Matter);
  const bool has_infinity = c10::isFloatingType(s.scalar_type()) && s.element_size() > 1;
  return on_pattern_of(input, has_infinity ? -INFINITY : 0, function, dim);
}

}  // namespace

Tensor along_dim(const Sparse& input, int64_t requested_dim, RowFunction function) {
  const SymFormat& format = input.format;
  const int64_t dim = wrapped_dim("dim", requested_dim, format.dim());
  input.check_contents();
  if (dim >= format.sparse_dim() || format.numel() == 0) {
    const Tensor each_entry =
        at::arange(at::Scalar(input.nse() + 1), input.values.options().dtype(at::kLong));
    const int64_t axis = dim >= format.sparse_dim() ? input.values.dim() - (format.dim() - dim) : 0;
    return on_lines(input.values, each_entry, axis, function);
  }
  if (format.is_coo() || dim < format.batch_dim()) {
    return along_any_sparse_dim(input, dim, function);
  }
  if (format.is_column_major() == (dim == format.batch_dim())) {
    return along_lines(input, function);
  }
  if (is_hypersparse(format.matrices() * format.width(), input.nse() + format.offset_count())) {
    return along_any_sparse_dim(input, dim, function);
  }
  const Sparse flipped = converted(
      input, {.layout = compressed_layout(format.is_blocked(), !format.is_column_major())});
  return rearranged(flipped.with_values(along_lines(flipped, function)), format).values;
}

Sparse softmaxed(const Sparse& original, int64_t dim) {
  const Sparse input = coalesced(original);
  return input.with_values(along_dim(input, dim, call::row_softmax));
}

Tensor softmax(const Tensor& s, int64_t dim) {
  return on_scores("softmax", s, dim, softmaxed);
}

Tensor log_softmax(const Tensor& s, int64_t dim) {
  return on_scores("log_softmax", s, dim, log_softmaxed);
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define(m, "softmax(Tensor s, int dim=-1) -> Tensor", softmax);
  define_ragged(m, "softmax", "int dim", softmaxed);
  define_ragged(m, "log_softmax", "int along", log_softmaxed);
}

}  // namespace sparse_ext
