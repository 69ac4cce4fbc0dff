// `where` on a pattern, and comparisons of whole tensors.
#include <ATen/ops/isclose.h>
#include <ATen/ops/where.h>

#include "native/front.h"

namespace sparse_ext {

Sparse replaced_unless(Inputs inputs, const std::optional<Tensor>& strided, bool keeps_if,
                       const Tensor& other) {
  check_count(inputs, strided ? 1 : 2);
  const Tensor& given = strided ? *strided : inputs[1].values;
  SPARSE_CHECK(given.dtype() == at::kBool, "expected a bool condition, got ", given.scalar_type());
  SPARSE_CHECK(other.dim() == 0, "expected a number to put in, got shape ", other.sym_sizes());
  Sparse input = coalesced(inputs[0]);
  Tensor condition;
  if (strided) {
    check_operand(*strided, input);
    std::tie(input, condition) = beside(input, *strided);
  } else {
    const auto shape = broadcast(input.format.shape, inputs[1].format.shape);
    SPARSE_CHECK(shape.has_value(), "expected shapes that broadcast, got ", input.format.sizes(),
                 " and ", inputs[1].format.sizes());
    input = expanded_to(input, *shape);
    condition =
        shares_pattern(input, inputs[1]) ? given : values_at(expanded_to(inputs[1], *shape), input);
  }
  const Tensor values = keeps_if ? at::where(condition, input.values, other)
                                 : at::where(condition, other, input.values);
  return input.with_broadcast_values(values);
}

Tensor are_all_close(Inputs inputs, const std::optional<Tensor>& strided, bool sparse_is_first,
                     double rtol, double atol, bool equal_nan) {
  check_count(inputs, strided ? 1 : 2);
  std::vector<Tensor> pair = strided ? std::vector{to_strided(inputs[0]), *strided}
                                     : both_values(inputs, /*intersects=*/false).values.unbind(-1);
  if (!sparse_is_first) {
    std::swap(pair[0], pair[1]);
  }
  const bool is_exact = rtol == 0 && atol == 0 && !equal_nan;
  return (is_exact ? pair[0].eq(pair[1]) : at::isclose(pair[0], pair[1], rtol, atol, equal_nan))
      .all();
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define_for_several(m, "where", "Tensor? condition, bool keeps_if, Tensor other", replaced_unless);
  define_for_several(
      m, "allclose",
      "Tensor? strided, bool sparse_is_first, float rtol, float atol, bool equal_nan",
      are_all_close);
}

}  // namespace sparse_ext
