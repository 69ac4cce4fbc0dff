// The ATen operators that extend_torch() teaches. The sets of kinds say where stock torch gives the
// right result, and then the right gradient too.
#include <ATen/ops/gt.h>
#include <ATen/ops/logical_or.h>
#include <ATen/ops/ne.h>
#include <ATen/ops/scalar_tensor.h>

#include "native/torch_spelling.h"

namespace sparse_ext {
namespace {

namespace as = spelled;

// The predicates that rest on speed are for the CPU, where it was measured.

// torch's gradient of a sparse factor is not limited to its pattern.
bool is_quick_product_at(const AtenCall& call, size_t first) {
  const Tensor& a = call.tensor(first);
  const Tensor& b = call.tensor(first + 1);
  return a.is_cpu() && is_sparse(a) != is_sparse(b) &&
         !internals::has_derivative(is_sparse(a) ? a : b);
}

// Of the products of two sparse factors, torch differentiates only those of COO and CSR.
bool is_quick_product(const AtenCall& call) {
  const auto is_beyond_torch = [](const Tensor& x) {
    return x.layout() == Layout::SparseCsc && internals::has_derivative(x);
  };
  return is_quick_product_at(call, 0) ||
         (is_sparse(call.self()) && is_sparse(call.tensor(1)) &&
          (is_beyond_torch(call.self()) || is_beyond_torch(call.tensor(1))));
}

bool is_quick_addmm(const AtenCall& call) {
  return is_quick_product_at(call, 1) && !is_sparse(call.self());
}

// torch's gradient of a conversion is not limited to the pattern.
bool is_quick_conversion(const AtenCall& call) {
  const Tensor& x = call.self();
  return x.is_cpu() && !internals::has_derivative(x) &&
         (is_sparse(x) ? x.dim() == 2 && x.dense_dim() == 0 : x.dim() >= 2);
}

bool is_quick_to_coo(const AtenCall& call) {
  return !is_sparse(call.self()) && is_quick_conversion(call);
}

Tensor log_of_determinant(const Tensor& matrices) {
  const auto [sign, logarithm] = sparse_ext::slogdet(matrices);
  return sign.log().add(logarithm);
}

// A copy of a padded batch has only its marks, which torch's own functions would erase.
bool may_be_padded(const AtenCall& call) {
  return is_sparse(call.self()) && !call.self().is_sparse() && call.self().dim() > 2 &&
         !internals::has_derivative(call.self());
}

// torch's gradient of relu pairs the values by their place, whatever the layouts.
bool has_two_layouts(const AtenCall& call) {
  return call.self().layout() != call.tensor(1).layout();
}

c10::IValue gradient_of_relu(const AtenCall& call) {
  const Tensor &gradient = call.self(), &result = call.tensor(1);
  const Tensor passes = at::logical_or(at::gt(result, call.scalar(2)), at::ne(result, result));
  return as::replaced(is_sparse(gradient) ? gradient : sparse_ext::mul(passes, gradient), passes,
                      true, at::scalar_tensor(0, gradient.scalar_type()));
}

// torch's sum of two batches can crash.
bool has_two_batches(const AtenCall& call) {
  const auto is_batch = [](const Tensor& x) {
    return is_sparse(x) && !x.is_sparse() && (x.dim() > 2 || x.layout() != Layout::SparseCsr);
  };
  return is_sparse(call.self()) && is_sparse(call.tensor(1)) &&
         (is_batch(call.self()) || is_batch(call.tensor(1)));
}

bool has_a_batch(const AtenCall& call) {
  return call.self().dim() > 2 || call.tensor(1).dim() > 2;
}

bool has_a_strided_factor(const AtenCall& call) {
  return call.self().is_cpu() && !is_sparse(call.tensor(1));
}

// Where terms tie, torch gives the first the whole gradient.
bool shares_no_gradient(const AtenCall& call) {
  const std::string_view reduce = call[2].toStringView();
  return reduce == "sum" || reduce == "mean" ||
         !(internals::has_derivative(call.self()) || internals::has_derivative(call.tensor(1)));
}

// torch's gradient of the input is not limited to the pattern.
bool is_quick_sample(const AtenCall& call) {
  return call.self().is_cpu() && !internals::has_derivative(call.self());
}

// torch differentiates a sum of COO only if its result is strided.
bool has_a_tracked_sparse_sum(const AtenCall& call) {
  return internals::has_derivative(call.self()) &&
         as::keeps_a_sparse_dim(call.self(), call.integers(1));
}

Tensor reduced_matmul(const AtenCall& call) {
  const std::string_view reduce = call[2].toStringView();
  return sparse_ext::matmul(call.self(), call.tensor(1),
                            reduce == "max"   ? "amax"
                            : reduce == "min" ? "amin"
                                              : reduce);
}

Tensor moments(const AtenCall& call, bool takes_root) {
  return as::on(call.self(), variance, as::as_sizes(call.integers(1)),
                call.has(2) ? call.scalar(2).toDouble() : 1, call.flag(3), takes_root);
}

Tensor norm(const AtenCall& call) {
  return as::on(as::in_dtype_at(call, 4), vector_norm, call.has(1) ? call.scalar(1).toDouble() : 2,
                as::as_sizes(call.integers(2)), call.has(3) && call.flag(3));
}

Tensor truth(const AtenCall& call, bool needs_all) {
  return as::on(call.self(), any_or_all, as::as_sizes(call.integers(1)),
                call.has(2) && call.flag(2), needs_all);
}

Tensor margins(const AtenCall& call) {
  SPARSE_CHECK(call.scalar(2).toComplexDouble() == 0.0, "expected a value of 0, got ",
               call.scalar(2));
  return as::on(call.self(), with_margins, symbolic(*call.integers(1)));
}

Tensor densified(const AtenCall& call) {
  SPARSE_CHECK(!call.has(1) && (!call.has(2) || call.flag(2)),
               "expected no dtype, and a masked gradient");
  return to_dense(call.self());
}

Tensor refused(const char* advice) {
  SPARSE_CHECK(false, advice);
}

}  // namespace

// A row's function of `a`, the call.
#define SPARSE_IS(...) \
  +[]([[maybe_unused]] const AtenCall& a) -> c10::IValue { return __VA_ARGS__; }

std::vector<AtenRow> aten_rows() {
  constexpr unsigned kConvertible = kUnbatched | kOnlyStrided;
  constexpr unsigned kAddable = kUnblocked | kCsrBatch | kCscBatch;
  // clang-format off
  return {
    {{"_to_sparse"}, SPARSE_IS(as::converted(a.self(), a.has(1) ? a[1].toLayout() : Layout::Sparse, a.integers(2), a.optional_integer(3))),
     kUnpadded, kConvertible, is_quick_to_coo, true},
    {{"_to_sparse_csr"}, SPARSE_IS(to_sparse_csr(a.self(), a.optional_integer(1))), kUnpadded, kConvertible, is_quick_conversion, true},
    {{"_to_sparse_csc"}, SPARSE_IS(to_sparse_csc(a.self(), a.optional_integer(1))), kUnpadded, kConvertible, is_quick_conversion, true},
    {{"_to_sparse_bsr"}, SPARSE_IS(to_sparse_bsr(a.self(), *a.integers(1), a.optional_integer(2))),
     kUnpadded, kConvertible, is_quick_conversion, true},
    {{"_to_sparse_bsc"}, SPARSE_IS(to_sparse_bsc(a.self(), *a.integers(1), a.optional_integer(2))),
     kUnpadded, kConvertible, is_quick_conversion, true},
    {{"to_sparse_bsr"}, SPARSE_IS(to_sparse_bsr(a.self(), *a.integers(1), a.optional_integer(2))), kEveryKind, kEveryKind},
    {{"to_sparse_bsc"}, SPARSE_IS(to_sparse_bsc(a.self(), *a.integers(1), a.optional_integer(2))), kEveryKind, kEveryKind},
    {{"_to_dense"}, SPARSE_IS(densified(a)), kUnpadded, kUnbatched},
    {{"_to_copy"}, SPARSE_IS(as::copied(a)), kUnpadded, kCoo | kCsr},

    {{"reshape", "view"}, SPARSE_IS(as::reshaped(a.self(), *a.integers(1)))},
    {{"flatten.using_ints"}, SPARSE_IS(as::flattened(a.self(), a.integer(1), a.integer(2))), kEveryKind, kEveryKind},
    {{"reshape_as"}, SPARSE_IS(as::reshaped(a.self(), a.tensor(1).sizes()))},
    {{"alias"}, SPARSE_IS(as::reshaped(a.self(), a.self().sizes()))},
    {{"permute"}, SPARSE_IS(sparse_ext::permute(a.self(), *a.integers(1))), kCoo, kCoo},
    {{"transpose.int"}, SPARSE_IS(as::transposed(a.self(), a.integer(1), a.integer(2))), kEveryKind, kEveryKind},
    {{"squeeze", "squeeze.dim", "squeeze.dims"}, SPARSE_IS(as::squeezed(a.self(), a.integers(1)))},
    {{"unsqueeze"}, SPARSE_IS(as::unsqueezed(a.self(), a.integer(1))), kCoo},
    {{"expand"}, SPARSE_IS(as::on(a.self(), expanded_as_asked, symbolic(*a.integers(1))))},
    {{"constant_pad_nd"}, SPARSE_IS(margins(a))},

    {{"select.int"}, SPARSE_IS(as::selected(a.self(), a.integer(1), a.integer(2))), kEveryKind},
    {{"slice.Tensor"}, SPARSE_IS(as::sliced(a.self(), a.integer(1), a.optional_integer(2), a.optional_integer(3), a.integer(4)))},
    {{"index.Tensor"}, SPARSE_IS(as::indexed(a.self(), a[1].toListRef()))},
    {{"index_select"}, SPARSE_IS(sparse_ext::index_select(a.self(), a.integer(1), a.tensor(2))), kCoo},
    {{"split.Tensor"}, SPARSE_IS(as::split_evenly(a.self(), a.integer(1), a.integer(2)))},
    {{"split_with_sizes"}, SPARSE_IS(as::split(a.self(), *a.integers(1), a.integer(2)))},
    {{"unbind.int"}, SPARSE_IS(as::unbound(a.self(), a.integer(1))), kEveryKind},
    {{"diagonal"}, SPARSE_IS(as::diagonal(a.self(), a.integer(1), a.integer(2), a.integer(3)))},
    {{"tril"}, SPARSE_IS(as::triangle(a.self(), a.integer(1), true))},
    {{"triu"}, SPARSE_IS(as::triangle(a.self(), a.integer(1), false))},
    {{"cat"}, SPARSE_IS(sparse_ext::cat(a.tensors(0), a.integer(1))), kCoo},
    {{"stack"}, SPARSE_IS(as::stacked(a.tensors(0), a.integer(1))), kCoo, kCoo},
    {{"block_diag"}, SPARSE_IS(sparse_ext::block_diag(a.tensors(0)))},

    {{"matmul"}, SPARSE_IS(sparse_ext::matmul(a.self(), a.tensor(1))), kUnbatched, kUnbatched, has_a_batch},
    {{"linear"}, SPARSE_IS(as::linear(a)), kUnbatched, kUnbatched},
    {{"mm"}, SPARSE_IS(as::product(a.self(), a.tensor(1), 2, 2)), kUnbatched, kUnbatched, is_quick_product},
    {{"mv"}, SPARSE_IS(as::product(a.self(), a.tensor(1), 2, 1)), kUnbatched, kUnbatched, is_quick_product},
    {{"bmm"}, SPARSE_IS(as::product(a.self(), a.tensor(1), 3, 3)), kCoo, kCoo},
    {{"addmm"}, SPARSE_IS(as::accumulated(a.self(), as::product(a.tensor(1), a.tensor(2), 2, 2), a.scalar(3), a.scalar(4))),
     kUnbatched, kUnbatched, is_quick_addmm},
    {{"_sparse_addmm"}, SPARSE_IS(as::accumulated(a.self(), as::product(a.tensor(1), a.tensor(2), 2, 2), a.scalar(3), a.scalar(4))),
     kUnbatched, kCoo | kCsr},
    {{"_sparse_mm"}, SPARSE_IS(sparse_ext::matmul(a.self(), a.tensor(1))), kUnbatched, kCoo | kCsr, has_a_strided_factor},
    {{"_sparse_mm.reduce"}, SPARSE_IS(reduced_matmul(a)), kCsr, kCsr, shares_no_gradient},
    {{"sparse_sampled_addmm"}, SPARSE_IS(as::sampled_addmm(a)), kCsr | kCsrBatch, kCsr, is_quick_sample},
    {{"einsum"}, SPARSE_IS(as::on_mixed(a.tensors(1), einstein_sum, a[0].toStringView()))},
    {{"tensordot"}, SPARSE_IS(as::tensordot(a))},
    {{"kron"}, SPARSE_IS(as::on_mixed({a.self(), a.tensor(1)}, kronecker_product))},

    {{"add.Tensor"}, SPARSE_IS(as::added(a.self(), a.tensor(1), a.scalar(2))), kAddable, kAddable, has_two_batches},
    {{"sub.Tensor"}, SPARSE_IS(as::added(a.self(), a.tensor(1), -a.scalar(2))), kCoo, kCoo},
    {{"mul.Tensor"}, SPARSE_IS(sparse_ext::mul(a.self(), a.tensor(1))), kUnpadded, kUnpadded},
    {{"div.Tensor"}, SPARSE_IS(as::divided(a.self(), a.tensor(1))), kCoo, kCoo},
    {{"neg", "sign", "sgn", "conj_physical", "ceil", "floor", "round", "trunc"}, SPARSE_IS(as::elementwise(a)),
     kUnpadded, kUnbatched | kCsrBatch, may_be_padded},
    {{"abs", "relu"}, SPARSE_IS(as::elementwise(a)), kUnpadded, kCoo | kCsr | kCsrBatch, may_be_padded},
    {{"threshold_backward"}, gradient_of_relu, kUnpadded, kUnpadded, has_two_layouts},
    {{"asin", "asinh", "atan", "atanh", "erf", "erfinv", "expm1", "log1p", "nan_to_num", "sin", "sinh", "sqrt", "tan", "tanh"},
     SPARSE_IS(as::elementwise(a)), kUnpadded, kNoKind, may_be_padded},
    {{"pow.Tensor_Scalar"}, SPARSE_IS(as::elementwise(a)), kCoo, kCoo},
    {{"clamp", "clamp_min", "clamp_max", "dropout", "elu", "gelu", "hardtanh", "leaky_relu", "silu", "maximum", "minimum",
      "gt.Scalar", "lt.Scalar", "ge.Scalar", "le.Scalar", "eq.Scalar", "ne.Scalar", "gt.Tensor", "lt.Tensor", "ne.Tensor",
      "logical_and", "logical_or", "bitwise_and.Tensor", "bitwise_or.Tensor", "bitwise_xor.Tensor"}, SPARSE_IS(as::elementwise(a))},
    {{"where.self"}, SPARSE_IS(as::where(a.self(), a.tensor(1), a.tensor(2)))},
    {{"masked_fill.Scalar"},
     SPARSE_IS(as::replaced(a.self(), a.tensor(1), false, at::scalar_tensor(a.scalar(2), at::dtype(a.self().dtype()).device(at::kCPU))))},
    {{"equal"}, SPARSE_IS(a.self().sizes() == a.tensor(1).sizes() && as::are_close(a.self(), a.tensor(1), 0, 0, false))},
    {{"allclose"}, SPARSE_IS(as::are_close(a.self(), a.tensor(1), a[2].toDouble(), a[3].toDouble(), a.flag(4)))},

    {{"sum"}, SPARSE_IS(sparse_ext::sum(as::in_dtype_at(a, 1))), kUnpadded, kUnpadded},
    {{"sum.dim_IntList"}, SPARSE_IS(as::sum(as::in_dtype_at(a, 3), a.integers(1), a.flag(2))), kCoo | kCsr, kCoo, has_a_tracked_sparse_sum},
    {{"mean"}, SPARSE_IS(sparse_ext::mean(as::in_dtype_at(a, 1)))},
    {{"mean.dim"}, SPARSE_IS(sparse_ext::mean(as::in_dtype_at(a, 3), as::as_sizes(a.integers(1)), a.flag(2)))},
    {{"amax", "max"}, SPARSE_IS(sparse_ext::amax(a.self(), as::as_sizes(a.integers(1)), a.has(2) && a.flag(2)))},
    {{"amin", "min"}, SPARSE_IS(sparse_ext::amin(a.self(), as::as_sizes(a.integers(1)), a.has(2) && a.flag(2)))},
    {{"max.dim"}, SPARSE_IS(as::extremes(a, true))},
    {{"min.dim"}, SPARSE_IS(as::extremes(a, false))},
    {{"argmax"}, SPARSE_IS(std::get<1>(as::extremes(a, true)))},
    {{"argmin"}, SPARSE_IS(std::get<1>(as::extremes(a, false)))},
    {{"var.correction"}, SPARSE_IS(moments(a, false))},
    {{"std.correction"}, SPARSE_IS(moments(a, true))},
    {{"linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype"}, SPARSE_IS(norm(a)), kCoo},
    {{"any", "any.dim", "any.dims"}, SPARSE_IS(truth(a, false)), kCoo},
    {{"all", "all.dim", "all.dims"}, SPARSE_IS(truth(a, true))},
    {{"count_nonzero", "count_nonzero.dim_IntList"}, SPARSE_IS(as::on(a.self(), count_of_nonzeros, as::as_sizes(a.integers(1)), false))},
    {{"nonzero"}, SPARSE_IS(as::on(a.self(), places_of_nonzeros))},
    {{"trace"}, SPARSE_IS(a.self().dim() == 2 ? as::diagonal(a.self(), 0, 0, 1).sum() : refused("expected a matrix"))},
    {{"softmax.int", "_sparse_softmax.int"}, SPARSE_IS(sparse_ext::softmax(as::in_dtype_at(a, 2), a.integer(1))), kCoo, kCoo},
    {{"log_softmax.int", "_sparse_log_softmax.int"}, SPARSE_IS(sparse_ext::log_softmax(as::in_dtype_at(a, 2), a.integer(1))), kCoo, kCoo},
    {{"linalg_solve"}, SPARSE_IS(a.flag(2) ? sparse_ext::solve(a.self(), a.tensor(1)) : refused("expected left=True; transpose A and b"))},
    {{"linalg_solve_triangular"},
     SPARSE_IS(a.flag(3) ? sparse_ext::solve_triangular(a.self(), a.tensor(1), a.flag(2), a.flag(4)) : refused("expected left=True; transpose A and b"))},
    {{"linalg_slogdet", "slogdet"}, SPARSE_IS(sparse_ext::slogdet(a.self()))},
    {{"logdet"}, SPARSE_IS(log_of_determinant(a.self()))},
    {{"topk"}, SPARSE_IS(refused("its result would be strided; use torch_sparse_ext.topk, which keeps each line's largest stored entries"))},
  };
  // clang-format on
}

#undef SPARSE_IS

}  // namespace sparse_ext
