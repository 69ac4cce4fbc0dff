// Slices of every dimension, and an index or a mask along one. The rank stays.
#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>

#include "common/value_rows.h"
#include "native/entries.h"
#include "native/front.h"
#include "ops/device.h"
#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

// What is taken of one dimension: a slice, or else `index`, which is int64 and in range, or bool.
struct Cut {
  SymInt start = 0;
  SymInt step = 1;
  SymInt size;  // For a mask, the dimension's until that has been counted.
  Tensor index;

  bool is_mask() const { return index.defined() && index.scalar_type() == at::kBool; }
  bool is_whole(const SymInt& full) const { return !index.defined() && size == full; }

  void list_the_mask() {
    if (is_mask()) {
      const Tensor all = multiples_of(1, size, index.new_empty({0}, at::kLong));
      const FormatCode vector = SymFormat{Layout::Sparse, {size}}.encode();
      index = std::get<2>(call::filter(all, vector, index, std::nullopt));
      size = index.sym_size(0);
    }
  }
};

using Cuts = c10::SmallVector<Cut, 5>;

SymFormat after(const SymFormat& format, const Cuts& cuts) {
  SymFormat result = format;
  for (size_t dim = 0; dim < cuts.size(); ++dim) {
    result.shape[dim] = cuts[dim].size;
  }
  return result.check();
}

// For a CSR input. It reads, and checks, only what it takes.
Sparse with_lines_cut(const Sparse& input, Cuts cuts) {
  const SymDimVector strides = broadcast_strides(input.format.sizes().slice(0, cuts.size()));
  const Tensor like = input.indices[0].new_empty({0}, at::kLong);
  Tensor lines;
  for (size_t dim = 0; dim < cuts.size(); ++dim) {
    Cut& cut = cuts[dim];
    cut.list_the_mask();
    Tensor own = cut.index.defined()
                     ? cut.index
                     : multiples_of(cut.step, cut.size, like).add(at::Scalar(cut.start));
    own = strides[dim] == 1 ? own : own.mul(at::Scalar(strides[dim]));
    lines = dim == 0 ? own : lines.unsqueeze(-1).add(own);
  }
  const SymFormat to = after(input.format, cuts);
  const bool is_constant = internals::is_constant(input.values);
  const auto [compressed, plain, moved, largest] =
      call::select_lines(input.indices, input.format.encode(), lines.flatten(), to.encode(),
                         is_constant ? std::optional(input.values) : std::nullopt, std::nullopt,
                         input.indices[0].scalar_type());
  return {is_constant ? moved : call::take(input.values, moved),
          {compressed, plain},
          to,
          known_number(largest)};
}

// Whether with_places_cut serves. A list gets a table with a place for each of the input's.
bool can_cut_places(const Sparse& input, const Cut& cut) {
  const SymInt width = input.format.width();
  const bool is_stretch = !cut.index.defined() && cut.step == 1;
  return !input.format.is_coo() && !is_asynchronous(input.values.device()) &&
         !internals::is_traced(input.values) && width < INT32_MAX && cut.size < INT32_MAX &&
         (is_stretch || !is_hypersparse(width, input.nse()));
}

// For a CSR input, of which only the columns are cut.
Sparse with_places_cut(const Sparse& input, Cuts cuts) {
  Cut& cut = cuts.back();
  cut.list_the_mask();
  if (!cut.index.defined() && cut.step != 1) {
    cut.index = multiples_of(cut.step, cut.size, input.indices[0].new_empty({0}, at::kLong))
                    .add(at::Scalar(cut.start));
  }
  const SymFormat to = after(input.format, cuts);
  const bool is_constant = internals::is_constant(input.values);
  const auto [compressed, plain, moved, largest] =
      call::select_places(input.indices, input.format.encode(), cut.index, cut.start, to.encode(),
                          is_constant ? std::optional(input.values) : std::nullopt,
                          index_dtype_for(input, to, input.nse()));
  return {is_constant ? moved : call::take(input.values, moved),
          {compressed, plain},
          to,
          known_number(largest)};
}

// Which entries the slices and the mask keep. Undefined for all.
Tensor kept_by(const Sparse& input, const Cuts& cuts) {
  Tensor keep;
  for (size_t dim = 0; dim < cuts.size(); ++dim) {
    const Cut& cut = cuts[dim];
    if (cut.is_whole(input.format.shape[dim]) || (cut.index.defined() && !cut.is_mask())) {
      continue;
    }
    const Tensor place = coordinate_of(input, static_cast<int64_t>(dim));
    Tensor own = cut.is_mask() ? call::take(cut.index, place)
                               : place.ge(at::Scalar(cut.start)) &
                                     place.le(at::Scalar(cut.start + (cut.size - 1) * cut.step));
    if (cut.step != 1) {
      own = own & place.remainder(at::Scalar(cut.step)).eq(at::Scalar(cut.start % cut.step));
    }
    keep = keep.defined() ? keep & own : own;
  }
  return keep;
}

