// Chooses the cheapest component operator for a change of format.
#include <ATen/ops/zeros.h>

#include "common/value_rows.h"
#include "native/sparse.h"
#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

Sparse with_index_dtype(Sparse sparse, ScalarType dtype) {
  SPARSE_CHECK(dtype == at::kLong || dtype == at::kInt,
               "expected index_dtype to be int32 or int64, got ", dtype);
  if (sparse.indices[0].scalar_type() != dtype) {
    SPARSE_CHECK(dtype == at::kLong || fits_int32(sparse.format.width(), sparse.nse()),
                 "index_dtype int32 cannot index shape ", sparse.format.sizes(), " with ",
                 sparse.nse(), " entries; use int64");
    for (Tensor& index : sparse.indices) {
      index = index.to(dtype, /*non_blocking=*/false, /*copy=*/false, at::MemoryFormat::Contiguous);
    }
  }
  return sparse;
}

Sparse from_parts(Tensor values, const Tensor& compressed, const Tensor& plain,
                  const SymFormat& format, OptionalInt largest) {
  return {std::move(values), indices_for(format.layout, compressed, plain), format, largest};
}

bool has_same_indices(const Sparse& input, const SymFormat& to) {
  const SymFormat& from = input.format;
  if (from.is_coo() || to.is_coo()) {
    return from == to && input.indices.size() == 1 && input.indices[0].dim() == 2;
  }
  return from.coalesced && from.is_column_major() == to.is_column_major() &&
         from.block_rows == to.block_rows && from.block_columns == to.block_columns &&
         from.dense_size() == to.dense_size() && from.columns() == to.columns() &&
         (!from.is_column_major() || from.rows() == to.rows());
}

// Whether `dims` leaves alone all dimensions after the batch.
bool permutes_batch_only(const SymFormat& format, IntArrayRef dims) {
  for (int64_t dim = format.batch_dim(); dim < std::ssize(dims); ++dim) {
    if (dims[dim] != dim) {
      return false;
    }
  }
  return true;
}

bool moves_whole_blocks(const SymFormat& from, const SymFormat& to, IntArrayRef dims) {
  return from.is_blocked() && to.is_blocked() && from.entry_shape() == to.entry_shape() &&
         from.rows() == to.rows() && from.columns() == to.columns() &&
         permutes_batch_only(from, dims);
}

bool splits_blocks(const SymFormat& from, const SymFormat& to, IntArrayRef dims) {
  return from.is_blocked() && to.is_blocked() && dims.empty() && from.coalesced &&
         to.block_rows > 1 && from.block_rows % to.block_rows == 0 &&
         from.block_columns % to.block_columns == 0 && from.dense_dim == to.dense_dim &&
         from.shape == to.shape;
}

// Each new block is first made contiguous. It then moves as a whole, and nothing has to be counted.
Sparse with_split_blocks(const Sparse& input, const SymFormat& to, OptionalDtype index_dtype) {
  const SymFormat& from = input.format;
  const int64_t down = from.block_rows / to.block_rows;
  const int64_t across = from.block_columns / to.block_columns;
  const Tensor pieces = input.values.unflatten(2, {across, to.block_columns})
                            .unflatten(1, {down, to.block_rows})
                            .transpose(2, 3);
  const SymFormat grid = from.grid().with_dense_shape(pieces.sym_sizes().slice(1));
  DimVector dims = identity_order(grid.dim());
  std::swap(dims[from.batch_dim() + 1], dims[from.batch_dim() + 2]);
  Sparse result = rearranged({pieces, input.indices, grid}, to.grid(), dims, index_dtype);
  result.format = to;
  result.largest = input.largest ? OptionalInt(*input.largest * down * across) : std::nullopt;
  return result;
}

// Known where every matrix keeps its own values, and gains none.
OptionalInt largest_after(const Sparse& input, const SymFormat& to, IntArrayRef dims) {
  const SymFormat& from = input.format;
  if (!input.largest || from.is_coo() || to.is_coo() || from.matrices() != to.matrices() ||
      !permutes_batch_only(from, dims)) {
    return std::nullopt;
  }
  return (from.entry_size() * *input.largest / to.entry_size()).maybe_as_int();
}

// The same elements as matrices whose rows are long enough that an offset for each costs little.
Tensor as_long_rows(const Tensor& dense, const SymFormat& format) {
  constexpr int64_t kLongRow = 256;
  const SymIntArrayRef cells = format.sparse_shape();
  size_t first = cells.size();
  while (first > 0 && product(cells.slice(first)) < kLongRow) {
    --first;
  }
  const SymDimVector matrices =
      with_rank(joined(cells.slice(0, first), {product(cells.slice(first))}), 2);
  return dense.reshape_symint(joined(matrices, format.dense_shape()));
}

}  // namespace

ScalarType index_dtype_for(const Sparse& input, const SymFormat& format, const SymInt& nse,
                           OptionalDtype requested) {
  if (requested) {
    return *requested;
  }
  const bool is_narrow =
      std::all_of(input.indices.begin(), input.indices.end(),
                  [](const Tensor& index) { return index.scalar_type() == at::kInt; });
  const bool fits =
      is_narrow && !format.is_coo() &&
      (fits_int32(format.width(), format.matrices() * format.lines() * format.width()) ||
       fits_int32(format.width(), nse));
  return fits ? at::kInt : at::kLong;
}

Sparse without_entries(const Tensor& like, const SymFormat& format, ScalarType index_dtype) {
  const auto zeros = [&](SymIntArrayRef shape) {
    return at::zeros_symint(shape, like.options().dtype(at::kLong));
  };
  const Tensor values = like.reshape_symint(format.values_shape(0));
  return with_index_dtype(
      format.is_coo() ? from_parts(values, {}, zeros({format.sparse_dim(), 0}), format, 0)
                      : from_parts(values, zeros({format.offset_count()}), zeros({0}), format, 0),
      index_dtype);
}

