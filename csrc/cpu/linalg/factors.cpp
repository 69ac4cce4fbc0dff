// A batch of systems. Small ones run side by side, and large ones in turn with all threads.
#include <algorithm>
#include <cstring>

#include "cpu/linalg/solvers.h"
#include "cpu/linalg/system.h"

namespace sparse_ext {

struct Analyses {
  // For each matrix. Neighbours with one pattern share it.
  std::vector<std::shared_ptr<const cpu::linalg::AnalysedPattern>> patterns;
};

namespace cpu {
namespace {

using linalg::AnalysedPattern;
using linalg::System;

// Calls f(matrix) for each. `starts` are their first entries, and an entry costs about `weight`.
template <class F>
void for_each_matrix(const std::vector<int64_t>& starts, double weight, const F& f) {
  const double cost = weight * static_cast<double>(starts.back() + std::ssize(starts));
  const int64_t share = starts.back() / (2 * threads_for(cost));
  const auto is_large = [&](int64_t matrix) { return starts[matrix + 1] - starts[matrix] > share; };
  const int64_t count = std::ssize(starts) - 1;
  for (int64_t matrix = 0; matrix < count; ++matrix) {
    if (is_large(matrix)) {
      f(matrix);
    }
  }
  parallel_tasks(count, cost, [&](int64_t matrix) {
    if (!is_large(matrix)) {
      f(matrix);
    }
  });
}

std::vector<int64_t> starts_of(const Compressed& batch) {
  std::vector<int64_t> starts(batch.matrices + 1);
  for (int64_t matrix = 0; matrix <= batch.matrices; ++matrix) {
    starts[matrix] = batch.offsets[matrix * batch.lines];
  }
  return starts;
}

bool describe(const Analyses& known, const Compressed& batch) {
  bool is_same = std::ssize(known.patterns) == batch.matrices;
  for (int64_t matrix = 0; is_same && matrix < batch.matrices; ++matrix) {
    is_same = known.patterns[matrix]->structure.is_that_of(batch, matrix);
  }
  return is_same;
}

std::shared_ptr<const Analyses> analyses_of(const Compressed& batch) {
  const auto analyses = std::make_shared<Analyses>();
  auto& patterns = analyses->patterns;
  for (int64_t matrix = 0; matrix < batch.matrices; ++matrix) {
    const bool repeats = matrix > 0 && patterns.back()->structure.is_that_of(batch, matrix);
    patterns.push_back(repeats ? patterns.back()
                               : std::make_shared<AnalysedPattern>(batch, matrix));
  }
  return analyses;
}

template <class T>
class Batch final : public Factors {
 public:
  Batch(const FactorTask& task, Interruption& interruption)
      : element_(task.matrices.element),
        size_(task.matrices.pattern.lines),
        analyses_(task.analyses),
        starts_(starts_of(task.matrices.pattern)),
        values_(static_cast<const T*>(task.matrices.values),
                static_cast<const T*>(task.matrices.values) + starts_.back()),
        systems_(task.matrices.pattern.matrices) {
    std::atomic<double> unused = task.most_bytes;
    for_each_matrix(starts_, 200, [&](int64_t matrix) {
      FactorTask own = task;
      own.most_bytes = unused;
      systems_[matrix] = std::make_unique<System<T>>(
          analyses_->patterns[matrix], values_.data() + starts_[matrix], own, interruption);
      unused -= linalg::cost_of(entries(matrix), sizeof(T));
      interruption.check();
    });
  }

  bool are_of(const CsrMatrices& matrices) const override {
    return matrices.element == element_ && matrices.pattern.lines == size_ &&
           describe(*analyses_, matrices.pattern) &&
           (values_.empty() || std::memcmp(static_cast<const void*>(values_.data()),
                                           matrices.values, values_.size() * sizeof(T)) == 0);
  }

  Outcome outcome(int64_t matrix) const override { return systems_[matrix]->outcome(); }
  int64_t entries(int64_t matrix) const override { return systems_[matrix]->entries(); }

  void solve(const void* b, void* x, int64_t columns, bool adjoint, Outcome* outcomes,
             Interruption& interruption) const override {
    for_each_matrix(starts_, 10 * static_cast<double>(columns), [&](int64_t matrix) {
      const int64_t first = matrix * size_ * columns;
      systems_[matrix]->solve(static_cast<const T*>(b) + first, static_cast<T*>(x) + first, columns,
                              adjoint, outcomes == nullptr ? nullptr : outcomes + matrix,
                              interruption);
    });
  }

  void slogdet(void* signs, void* logarithms) const override {
    for_each_matrix(starts_, 4, [&](int64_t matrix) {
      systems_[matrix]->slogdet(static_cast<T*>(signs)[matrix],
                                static_cast<Real<T>*>(logarithms)[matrix]);
    });
  }

  void invert_at_entries(void* out, Interruption& interruption) const override {
    for_each_matrix(starts_, 200, [&](int64_t matrix) {
      systems_[matrix]->invert_at_entries(static_cast<T*>(out) + starts_[matrix], interruption);
    });
  }

 private:
  Element element_;
  int64_t size_;
  std::shared_ptr<const Analyses> analyses_;
  std::vector<int64_t> starts_;
  std::vector<T> values_;
  std::vector<std::unique_ptr<const System<T>>> systems_;
};

}  // namespace

std::shared_ptr<const Factors> factor(FactorTask& task, Interruption& interruption) {
  const Compressed& pattern = task.matrices.pattern;
  if (task.analyses == nullptr || !describe(*task.analyses, pattern)) {
    task.analyses = analyses_of(pattern);
  }
  std::shared_ptr<const Factors> factors;
  with_field(task.matrices.element, [&](auto zero) {
    factors = std::make_shared<Batch<decltype(zero)>>(task, interruption);
  });
  return factors;
}

}  // namespace cpu
}  // namespace sparse_ext
