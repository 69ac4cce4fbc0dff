// The best few values of each line, by a heap that most values never touch.
#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/kernels.h"

namespace sparse_ext::cpu {
namespace {

template <class T, bool kLargest>
void find_top_by(const TopTask& task) {
  const auto* values = static_cast<const T*>(task.values);
  const bool nan_is_best = kLargest || task.best != nullptr;
  const auto is_better = [=](int64_t a, int64_t b) {
    const bool is_nan[] = {std::isnan(values[a]), std::isnan(values[b])};
    if (is_nan[0] != is_nan[1]) {
      return is_nan[0] == nan_is_best;
    }
    return is_nan[0] || values[a] == values[b] ? a < b : (values[a] > values[b]) == kLargest;
  };
  parallel_lines(task.lines, 1, [&](Range lines) {
    std::vector<int64_t> heap;  // Its front is the worst of the best.
    for (int64_t line = lines.begin; line < lines.end; ++line) {
      const auto [begin, end] = task.lines.checked_line(line);
      heap.clear();
      int64_t entry = begin;
      for (; entry < end && std::ssize(heap) < task.k; ++entry) {
        heap.push_back(entry);
      }
      std::ranges::make_heap(heap, is_better);
      while (entry < end && !heap.empty()) {
        const T worst = values[heap.front()];
        for (; entry < end && (kLargest ? values[entry] <= worst : values[entry] >= worst);
             ++entry) {
        }
        if (entry < end && is_better(entry, heap.front())) {
          std::ranges::pop_heap(heap, is_better);
          heap.back() = entry;
          std::ranges::push_heap(heap, is_better);
        }
        ++entry;
      }
      if (task.best != nullptr) {
        task.best[line] = heap.empty() ? -1 : heap.front();
      } else {
        for (const int64_t kept : heap) {
          task.keep[kept] = true;
        }
      }
    }
  });
}

}  // namespace

void find_top(Stream, const TopTask& task) {
  const auto run = [&](auto number) {
    using T = decltype(number);
    task.largest ? find_top_by<T, true>(task) : find_top_by<T, false>(task);
  };
  task.element == Element::Float    ? run(float{})
  : task.element == Element::Double ? run(double{})
                                    : run(int64_t{});
}

}  // namespace sparse_ext::cpu
