#include "ops/krylov.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_vector_norm.h>

namespace sparse_ext {
namespace {

constexpr int64_t kStepsBetweenWaits = 8;

// Rounds of either method, each from the true residual. b has been scaled to about 1.
class KrylovSolver {
 public:
  KrylovSolver(const Device& device, const Iteration& iteration, const Tensor& b, Tensor x)
      : device_(device),
        iteration_(iteration),
        systems_{element_of(b.scalar_type()), b.numel() / iteration.size, iteration.size},
        epsilon_(epsilon_of(b.scalar_type())),
        rtol_(iteration.rtol.value_or(std::pow(epsilon_, 0.75))),
        most_steps_(iteration.max_iter.value_or(std::max<int64_t>(10 * iteration.size, 100))),
        b_(b),
        x_(std::move(x)) {}

  Iterated solve(bool by_cg) {
    constexpr double kMargin =
        0.9;  // The residual that a method carries is not quite the true one.
    const Tensor of_b = norms(b_);
    goals_ = of_b * (kMargin * rtol_);
    const std::vector<double> sizes = doubles_on_host(of_b);
    std::vector<double> before(systems_.count, HUGE_VAL);
    std::vector<bool> is_settled(systems_.count);
    while (true) {
      Tensor r = iteration_.product(x_).neg_().add_(b_);
      const std::vector<double> now = doubles_on_host(norms(r));
      std::vector<double> limits;
      bool is_any_open = false;
      bool is_any_slow = false;
      for (int64_t i = 0; i < systems_.count; ++i) {
        if (is_settled[i] || now[i] <= rtol_ * sizes[i]) {
          settle(i, is_settled, now[i] > kMargin * rtol_ * sizes[i]);
          continue;
        }
        const double shrinkage = now[i] / std::exchange(before[i], now[i]);
        const bool is_slow = !(shrinkage < 0.5);
        const bool is_over = steps_ >= most_steps_ || !std::isfinite(now[i]);
        if (is_slow || is_over) {
          limits = limits.empty() ? rounding_limits() : limits;
          if (!iteration_.rtol && now[i] <= std::min(limits[i], kLargestByRounding * sizes[i])) {
            settle(i, is_settled, true);
            continue;
          }
          const bool is_stuck = by_cg || now[i] <= limits[i] / 8 ||
                                (length_ >= longest_cycle() && !(shrinkage < 0.99));
          if (is_over || is_stuck) {
            return {x_, i, report(now[i] / sizes[i], now[i] <= limits[i])};
          }
        }
        is_any_open = true;
        is_any_slow |= is_slow;
      }
      if (!is_any_open) {
        return {x_, -1, {}};
      }
      length_ = std::min(is_any_slow ? 2 * length_ : length_, longest_cycle());
      by_cg ? run_cg(r) : run_gmres(r);
    }
  }

 private:
  static constexpr double kLargestByRounding = 1e-2;

  Tensor norms(const Tensor& vectors) const {
    return at::linalg_vector_norm(vectors.view({systems_.count, -1}), 2, 1, false,
                                  c10::promoteTypes(vectors.scalar_type(), at::kDouble));
  }

  std::vector<double> rounding_limits() const {
    return doubles_on_host(norms(iteration_.product_of_sizes(x_)) * (4 * epsilon_));
  }

  // Later rounds then leave the system alone.
  void settle(int64_t system, std::vector<bool>& is_settled, bool is_above_its_goal) const {
    if (!is_settled[system] && is_above_its_goal) {
      goals_[system].fill_(HUGE_VAL);
    }
    is_settled[system] = true;
  }

  std::string report(double residual, bool is_by_rounding) const {
    return c10::str("the relative residual is ", residual, " after ", steps_,
                    " iterations, and rtol is ", rtol_,
                    is_by_rounding ? ". Rounding allows no less in this dtype" : "");
  }

  bool should_look(int64_t step) const {
    return !device_.is_asynchronous() || step % kStepsBetweenWaits == kStepsBetweenWaits - 1;
  }

  template <class T>
  bool are_all_set(const Tensor& flags, int64_t stride) const {
    const Tensor copy = device_.read_on_host(flags);
    const T* last = copy.const_data_ptr<T>() + stride - 1;
    bool are_set = true;
    for (int64_t i = 0; i < systems_.count; ++i) {
      are_set &= last[i * stride] != 0;
    }
    return are_set;
  }

