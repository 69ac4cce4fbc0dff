// The rules for the format of a reshaped, permuted, stacked or expanded tensor.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <numeric>

#include "native/sparse.h"

namespace sparse_ext {
namespace {

DimVector inferred_shape(IntArrayRef shape, const Format& input) {
  DimVector result(shape);
  const auto unknown = std::find(result.begin(), result.end(), -1);
  if (unknown != result.end()) {
    *unknown = 1;
    SPARSE_CHECK(std::count(result.begin(), result.end(), -1) == 0,
                 "expected at most one -1 in shape, got ", shape);
  }
  const int64_t known = Format{Layout::Sparse, result}.check().numel();
  if (unknown != result.end()) {
    SPARSE_CHECK(known != 0, "cannot infer -1 beside a size of 0 in shape ", shape);
    *unknown = input.numel() / known;
  }
  SPARSE_CHECK(product(result) == input.numel(), "expected shape to have the ", input.numel(),
               " elements of the input's ", IntArrayRef(input.shape), ", got ", shape);
  return result;
}

// The trailing dimensions with the largest product that divides the input's dense size; of those
// that tie, the number nearest to the input's.
int64_t dense_dim_after_reshape(const Format& input, IntArrayRef shape, int64_t most) {
  const int64_t dense_size = input.dense_size();
  const auto merit = [&](int64_t count) {
    const int64_t size = product(shape.slice(shape.size() - count));
    const int64_t fit = size == dense_size                   ? INT64_MAX
                        : size > 0 && dense_size % size == 0 ? size
                                                             : -1;
    return std::pair(fit, -std::abs(count - input.dense_dim));
  };
  int64_t best = 0;
  for (int64_t count = 1; count <= most; ++count) {
    best = merit(count) > merit(best) ? count : best;
  }
  return best;
}

DimVector selected(IntArrayRef from, IntArrayRef places) {
  DimVector result;
  for (const int64_t place : places) {
    result.push_back(from[place]);
  }
  return result;
}

// Permutes the dense dimensions in the values, so that `dims` then lists them in rising order.
Sparse with_dense_dims_in_order(Sparse input, DimVector& dims) {
  const Format& format = input.format;
  const int64_t leading = input.values.dim() - format.dense_dim;
  DimVector value_dims(leading);
  std::iota(value_dims.begin(), value_dims.end(), 0);
  DimVector shape(format.sparse_shape());
  for (int64_t& dim : dims) {
    if (dim >= format.sparse_dim()) {
      value_dims.push_back(dim - format.sparse_dim() + leading);
      shape.push_back(format.shape[dim]);
      dim = std::ssize(shape) - 1;
    }
  }
  if (!std::is_sorted(value_dims.begin(), value_dims.end())) {
    input.values = input.values.permute(value_dims);
    input.format.shape = shape;
  }
  return input;
}

}  // namespace

Sparse reshaped(const Sparse& input, IntArrayRef requested_shape, const Request& request) {
  const DimVector shape = inferred_shape(requested_shape, input.format);
  Request complete = request;
  const bool is_coo = request.layout.value_or(input.format.layout) == Layout::Sparse;
  if (!request.dense_dim) {
    complete.dense_dim =
        dense_dim_after_reshape(input.format, shape, std::ssize(shape) - (is_coo ? 0 : 2));
  }
  Format format = requested_format(shape, complete, &input.format);
  format.coalesced = !is_coo || input.format.coalesced;
  return rearranged(input, format);
}

Sparse permuted(const Sparse& original, IntArrayRef requested_dims) {
  const int64_t rank = original.format.dim();
  SPARSE_CHECK(std::ssize(requested_dims) == rank, "expected dims to list all ", rank,
               " dimensions, got ", requested_dims);
  DimVector dims;
  for (const int64_t requested : requested_dims) {
    const int64_t dim = wrapped_dim("dims", requested, rank);
    SPARSE_CHECK(std::count(dims.begin(), dims.end(), dim) == 0,
                 "expected dims without repeats, got ", requested_dims);
    dims.push_back(dim);
  }
  Sparse input = with_dense_dims_in_order(original, dims);
  Format format = input.format;
  format.shape = selected(input.format.shape, dims);
  const int64_t first_dense = input.format.sparse_dim();
  format.dense_dim =
      std::find_if(dims.rbegin(), dims.rend(), [&](int64_t dim) { return dim < first_dense; }) -
      dims.rbegin();
  if (!format.is_coo()) {
    // A dimension takes its side of the block along, so that no zeros are added.
    const auto side = [&](int64_t dim) {
      return dim == first_dense - 2   ? input.format.block_rows
             : dim == first_dense - 1 ? input.format.block_columns
                                      : 1;
    };
    int64_t& row = dims[format.sparse_dim() - 2];
    int64_t& column = dims[format.sparse_dim() - 1];
    format.block_rows = side(row);
    format.block_columns = side(column);
    if (row == first_dense - 1 && column == first_dense - 2) {
      input = input.transposed();
      std::swap(row, column);
    }
  }
  return rearranged(input, format, dims);
}

Sparse stacked(c10::ArrayRef<Sparse> inputs) {
  SPARSE_CHECK(!inputs.empty(), "expected at least one matrix, got none");
  const Sparse& first = inputs[0];
  Format format = first.format;
  std::vector<Sparse> parts;
  c10::SymInt total = 0;
  bool is_narrow = true;
  for (const Sparse& input : inputs) {
    SPARSE_CHECK(input.values.dtype() == first.values.dtype() &&
                     input.values.device() == first.values.device(),
                 "expected matrices of one dtype and device, got ", first.values.dtype(), " on ",
                 first.values.device(), " and ", input.values.dtype(), " on ",
                 input.values.device());
    parts.push_back(rearranged(input, format));
    total += parts.back().nse();
    is_narrow = is_narrow && parts.back().indices[0].scalar_type() == at::kInt;
  }
  const ScalarType dtype =
      is_narrow && TORCH_GUARD_OR_TRUE(total.sym_le(INT32_MAX)) ? at::kInt : at::kLong;
  std::vector<Tensor> values;
  std::vector<Tensor> offsets{first.values.new_zeros({1}, first.values.options().dtype(dtype))};
  std::vector<Tensor> plain;
  c10::SymInt before = 0;
  for (const Sparse& part : parts) {
    values.push_back(part.values);
    offsets.push_back(part.indices[0].slice(0, 1).to(dtype) + at::Scalar(before));
    plain.push_back(part.indices[1].to(dtype));
    before += part.nse();
  }
  format.shape.insert(format.shape.begin(), std::ssize(inputs));
  return {at::cat(values),
          {at::cat(offsets), at::cat(plain)},
          format.check(),
          std::nullopt,
          /*owns_indices=*/true};
}

Sparse expanded(const Sparse& input, IntArrayRef batch_shape) {
  const Format& format = input.format;
  Format result = format;
  result.shape = joined(batch_shape, IntArrayRef(format.shape).slice(format.batch_shape().size()));
  if (result.check().matrices() == format.matrices()) {
    return {input.values, input.indices, result, input.largest, input.owns_indices};
  }
  // Copies of the whole batch are laid end to end, and then permuted to where they belong.
  const DimVector own =
      joined(DimVector(batch_shape.size() - format.batch_shape().size(), 1), format.batch_shape());
  DimVector order(result.dim());
  std::iota(order.begin(), order.end(), 0);
  std::stable_partition(order.begin(), order.begin() + std::ssize(own),
                        [&](int64_t dim) { return own[dim] == 1; });
  Format tiled = result;
  tiled.shape = selected(result.shape, order);
  DimVector dims(order.size());
  for (int64_t place = 0; place < std::ssize(order); ++place) {
    dims[order[place]] = place;
  }

  input.check_contents();
  const int64_t copies = result.matrices() / format.matrices();
  const bool fits = TORCH_GUARD_OR_TRUE((input.nse() * copies).sym_le(INT32_MAX));
  const Tensor offsets = fits ? input.indices[0] : input.indices[0].to(at::kLong);
  const Tensor before =
      at::arange(copies, offsets.options()).unsqueeze(1) * at::Scalar(input.nse());
  const auto repeated = [&](const Tensor& t) {
    return t.repeat(joined({copies}, DimVector(t.dim() - 1, 1)));
  };
  return rearranged({repeated(input.values),
                     {at::cat({offsets.slice(0, 0, 1), (offsets.slice(0, 1) + before).flatten()}),
                      repeated(input.indices[1].to(offsets.dtype()))},
                     tiled,
                     input.largest,
                     /*owns_indices=*/true},
                    result, dims);
}

}  // namespace sparse_ext