Sparse rearranged(const Sparse& input, const SymFormat& to, IntArrayRef permutation,
                  OptionalDtype index_dtype) {
  const SymFormat& from = input.format;
  const IntArrayRef dims =
      std::is_sorted(permutation.begin(), permutation.end()) ? IntArrayRef{} : permutation;
  if (to.numel() == 0) {
    input.check_contents();
    return without_entries(input.values, to, index_dtype_for(input, to, 0, index_dtype));
  }
  if (dims.empty() && has_same_indices(input, to)) {
    input.check_contents();
    return with_index_dtype({as_rows(input.values, input.nse(), to.entry_shape()), input.indices,
                             to, largest_after(input, to, dims)},
                            index_dtype_for(input, to, input.nse(), index_dtype));
  }
  if (moves_whole_blocks(from, to, dims)) {
    const DimVector grid_dims =
        dims.empty() ? DimVector() : joined(dims, {from.dim(), from.dim() + 1});
    Sparse result = rearranged({input.values, input.indices, from.grid(), input.largest}, to.grid(),
                               grid_dims, index_dtype);
    result.format = to;
    return result;
  }
  if (splits_blocks(from, to, dims)) {
    return with_split_blocks(input, to, index_dtype);
  }

  const SymRearrangement move{from, to, DimVector(dims)};
  const SymInt unit = move.unit();
  const SymInt units = input.nse() * (from.entry_size() / unit);
  const ScalarType dtype = index_dtype_for(input, to, units, index_dtype);
  if (move.keeps_order()) {
    const auto [compressed, plain] =
        call::reindex(input.indices, from.encode(), to.encode(), dims, dtype);
    return from_parts(as_rows(input.values, units, to.entry_shape()), compressed, plain, to,
                      largest_after(input, to, dims));
  }
  const bool merge = !from.coalesced || unit != to.entry_size();
  const Rearranged moved = rearrange(input.values, input.indices, move,
                                     {.unit = unit, .merge = merge, .index_dtype = dtype});
  return from_parts(moved.values, moved.compressed, moved.plain, to.with_coalesced(true),
                    merge ? known_number(moved.largest) : largest_after(input, to, dims));
}

bool has_to_count(const SymFormat& from, const SymFormat& to) {
  return to.numel() != 0 &&
         (!from.coalesced || (!moves_whole_blocks(from, to, {}) && !splits_blocks(from, to, {}) &&
                              SymRearrangement{from, to}.unit() != to.entry_size()));
}

Sparse converted(const Sparse& input, const Request& request) {
  return rearranged(input, requested_format(input.format.shape, request, &input.format), {},
                    request.index_dtype);
}

Sparse coalesced(const Sparse& input) {
  return input.format.coalesced ? input : converted(input, {});
}

Sparse as_elements(const Sparse& input, std::optional<Layout> layout) {
  return rearranged(input, {layout.value_or(input.format.layout), input.format.shape});
}

Sparse padded(const Sparse& input, OptionalInt nse, OptionalDtype index_dtype) {
  const SymFormat& format = input.format;
  if (format.is_coo()) {
    return input;
  }
  const int64_t total = input.values.size(0);
  const int64_t matrices = concrete(format.matrices());
  const OptionalInt largest = matrices <= 1 || total == 0 ? total : input.largest;
  Sparse result = input;
  result.largest = nse ? nse : largest;
  if (largest && result.largest == largest && *largest * matrices == total) {
    return result;
  }
  const int64_t most = std::clamp<int64_t>(result.largest.value_or(total), 0,
                                           concrete(format.lines() * format.width())) *
                       matrices;
  const auto [compressed, plain, target] =
      call::pad(input.indices, format.encode(), result.largest,
                index_dtype_for(input, format, most, std::nullopt));
  const int64_t size = plain.size(0);
  result = from_parts(
      size == total ? input.values : call::merge_values(input.values, std::nullopt, target, size),
      compressed, plain, format, matrices == 0 ? result.largest : size / matrices);
  if (size != total) {
    result.is_padding = target.new_ones({size}, at::kBool).index_fill_(0, target, false);
    result.unpadded_nse = total;
  }
  return with_index_dtype(result, index_dtype_for(input, format, size, index_dtype));
}

Sparse from_strided(const Tensor& dense, const Request& request, bool pads, OptionalInt nse) {
  check_strided("the input", dense);
  const SymFormat format = requested_format(dense.sym_sizes(), request, nullptr);
  const ScalarType index_dtype = request.index_dtype.value_or(at::kLong);
  if (format.numel() == 0) {
    const Sparse empty = without_entries(dense, format, index_dtype);
    return pads ? padded(empty, nse, index_dtype) : empty;
  }
  if (format.is_coo()) {
    return rearranged(from_strided(as_long_rows(dense, format),
                                   {.layout = Layout::SparseCsr, .dense_dim = format.dense_dim},
                                   /*pads=*/false),
                      format);
  }
  const auto [values, compressed, plain, is_stored] =
      call::compress(dense, format.encode(), pads, nse, index_dtype);
  Sparse result = from_parts(values, compressed, plain, format, std::nullopt);
  if (pads) {
    result.largest = plain.size(0) / concrete(format.matrices());
    const auto stored =
        std::dynamic_pointer_cast<ops::StoredCount>(internals::attachment_of(is_stored));
    result.unpadded_nse = stored ? OptionalInt(stored->count) : std::nullopt;
    if (result.unpadded_nse != plain.size(0)) {
      result.is_padding = is_stored.logical_not();
    }
  }
  return result;
}

}  // namespace sparse_ext
