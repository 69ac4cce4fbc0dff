// Matches the entries of two patterns by sorting their positions. The host never waits.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>

#include <numeric>

#include "native/sparse.h"
#include "ops/addressing.h"
#include "ops/dispatch.h"
#include "ops/value_rows.h"

namespace sparse_ext {
namespace {

struct SortedUnits {
  Tensor values;
  Tensor positions;  // In the flattened tensor, counted in units.
  Tensor order;
};

SortedUnits sorted_units(const Sparse& input, int64_t unit) {
  const Format flat{Layout::Sparse, {input.format.numel() / unit, unit}, 1};
  const auto result =
      call::rearrange(input.values, input.indices, input.format.encode(), flat.encode(), {}, unit,
                      /*merge=*/false, /*with_maps=*/true, at::kLong);
  return {std::get<0>(result), std::get<2>(result)[0], std::get<3>(result)};
}

Sparse pattern_of(const Sparse& input) {
  const Tensor& index = input.indices.back();
  const Tensor flag = index.new_zeros({}, index.options().dtype(at::kBool));
  return input.with_values(flag.expand(input.format.values_shape(index.size(-1))));
}

int64_t contiguous_unit(const Format& format) {
  return Addressing(format, contiguous_strides(format.shape)).unit();
}

}  // namespace

Tensor values_at(const Sparse& source, const Sparse& pattern) {
  const DimVector shape = pattern.format.values_shape(pattern.indices.back().size(-1));
  if (product(shape) == 0) {
    source.check_contents();
    return source.values.slice(0, 0, 0).reshape(shape);
  }
  const int64_t unit = std::gcd(contiguous_unit(source.format), contiguous_unit(pattern.format));
  const SortedUnits given = sorted_units(source, unit);
  const SortedUnits wanted = sorted_units(pattern_of(pattern), unit);
  const int64_t count = wanted.order.size(0);
  // Each given unit adds to the first wanted one at its position, and all wanted there read that.
  const Tensor place = at::searchsorted(wanted.positions, given.positions).clamp_max(count - 1);
  const Tensor misses = wanted.positions.index_select(0, place) != given.positions;
  const Tensor matched = at::arange(place.size(0), place.options()).masked_fill(misses, -1);
  const Tensor sums = call::merge_values(given.values, matched, place, count);
  return call::spread_values(sums, wanted.order,
                             at::searchsorted(wanted.positions, wanted.positions), count)
      .view(shape);
}

Sparse without_repeats(const Sparse& input) {
  if (input.format.coalesced || input.values.numel() == 0) {
    return input;
  }
  const SortedUnits sorted = sorted_units(pattern_of(input), input.format.entry_size());
  const Tensor is_first = at::searchsorted(sorted.positions, sorted.positions) ==
                          at::arange(sorted.order.size(0), sorted.order.options());
  return input.with_values(
      kept(input.values, call::spread_values(is_first, sorted.order, std::nullopt, input.nse())));
}

}  // namespace sparse_ext
