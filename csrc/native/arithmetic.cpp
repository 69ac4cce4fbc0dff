// Elementwise operations with a second operand: on the union or the intersection of two patterns,
// or on one pattern with a strided tensor read there.
#include <ATen/ops/result_type.h>

#include "common/value_rows.h"
#include "native/combination.h"
#include "native/entries.h"
#include "native/front.h"
#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

// Repeats add up in their own dtype first.
Sparse in_dtype(const Sparse& input, ScalarType dtype) {
  if (input.values.scalar_type() == dtype) {
    return input;
  }
  const Sparse unique = coalesced(input);
  return unique.with_values(unique.values.to(dtype));
}

ScalarType common_dtype(const Sparse& a, const Sparse& b) {
  check_strided("the second operand", b.values, a.values);
  check_arithmetic(a.values.scalar_type());
  check_arithmetic(b.values.scalar_type());
  return c10::promoteTypes(a.values.scalar_type(), b.values.scalar_type());
}

void check_alpha(const at::Scalar& alpha, ScalarType dtype) {
  SPARSE_CHECK((c10::isComplexType(dtype) || !alpha.isComplex()) &&
                   (!c10::isIntegralType(dtype, true) || alpha.isIntegral(true)) &&
                   (dtype != at::kBool || alpha.isSymbolic() || alpha.toLong() >= 0),
               "expected an alpha that ", dtype, " can hold, got ", alpha,
               dtype == at::kBool ? "; to subtract bools, use ^" : "");
}

bool is_exactly(const at::Scalar& number, double value) {
  return !number.isSymbolic() && number.toComplexDouble() == value;
}

Sparse sparse_sum(Inputs inputs, const at::Scalar& alpha) {
  check_count(inputs, 2);
  const ScalarType dtype = common_dtype(inputs[0], inputs[1]);
  check_alpha(alpha, dtype);
  const bool is_exact = is_exactly(alpha, 1) || is_exactly(alpha, -1);
  const ScalarType work =
      is_exact || !c10::isReducedFloatingType(dtype) ? dtype : ScalarType::Float;
  Sparse b = in_dtype(inputs[1], work);
  if (!is_exactly(alpha, 1)) {
    b.values = is_exact ? b.values.neg() : b.values.mul(alpha).to(work);
  }
  const Sparse sum = combined(in_dtype(inputs[0], work), b, false, Pairing::Sum);
  return sum.with_values(sum.values.to(dtype));
}

Sparse on_two_patterns(Inputs inputs, bool intersects, Pairing pairing) {
  check_count(inputs, 2);
  const ScalarType dtype = common_dtype(inputs[0], inputs[1]);
  return combined(in_dtype(inputs[0], dtype), in_dtype(inputs[1], dtype), intersects, pairing);
}

Sparse sparse_times_sparse(Inputs inputs) {
  return on_two_patterns(inputs, true, Pairing::Product);
}

Tensor strided_sum(const Sparse& sparse, const Tensor& x, bool sparse_is_first,
                   const at::Scalar& alpha) {
  check_operand(x, sparse);
  broadcast_shape(sparse.format.shape, x.sym_sizes());
  const Tensor own = to_strided(sparse);
  check_alpha(alpha, at::result_type(own, x));
  return sparse_is_first ? own.add(x, alpha) : x.add(own, alpha);
}

// For an operand that the caller has expanded to the broadcast shape.
Tensor read_at_pattern(const Sparse& input, const Tensor& x) {
  check_operand(x, input);
  return beside(input, x).second;
}

Tensor times_a_number(const Tensor& a, const at::Scalar& b) {
  const OperatorName scope("mul");
  return on_pattern_of(Operand("a", a, Zeros::Harmless), 0, [&](const Sparse& input) {
    check_arithmetic(input.values.scalar_type());
    input.check_contents();
    const Sparse factor = in_dtype(input, at::result_type(input.values, b));
    return factor.with_values(factor.values.mul(b));
  });
}

}  // namespace

Sparse both_values(Inputs inputs, bool intersects) {
  return on_two_patterns(inputs, intersects, Pairing::Both);
}

