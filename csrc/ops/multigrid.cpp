// Smoothed aggregation. Coarsening goes on until no rows are tied, so the last level is all but
// diagonal and needs no dense solve, and the matrices of a batch never mix.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/sub.h>

#include "ops/preconditioners.h"

namespace sparse_ext {
namespace {

// A level's arrays are the matrix's three and the smoother's weights. All but the last go on with
// the prolongator's three and its adjoint's.
constexpr size_t kArraysOfALevel = 10;
constexpr size_t kArraysOfTheLast = 4;

struct GridLevel {
  Csr matrix;
  Tensor weights;
  Csr prolongator = {};
  Csr restrictor = {};
};

// Jacobi, damped by each row's sum of sizes, converges for every definite matrix. A diagonal below
// `noise` is that of a singular matrix's null space, and is left alone.
Tensor smoothing_weights(const MeasuredRows& rows, const Tensor& noise) {
  constexpr double kDamping = 1.7;  // Below 2.
  const Tensor own = rows.diagonal.abs();
  const Tensor weights =
      rows.diagonal.sgn().conj_physical() / at::maximum(own, (own + rows.others) / kDamping);
  return weights.where(own > noise, 0).to(rows.diagonal.dtype());
}

// Each row's aggregate or -1, and their number.
std::pair<Tensor, int64_t> aggregates_of(const Device& device, const Csr& strong) {
  const SolverKernels& kernels = solvers_of(device);
  const Tensor keys = device.empty({strong.rows()});
  const Tensor near = device.empty({strong.rows()});
  const Aggregation task{strong.view(), data_of<int64_t>(keys), data_of<int64_t>(near)};
  device.run(kernels.start_roots, task);
  Tensor is_open;
  do {
    is_open = device.zeros({1});
    for (int round = 0; round < (device.is_asynchronous() ? 4 : 1); ++round) {
      device.fill_with_zeros(is_open);
      device.run(kernels.choose_roots, task, data_of<int64_t>(is_open));
    }
  } while (number_on_host<int64_t>(is_open) != 0);
  const Tensor roots = device.empty({strong.rows()});
  device.run(kernels.join_roots, task, data_of<int64_t>(roots));
  const Tensor counts = roots.eq(at::arange(strong.rows(), roots.options())).cumsum(0);
  return {ops::take(counts, roots).sub_(1), number_on_host<int64_t>(counts[-1])};
}

// Its column j is 1 in the rows of aggregate j.
Csr tentative_prolongator(const Device& device, const Csr& matrix, const Tensor& aggregates,
                          int64_t count) {
  const int64_t rows = matrix.rows();
  const Csr every_row{at::arange(rows + 1, matrix.offsets.options()),
                      aggregates.clamp_min(0).to(matrix.plain.dtype()),
                      device.empty({rows}, matrix.values.scalar_type()).fill_(1), count};
  return every_row.filtered(aggregates >= 0);
}

Tensor run_cycle(const std::vector<GridLevel>& levels, size_t depth, const Tensor& b) {
  const GridLevel& level = levels[depth];
  const auto residual = [&](const Tensor& x) {
    Tensor product = level.matrix.times_vectors(x);
    return at::sub_out(product, b, product);
  };
  Tensor x = b * level.weights;
  if (depth + 1 < levels.size()) {
    const Tensor coarse = run_cycle(levels, depth + 1, level.restrictor.times_vectors(residual(x)));
    x.add_(level.prolongator.times_vectors(coarse));
  }
  return x.addcmul_(residual(x), level.weights);
}

}  // namespace

std::vector<Tensor> multigrid_levels(const Device& device, const Csr& finest) {
  constexpr double kLeastShrinkage = 0.9;
  const ScalarType dtype = finest.values.scalar_type();
  Interruption interruption = new_interruption();
  std::vector<Tensor> arrays;
  const auto append = [&](const Csr& matrix) {
    arrays.insert(arrays.end(), {matrix.offsets, matrix.plain, matrix.values});
  };
  Tensor noise;
  for (Csr matrix = finest;; interruption.check()) {
    const MeasuredRows rows(device, matrix);
    noise = noise.defined() ? noise : rows.others * (2 * epsilon_of(dtype));
    append(matrix);
    arrays.push_back(smoothing_weights(rows, noise));

    const Tensor keep = device.empty(matrix.values.sizes(), at::kBool);
    const Tensor step = device.empty(matrix.values.sizes(), dtype);
    device.run(solvers_of(device).mark_strong, matrix.view(), rows.view(), data_of<bool>(keep),
               step.mutable_data_ptr());
    const Csr smoother = matrix.with_values(step).filtered(keep);
    const auto [aggregates, count] = aggregates_of(device, smoother);
    if (count == 0 || count > kLeastShrinkage * matrix.rows()) {
      return arrays;
    }
    const Csr prolongator =
        smoother.times(device, tentative_prolongator(device, matrix, aggregates, count));
    const Csr restrictor = prolongator.adjoint(device);
    append(prolongator);
    append(restrictor);
    matrix = restrictor.times(device, matrix.times(device, prolongator));
    noise = ops::add_at(noise, aggregates, count);
  }
}

Preconditioner multigrid_cycle(const Device& device, at::TensorList arrays, ScalarType dtype,
                               bool adjoint) {
  constexpr size_t kMostLevels = 256;
  SPARSE_CHECK(arrays.size() % kArraysOfALevel == kArraysOfTheLast &&
                   arrays.size() < kMostLevels * kArraysOfALevel,
               "expected the arrays of a multigrid, got ", arrays.size());
  std::vector<GridLevel> levels;
  for (size_t first = 0; first < arrays.size(); first += kArraysOfALevel) {
    const at::TensorList own = arrays.slice(first);
    const int64_t rows = own[0].numel() - 1;
    const Csr matrix = Csr::checked(device, own, rows, dtype);
    device.check("the preconditioner", own[3]);
    SPARSE_CHECK(own[3].sizes() == IntArrayRef(rows) && own[3].scalar_type() == dtype,
                 "expected a weight for each of ", rows, " rows, got shape ", own[3].sizes());
    levels.push_back(
        {adjoint ? matrix.adjoint(device) : matrix, adjoint ? own[3].conj_physical() : own[3]});
    if (own.size() > kArraysOfTheLast) {
      const int64_t coarse = own[kArraysOfALevel].numel() - 1;
      levels.back().prolongator = Csr::checked(device, own.slice(4), coarse, dtype);
      levels.back().restrictor = Csr::checked(device, own.slice(7), rows, dtype);
      SPARSE_CHECK(
          levels.back().prolongator.rows() == rows && levels.back().restrictor.rows() == coarse,
          "expected a prolongator from ", coarse, " rows to ", rows);
    }
  }
  return {[levels](const Tensor& vectors) { return run_cycle(levels, 0, vectors); }};
}

}  // namespace sparse_ext
