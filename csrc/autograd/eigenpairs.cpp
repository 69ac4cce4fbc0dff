// The derivatives of A v_j = lambda_j M v_j, for Hermitian changes of A and M. With
// e_j = (dA - lambda_j dM) v_j:
//
//   d lambda_j = v_j^H e_j
//   d v_j = sum_i v_i (v_i^H e_j) / (lambda_j - lambda_i) - solve_deflated(e_j)
//
// Where lambda_i is lambda_j, that term is -v_i (v_i^H dM v_j) / 2, which keeps the vectors
// M-orthonormal and does not turn them among themselves.
#include <ATen/ops/real.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include "autograd/linalg.h"

namespace sparse_ext {
namespace {

// The result of `_eigenpairs`, or a derivative of it.
struct Pairs {
  explicit Pairs(const Tensor& packed)
      : values(at::real(packed.slice(-2, 0, 1))), vectors(packed.slice(-2, 1)) {}

  static Tensor pack(const Tensor& values, const Tensor& vectors) {
    return at::cat({at::real(values).to(vectors.dtype()), vectors}, -2);
  }

  Tensor values;  // A row.
  Tensor vectors;
};

// The real part of each two columns' product, as a row.
Tensor column_dots(const Tensor& x, const Tensor& y) {
  return at::real((x.conj() * y).sum(-2, /*keepdim=*/true));
}

// Only the Hermitian part of a change counts, as in torch.linalg.eigh.
Tensor hermitian_outer(const SquarePattern& pattern, const Tensor& x, const Tensor& y) {
  return pattern.outer(at::cat({x, y}, -1), at::cat({y, x}, -1), 0.5);
}

Tensor hermitian_times(const SquarePattern& pattern, const Tensor& values, const Tensor& x) {
  return (pattern.times(values, x) + pattern.times(values, x, /*adjoint=*/true)) * 0.5;
}

struct Gaps {
  Gaps(const SquarePattern& pattern, const Tensor& pencil, const Pairs& pairs) {
    // What rounding leaves between two copies of an eigenvalue.
    const bool is_single = pairs.values.scalar_type() == at::kFloat;
    const Tensor sizes = pairs.vectors.detach().abs();
    const Tensor noise =
        column_dots(sizes, pattern.times(pencil.detach().select(-1, 0).abs(), sizes)) * 0x1p-46 +
        pairs.values.detach().abs() * (is_single ? 0x1p-21 : 0x1p-46);
    const Tensor differences = pairs.values - pairs.values.mT();
    are_none = differences.abs() <= noise + noise.mT();
    reciprocals = differences.masked_fill(are_none, 1).reciprocal().masked_fill(are_none, 0);
  }