// The entries' row-major positions in the result, without the part from a list of indices.
Tensor positions_after(const Sparse& input, const Cuts& cuts, SymIntArrayRef strides) {
  SymDimVector linear(cuts.size(), 0);
  SymInt corner = 0;
  for (size_t dim = 0; dim < cuts.size(); ++dim) {
    if (!cuts[dim].index.defined() && cuts[dim].step == 1) {
      linear[dim] = strides[dim];
      corner += cuts[dim].start * strides[dim];
    }
  }
  Tensor positions = entry_positions(input, linear).sub_(at::Scalar(corner));
  for (size_t dim = 0; dim < cuts.size(); ++dim) {
    const Cut& cut = cuts[dim];
    if (cut.is_mask() || cut.step != 1) {
      const Tensor place = coordinate_of(input, static_cast<int64_t>(dim));
      positions.add_(cut.is_mask()
                         ? call::take(cut.index.cumsum(0).sub_(1), place)
                         : place.sub_(at::Scalar(cut.start)).div_(at::Scalar(cut.step), "floor"),
                     at::Scalar(strides[dim]));
    }
  }
  return positions;
}

// For a CSR or COO input. It looks at every entry, and the host waits once.
Sparse with_entries_cut(Sparse input, Cuts cuts) {
  const Tensor keep = kept_by(input, cuts);
  const auto indexed =
      std::find_if(cuts.begin(), cuts.end(), [](const Cut& cut) { return cut.index.defined(); });
  const bool is_listed = indexed != cuts.end() && !indexed->is_mask();
  if (!is_listed) {
    std::optional<SymInt> nse;
    if (indexed != cuts.end()) {
      const Tensor counts =
          call::read_offsets(at::stack({keep.sum(), indexed->index.sum()}), 0, 1, std::nullopt);
      const OptionalInt size = known_number(counts.slice(0, 1));
      if (!size) {
        indexed->list_the_mask();
        return with_entries_cut(input, cuts);
      }
      indexed->size = *size;
      nse = *known_number(counts.slice(0, 0, 1));
    }
    input = filtered(input, keep, nse);
  }
  const SymFormat to = after(input.format, cuts);
  const SymDimVector strides = broadcast_strides(to.sparse_shape());
  const ScalarType dtype = index_dtype_for(input, to, input.nse());
  const Tensor positions = positions_after(input, cuts, strides);
  if (!is_listed) {
    Sparse result = from_positions(input.values, positions, /*are_sorted=*/true, to, dtype);
    result.largest = input.largest;
    return result;
  }
  const int64_t dim = indexed - cuts.begin();
  const Tensor coordinates = coordinate_of(input, dim);
  const auto [source, places] =
      places_in(indexed->index, keep.defined() ? coordinates.masked_fill(~keep, -1) : coordinates,
                input.format.shape[dim]);
  return from_positions(call::take(input.values, source),
                        call::take(positions, source).add_(places, at::Scalar(strides[dim])),
                        /*are_sorted=*/false, to, dtype);
}

// For an unblocked input, with a cut for each sparse dimension.
Sparse with_cells_cut(Sparse input, Cuts cuts) {
  if (input.format.is_column_major()) {
    std::swap(cuts.back(), cuts[cuts.size() - 2]);
    return with_cells_cut(input.transposed(), cuts).transposed();
  }
  const auto are_whole = [&](size_t first, size_t end) {
    return std::equal(cuts.begin() + first, cuts.begin() + end, input.format.shape.begin() + first,
                      [](const Cut& cut, const SymInt& size) { return cut.is_whole(size); });
  };
  const size_t plain = cuts.size() - 1;
  if (!input.format.is_coo() && !are_whole(0, plain) &&
      (!is_asynchronous(input.values.device()) ||
       (are_whole(plain, cuts.size()) &&
        std::none_of(cuts.begin(), cuts.end(), std::mem_fn(&Cut::is_mask))))) {
    input = with_lines_cut(input, {cuts.begin(), cuts.end() - 1});
    for (size_t dim = 0; dim < plain; ++dim) {
      cuts[dim] = {.size = input.format.shape[dim]};
    }
  } else {
    input.check_contents();
  }
  if (are_whole(0, cuts.size())) {
    return input;
  }
  return can_cut_places(input, cuts.back()) ? with_places_cut(input, cuts)
                                            : with_entries_cut(input, cuts);
}

