// The lowest eigenpairs by a block Davidson method that restarts with its last directions
// (Stathopoulos, 2007). The block is wider than k, so no copy of a repeated eigenvalue is missed.
// With a factor as its preconditioner it spans what Lanczos does with shift and invert.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/linalg_eigh.h>
#include <ATen/ops/linalg_qr.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/real.h>

#include "ops/pencil.h"

namespace sparse_ext {
namespace {

class Davidson {
 public:
  Davidson(Pencil& pencil, int64_t k, ScalarType wanted)
      : pencil_(pencil),
        k_(k),
        block_(std::min(pencil.size(), k + 1 + k / 6)),
        capacity_(std::min(pencil.size(), std::max<int64_t>(kBlocksInTheBasis * block_, 24))),
        loosest_(c10::toRealValueType(wanted) == at::kFloat ? 1e-9 : 2e-12),
        options_(pencil.scales().options().dtype(c10::promoteTypes(wanted, at::kDouble))),
        basis_(pencil.device.empty({pencil.size(), capacity_}, options_.dtype().toScalarType())),
        projected_(pencil.device.zeros({capacity_, capacity_}, basis_.scalar_type())) {}

  std::pair<Tensor, Tensor> solve() {
    constexpr int64_t kPatience = 2000;    // Steps in which the worst residual must halve.
    constexpr int64_t kStepsToPolish = 8;  // Once all are within the loosest tolerance.
    start();
    Interruption interruption = new_interruption();
    double record = HUGE_VAL;
    for (int64_t step = 1, deadline = kPatience, polished = 0;; ++step) {
      interruption.check();
      const auto [thetas, coefficients] =
          at::linalg_eigh(projected_.slice(0, 0, used_).slice(1, 0, used_));
      const Tensor leading = coefficients.slice(1, 0, block_);
      const Tensor x = combined(basis(), leading);
      const Tensor r =
          pencil_.times_a(x).addcmul_(pencil_.times_m(x), thetas.slice(0, 0, block_), -1);
      values_ = doubles_on_host(thetas.slice(0, 0, block_));
      const std::vector<double> residuals =
          doubles_on_host(pencil_.has_mass() ? column_norms(r) / column_norms(x) : column_norms(r));
      const double worst = *std::max_element(residuals.begin(), residuals.begin() + k_);
      polished += worst <= loosest_ * scale() ? 1 : 0;
      if (worst <= tolerance() || used_ == pencil_.size() ||
          (polished > kStepsToPolish && worst <= loosest_ * scale())) {
        return {thetas.slice(0, 0, k_), x.slice(1, 0, k_)};
      }
      if (worst < record / 2) {
        record = worst;
        deadline = step + kPatience;
      }
      SPARSE_CHECK_LINALG(step < deadline, "no convergence for ", pencil_.name,
                          ": the relative residual is ", worst / scale(), " after ", step,
                          " iterations; a larger k may help");
      adapt_shift(step, residuals[0]);
      // Converged columns drop out from the front, so that the rest is a slice.
      int64_t first = 0;
      while (residuals[first] <= tolerance()) {
        ++first;
      }
      const Tensor directions = pencil_.precondition(r.slice(1, first));
      Tensor current = leading.slice(1, first);
      if (used_ + directions.size(1) > capacity_ && capacity_ < pencil_.size()) {
        current = restart(coefficients).mH().mm(current);
      }
      previous_ = current;
      if (!expand(directions)) {
        expand(scrambled(pencil_.size(), 1, step, options_));
      }
    }
  }

 private:
  static constexpr int64_t kBlocksInTheBasis = 5;
  static constexpr double kStepsForAFactor = 40;  // A factor may cost this many, or what is spent.

  Tensor basis() const { return basis_.slice(1, 0, used_); }
  double spread() const { return values_.back() - values_.front(); }
  double scale() const {
    return std::max({pencil_.norm(), std::abs(values_.front()), std::abs(values_[k_ - 1])});
  }
  // A vector's error is its residual over the gap to other eigenvalues.
  double tolerance() const {
    return std::clamp(1e-8 * spread(), 64 * epsilon_of(at::kDouble) * scale(), loosest_ * scale());
  }

  Tensor column_norms(const Tensor& x) const { return at::real(overlaps(x, x).diagonal()).sqrt(); }

  // Blocks of n rows have no gaps within a row.
  bool has_kernels_for(const Tensor& x) const {
    constexpr int64_t kWidest = 256;
    return solvers_of(pencil_.device).multiply_tall != nullptr && !x.is_complex() &&
           x.size(1) <= kWidest;
  }

  static TallMatrix as_tall(const Tensor& x) {
    return {data_of<double>(x), x.size(0), x.size(1), x.stride(0)};
  }

  // x @ small, which is added to `out` if there is one.
  Tensor combined(const Tensor& x, const Tensor& small, Tensor out = {}) const {
    const bool adds = out.defined();
    if (!has_kernels_for(x)) {
      return adds ? out.addmm_(x, small) : x.mm(small);
    }
    const Tensor right = small.contiguous();
    out = adds ? out : pencil_.device.empty({x.size(0), small.size(1)}, at::kDouble);
    pencil_.device.run(solvers_of(pencil_.device).multiply_tall, as_tall(x), as_tall(right),
                       as_tall(out), adds);
    return out;
  }

  // x^H @ y
  Tensor overlaps(const Tensor& x, const Tensor& y) const {
    if (!has_kernels_for(x)) {
      return x.mH().mm(y);
    }
    Tensor out = pencil_.device.empty({x.size(1), y.size(1)}, at::kDouble);
    pencil_.device.run(solvers_of(pencil_.device).correlate_tall, as_tall(x), as_tall(y),
                       as_tall(out));
    return out;
  }

