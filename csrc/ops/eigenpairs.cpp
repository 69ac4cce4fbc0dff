// Eigenpairs, and the solve behind the derivatives of their vectors.
#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_inv.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/real.h>

#include "ops/pencil.h"

namespace sparse_ext {
namespace {

// `vectors` and `b` are scaled as the pencil is. Beyond the lowest eigenvectors A - lambda_j M is
// definite, so CG solves it there.
Tensor solve_beyond(Pencil& pencil, const Tensor& lambdas, const Tensor& vectors, const Tensor& b,
                    double epsilon) {
  constexpr double kStepsForAFactor = 300;
  const Tensor images = pencil.times_m(vectors);
  const Tensor duals = vectors.mm(at::linalg_inv(vectors.mH().mm(images)));
  const auto beyond = [&](const Tensor& x) { return x.addmm(duals, images.mH().mm(x), 1, -1); };
  const auto beyond_images = [&](const Tensor& x) {
    return x.addmm(images, duals.mH().mm(x), 1, -1);
  };
  const auto norms = [](const Tensor& x) { return at::linalg_vector_norm(x, 2, 0); };

  // Of a column that lies within the span, only rounding is left.
  Tensor rest = beyond_images(beyond_images(b));
  rest.masked_fill_(norms(rest) <= norms(b) * (64 * epsilon), 0);
  if (!number_on_host<bool>(rest.any())) {
    return rest;
  }
  const auto lowest = number_on_host<double>(lambdas.min());
  const double spread = number_on_host<double>(lambdas.max()) - lowest;
  const double gap = std::max({spread / 8, spread > 0 ? 0 : 1e-7 * pencil.norm(),
                               64 * epsilon * std::abs(lowest), 1e-13 * pencil.norm()});
  pencil.shift_to(lowest - gap, kStepsForAFactor * pencil.operations_of_a_step(b.size(1)));
  const auto on_columns = [](auto f) -> LinearMap {
    return [f](const Tensor& rows) { return f(rows.t().contiguous()).t().contiguous(); };
  };
  const Iteration iteration{
      .product = on_columns([&](const Tensor& x) {
        return beyond_images(pencil.times_a(x).addcmul_(pencil.times_m(x), lambdas, -1));
      }),
      .product_of_sizes = [&](const Tensor& x) { return x * (8 * pencil.norm()); },
      .preconditioner = {on_columns(
          [&](const Tensor& x) { return beyond(pencil.precondition(x)); })},
      .size = pencil.size(),
      .rtol = std::nullopt};
  const Iterated result =
      iterate(pencil.device, iteration, /*by_cg=*/true, rest.t().contiguous(), {});
  SPARSE_CHECK_LINALG(
      result.failed < 0, "eigenvector ", result.failed, " of ", pencil.name,
      " has no derivative if its eigenvalue is also one beyond the k that were asked "
      "for; choose a k that takes in all its copies (",
      result.report, ")");
  return result.x.t();
}

}  // namespace

Tensor ops::eigenpairs(const Tensor& values, at::TensorList indices, SymIntArrayRef code,
                       const OptionalTensor& anchor, int64_t k, bool largest) {
  const Device device("eigsh", values);
  const SquareBatch batch(device, values, indices, code, {2});
  const int64_t n = batch.size();
  SPARSE_CHECK(k >= 0 && k <= n, "expected k from 0 to the size, ", n, ", got ", k);
  Tensor out = device.empty(joined(batch.format.batch_shape(), {1 + n, k}), values.scalar_type());
  for (int64_t matrix = 0; k > 0 && matrix < batch.count(); ++matrix) {
    Pencil pencil(batch, matrix, largest, anchor.value_or(Tensor()), /*checks_mass=*/true);
    const auto [lambdas, vectors] = lowest_pairs(pencil, k, values.scalar_type());
    // Each gets the phase that makes its product with one fixed vector positive.
    const Tensor overlaps = scrambled(1, n, 1, vectors.options()).add_(1).mm(vectors);
    const Tensor turned = vectors * pencil.scales() * overlaps.where(overlaps != 0, 1).sgn().conj();
    const Tensor own = out.view({-1, 1 + n, k})[matrix];
    own[0].copy_(largest ? -lambdas.flip(0) : lambdas);
    own.slice(0, 1).copy_(largest ? turned.flip(1) : turned);
  }
  return out;
}

Tensor ops::solve_deflated(const Tensor& values, at::TensorList indices, SymIntArrayRef code,
                           const OptionalTensor& anchor, const Tensor& pairs, const Tensor& b,
                           bool largest) {
  const Device device("eigsh", values);
  const SquareBatch batch(device, values, indices, code, {2});
  const int64_t n = batch.size();
  batch.check_operand("pairs", pairs, 1 + n);
  batch.check_operand("b", b, n);
  const int64_t k = pairs.size(-1);
  SPARSE_CHECK(b.size(-1) == k && k <= n, "expected a column of b for each of at most ", n,
               " pairs, got ", b.size(-1), " for ", k);
  Tensor out = device.zeros(b.sizes(), b.scalar_type());
  const ScalarType wide = c10::promoteTypes(b.scalar_type(), at::kDouble);
  const double sign = largest ? -1 : 1;
  for (int64_t matrix = 0; k > 0 && k < n && matrix < batch.count(); ++matrix) {
    const Tensor given = b.reshape({-1, n, k})[matrix];
    if (!number_on_host<bool>(given.any())) {
      continue;
    }
    Pencil pencil(batch, matrix, largest, anchor.value_or(Tensor()), /*checks_mass=*/false);
    const Tensor own = pairs.reshape({-1, 1 + n, k})[matrix].to(wide);
    const Tensor y =
        solve_beyond(pencil, at::real(own[0]) * sign, own.slice(0, 1) / pencil.scales(),
                     given.to(wide) * pencil.scales(), epsilon_of(b.scalar_type()));
    out.view({-1, n, k})[matrix].copy_(y * pencil.scales() * sign);
  }
  return out;
}

}  // namespace sparse_ext