Sparse with_dense_part_cut(Sparse input, Cuts& cuts) {
  SymFormat& format = input.format;
  for (int64_t dim = format.sparse_dim(); dim < format.dim(); ++dim) {
    Cut& cut = cuts[dim];
    const int64_t axis = dim - format.dim();
    cut.list_the_mask();
    if (cut.index.defined()) {
      input.values = call::take(input.values.movedim(axis, 0), cut.index).movedim(0, axis);
    } else if (!cut.is_whole(format.shape[dim])) {
      input.values =
          input.values.slice_symint(axis, cut.start, cut.start + cut.size * cut.step, cut.step);
    }
    format.shape[dim] = cut.size;
  }
  cuts.resize(format.sparse_dim());
  return input;
}

Sparse cut_out(const Sparse& original, Cuts cuts) {
  const Sparse input = with_dense_part_cut(original, cuts);
  if (!input.format.is_blocked()) {
    return with_cells_cut(input, cuts);
  }
  SymFormat format = input.format;
  const std::array sides{&format.block_rows, &format.block_columns};
  for (size_t axis = 0; axis < 2; ++axis) {
    Cut& cut = cuts[format.batch_dim() + axis];
    int64_t& side = *sides[axis];
    side = cut.index.defined() || cut.step != 1 ? 1 : concrete(gcd(gcd(side, cut.start), cut.size));
    cut.start = cut.start / side;
    cut.size = cut.size / side;
  }
  Sparse result =
      with_cells_cut(on_grid(format == input.format ? input : rearranged(input, format)), cuts);
  std::copy_n(result.format.shape.begin(), format.sparse_dim(), format.shape.begin());
  format.shape[format.batch_dim()] *= format.block_rows;
  format.shape[format.batch_dim() + 1] *= format.block_columns;
  result.format = format;
  return result;
}

Cut cut_by(const Tensor& given, const Sparse& input, int64_t dim, bool is_subscript) {
  const SymInt& size = input.format.shape[dim];
  check_strided("index", given);
  if (!given.is_cpu()) {
    check_strided("index", given, input.values);
  }
  internals::check_not_mapped(given);
  const bool is_mask = is_subscript && given.scalar_type() == at::kBool;
  TORCH_CHECK_INDEX(
      is_mask ? given.dim() == 1 && given.sym_size(0) == size
              : given.dim() <= 1 && (given.dtype() == at::kLong || given.dtype() == at::kInt),
      "sparse_ext::", OperatorName::current(), ": expected index to be a vector of int32 or int64",
      is_subscript ? c10::str(", or of ", size, " bools") : "", ", got ", given.scalar_type(),
      " with shape ", given.sym_sizes());
  Cut cut{.size = given.sym_numel(),
          .index = is_mask ? given : call::checked_index(given.flatten(), size, is_subscript)};
  if (given.device() != input.values.device()) {
    cut.list_the_mask();
    cut.index = cut.index.to(input.values.device(), /*dtype=*/at::kLong, /*non_blocking=*/true);
  }
  return cut;
}

Sparse index_selected(const Sparse& input, int64_t requested_dim, const Tensor& index) {
  const int64_t dim = wrapped_dim("dim", requested_dim, input.format.dim());
  Cuts cuts;
  for (const SymInt& size : input.format.shape) {
    cuts.push_back({.size = size});
  }
  cuts[dim] = cut_by(index, input, dim, /*is_subscript=*/false);
  return cut_out(input, cuts);
}

}  // namespace

Sparse subscripted(const Sparse& input, SymIntArrayRef slices, int64_t dim,
                   const std::optional<Tensor>& index) {
  const SymFormat& format = input.format;
  SPARSE_CHECK(std::ssize(slices) == 3 * format.dim(), "expected a slice for each of ",
               format.dim(), " dimensions, got ", slices);
  Cuts cuts;
  for (const SymInt& size : format.shape) {
    const SymIntArrayRef slice = slices.slice(3 * cuts.size(), 3);
    SPARSE_CHECK(slice[0] >= 0 && slice[1] > 0 && slice[2] >= 0 &&
                     slice[0] + (slice[2] - 1) * slice[1] < size,
                 "expected slices within shape ", format.sizes(), ", got ", slices);
    cuts.push_back({slice[0], slice[1], slice[2]});
  }
  if (index) {
    dim = wrapped_dim("dim", dim, format.dim());
    cuts[dim] = cut_by(*index, input, dim, /*is_subscript=*/true);
  }
  return cut_out(input, cuts);
}