  void start() {
    const int64_t n = pencil_.size();
    if (capacity_ == n) {  // The basis will be the whole space in any case.
      expand(at::eye(n, options_));
    } else {
      // Most matrices are semidefinite, and their lowest eigenvalues are then near this shift.
      pencil_.shift_to(-1e-7 * pencil_.norm(),
                       kStepsForAFactor * pencil_.operations_of_a_step(block_));
      expand(pencil_.precondition(scrambled(n, block_, 0, options_)));
    }
    for (int64_t seed = 1; used_ < block_; ++seed) {
      SPARSE_CHECK_LINALG(expand(scrambled(n, block_ - used_, -seed, options_)),
                          "M is singular for ", pencil_.name);
    }
  }

  // A factor certifies that its shift is below every eigenvalue. The nearer, the faster.
  void adapt_shift(int64_t step, double first_residual) {
    constexpr int64_t kStepsBetweenShifts = 8;
    if (!pencil_.can_factor()) {
      if (values_.front() < pencil_.shift()) {
        pencil_.drop_shift();
      }
      return;
    }
    if (step < next_shift_) {
      return;
    }
    next_shift_ = step + kStepsBetweenShifts;
    const double distance = values_.front() - pencil_.shift();
    const double budget = (kStepsForAFactor + step) * pencil_.operations_of_a_step(block_);
    double gap = std::max({spread() / 8, std::min(first_residual, spread()), 1e-13 * scale()});
    for (; gap < distance / 4 && distance > spread() && gap < 4 * scale(); gap *= 4) {
      const Outcome::Verdict verdict = pencil_.shift_to(values_.front() - gap, budget);
      if (verdict == Outcome::Regular || verdict >= Outcome::TooLarge) {
        next_shift_ = verdict == Outcome::Regular ? next_shift_ : 2 * step;
        return;
      }
    }
  }

  // Keeps the best vectors and the last step's. Returns their coefficients.
  Tensor restart(const Tensor& coefficients) {
    Tensor kept = coefficients.slice(1, 0, std::max(block_, (capacity_ - block_) / 2));
    if (previous_.defined()) {
      const Tensor last = at::constant_pad_nd(previous_, {0, 0, 0, used_ - previous_.size(0)});
      kept = std::get<0>(at::linalg_qr(at::cat({kept, last}, 1)));
    }
    const Tensor vectors = combined(basis(), kept);
    const Tensor small = kept.mH().mm(projected_.slice(0, 0, used_).slice(1, 0, used_).mm(kept));
    used_ = kept.size(1);
    basis().copy_(vectors);
    projected_.slice(0, 0, used_).slice(1, 0, used_).copy_(small);
    return kept;
  }

  // Adds what the columns have beyond the basis, M-orthonormal. False if that is nothing.
  bool expand(Tensor x) {
    constexpr double kDependent = 1e-13;  // An eigenvalue of the columns' scaled Gram matrix.
    constexpr int kMostPasses = 4;
    for (int pass = 0; pass < kMostPasses; ++pass) {
      const Tensor overlap = overlaps(basis(), pencil_.times_m(x));
      combined(basis(), -overlap, x);
      const Tensor gram = overlaps(x, pencil_.times_m(x));
      const Tensor squares = at::real(gram.diagonal());
      const Tensor scales = squares.abs().rsqrt().nan_to_num_(0, 0, 0);
      const auto [weights, rotation] = at::linalg_eigh(gram * scales * scales.unsqueeze(1));
      const std::vector<double> sizes = doubles_on_host(weights);
      SPARSE_CHECK_LINALG(sizes.front() > -1e-6, "M is not positive definite for ", pencil_.name);
      const int64_t dropped = std::max<int64_t>(
          std::ranges::count_if(sizes, [&](double size) { return size <= kDependent * x.size(1); }),
          used_ + x.size(1) - capacity_);
      if (dropped == x.size(1)) {
        return false;
      }
      const Tensor transform =
          scales.unsqueeze(1) * rotation.slice(1, dropped) * weights.slice(0, dropped).rsqrt();
      x = combined(x, transform);
      // A pass that had little to take out has lost no digits.
      const double taken = number_on_host<double>(overlap.mm(transform).abs().square().sum());
      if (taken < 4 && sizes[dropped] > 0.1) {
        const int64_t first = std::exchange(used_, used_ + x.size(1));
        basis_.slice(1, first, used_).copy_(x);
        const Tensor coupling = overlaps(basis(), pencil_.times_a(x));
        projected_.slice(0, 0, used_).slice(1, first, used_).copy_(coupling);
        projected_.slice(0, first, used_).slice(1, 0, used_).copy_(coupling.mH());
        return true;
      }
    }
    return false;
  }

  Pencil& pencil_;
  int64_t k_;
  int64_t block_;
  int64_t capacity_;
  double loosest_;  // Of a residual, over the matrix's norm.
  at::TensorOptions options_;
  Tensor basis_;
  Tensor projected_;  // basis^H A basis
  int64_t used_ = 0;
  Tensor previous_;             // The coefficients of the last step's open vectors.
  std::vector<double> values_;  // The block's, as they are now.
  int64_t next_shift_ = 6;
};

}  // namespace

std::pair<Tensor, Tensor> lowest_pairs(Pencil& pencil, int64_t k, ScalarType wanted) {
  return Davidson(pencil, k, wanted).solve();
}

}  // namespace sparse_ext
