#include "cpu/linalg/system.h"

#include <algorithm>
#include <numbers>
#include <numeric>
#include <random>
#include <utility>

#include "cpu/linalg/matching.h"
#include "cpu/linalg/residual.h"

namespace sparse_ext::cpu::linalg {
namespace {

// Calls f(row, entry) until it gives a verdict.
template <class F>
Outcome first_fault(const Structure& matrix, const F& f) {
  for (Index row = 0; row < matrix.size(); ++row) {
    for (Index entry = matrix.starts[row]; entry < matrix.starts[row + 1]; ++entry) {
      if (const Outcome outcome = f(row, entry); outcome.verdict != Outcome::Regular) {
        return outcome;
      }
    }
  }
  return {};
}

template <class T, class F>
void for_each_pivot(const Factor<T>& factor, const F& f) {
  for (const Front<T>& front : factor.fronts) {
    for (Index i = 0; i < front.pivots; ++i) {
      f(front.rows.pivots[i], front.columns.pivots[i], front.panel(front.columns)(i, i));
    }
  }
}

bool is_odd(Indices permutation) {
  bool odd = false;
  for (Index i = 0; i < count_of(permutation); ++i) {
    for (; permutation[i] != i; odd = !odd) {
      std::swap(permutation[i], permutation[permutation[i]]);
    }
  }
  return odd;
}

}  // namespace

AnalysedPattern::Result AnalysedPattern::analysis(const Indices& matched, Limits limits,
                                                  Interruption& interruption) const {
  const auto fits = [&](Limits needs) {
    return needs.entries <= limits.entries && needs.operations <= limits.operations;
  };
  Kept& kept = kept_[matched.empty() ? 0 : 1];
  {
    const std::lock_guard lock(mutex_);
    if (kept.matched == matched && !fits(kept.result.needs)) {
      return {nullptr, kept.result.needs};
    }
    if (kept.matched == matched && kept.result.analysis != nullptr) {
      return kept.result;
    }
  }
  // No lock is held here, since an interruption may run any code.
  const Graph graph = graph_of(structure, matched);
  const Elimination plan = plan_elimination(graph, interruption);
  Result result{nullptr, {static_cast<double>(plan.entries), plan.operations}};
  if (fits(result.needs)) {
    result.analysis = std::make_shared<Analysis>(structure, matched, graph, plan);
  }
  const std::lock_guard lock(mutex_);
  kept = {matched, result};
  return result;
}

template <class T>
System<T>::System(std::shared_ptr<const AnalysedPattern> pattern, const T* values,
                  const FactorTask& task, Interruption& interruption)
    : pattern_(std::move(pattern)), matrix_(pattern_->structure), values_(values) {
  outcome_ = first_fault(matrix_, [&](Index row, Index entry) {
    const bool is_fine = is_finite(magnitude(values[entry]));
    return Outcome{is_fine ? Outcome::Regular : Outcome::NotFinite, row, 0};
  });
  if (outcome_.verdict == Outcome::Regular && task.method != Factoring::Lu) {
    outcome_ = try_cholesky(task, interruption);
  }
  const bool may_need_pivoting =
      outcome_.verdict == Outcome::NotHermitian || outcome_.verdict == Outcome::NotDefinite;
  if (task.method == Factoring::Lu ? outcome_.verdict == Outcome::Regular
                                   : task.method == Factoring::Any && may_need_pivoting) {
    factor_ = {};
    outcome_ = try_lu(task, interruption);
  }
  if (outcome_.verdict == Outcome::Regular) {
    outcome_ = judge_conditioning(interruption);
  }
  if (!has_factor()) {
    factor_ = {};
  }
}

template <class T>
Outcome System<T>::analyse(const Indices& matched, double sides, const FactorTask& task,
                           Interruption& interruption) {
  constexpr double kWithFronts = 1.5;  // The peak, over the factor itself.
  const double bytes = kWithFronts * sides * sizeof(T);
  const auto [analysis, needs] = pattern_->analysis(
      matched, {task.most_bytes / bytes, task.most_operations / sides}, interruption);
  factor_.analysis = analysis;
  if (analysis != nullptr) {
    return {};
  }
  return needs.entries * bytes > task.most_bytes
             ? Outcome{Outcome::TooLarge, 0, needs.entries * bytes}
             : Outcome{Outcome::TooSlow, 0, needs.operations * sides};
}

template <class T>
Outcome System<T>::try_cholesky(const FactorTask& task, Interruption& interruption) {
  constexpr double kRounding = 16 * kEpsilon<T>;  // What assembly leaves between mirrored entries.
  std::vector<double>& scales = factor_.scales.rows;
  scales.resize(matrix_.size());
  Outcome of_diagonal;
  for (Index row = matrix_.size() - 1; row >= 0; --row) {
    const Index entry = matrix_.diagonal[row];
    const double own = entry == kNone ? 0 : real_part(values_[entry]);
    scales[row] = 1 / std::sqrt(std::abs(own));
    of_diagonal = own > 0 ? of_diagonal : Outcome{Outcome::NotDefinite, row, own};
  }
  Outcome outcome = first_fault(matrix_, [&](Index row, Index entry) {
    const Index mirror = matrix_.mirror[entry];
    const double gap =
        magnitude(values_[entry] - conjugate(mirror == kNone ? T{} : values_[mirror]));
    const bool differs = gap * scales[row] * scales[matrix_.columns[entry]] > kRounding;
    return Outcome{differs ? Outcome::NotHermitian : Outcome::Regular, row, gap};
  });
  outcome = outcome.verdict == Outcome::Regular ? of_diagonal : outcome;
  outcome = outcome.verdict == Outcome::Regular ? analyse({}, 1, task, interruption) : outcome;
  if (outcome.verdict != Outcome::Regular) {
    return outcome;
  }
  factor_.scales.columns = scales;
  return factor_by_cholesky(values_, factor_, interruption);
}

template <class T>
Outcome System<T>::try_lu(const FactorTask& task, Interruption& interruption) {
  std::vector<double> sizes(matrix_.columns.size());
  std::transform(values_, values_ + sizes.size(), sizes.begin(), [](T x) { return magnitude(x); });
  Matching matching =
      match_rows(matrix_, sizes, std::numeric_limits<Real<T>>::max_exponent / 2, interruption);
  if (matching.outcome.verdict != Outcome::Regular) {
    return matching.outcome;
  }
  factor_.scales = std::move(matching.scales);
  const Outcome outcome = analyse(matching.rows, 2, task, interruption);
  return outcome.verdict != Outcome::Regular
             ? outcome
             : factor_by_lu(matrix_, values_, task.most_bytes, factor_, interruption);
}

// Rounding turns the zero pivot of a singular matrix into a small one. So where one is small, a
// random system is solved and refined once. The correction shows the error of any solution, and for
// a singular matrix it is the whole solution again.
template <class T>
Outcome System<T>::judge_conditioning(Interruption& interruption) const {
  constexpr double kLargestError = 1.0 / 16;
  constexpr double kSame = 1.0 / 16;
  constexpr double kRoundedZero = 1e-2;
  const Index size = matrix_.size();
  const Scales& scales = factor_.scales;
  Outcome smallest{Outcome::Regular, 0, HUGE_VAL};
  double largest = 0;
  for_each_pivot(factor_, [&](Index, Index column, T pivot) {
    const double root = factor_.is_cholesky ? magnitude(pivot) * scales.rows[column] : 0;
    const double own = factor_.is_cholesky ? root * root : magnitude(pivot);
    smallest = own < smallest.amount ? Outcome{Outcome::Regular, column, own} : smallest;
    largest += own;
  });
  if (!is_finite(largest)) {
    return {Outcome::NotFinite, smallest.place, 0};
  }
  if (smallest.amount > larger(std::sqrt(kEpsilon<T>), 8 * kEpsilon<T> * size)) {
    return {};
  }
  std::vector<T> b(size);
  std::vector<T> x(size);
  std::vector<T> correction(size);
  std::minstd_rand random;
  for (Index i = 0; i < size; ++i) {
    const double draw = static_cast<double>(random()) * 0x1p-31 - 0.4;
    b[i] = number_cast<T>(draw * kEpsilon<T> / scales.rows[i]);
  }
  substitute(factor_, b.data(), 1, x.data(), 1, 1, false, interruption);
  const BackwardError error = write_residual<T, long double>(
      matrix_, values_, scales, false, b.data(), x.data(), 1, correction.data());
  substitute(factor_, correction.data(), 1, correction.data(), 1, 1, false, interruption);
  double of_x = 0;
  double of_correction = 0;
  double of_difference = 0;
  for (Index i = 0; i < size; ++i) {
    of_x += magnitude(x[i]) / scales.columns[i];
    of_correction += magnitude(correction[i]) / scales.columns[i];
    of_difference += magnitude(x[i] - correction[i]) / scales.columns[i];
  }
  if (is_finite(error.by_norms) && of_correction <= kLargestError * of_x) {
    return {};
  }
  const bool is_singular = of_difference <= kSame * of_x && smallest.amount < kRoundedZero;
  smallest.verdict = is_singular ? Outcome::Singular : Outcome::NearlySingular;
  return smallest;
}

template <class T>
int64_t System<T>::entries() const {
  int64_t of_one_side = has_factor() ? -factor_.analysis->filler : 0;
  for (const Front<T>& front : factor_.fronts) {
    of_one_side += int64_t{front.pivots} * (front.size + front.rest() + 1) / 2;
  }
  return factor_.is_cholesky || !has_factor() ? of_one_side : 2 * of_one_side - matrix_.size();
}

template <class T>
void System<T>::solve(const T* b, T* x, int64_t columns, bool adjoint, Outcome* checked,
                      Interruption& interruption) const {
  constexpr int64_t kColumnsAtOnce = 48;
  constexpr double kAcceptable = 256 * kEpsilon<T>;
  for (int64_t first = 0; first < columns && matrix_.size() > 0;) {
    // A substitution with vectors across the columns takes over twice as long as one with none.
    const int64_t count = columns - first == 2 ? 1 : smaller(kColumnsAtOnce, columns - first);
    substitute(factor_, b + first, columns, x + first, columns, count, adjoint, interruption);
    if (checked != nullptr) {
      const double error = refine(b + first, x + first, columns, count, adjoint, interruption);
      if (error > kAcceptable) {
        *checked = {Outcome::Inaccurate, 0, error};
        return;
      }
    }
    first += count;
  }
}

// Refines each column while that halves its backward error, and returns the largest.
template <class T>
double System<T>::refine(const T* b, T* x, int64_t stride, int64_t columns, bool adjoint,
                         Interruption& interruption) const {
  constexpr double kGoal = 32 * kEpsilon<T>;
  constexpr int kMostSteps = 8;
  const int64_t size = matrix_.size();
  const Scratch<T> residuals(size * columns);
  Scratch<T> corrections;
  std::vector<BackwardError> errors(columns, {HUGE_VAL, HUGE_VAL});
  std::vector<int64_t> open(columns);
  std::iota(open.begin(), open.end(), 0);
  for (int step = 0; !open.empty(); ++step) {
    int64_t count = 0;
    for (const int64_t j : open) {
      // A Cholesky factor's matrix may be Hermitian only up to rounding, so `adjoint` still counts.
      const BackwardError error = write_residual(matrix_, values_, factor_.scales, adjoint, b + j,
                                                 x + j, stride, residuals.data() + count * size);
      const double before = std::exchange(errors[j], error).by_entries;
      if (error.by_entries > kGoal && error.by_entries < before / 2 && step < kMostSteps) {
        open[count++] = j;
      }
    }
    open.resize(count);
    if (count > 0) {
      const Block<T> rows{corrections.reserve(count * size), count, size};
      Dense<T>::transpose({residuals.data(), size, count}, rows);
      substitute(factor_, rows.data, count, rows.data, count, count, adjoint, interruption);
      for (int64_t i = 0; i < size; ++i) {
        for (int64_t j = 0; j < count; ++j) {
          x[i * stride + open[j]] += rows(j, i);
        }
      }
    }
  }
  return std::ranges::max(errors, {}, &BackwardError::by_norms).by_norms;
}

template <class T>
void System<T>::slogdet(T& sign, Real<T>& logarithm) const {
  if (!has_factor()) {
    const bool is_zero = outcome_.verdict == Outcome::Singular;
    sign = number_cast<T>(is_zero ? 0 : NAN);
    logarithm = is_zero ? -INFINITY : NAN;
    return;
  }
  // The product is kept as a fraction and a power of two.
  InDouble<T> phase = number_cast<InDouble<T>>(1);
  double fraction = 1;
  int64_t exponent = 0;
  Indices column_of(factor_.is_cholesky ? 0 : matrix_.size());
  for_each_pivot(factor_, [&](Index row, Index column, T pivot) {
    const double size = absolute(pivot);
    int own = 0;
    fraction = std::frexp(fraction * size, &own);
    exponent += own;
    if (!factor_.is_cholesky) {
      exponent -= std::ilogb(factor_.scales.rows[row]) + std::ilogb(factor_.scales.columns[column]);
      phase = phase * (in_double(pivot) / number_cast<InDouble<T>>(size));
      column_of[row] = column;
    }
  });
  sign = number_cast<T>(is_odd(std::move(column_of)) ? -phase : phase);
  const double sum = std::log(2 * fraction) + static_cast<double>(exponent - 1) * std::numbers::ln2;
  logarithm = static_cast<Real<T>>(factor_.is_cholesky ? 2 * sum : sum);
}

template <class T>
void System<T>::invert_at_entries(T* out, Interruption& interruption) const {
  if (has_factor()) {
    invert_selected(factor_, matrix_, out, interruption);
  } else {
    std::fill_n(out, matrix_.columns.size(), number_cast<T>(NAN));
  }
}

#define SPARSE_INSTANTIATE(T) template class System<T>;
SPARSE_FIELDS(SPARSE_INSTANTIATE)
#undef SPARSE_INSTANTIATE

}  // namespace sparse_ext::cpu::linalg