  Tensor are_none;
  Tensor reciprocals;  // 1 / (lambda_j - lambda_i) at (i, j).
};

Tensors with_anchor(TensorList indices, const OptionalTensor& anchor) {
  return {indices[0], indices[1], anchor.value_or(indices[1])};
}

Gradients eigenpairs_vjp(const Tensor& grad, const Saved& saved) {
  const SquarePattern pattern = SquarePattern::of(saved);
  const Tensor& pencil = saved.tensors[0];
  const Pairs pairs(saved.tensors[1]);
  const Pairs given(grad);
  const Tensor& v = pairs.vectors;
  const Gaps gaps(pattern, pencil, pairs);
  const Tensor overlaps = v.mH().matmul(given.vectors);
  const Tensor beyond =
      call::solve_deflated(pencil, pattern.indices, pattern.format.encode(), saved.indices[2],
                           saved.tensors[1], given.vectors, saved.constants[1].toBool());
  const Tensor of_a = v * given.values + v.matmul(overlaps * gaps.reciprocals) - beyond;
  const Tensor of_m = of_a * pairs.values + v.matmul(overlaps * gaps.are_none) * 0.5;
  return {at::stack({hermitian_outer(pattern, of_a, v), -hermitian_outer(pattern, of_m, v)}, -1)};
}

Tensor eigenpairs_with_rules(const Tensor& pencil, TensorList indices, SymIntArrayRef code,
                             const OptionalTensor& anchor, int64_t k, bool largest) {
  const Tensor out = below_autograd(call::eigenpairs, pencil, indices, code, anchor, k, largest);
  const auto backward = [&] {
    return Backward{"SparseEigshBackward",
                    eigenpairs_vjp,
                    {pencil, out},
                    with_anchor(indices, anchor),
                    {code, largest}};
  };
  differentiate(out, {pencil}, backward, [&](TensorList primals, TensorList tangents) {
    const SquarePattern pattern{Tensors(indices), SymFormat::decode(code)};
    const Pairs pairs(out);
    const Tensor& v = pairs.vectors;
    const Gaps gaps(pattern, primals[0], pairs);
    const Tensor by_m = hermitian_times(pattern, tangents[0].select(-1, 1), v);
    const Tensor e = hermitian_times(pattern, tangents[0].select(-1, 0), v) - by_m * pairs.values;
    const Tensor within =
        v.mH().matmul(e) * gaps.reciprocals - v.mH().matmul(by_m) * gaps.are_none * 0.5;
    return Pairs::pack(column_dots(v, e),
                       v.matmul(within) - call::solve_deflated(primals[0], indices, code, anchor,
                                                               out, e, largest));
  });
  return out;
}

// y_j is the top of the solution of [A - lambda_j M, M V; V^H M, 0] [y_j; mu_j] = [b_j; 0], whose
// matrix is Hermitian, and whose bottom is V^H b_j.
Gradients solve_deflated_vjp(const Tensor& grad, const Saved& saved) {
  const SquarePattern pattern = SquarePattern::of(saved);
  const Tensor& pencil = saved.tensors[0];
  const Pairs pairs(saved.tensors[1]);
  const Tensor& v = pairs.vectors;
  const Tensor& y = saved.tensors[3];
  const Tensor u =
      call::solve_deflated(pencil, pattern.indices, pattern.format.encode(), saved.indices[2],
                           saved.tensors[1], grad, saved.constants[1].toBool());
  const Tensor mass = pencil.select(-1, 1);
  const Tensor of_images =
      -u.matmul(saved.tensors[2].mH().matmul(v)) - y.matmul(grad.mH().matmul(v));
  const Tensor of_m =
      hermitian_outer(pattern, at::cat({u * pairs.values, of_images}, -1), at::cat({y, v}, -1));
  return {at::stack({-hermitian_outer(pattern, u, y), of_m}, -1),
          Pairs::pack(column_dots(u, pattern.times(mass, y)), pattern.times(mass, of_images)), u};
}

Tensor solve_deflated_with_rules(const Tensor& pencil, TensorList indices, SymIntArrayRef code,
                                 const OptionalTensor& anchor, const Tensor& packed,
                                 const Tensor& b, bool largest) {
  const Tensor y =
      below_autograd(call::solve_deflated, pencil, indices, code, anchor, packed, b, largest);
  const auto backward = [&] {
    return Backward{"SparseEigshBackwardBackward",
                    solve_deflated_vjp,
                    {pencil, packed, b, y},
                    with_anchor(indices, anchor),
                    {code, largest}};
  };
  differentiate(y, {pencil, packed, b}, backward, [&](TensorList primals, TensorList tangents) {
    const auto tangent = [&](size_t i) {
      return tangents[i].defined() ? tangents[i] : at::zeros_like(primals[i]);
    };
    const SquarePattern pattern{Tensors(indices), SymFormat::decode(code)};
    const Pairs pairs(primals[1]);
    const Pairs change(tangent(1));
    const Tensor& v = pairs.vectors;
    const Tensor mass = primals[0].select(-1, 1);
    const auto by = [&](int64_t part, const Tensor& x) {
      return hermitian_times(pattern, tangent(0).select(-1, part), x);
    };
    const Tensor of_images = by(1, v) + pattern.times(mass, change.vectors);
    const Tensor rest = tangent(2) - by(0, y) + by(1, y) * pairs.values +
                        pattern.times(mass, y) * change.values -
                        of_images.matmul(v.mH().matmul(primals[2]));
    return call::solve_deflated(primals[0], indices, code, anchor, primals[1], rest, largest) -
           v.matmul(of_images.mH().matmul(y));
  });
  return y;
}

Tensor mapped_eigenpairs(const Tensor& pencil, TensorList indices, SymIntArrayRef code,
                         const OptionalTensor& anchor, int64_t k, bool largest) {
  const Mapping mapping({pencil}, indices);
  if (!mapping) {
    return call::eigenpairs(pencil, indices, code, anchor, k, largest);
  }
  const SquarePattern pattern = SquarePattern::repeated(indices, code, mapping.size());
  return mapping.wrap(call::eigenpairs(mapping.first(pencil).flatten(0, 1), pattern.indices,
                                       pattern.format.encode(), anchor, k, largest),
                      0);
}

Tensor mapped_solve_deflated(const Tensor& pencil, TensorList indices, SymIntArrayRef code,
                             const OptionalTensor& anchor, const Tensor& pairs, const Tensor& b,
                             bool largest) {
  const Mapping mapping({pencil, pairs, b}, indices);
  if (!mapping) {
    return call::solve_deflated(pencil, indices, code, anchor, pairs, b, largest);
  }
  const SquarePattern pattern = SquarePattern::repeated(indices, code, mapping.size());
  return mapping.wrap(
      call::solve_deflated(for_each_item(mapping, pencil).flatten(0, 1), pattern.indices,
                           pattern.format.encode(), anchor, for_each_item(mapping, pairs),
                           for_each_item(mapping, b), largest),
      0);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define_rules(m, "_eigenpairs", eigenpairs_with_rules, mapped_eigenpairs);
  define_rules(m, "_solve_deflated", solve_deflated_with_rules, mapped_solve_deflated);
}

}  // namespace sparse_ext