std::pair<Tensor, Tensor> places_in(const Tensor& index, const Tensor& coordinates,
                                    const SymInt& size) {
  const auto [sorted, order] = index.sort(/*stable=*/true, 0, false);
  const SymInt count = index.sym_size(0);
  Tensor offsets;
  Tensor lines = coordinates;
  if (is_hypersparse(size, count + coordinates.sym_size(0))) {
    offsets = offsets_of_runs(sorted);
    lines = at::searchsorted(sorted, coordinates, /*out_int32=*/false, /*right=*/true).sub(1);
    lines = lines.masked_fill(call::take(sorted, lines).ne(coordinates), -1);
  } else {
    offsets = at::searchsorted(sorted, multiples_of(1, size + 1, sorted));
  }
  const SymFormat by_value{Layout::SparseCsr, {offsets.sym_size(0) - 1, count}};
  const FormatCode by_coordinate = by_value.with_shape({coordinates.sym_size(0), count}).encode();
  const auto [compressed, places, source, largest] =
      call::select_lines({offsets, order}, by_value.encode(), lines, by_coordinate, std::nullopt,
                         std::nullopt, at::kLong);
  return {call::positions({compressed, places}, by_coordinate, {1, 0}), places};
}

Tensor looked_up(const Sparse& input, int64_t first_dim, at::TensorList given) {
  const SymFormat& format = input.format;
  const int64_t end = first_dim + std::ssize(given);
  TORCH_CHECK_INDEX(
      first_dim >= 0 && !given.empty() && end >= format.sparse_dim() && end <= format.dim(),
      "sparse_ext::", OperatorName::current(),
      ": expected several index tensors to reach the last "
      "sparse dimension; take one at a time, as in s[rows][:, columns]");
  const SymIntArrayRef leading = format.sizes().slice(0, first_dim);
  const SymDimVector strides = broadcast_strides(format.sizes().slice(0, end));
  Tensor within;
  for (int64_t dim = first_dim; dim < end; ++dim) {
    const Tensor& index = given[dim - first_dim];
    check_strided("index", index);
    TORCH_CHECK_INDEX((index.dtype() == at::kLong || index.dtype() == at::kInt) &&
                          (!within.defined() || broadcast(within.sym_sizes(), index.sym_sizes())),
                      "sparse_ext::", OperatorName::current(),
                      ": expected index tensors of int32 or int64 that broadcast, got ",
                      index.scalar_type(), " with shape ", index.sym_sizes());
    const Tensor own = call::checked_index(index.flatten(), format.shape[dim], /*wraps=*/true)
                           .to(input.values.device(), at::kLong, /*non_blocking=*/true)
                           .reshape_symint(index.sym_sizes())
                           .mul(at::Scalar(strides[dim]));
    within = within.defined() ? within + own : own;
  }
  const SymInt each = product(format.sizes().slice(first_dim, end - first_dim));
  const Tensor positions =
      (multiples_of(1, product(leading), within).mul(at::Scalar(each)).unsqueeze(1) +
       within.flatten())
          .flatten();
  const bool is_searchable = format.layout == Layout::SparseCsr && end == format.sparse_dim();
  const Sparse lines =
      is_searchable
          ? input
          : rearranged(input, {Layout::SparseCsr,
                               joined({1, product(leading) * each}, format.sizes().slice(end)),
                               format.dim() - end});
  return call::take(lines.values, call::find(lines.indices, lines.format.encode(), positions))
      .reshape_symint(joined(joined(leading, within.sym_sizes()), format.sizes().slice(end)));
}

Sparse cropped(const Sparse& input, SymIntArrayRef shape) {
  Cuts cuts;
  for (const SymInt& size : shape) {
    cuts.push_back({.size = size});
  }
  return cut_out(input, cuts);
}

Tensor index_select(const Tensor& s, int64_t dim, const Tensor& index) {
  return on_torch_tensor("index_select", "s", s, index_selected, dim, index);
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define(m, "index_select(Tensor s, int dim, Tensor index) -> Tensor", index_select);
  define_ragged(m, "index_select", "int dim, Tensor index", index_selected);
  define_ragged(m, "look_up", "int first_dim, Tensor[] indices", looked_up);
  define_ragged(m, "subscript", "SymInt[] slices, int dim, Tensor? index", subscripted);
}

}  // namespace sparse_ext
