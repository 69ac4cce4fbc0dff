// reshape, permute and expand: the rules for the format of their results.
#include "common/value_rows.h"
#include "native/entries.h"
#include "native/front.h"

namespace sparse_ext {
namespace {

SymDimVector inferred_shape(SymIntArrayRef shape, const SymFormat& input) {
  SymDimVector result(shape);
  const auto unknown = std::find(result.begin(), result.end(), -1);
  if (unknown != result.end()) {
    *unknown = 1;
    SPARSE_CHECK(std::count(result.begin(), result.end(), -1) == 0,
                 "expected at most one -1 in shape, got ", shape);
  }
  const SymInt known = SymFormat{Layout::Sparse, result, std::ssize(result)}.check().numel();
  if (unknown != result.end()) {
    SPARSE_CHECK(known != 0, "cannot infer -1 beside a size of 0 in shape ", shape);
    *unknown = input.numel() / known;
  }
  SPARSE_CHECK(product(result) == input.numel(), "expected shape to have the ", input.numel(),
               " elements of the input's ", input.sizes(), ", got ", shape);
  return result;
}

// The trailing dimensions with the largest product that divides the input's dense size; of those
// that tie, the number nearest to the input's.
int64_t dense_dim_after_reshape(const SymFormat& input, SymIntArrayRef shape, int64_t most) {
  const SymInt dense_size = input.dense_size();
  const auto distance = [&](int64_t count) { return std::abs(count - input.dense_dim); };
  int64_t best = 0;
  SymInt best_size = 1;
  for (int64_t count = 1; count <= most; ++count) {
    const SymInt size = product(shape.slice(shape.size() - count));
    const bool fits =
        size == dense_size || (best_size != dense_size && size > 0 && dense_size % size == 0);
    if (fits && (size != best_size || distance(count) < distance(best))) {
      best = count;
      best_size = size;
    }
  }
  return best;
}

SymDimVector selected(SymIntArrayRef from, IntArrayRef places) {
  SymDimVector result;
  for (const int64_t place : places) {
    result.push_back(from[place]);
  }
  return result;
}

// Permutes the dense dimensions in the values, so that `dims` then lists them in rising order.
Sparse with_dense_dims_in_order(Sparse input, DimVector& dims) {
  const SymFormat& format = input.format;
  const int64_t leading = input.values.dim() - format.dense_dim;
  DimVector value_dims = identity_order(leading);
  SymDimVector shape(format.sparse_shape());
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

Tensor reshaped_to_coo(const Sparse& input, SymIntArrayRef shape, OptionalSizes blocksize,
                       OptionalInt dense_dim) {
  return to_torch(reshaped(input, shape, Layout::Sparse, blocksize, dense_dim), input);
}

// Each entry goes to every place along the sparse dimensions that grow.
Sparse with_entries_repeated(const Sparse& input, const SymFormat& to) {
  const SymFormat grid = to.grid();
  const SymDimVector own = with_rank(input.format.entries().shape, to.sparse_dim());
  const SymDimVector strides = broadcast_strides(grid.sparse_shape());
  const size_t added = own.size() - input.format.sparse_dim();
  Tensor positions = entry_positions(input, SymIntArrayRef(strides).slice(added));
  SymInt copies = 1;
  bool are_sorted = !to.is_column_major();
  for (size_t dim = own.size(); dim-- > 0;) {
    if (own[dim] != grid.shape[dim]) {
      positions = multiples_of(strides[dim], grid.shape[dim], positions)
                      .unsqueeze(1)
                      .add(positions)
                      .flatten();
      copies = copies * grid.shape[dim];
      are_sorted = are_sorted && product(SymIntArrayRef(own).slice(0, dim)) == 1;
    }
  }
  const Tensor values = input.values.unsqueeze(0)
                            .expand_symint(joined({copies}, input.values.sym_sizes()))
                            .flatten(0, 1);
  Sparse result = from_positions(values, positions, are_sorted, grid,
                                 index_dtype_for(input, to, input.nse() * copies));
  result.format = to;
  return result;
}

}  // namespace

Sparse reshaped(const Sparse& input, SymIntArrayRef requested_shape, std::optional<Layout> layout,
                OptionalSizes blocksize, OptionalInt dense_dim) {
  const SymDimVector shape = inferred_shape(requested_shape, input.format);
  const bool is_coo = layout.value_or(input.format.layout) == Layout::Sparse;
  if (!dense_dim) {
    dense_dim = dense_dim_after_reshape(input.format, shape, std::ssize(shape) - (is_coo ? 0 : 2));
  }
  SymFormat format = requested_format(shape, {layout, blocksize, dense_dim}, &input.format);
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
  SymFormat format = input.format;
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

Sparse expanded_as_asked(const Sparse& input, SymIntArrayRef sizes) {
  const SymFormat& format = input.format;
  SymDimVector shape(sizes);
  bool fits = std::ssize(sizes) >= format.dim();
  for (int64_t dim = 0; fits && dim < format.dim(); ++dim) {
    SymInt& size = shape[sizes.size() - format.dim() + dim];
    size = size == -1 ? format.shape[dim] : size;
    fits = format.shape[dim] == 1 || size == format.shape[dim];
  }
  SPARSE_CHECK(fits, "expected sizes that shape ", format.sizes(), " broadcasts to, got ", sizes);
  input.check_contents();
  return expanded_to(input, shape);
}

Sparse expanded_to(const Sparse& original, SymIntArrayRef shape) {
  if (original.format.sizes() == shape) {
    return original;
  }
  const SymFormat to = original.format.with_shape(shape).check();
  Sparse input = original;
  if (input.format.dense_shape() != to.dense_shape()) {
    input.values = input.values.expand_symint(to.values_shape(input.nse()));
    input.format = input.format.with_dense_shape(to.dense_shape());
  }
  const SymFormat& from = input.format;
  if (from.shape == to.shape) {
    return input;
  }
  if (to.numel() == 0) {
    return without_entries(no_values(input), to, index_dtype_for(input, to, 0));
  }
  return !to.is_coo() && from.rows() == to.rows() && from.columns() == to.columns()
             ? expanded(input, to.batch_shape())
             : with_entries_repeated(input, to);
}

Sparse expanded(const Sparse& input, SymIntArrayRef batch_shape) {
  const SymFormat& format = input.format;
  const SymFormat result = format.with_batch(batch_shape);
  if (result.check().matrices() == format.matrices()) {
    return {input.values, input.indices, result, input.largest};
  }
  // Copies of the whole batch are laid end to end, and then permuted to where they belong.
  const SymDimVector own = with_rank(format.batch_shape(), batch_shape.size());
  DimVector order = identity_order(result.dim());
  std::stable_partition(order.begin(), order.begin() + std::ssize(own),
                        [&](int64_t dim) { return own[dim] == 1; });
  SymFormat tiled = result;
  tiled.shape = selected(result.shape, order);
  DimVector dims(order.size());
  for (int64_t place = 0; place < std::ssize(order); ++place) {
    dims[order[place]] = place;
  }

  input.check_contents();
  const SymInt copies = result.matrices() / format.matrices();
  const Tensor offsets =
      fits_int32(0, input.nse() * copies) ? input.indices[0] : input.indices[0].to(at::kLong);
  const auto repeated = [&](const Tensor& t) {
    return t.repeat_symint(joined({copies}, SymDimVector(t.dim() - 1, 1)));
  };
  return rearranged({repeated(input.values),
                     {repeated_offsets(offsets, input.nse(), copies),
                      repeated(input.indices[1].to(offsets.dtype()))},
                     tiled,
                     input.largest},
                    result, dims);
}

Tensor reshape(const Tensor& s, IntArrayRef shape, std::optional<Layout> layout,
               OptionalSizes blocksize, OptionalInt dense_dim) {
  const OperatorName scope("reshape");
  const Operand input("s", s, Zeros::Harmless);
  const SymFormat& from = input.stored().format;
  // Where each matrix keeps its entries in their order, the padding is still in the leading runs.
  if (input.is_padded() && from.layout == Layout::SparseCsr && from.dense_dim == 0 &&
      layout.value_or(from.layout) == from.layout && dense_dim.value_or(0) == 0 &&
      shape.size() >= 2 && shape.back() > 0 && from.rows() * from.columns() % shape.back() == 0 &&
      from.rows() * from.columns() / shape.back() == shape[shape.size() - 2]) {
    return input.with_padding_at(
        reshaped(input.with_idle_padding(), symbolic(shape), layout, blocksize, dense_dim),
        input.padding().flags);
  }
  return on_operand(input, reshaped, symbolic(shape), layout, blocksize, dense_dim);
}

Tensor permute(const Tensor& s, IntArrayRef dims) {
  return on_torch_tensor("permute", "s", s, permuted, dims);
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define(m,
         "reshape(Tensor s, int[] shape, *, Layout? layout=None, int[2]? blocksize=None, int? "
         "dense_dim=None) -> Tensor",
         reshape);
  define_ragged(m, "reshape", "SymInt[] shape, Layout? layout, int[2]? blocksize, int? dense_dim",
                reshaped);
  define_ragged(m, "reshape_to_coo", "SymInt[] shape, int[2]? blocksize, int? dense_dim",
                reshaped_to_coo);
  define(m, "permute(Tensor s, int[] dims) -> Tensor", permute);
  define_ragged(m, "expand", "SymInt[] sizes", expanded_as_asked);
  define_ragged(m, "permute", "int[] dims", permuted);
}

}  // namespace sparse_ext
