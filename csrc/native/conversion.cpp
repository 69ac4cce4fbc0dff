// Chooses the cheapest component operator for a change of format.
#include <numeric>

#include "native/sparse.h"
#include "ops/addressing.h"
#include "ops/dispatch.h"
#include "ops/value_rows.h"

namespace sparse_ext {
namespace {

// int32 indices stay so where a result of at most `nse` entries fits.
ScalarType index_dtype_for(const Sparse& input, const Format& format, const c10::SymInt& nse,
                           OptionalDtype requested) {
  if (requested) {
    return *requested;
  }
  const bool is_narrow =
      std::all_of(input.indices.begin(), input.indices.end(),
                  [](const Tensor& index) { return index.scalar_type() == at::kInt; });
  const bool fits = is_narrow && !format.is_coo() && format.width() <= INT32_MAX &&
                    (format.matrices() * format.lines() * format.width() <= INT32_MAX ||
                     TORCH_GUARD_OR_TRUE(nse.sym_le(INT32_MAX)));
  return fits ? at::kInt : at::kLong;
}

Sparse with_index_dtype(Sparse sparse, ScalarType dtype) {
  SPARSE_CHECK(dtype == at::kLong || dtype == at::kInt,
               "expected index_dtype to be int32 or int64, got ", dtype);
  if (sparse.indices[0].scalar_type() != dtype) {
    SPARSE_CHECK(dtype == at::kLong || (sparse.format.width() <= INT32_MAX &&
                                        TORCH_GUARD_OR_TRUE(sparse.nse().sym_le(INT32_MAX))),
                 "index_dtype int32 cannot index shape ", IntArrayRef(sparse.format.shape),
                 " with ", sparse.nse(), " entries; use int64");
    for (Tensor& index : sparse.indices) {
      index = index.to(dtype, /*non_blocking=*/false, /*copy=*/false, at::MemoryFormat::Contiguous);
    }
    sparse.owns_indices = true;
  }
  return sparse;
}

Sparse from_parts(Tensor values, const Tensor& compressed, const Tensor& plain,
                  const Format& format, OptionalInt largest) {
  Sparse sparse{std::move(values), {compressed, plain}, format, largest, /*owns_indices=*/true};
  if (format.is_coo()) {
    sparse.indices = {plain};
  }
  return sparse;
}

// `like` has no elements. The result's values stay connected to it, so that backward works.
Sparse without_entries(const Tensor& like, const Format& format, ScalarType index_dtype) {
  const auto zeros = [&](IntArrayRef shape) {
    return like.new_zeros(shape, like.options().dtype(at::kLong));
  };
  const Tensor values = like.reshape(format.values_shape(0));
  return with_index_dtype(
      format.is_coo() ? from_parts(values, {}, zeros({format.sparse_dim(), 0}), format, 0)
                      : from_parts(values, zeros({format.offset_count()}), zeros({0}), format, 0),
      index_dtype);
}

bool has_same_indices(const Sparse& input, const Format& to) {
  const Format& from = input.format;
  if (from.is_coo() || to.is_coo()) {
    return from == to && input.indices.size() == 1 && input.indices[0].dim() == 2;
  }
  return from.is_column_major() == to.is_column_major() && from.block_rows == to.block_rows &&
         from.block_columns == to.block_columns && from.dense_size() == to.dense_size() &&
         from.columns() == to.columns() && (!from.is_column_major() || from.rows() == to.rows());
}

// Whether `dims` leaves alone all dimensions after the batch.
bool permutes_batch_only(const Format& format, IntArrayRef dims) {
  for (auto dim = static_cast<int64_t>(format.batch_shape().size()); dim < std::ssize(dims);
       ++dim) {
    if (dims[dim] != dim) {
      return false;
    }
  }
  return true;
}

bool moves_whole_blocks(const Format& from, const Format& to, IntArrayRef dims) {
  return from.is_blocked() && to.is_blocked() && from.entry_shape() == to.entry_shape() &&
         from.rows() == to.rows() && from.columns() == to.columns() &&
         permutes_batch_only(from, dims);
}

// Known where every matrix keeps its own values, and gains none.
OptionalInt largest_after(const Sparse& input, const Format& to, IntArrayRef dims) {
  const Format& from = input.format;
  if (!input.largest || from.is_coo() || to.is_coo() || from.matrices() != to.matrices() ||
      !permutes_batch_only(from, dims)) {
    return std::nullopt;
  }
  return *input.largest * from.entry_size() / to.entry_size();
}

}  // namespace

Sparse rearranged(const Sparse& input, const Format& to, IntArrayRef permutation,
                  OptionalDtype index_dtype) {
  const Format& from = input.format;
  const IntArrayRef dims =
      std::is_sorted(permutation.begin(), permutation.end()) ? IntArrayRef{} : permutation;
  if (to.numel() == 0) {
    input.check_contents();
    return without_entries(input.values, to, index_dtype_for(input, to, 0, index_dtype));
  }
  if (dims.empty() && has_same_indices(input, to)) {
    input.check_contents();
    return with_index_dtype({as_rows(input.values, input.nse(), to.entry_shape()), input.indices,
                             to, largest_after(input, to, dims), input.owns_indices},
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

  const Rearrangement move{from, to, DimVector(dims)};
  const int64_t unit = move.unit();
  const c10::SymInt units = input.nse() * (from.entry_size() / unit);
  const ScalarType dtype = index_dtype_for(input, to, units, index_dtype);
  if (move.keeps_order()) {
    const auto [compressed, plain] =
        call::reindex(input.indices, from.encode(), to.encode(), dims, dtype);
    return from_parts(as_rows(input.values, units, to.entry_shape()), compressed, plain, to,
                      largest_after(input, to, dims));
  }
  const bool merge = !from.coalesced || unit != to.entry_size();
  const auto [values, compressed, plain, source, target, largest] =
      call::rearrange(input.values, input.indices, from.encode(), to.encode(), dims, unit, merge,
                      /*with_maps=*/false, dtype);
  Sparse result = from_parts(values, compressed, plain, to,
                             merge ? std::nullopt : largest_after(input, to, dims));
  result.format.coalesced = true;
  if (merge && !largest.key_set().has(c10::DispatchKey::Python) &&
      largest.is_cpu()) {  // Unless traced.
    result.largest = *largest.const_data_ptr<int64_t>();
  }
  return result;
}

Sparse converted(const Sparse& input, const Request& request) {
  return rearranged(input, requested_format(input.format.shape, request, &input.format), {},
                    request.index_dtype);
}

Sparse coalesced(const Sparse& input) {
  return input.format.coalesced ? input : converted(input, {});
}

Sparse padded(const Sparse& input, OptionalInt nse, OptionalDtype index_dtype) {
  const Format& format = input.format;
  if (format.is_coo()) {
    return input;
  }
  const int64_t total = input.values.size(0);
  const int64_t matrices = format.matrices();
  const OptionalInt largest = matrices <= 1 || total == 0 ? total : input.largest;
  Sparse result = input;
  result.largest = nse ? nse : largest;
  if (largest && result.largest == largest && *largest * matrices == total) {
    return result;
  }
  const int64_t most =
      std::clamp<int64_t>(result.largest.value_or(total), 0, format.lines() * format.width()) *
      matrices;
  const auto [compressed, plain, target] =
      call::pad(input.indices, format.encode(), result.largest,
                index_dtype_for(input, format, most, std::nullopt));
  const int64_t size = plain.size(0);
  result = from_parts(
      size == total ? input.values : call::merge_values(input.values, std::nullopt, target, size),
      compressed, plain, format, matrices == 0 ? result.largest : size / matrices);
  return with_index_dtype(result, index_dtype_for(input, format, size, index_dtype));
}

Sparse from_strided(const Tensor& dense, const Request& request, bool pads, OptionalInt nse) {
  check_strided("the input", dense);
  const Format format = requested_format(concrete(dense.sym_sizes()), request, nullptr);
  const ScalarType index_dtype = request.index_dtype.value_or(at::kLong);
  if (format.numel() == 0) {
    const Sparse empty = without_entries(dense, format, index_dtype);
    return pads ? padded(empty, nse, index_dtype) : empty;
  }
  if (format.is_coo()) {
    const DimVector ones(std::max<int64_t>(2 - format.sparse_dim(), 0), 1);
    const Tensor matrices = dense.view(joined(ones, format.shape));
    return rearranged(
        from_strided(matrices, {.layout = Layout::SparseCsr, .dense_dim = format.dense_dim},
                     /*pads=*/false),
        format);
  }
  const auto [values, compressed, plain, is_stored] =
      call::compress(dense, format.encode(), pads, nse, index_dtype);
  return from_parts(values, compressed, plain, format,
                    pads ? OptionalInt(plain.size(0) / format.matrices()) : std::nullopt);
}

Sparse summed_triplets(const Tensor& values, at::TensorList indices, IntArrayRef size,
                       const Request& request) {
  check_strided("values", values);
  SPARSE_CHECK(values.dim() > 0 && values.dim() - 1 <= std::ssize(size),
               "expected values of shape (n, *dense dimensions) for size ", size, ", got ",
               values.sym_sizes());
  Format triplets{Layout::Sparse, DimVector(size), values.dim() - 1};
  triplets.coalesced = false;
  const Sparse input{values, {indices.begin(), indices.end()}, triplets.check()};
  return rearranged(input.check(), request.layout == Layout::Sparse && !request.blocksize
                                       ? triplets
                                       : requested_format(size, request, &triplets));
}

Tensor to_strided(const Sparse& input) {
  const Sparse unique = coalesced(input);
  return call::scatter_dense(unique.values, unique.indices, unique.format.encode());
}

}  // namespace sparse_ext
