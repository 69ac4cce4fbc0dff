#include "cpu/linalg/walk.h"

#include <sys/mman.h>

namespace sparse_ext::cpu::linalg {

void release_pages(void* data, size_t bytes) {
  constexpr size_t kLargestPage = size_t{1} << 16;
  constexpr size_t kWorthTheFaults = size_t{1} << 20;
  if (bytes >= kWorthTheFaults && std::align(kLargestPage, kLargestPage, data, bytes) != nullptr) {
    madvise(data, bytes / kLargestPage * kLargestPage, MADV_DONTNEED);
  }
}

Walk::Walk(const Analysis& analysis, double Node::*cost, double repeats, Interruption& interruption)
    : analysis_(analysis), interruption_(interruption) {
  constexpr int kRunsPerThread = 4;
  const std::vector<Node>& nodes = analysis.nodes;
  double total = 0;
  for (Index root = count_of(nodes) - 1; root >= 0; root = nodes[root].subtree - 1) {
    total += nodes[root].*cost;
  }
  threads_ = threads_for(total * repeats / kRunsPerThread);
  const double longest = threads_ == 1 ? HUGE_VAL : total / (kRunsPerThread * threads_);
  for (Index i = count_of(nodes) - 1; i >= 0;) {
    const Node& node = nodes[i];
    if (node.*cost > longest) {
      top_.push_back(i--);
      continue;
    }
    if (runs_.empty() || runs_.back().begin != i + 1 ||
        runs_.back().cost + node.*cost > longest / 2) {
      runs_.push_back({i + 1, i + 1, 0});
    }
    runs_.back().begin = node.subtree;
    runs_.back().cost += node.*cost;
    i = node.subtree - 1;
  }
  std::ranges::sort(runs_, std::greater{}, &Run::cost);
  threads_ = std::clamp(count_of(runs_), 1, threads_);
}

}  // namespace sparse_ext::cpu::linalg
