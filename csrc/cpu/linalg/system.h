// One matrix with its factor: the choice of a method, and the checks that keep a solution right.
#pragma once

#include <mutex>

#include "cpu/linalg/factor.h"

namespace sparse_ext::cpu::linalg {

// A pattern with its analyses, which are made when first asked for. Threads may share it.
class AnalysedPattern {
 public:
  struct Limits {
    double entries;
    double operations;
  };

  struct Result {
    std::shared_ptr<const Analysis> analysis;  // Null if it is beyond the limits.
    Limits needs{};
  };

  AnalysedPattern(const Compressed& batch, int64_t matrix) : structure(batch, matrix) {}

  // `matched` is as for graph_of. The last analysis with it is kept, and the one without.
  Result analysis(const Indices& matched, Limits, Interruption&) const;

  const Structure structure;

 private:
  struct Kept {
    Indices matched;
    Result result;
  };

  mutable std::mutex mutex_;
  mutable std::array<Kept, 2> kept_;
};

template <class T>
class System {
 public:
  // `values` must outlive it.
  System(std::shared_ptr<const AnalysedPattern>, const T* values, const FactorTask&, Interruption&);

  Outcome outcome() const { return outcome_; }
  int64_t entries() const;
  // As Factors describes them, for one matrix.
  void solve(const T* b, T* x, int64_t columns, bool adjoint, Outcome* checked,
             Interruption&) const;
  void slogdet(T& sign, Real<T>& logarithm) const;
  void invert_at_entries(T* out, Interruption&) const;

 private:
  bool has_factor() const { return outcome_.verdict <= Outcome::NearlySingular; }
  Outcome try_cholesky(const FactorTask&, Interruption&);
  Outcome try_lu(const FactorTask&, Interruption&);
  Outcome analyse(const Indices& matched, double sides, const FactorTask&, Interruption&);
  Outcome judge_conditioning(Interruption&) const;
  double refine(const T* b, T* x, int64_t stride, int64_t columns, bool adjoint,
                Interruption&) const;

  std::shared_ptr<const AnalysedPattern> pattern_;
  const Structure& matrix_;
  const T* values_;
  Factor<T> factor_;
  Outcome outcome_;
};

}  // namespace sparse_ext::cpu::linalg
