// Values at the entries of a pattern. Entries are matched by sorting their positions, for which the
// host never waits.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>

#include "common/value_rows.h"
#include "native/sparse.h"
#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

// The elements that lie together in both the values and the strided tensor.
SymInt contiguous_unit(const SymFormat& format) {
  return format.dense_size() * format.block_columns;
}

// A vector of such runs, as COO.
SymFormat flat_format(const SymFormat& format, const SymInt& unit) {
  return {Layout::Sparse, {format.numel() / unit, unit}, 1};
}

struct SortedUnits {
  Tensor values;
  Tensor positions;  // In the flattened tensor, counted in units.
  Tensor order;
};

SortedUnits sorted_units(const Sparse& input, const SymInt& unit) {
  const Rearranged sorted = rearrange(
      input.values, input.indices, SymRearrangement{input.format, flat_format(input.format, unit)},
      {.unit = unit, .with_maps = true});
  return {sorted.values, sorted.plain[0], sorted.source};
}

template <class Source>
Sparse masked_by(const Tensor& mask, const Request& request, SymIntArrayRef shape,
                 const SymFormat* input, const Source& source) {
  Request complete = request;
  complete.dense_dim =
      request.dense_dim.value_or(std::max<int64_t>(std::ssize(shape) - mask.dim(), 0));
  const SymFormat format = requested_format(shape, complete, input);
  SPARSE_CHECK(mask.scalar_type() == at::kBool && mask.sym_sizes() == format.sparse_shape(),
               "expected mask to be bool with shape ", format.sparse_shape(), ", got ",
               mask.scalar_type(), " with shape ", mask.sym_sizes());
  const std::array<int64_t, 2> block{format.block_rows, format.block_columns};
  Sparse pattern = from_strided(
      mask,
      {format.layout, format.is_blocked() ? OptionalSizes(IntArrayRef(block)) : std::nullopt, 0,
       request.index_dtype},
      /*pads=*/false);
  pattern.format = format;
  const Tensor values = source(pattern);
  return pattern.with_values(format.is_blocked() ? kept(values, pattern.values) : values);
}

}  // namespace

Tensor values_at(const Sparse& source, const Sparse& pattern) {
  const SymDimVector shape = pattern.format.values_shape(pattern.nse());
  if (TORCH_GUARD_OR_FALSE(product(shape).sym_eq(0))) {
    source.check_contents();
    return source.values.slice(0, 0, 0).reshape_symint(shape);
  }
  const SymInt unit = gcd(contiguous_unit(source.format), contiguous_unit(pattern.format));
  const SortedUnits given = sorted_units(source, unit);
  const SortedUnits wanted = sorted_units(filled_with_true(pattern), unit);
  const SymInt count = wanted.order.sym_size(0);
  // Each given unit adds to the first wanted one at its position, and all wanted there read that.
  // Past the last is one more, at a position that nothing has.
  const Tensor place = at::searchsorted(wanted.positions, given.positions);
  const Tensor misses =
      at::cat({wanted.positions, place.new_full({1}, -1)}).index_select(0, place) !=
      given.positions;
  const Tensor matched =
      at::arange(at::Scalar(place.sym_size(0)), place.options()).masked_fill(misses, -1);
  const Tensor sums = call::merge_values(given.values, matched, place, count + 1);
  return call::spread_values(sums, wanted.order,
                             at::searchsorted(wanted.positions, wanted.positions), count)
      .reshape_symint(shape);
}

Sparse with_repeats_zeroed(const Sparse& input) {
  if (input.format.coalesced || input.values.numel() == 0) {
    return input;
  }
  const Sparse entries{
      {}, input.indices, input.format.is_coo() ? input.format : input.format.grid()};
  const SortedUnits sorted = sorted_units(filled_with_true(entries), input.format.entry_size());
  const Tensor is_first = at::searchsorted(sorted.positions, sorted.positions) ==
                          at::arange(sorted.order.size(0), sorted.order.options());
  return input.with_values(
      kept(input.values, call::spread_values(is_first, sorted.order, std::nullopt, input.nse())));
}

Sparse masked(const Sparse& source, const Tensor& mask, const Request& request) {
  check_strided("mask", mask, source.values);
  return masked_by(mask, request, source.format.shape, &source.format,
                   [&](const Sparse& pattern) { return values_at(source, pattern); });
}

Sparse masked(const Tensor& source, const Tensor& mask, const Request& request) {
  check_strided("x", source);
  check_strided("mask", mask, source);
  return masked_by(mask, request, source.sym_sizes(), nullptr, [&](const Sparse& pattern) {
    return call::gather_dense(source, pattern.indices, pattern.format.encode());
  });
}

Sparse masked(const Sparse* source, const Tensor& strided, const Sparse& mask,
              const Request& request) {
  check_strided("x", source != nullptr ? source->values : strided, mask.values);
  const SymIntArrayRef own = source != nullptr ? source->format.sizes() : strided.sym_sizes();
  // The mask lacks the dense dimensions if its shape does not fit the end of that of x.
  const int64_t lacking = request.dense_dim ? *request.dense_dim - mask.format.dense_dim
                          : broadcast(own, mask.format.shape) ? 0
                                                              : std::ssize(own) - mask.format.dim();
  SPARSE_CHECK(lacking <= std::ssize(own), "expected dense_dim up to ", own.size(), ", got ",
               request.dense_dim.value_or(0));
  const bool is_bool = mask.values.scalar_type() == at::kBool;
  Sparse flags = is_bool ? mask : filled_with_true(mask);
  for (int64_t dim = 0; dim < lacking; ++dim) {
    flags = {flags.values.unsqueeze(-1), flags.indices, flags.format.with_dense_dim(1)};
  }
  const auto shape = broadcast(own, flags.format.shape);
  SPARSE_CHECK(shape.has_value(), "expected x and mask whose shapes broadcast, got ", own, " and ",
               mask.format.sizes());
  const bool follows_source = source != nullptr && !mask.format.is_blocked();
  Request complete = request;
  complete.dense_dim =
      request.dense_dim.value_or(std::min<int64_t>(flags.format.dense_dim, std::ssize(*shape) - 2));
  const SymFormat to =
      requested_format(*shape, complete, follows_source ? &source->format : &mask.format);
  const Sparse whole = expanded_to(flags, *shape);
  const Sparse pattern = rearranged(whole, to, {}, request.index_dtype);
  const Tensor values =
      source != nullptr
          ? values_at(expanded_to(*source, *shape), pattern)
          : beside(pattern, strided).second.expand_symint(pattern.values.sym_sizes()).contiguous();
  const bool has_gaps = is_bool || has_to_count(whole.format.with_coalesced(true), to);
  return pattern.with_values(has_gaps ? kept(values, pattern.values) : values);
}

Tensor to_strided(const Sparse& input) {
  const SymFormat& format = input.format;
  // On a GPU this is every compressed tensor from elsewhere, and coalescing it would make the host
  // wait.
  if (!format.coalesced && !format.is_coo() && format.numel() > 0) {
    const SortedUnits sorted = sorted_units(input, contiguous_unit(format));
    return call::merge_values(sorted.values, std::nullopt, sorted.positions,
                              format.numel() / contiguous_unit(format))
        .view_symint(format.shape);
  }
  const Sparse unique = coalesced(input);
  return call::scatter_dense(unique.values, unique.indices, unique.format.encode());
}

}  // namespace sparse_ext