Sparse scaled(const Sparse& input, const Tensor& x, bool divides) {
  check_operand(x, input);
  const ScalarType dtype = at::result_type(input.values, x);
  const auto [sparse, factors] =
      beside(dtype == input.values.scalar_type() ? input : coalesced(input), x);
  Tensor values = divides ? sparse.values.div(factors) : sparse.values.mul(factors);
  // A scalar has no say in the dtype, though it was read as a vector.
  if (!divides || !c10::isIntegralType(dtype, /*includeBool=*/true)) {
    values = values.to(dtype);
  }
  return sparse.with_broadcast_values(values);
}

void check_operand(const Tensor& x, const Sparse& sparse) {
  check_strided("the other operand", x);
  if (x.dim() > 0 || !x.is_cpu()) {
    check_strided("the other operand", x, sparse.values);
  }
  check_arithmetic(sparse.values.scalar_type());
  check_arithmetic(x.scalar_type());
}

std::pair<Sparse, Tensor> beside(const Sparse& input, const Tensor& x) {
  const SymDimVector whole = broadcast_shape(input.format.shape, x.sym_sizes());
  const size_t sparse_dim = whole.size() - input.format.dense_dim;
  const SymIntArrayRef cells = SymIntArrayRef(whole).slice(0, sparse_dim);
  const Sparse sparse = expanded_to(input, joined(cells, input.format.dense_shape()));
  const SymDimVector own = with_rank(x.sym_sizes(), whole.size());
  const SymIntArrayRef own_cells = SymIntArrayRef(own).slice(0, sparse_dim);
  const SymFormat format = sparse.format.with_dense_shape(SymIntArrayRef(own).slice(sparse_dim));
  if (internals::is_constant(x) && product(own_cells) == 1) {
    sparse.check_contents();
    return {sparse, x.dim() == 0 ? x : as_rows(x, 1, format.dense_shape())};
  }
  const Tensor operand = x.to(input.values.device());
  if (own_cells == cells || !(x.requires_grad() || internals::is_transformed(x))) {
    return {sparse, call::gather_dense(operand.expand_symint(format.check().shape), sparse.indices,
                                       format.encode())};
  }
  // The gradient of the other form would have the broadcast size.
  return {sparse, call::take(as_rows(operand, product(own_cells), format.dense_shape()),
                             cell_positions(sparse, broadcast_strides(own_cells)))
                      .reshape_symint(format.values_shape(sparse.nse()))};
}

Tensor add(const Tensor& a, const Tensor& b, const at::Scalar& alpha) {
  if (is_sparse(a) && is_sparse(b)) {
    return on_torch_tensors("add", "a and b", {a, b}, sparse_sum, alpha);
  }
  return is_sparse(b)
             ? strided_from("add", "b", b, Order::Sorted, strided_sum, a, false, alpha)
             : strided_from("add", "a or b", a, Order::Sorted, strided_sum, b, true, alpha);
}

Tensor mul(const Tensor& a, const Tensor& b) {
  if (is_sparse(a) && is_sparse(b)) {
    return on_torch_tensors("mul", "a and b", {a, b}, watching({a, b}, sparse_times_sparse));
  }
  const OperatorName scope("mul");
  return on_pattern_of(Operand("a or b", is_sparse(b) ? b : a, Zeros::Harmless), 0,
                       watching({a, b}, scaled), is_sparse(b) ? a : b, false);
}

Tensor mul(const Tensor& a, const at::Scalar& b) {
  return times_a_number(a, b);
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define(m, "add(Tensor a, Tensor b, *, Scalar alpha=1) -> Tensor", add);
  define(m, "mul(Tensor a, Tensor b) -> Tensor",
         static_cast<Tensor (*)(const Tensor&, const Tensor&)>(mul));
  define(m, "mul.Scalar(Tensor a, Scalar b) -> Tensor", times_a_number);
  define_for_several(m, "add", "Scalar alpha", sparse_sum);
  define_for_several(m, "mul", "", sparse_times_sparse);
  define_for_several(m, "pair", "bool intersects", both_values);
  define_ragged(m, "add_strided", "Tensor x, bool sparse_is_first, Scalar alpha", strided_sum);
  define_ragged(m, "scale", "Tensor x, bool divides", scaled);
  define_ragged(m, "read", "Tensor x", read_at_pattern);
}

}  // namespace sparse_ext
