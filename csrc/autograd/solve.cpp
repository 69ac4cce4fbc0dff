// Solves, whose derivatives are solves with the same factor or preconditioner, and determinants.
#include <ATen/ops/imag.h>
#include <ATen/ops/real.h>
#include <ATen/ops/stack.h>

#include "autograd/linalg.h"
#include "common/solving.h"

namespace sparse_ext {
namespace {

// A triangular solve reads only some of the entries.
Tensor where_read(const Tensor& values, const SquarePattern& pattern, int64_t method_number) {
  const auto method = SolveMethod(method_number);
  if (!is_triangular(method)) {
    return values;
  }
  const int64_t sign = is_upper(method) ? 1 : -1;
  const SymDimVector strides = joined(SymDimVector(pattern.format.batch_dim(), 0), {-sign, sign});
  const Tensor distances = call::positions(pattern.indices, pattern.format.encode(), strides);
  return kept(values, distances >= (has_unit_diagonal(method) ? 1 : 0));
}

Gradients solve_vjp(const Tensor& grad, const Saved& saved) {
  enum { kFormat, kAdjoint, kMethod, kPreconditioning, kRtol, kMaxIter };
  const auto& [tensors, indices, constants, needs] = saved;
  const SquarePattern pattern = SquarePattern::of(saved);
  const bool adjoint = constants[kAdjoint].toBool();
  const int64_t method = constants[kMethod].toInt();
  const Tensor of_b =
      call::solve(tensors[0], pattern.indices, pattern.format.encode(), grad, !adjoint, method,
                  constants[kPreconditioning].toInt(), TensorList(indices).slice(2), std::nullopt,
                  constants[kRtol].toOptional<double>(), constants[kMaxIter].toOptional<int64_t>());
  if (!needs[0]) {
    return {{}, of_b};
  }
  const Tensor& x = tensors[1];
  return {where_read(adjoint ? pattern.outer(x, of_b, -1) : pattern.outer(of_b, x, -1), pattern,
                     method),
          of_b};
}

Tensor solve_with_rules(const Tensor& values, TensorList indices, SymIntArrayRef code,
                        const Tensor& b, bool adjoint, int64_t method, int64_t preconditioning,
                        TensorList state, const OptionalTensor& x0, std::optional<double> rtol,
                        std::optional<int64_t> max_iter) {
  const Tensor x = below_autograd(call::solve, values, indices, code, b, adjoint, method,
                                  preconditioning, state, x0, rtol, max_iter);
  const auto backward = [&] {
    Tensors constant(indices);
    constant.append(state.begin(), state.end());
    return Backward{"SparseSolveBackward",
                    solve_vjp,
                    {values, values.requires_grad() ? x : Tensor()},
                    constant,
                    {code, adjoint, method, preconditioning, rtol, max_iter}};
  };
  differentiate(x, {values, b}, backward, [&](TensorList primals, TensorList tangents) {
    const SquarePattern pattern{Tensors(indices), SymFormat::decode(code)};
    Tensor change = tangents[1];
    if (tangents[0].defined()) {
      const Tensor moved = pattern.times(where_read(tangents[0], pattern, method), x, adjoint);
      change = change.defined() ? change - moved : -moved;
    }
    return call::solve(primals[0], indices, code, change, adjoint, method, preconditioning, state,
                       std::nullopt, rtol, max_iter);
  });
  return x;
}

// Items that share the matrices become more columns, and others more matrices.
Tensor mapped_solve(const Tensor& values, TensorList indices, SymIntArrayRef code, const Tensor& b,
                    bool adjoint, int64_t method, int64_t preconditioning, TensorList state,
                    const OptionalTensor& x0, std::optional<double> rtol,
                    std::optional<int64_t> max_iter) {
  const bool has_x0 = x0 && x0->defined();
  const Mapping mapping({values, b, has_x0 ? *x0 : b}, indices);
  if (!mapping) {
    return call::solve(values, indices, code, b, adjoint, method, preconditioning, state, x0, rtol,
                       max_iter);
  }
  const Tensor all_values = mapping.first(values);
  const bool shares = all_values.sym_size(0) == 1;
  Tensors own_state(state);
  if (SolveMethod(method) == SolveMethod::Direct && !state.empty()) {
    own_state[0] = mapping.first(state[0]);
  }
  const auto arranged = [&](const Tensor& operand) {
    const Tensor items = for_each_item(mapping, operand);
    return shares ? items.movedim(0, -2).flatten(-2) : items;
  };
  const SquarePattern pattern = shares ? SquarePattern{Tensors(indices), SymFormat::decode(code)}
                                       : SquarePattern::repeated(indices, code, mapping.size());
  const Tensor x = call::solve(all_values.flatten(), pattern.indices, pattern.format.encode(),
                               arranged(b), adjoint, method, preconditioning, own_state,
                               has_x0 ? arranged(*x0) : x0, rtol, max_iter);
  return shares
             ? mapping.wrap(x.unflatten_symint(-1, {mapping.size(), b.sym_size(-1)}), x.dim() - 1)
             : mapping.wrap(x, 0);
}

Tensor factor_without_rules(const Tensor& values, TensorList indices, SymIntArrayRef code,
                            const OptionalTensor& anchor, int64_t method, bool must_be_regular) {
  return below_autograd(call::factor, values, indices, code, anchor, method, must_be_regular);
}

Tensor mapped_factor(const Tensor& values, TensorList indices, SymIntArrayRef code,
                     const OptionalTensor& anchor, int64_t method, bool must_be_regular) {
  const Mapping mapping({values}, indices);
  if (!mapping) {
    return call::factor(values, indices, code, anchor, method, must_be_regular);
  }
  const SquarePattern pattern = SquarePattern::repeated(indices, code, mapping.size());
  return mapping.wrap(call::factor(mapping.first(values).flatten(), pattern.indices,
                                   pattern.format.encode(), anchor, method, must_be_regular),
                      0);
}

// For the two operators that read a factor. The second's result has a row for each entry.
template <bool kIsAtEntries>
Tensor mapped_on_factors(const Tensor& values, TensorList indices, SymIntArrayRef code,
                         const Tensor& factors) {
  const auto run = kIsAtEntries ? call::inverse_at_entries : call::slogdet;
  const Mapping mapping({values}, indices);
  if (!mapping) {
    return run(values, indices, code, factors);
  }
  const SquarePattern pattern = SquarePattern::repeated(indices, code, mapping.size());
  const Tensor items = mapping.first(values);
  const Tensor out =
      run(items.flatten(), pattern.indices, pattern.format.encode(), mapping.first(factors));
  return mapping.wrap(kIsAtEntries ? out.view_symint(items.sym_sizes()) : out, 0);
}

Tensor matrix_of_each_entry(const SquarePattern& pattern) {
  return call::positions(pattern.indices, pattern.format.encode(),
                         broadcast_strides(joined(pattern.format.batch_shape(), {1, 1})));
}

constexpr c10::complex<double> kImaginaryUnit{0, 1};

// log det A changes by tr(A^-1 dA). The real part of that moves the logarithm, and the other the
// sign.
Gradients slogdet_vjp(const Tensor& grad, const Saved& saved) {
  const SquarePattern pattern = SquarePattern::of(saved);
  Tensor weights = at::real(grad.select(-1, 1));
  if (grad.is_complex()) {
    const Tensor turn = saved.tensors[1].select(-1, 0).conj() * grad.select(-1, 0);
    weights = weights + at::imag(turn) * kImaginaryUnit;
  }
  const Tensor inverse = call::inverse_at_entries(saved.tensors[0], pattern.indices,
                                                  pattern.format.encode(), saved.indices[2]);
  if (pattern.format.batch_dim() == 0) {
    return {inverse * weights};
  }
  // A singular matrix that the loss does not use has no part in the gradient.
  const Tensor of_entries = call::take(weights.reshape({-1}), matrix_of_each_entry(pattern));
  return {inverse.where(of_entries.ne(0) | inverse.isfinite(), 0) * of_entries};
}

Tensor slogdet_with_rules(const Tensor& values, TensorList indices, SymIntArrayRef code,
                          const Tensor& factors) {
  const Tensor out = below_autograd(call::slogdet, values, indices, code, factors);
  const auto backward = [&] {
    return Backward{"SparseSlogdetBackward",
                    slogdet_vjp,
                    {values, out},
                    {indices[0], indices[1], factors},
                    {code}};
  };
  differentiate(out, {values}, backward, [&](TensorList primals, TensorList tangents) {
    const SquarePattern pattern{Tensors(indices), SymFormat::decode(code)};
    const Tensor terms =
        call::inverse_at_entries(primals[0], indices, code, factors).conj() * tangents[0];
    const Tensor traces =
        call::add_at(terms, matrix_of_each_entry(pattern), pattern.format.matrices())
            .reshape_symint(pattern.format.batch_shape());
    const Tensor of_logarithm = at::real(traces).to(out.dtype());
    return at::stack({(traces - of_logarithm) * out.select(-1, 0), of_logarithm}, -1);
  });
  return out;
}

[[noreturn]] void refuse_second_order() {
  const OperatorName name("slogdet");
  SPARSE_CHECK(false, "second derivatives are not supported, since they need all of the inverse");
}

Tensor inverse_with_rules(const Tensor& values, TensorList indices, SymIntArrayRef code,
                          const Tensor& factors) {
  const Tensor out = below_autograd(call::inverse_at_entries, values, indices, code, factors);
  const auto backward = [] {
    return Backward{"SparseSlogdetBackwardBackward",
                    [](const Tensor&, const Saved&) -> Gradients { refuse_second_order(); }};
  };
  differentiate(out, {values}, backward,
                [](TensorList, TensorList) -> Tensor { refuse_second_order(); });
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define_rules(m, "_solve", solve_with_rules, mapped_solve);
  define_rules(m, "_factor", factor_without_rules, mapped_factor);
  define_rules(m, "_slogdet", slogdet_with_rules, mapped_on_factors<false>);
  define_rules(m, "_inverse_at_entries", inverse_with_rules, mapped_on_factors<true>);
  define_as_constant(m, {"_prepare"});
}

}  // namespace sparse_ext
