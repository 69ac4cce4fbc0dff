// Visits the nodes of a tree of fronts on several threads: small subtrees side by side, and the
// nodes above them in turn, each with all threads. What a node computes never depends on that
// division.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <mutex>
#include <utility>

#include "core/factors.h"
#include "cpu/linalg/analysis.h"
#include "cpu/runtime/parallel.h"

namespace sparse_ext::cpu::linalg {

// malloc keeps what is freed. Fronts of ever other sizes would add up to the size of the factor.
void release_pages(void* data, size_t bytes);

// One thread's memory for fronts. What was given back last is used first, while it is in cache.
template <class T>
class Pool {
 public:
  struct Buffer {
    T* data() const { return memory.data(); }

    Scratch<T> memory;
    int size_class = kClasses;
    int64_t count = 0;  // If it is of no class.
  };

  Buffer take(int64_t count) {
    const auto size_class = static_cast<int>(std::bit_width(static_cast<uint64_t>(count | 31)));
    if (size_class >= kClasses) {
      return {Scratch<T>(count), kClasses, count};
    }
    std::vector<Buffer>& unused = unused_[size_class];
    if (unused.empty()) {
      return {Scratch<T>(int64_t{1} << size_class), size_class};
    }
    Buffer buffer = std::move(unused.back());
    unused.pop_back();
    return buffer;
  }

  void give_back(Buffer& buffer) {
    Buffer own = std::exchange(buffer, {});
    if (own.size_class < kClasses) {
      unused_[own.size_class].push_back(std::move(own));
    } else {
      release_pages(own.data(), own.count * sizeof(T));
    }
  }

 private:
  static constexpr int kClasses = 15;  // Larger buffers get their exact size, and are not kept.
  std::array<std::vector<Buffer>, kClasses> unused_;
};

// Of an upward walk: the first in the nodes' order, whichever thread finds it.
class FirstFailure {
 public:
  bool precedes(Index node) const { return node_.load(std::memory_order_relaxed) < node; }
  Outcome outcome() const { return outcome_; }

  void note(Index node, Outcome outcome) {
    const std::lock_guard lock(mutex_);
    if (node < node_) {
      node_ = node;
      outcome_ = outcome;
    }
  }

 private:
  std::mutex mutex_;
  std::atomic<Index> node_ = INT32_MAX;
  Outcome outcome_;
};

class Walk {
 public:
  // A subtree takes `repeats` times its `cost`.
  Walk(const Analysis& analysis, double Node::*cost, double repeats, Interruption& interruption);

  // These call f(node, pool), with children before their parents, or the other way.
  template <class T, class F>
  void upwards(const F& f) const {
    Pool<T> pool;
    visit_runs<T>(f, /*is_upwards=*/true);
    for (auto node = top_.rbegin(); node != top_.rend(); ++node) {
      visit(f, *node, pool);
    }
  }

  template <class T, class F>
  void downwards(const F& f) const {
    Pool<T> pool;
    for (const Index node : top_) {
      visit(f, node, pool);
    }
    visit_runs<T>(f, /*is_upwards=*/false);
  }

 private:
  struct Run {  // Whole subtrees.
    Index begin;
    Index end;
    double cost;
  };

  template <class T, class F>
  void visit(const F& f, Index node, Pool<T>& pool) const {
    if (node % 256 == 0 || analysis_.nodes[node].size() > 256) {
      interruption_.check();
    }
    f(node, pool);
  }

  template <class T, class F>
  void visit_runs(const F& f, bool is_upwards) const {
    TaskQueue queue(std::ssize(runs_));
    on_threads(threads_, [&](int) {
      Pool<T> pool;
      for (int64_t task = 0; queue.take(task);) {
        const Run& run = runs_[task];
        for (Index i = 0; i < run.end - run.begin; ++i) {
          visit(f, is_upwards ? run.begin + i : run.end - 1 - i, pool);
        }
      }
    });
  }

  const Analysis& analysis_;
  Interruption& interruption_;
  int threads_;
  std::vector<Run> runs_;  // The longest first.
  Indices top_;            // Parents first.
};

}  // namespace sparse_ext::cpu::linalg
