// Where entries lie, and patterns made of some of them or of their positions.
#include "native/entries.h"

#include <ATen/ops/stack.h>

#include "common/value_rows.h"
#include "native/front.h"
#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

SymFormat flat_cells(const SymFormat& format) {
  return {Layout::Sparse, joined({product(format.sparse_shape())}, format.dense_shape()),
          format.dense_dim};
}

Tensor coordinates_of(const Sparse& input, IntArrayRef dims) {
  std::vector<Tensor> rows;
  for (const int64_t dim : dims) {
    rows.push_back(coordinate_of(input, wrapped_dim("dims", dim, input.format.sparse_dim())));
  }
  return at::stack(rows);
}

Sparse filtered_by(const Sparse& input, const Tensor& keep) {
  check_strided("keep", keep, input.values);
  SPARSE_CHECK(keep.scalar_type() == at::kBool && keep.dim() == 1 &&
                   keep.sym_size(0).sym_eq(input.nse()).expect_true(__FILE__, __LINE__),
               "expected keep to have one bool for each of ", input.nse(), " entries, got ",
               keep.scalar_type(), " with shape ", keep.sym_sizes());
  return filtered(input, keep);
}

}  // namespace

Sparse on_grid(const Sparse& input) {
  return {input.values, input.indices, input.format.grid(), input.largest};
}

Tensor cell_rows(const Sparse& input) {
  const SymFormat& format = input.format;
  return format.is_blocked() ? input.values.flatten(0, 2) : input.values;
}

Tensor cell_positions(const Sparse& input, SymIntArrayRef strides) {
  return call::positions(input.indices, input.format.cells().encode(), strides);
}

Tensor entry_positions(const Sparse& input, SymIntArrayRef strides) {
  return call::positions(input.indices, input.format.entries().encode(), strides);
}

Tensor coordinate_of(const Sparse& input, int64_t dim) {
  SymDimVector strides(input.format.sparse_dim(), 0);
  strides[dim] = 1;
  return entry_positions(input, strides);
}

Tensor rows_at(const Tensor& values, const Tensor& source) {
  return call::merge_values(values, source, std::nullopt, source.sym_size(0));
}

Sparse filtered(const Sparse& input, const Tensor& keep, const std::optional<SymInt>& nse) {
  internals::check_not_mapped(keep);
  const auto [compressed, plain, source, largest] =
      call::filter(input.indices, input.format.encode(), keep, nse);
  return {rows_at(input.values, source), indices_for(input.format.layout, compressed, plain),
          input.format, known_number(largest)};
}

Sparse from_positions(const Tensor& values, const Tensor& positions, bool are_sorted,
                      const SymFormat& to, ScalarType index_dtype) {
  const Sparse flat{
      values, {positions.unsqueeze(0)}, flat_cells(to).with_coalesced(are_sorted && to.coalesced)};
  if (are_sorted || !to.coalesced || to.numel() == 0) {
    return rearranged(flat, to, {}, index_dtype);
  }
  const Rearranged sorted = rearrange(values, flat.indices, SymRearrangement{flat.format, to},
                                      {.unit = to.entry_size(), .index_dtype = index_dtype});
  return {sorted.values, indices_for(to.layout, sorted.compressed, sorted.plain), to};
}

Grouping grouped(at::TensorList triplets, const SymFormat& from, const SymFormat& to) {
  const Tensor& last = triplets.back();
  const Sparse input{last.new_zeros_symint({last.sym_size(-1)}, at::kByte),
                     internals::Tensors(triplets), from.with_coalesced(false)};
  if (to.numel() == 0) {
    const Tensor none = last.new_zeros({0}, at::kLong);
    return {rearranged(input, to), none, none};
  }
  const Rearranged sorted = rearrange(input.values, triplets, SymRearrangement{input.format, to},
                                      {.unit = 1,
                                       .merge = true,
                                       .with_maps = true,
                                       .index_dtype = index_dtype_for(input, to, input.nse())});
  return {{sorted.values, indices_for(to.layout, sorted.compressed, sorted.plain), to,
           known_number(sorted.largest)},
          sorted.source,
          sorted.target};
}

Sparse as_one_line(const Sparse& coo) {
  SymFormat line = flat_cells(coo.format);
  line.layout = Layout::SparseCsr;
  return rearranged(coo, line.with_shape(joined({1}, line.shape)), {}, at::kLong);
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define_ragged(m, "coordinates", "int[] dims", coordinates_of, in_whole_blocks);
  define_ragged(m, "filter", "Tensor keep", filtered_by, in_whole_blocks);
}

}  // namespace sparse_ext
