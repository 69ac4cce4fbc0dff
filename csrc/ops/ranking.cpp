// The best values of each line.
#include <ATen/TensorOperators.h>

#include "common/value_rows.h"
#include "ops/components.h"
#include "ops/pattern.h"

namespace sparse_ext {
namespace {

// Two stable sorts put each line's values in their order, however long the lines are.
Tensor top_by_sorting(const Tensor& values, const Tensor& offsets, int64_t k, bool largest,
                      bool as_entries) {
  const bool negates = !largest && as_entries && values.is_floating_point();  // So that NaN wins.
  const Tensor by_value =
      (negates ? -values : values).argsort(/*stable=*/true, 0, largest || negates);
  const Tensor line = line_of_each(offsets, values.size(0));
  const Tensor order =
      by_value.index_select(0, line.index_select(0, by_value).argsort(/*stable=*/true, 0, false));
  const Tensor starts = offsets.slice(0, 0, -1);
  if (as_entries) {
    return ops::take(order, starts.clamp_max(values.size(0) - 1))
        .masked_fill_(offsets.diff().eq(0), -1);
  }
  const Tensor rank = multiples_of(1, values.size(0), offsets) - starts.index_select(0, line);
  return values.new_empty(values.sizes(), at::kBool).index_copy_(0, order, rank.lt(k));
}

}  // namespace

Tensor ops::top(const Tensor& given, const Tensor& compressed, int64_t k, bool largest,
                bool as_entries) {
  const Device device("topk", given);
  const ScalarType dtype = given.scalar_type();
  device.check("values", given);
  const Tensor offsets = index_vector(device, "compressed", compressed);
  SPARSE_CHECK(given.dim() == 1 &&
                   (dtype == at::kFloat || dtype == at::kDouble || dtype == at::kLong) &&
                   offsets.size(0) > 0 && k >= 0 && (!as_entries || k == 1),
               "expected a vector of float32, float64 or int64, offsets, and k of at least 0, got ",
               dtype, " with shape ", given.sizes(), ", ", offsets.sizes(), " and ", k);
  const Tensor values = contiguous(given);
  const Compressed lines{index_array(offsets), {}, 1, offsets.size(0) - 1, 0, values.size(0)};
  device.run(device.kernels().patterns.check_compressed, lines, /*sorted=*/false);
  const auto kernel = device.kernels().optional.find_top;
  if (kernel == nullptr && values.size(0) > 0) {
    return top_by_sorting(values, offsets.to(at::kLong), k, largest, as_entries);
  }
  const Tensor out =
      as_entries ? device.empty({lines.lines}).fill_(-1) : device.zeros(values.sizes(), at::kBool);
  if (values.size(0) > 0) {
    device.run(kernel, TopTask{element_of(dtype), values.const_data_ptr(), lines, k, largest,
                               as_entries ? nullptr : data_of<bool>(out),
                               as_entries ? data_of<int64_t>(out) : nullptr});
  }
  return out;
}

}  // namespace sparse_ext