  void run_cg(const Tensor& r) {
    constexpr int64_t kFields = sizeof(CgState) / sizeof(double);
    const Preconditioner& preconditioner = iteration_.preconditioner;
    const Tensor& weights = preconditioner.weights;
    const Tensor p = device_.zeros(r.sizes(), r.scalar_type());
    const Tensor s = device_.zeros(r.sizes(), r.scalar_type());
    const Tensor sums = device_.empty({systems_.count, systems_.chunks(), 3}, at::kDouble);
    Tensor before = device_.zeros({systems_.count, kFields}, at::kDouble);
    Tensor after = device_.empty(before.sizes(), at::kDouble);
    Tensor u;
    for (int64_t step = 0; steps_ < most_steps_; ++step, std::swap(before, after)) {
      interruption_.check();
      u = step == 0 || !weights.defined() ? preconditioner.apply(r) : u;
      const Tensor w = iteration_.product(u);
      device_.run(solvers_of(device_).step_cg,
                  CgStep{.systems = systems_,
                         .x = x_.mutable_data_ptr(),
                         .r = r.mutable_data_ptr(),
                         .u = u.mutable_data_ptr(),
                         .w = w.const_data_ptr(),
                         .p = p.mutable_data_ptr(),
                         .s = s.mutable_data_ptr(),
                         .weights = data_of<void>(weights),
                         .matrices = weights.defined() ? weights.numel() / systems_.size : 1,
                         .goals = data_of<double>(goals_),
                         .sums = data_of<double>(sums),
                         .before = data_of<CgState>(before),
                         .after = data_of<CgState>(after)});
      if (should_look(step) && are_all_set<double>(after, kFields)) {
        return;
      }
      ++steps_;
    }
  }

  // A cycle that does not halve the residual makes the next one twice as long, up to this.
  int64_t longest_cycle() const {
    constexpr int64_t kLongest = 512;
    constexpr int64_t kShareOfMemory = 8;
    const auto fitting =
        static_cast<int64_t>(device_.memory_bytes() / kShareOfMemory / b_.nbytes());
    return std::min(systems_.size, std::clamp<int64_t>(fitting, 4, kLongest));
  }

  void run_gmres(const Tensor& r) {
    const Preconditioner& preconditioner = iteration_.preconditioner;
    const ScalarType wide = c10::promoteTypes(r.scalar_type(), at::kDouble);
    const int64_t count = systems_.count;
    const int64_t length = std::min(length_, most_steps_ - steps_);
    const Tensor basis = device_.empty(joined({length + 1}, r.sizes()), r.scalar_type());
    const Tensor directions =
        preconditioner.is_linear ? basis : device_.empty(basis.sizes(), r.scalar_type());
    const Tensor triangle = device_.zeros({count, length, length + 1}, wide);
    const Tensor rotations = device_.zeros({count, length, 2}, wide);
    const Tensor rest = device_.zeros({count, length + 1}, wide);
    const Tensor sums = device_.zeros({count, length + 1, systems_.chunks()}, wide);
    const Tensor factors = device_.zeros({count, length + 1}, wide);
    const Tensor vectors = device_.zeros({count});
    const Tensor is_done = device_.zeros({count});
    const GmresCycle cycle{.systems = systems_,
                           .length = length,
                           .basis = data_of<void>(basis),
                           .goals = data_of<double>(goals_),
                           .triangle = data_of<void>(triangle),
                           .rotations = data_of<void>(rotations),
                           .rest = data_of<void>(rest),
                           .sums = data_of<void>(sums),
                           .factors = data_of<void>(factors),
                           .vectors = data_of<int64_t>(vectors),
                           .is_done = data_of<int64_t>(is_done)};
    const SolverKernels& kernels = solvers_of(device_);
    basis[0].copy_(r);
    device_.run(kernels.step_gmres, cycle, 0);
    for (int64_t step = 0; step < length; ++step) {
      interruption_.check();
      const Tensor direction = preconditioner.apply(basis[step]);
      if (!preconditioner.is_linear) {
        directions[step].copy_(direction);
      }
      basis[step + 1].copy_(iteration_.product(direction));
      device_.run(kernels.step_gmres, cycle, step + 1);
      ++steps_;
      if (should_look(step) && are_all_set<int64_t>(is_done, 1)) {
        break;
      }
    }
    device_.run(kernels.finish_gmres, cycle, directions.const_data_ptr(), r.mutable_data_ptr());
    x_.add_(preconditioner.is_linear ? preconditioner.apply(r) : r);
  }

  const Device& device_;
  const Iteration& iteration_;
  Interruption interruption_ = new_interruption();
  Systems systems_;
  double epsilon_;
  double rtol_;
  int64_t most_steps_;
  int64_t steps_ = 0;
  int64_t length_ = 32;  // Of a cycle of GMRES.
  Tensor b_;
  Tensor x_;
  Tensor goals_;
};

}  // namespace

Iterated iterate(const Device& device, const Iteration& iteration, bool by_cg, const Tensor& b,
                 const Tensor& x0) {
  SPARSE_CHECK(!device.is_capturing(),
               "an iteration has to look at its residuals, so a CUDA graph cannot capture it");
  // Squares then neither overflow nor vanish.
  const auto by_system = [&](const Tensor& vectors) { return vectors.view({-1, iteration.size}); };
  const Tensor largest = by_system(b).abs().amax(1, /*keepdim=*/true);
  const Tensor is_finite = largest.isfinite();
  const Tensor is_usable = is_finite & (largest > 0);
  const auto scaled = [&](const Tensor& vectors) {
    return (by_system(vectors) / largest).where(is_usable, 0).view(b.sizes());
  };
  Iterated result =
      KrylovSolver(device, iteration, scaled(b),
                   x0.defined() ? scaled(x0) : device.zeros(b.sizes(), b.scalar_type()))
          .solve(by_cg);
  by_system(result.x).mul_(largest.where(is_finite, NAN));
  return result;
}

}  // namespace sparse_ext
