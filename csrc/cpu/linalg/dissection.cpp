// A part of the graph is a range of the order, which is rearranged in place. Its neighbours outside
// are in finished separators, so the parts of one round can be cut side by side.
#include <algorithm>
#include <array>
#include <numeric>
#include <unordered_map>

#include "cpu/linalg/orderings.h"
#include "cpu/runtime/parallel.h"

namespace sparse_ext::cpu::linalg {
namespace {

constexpr Index kLargestLeaf = 256;

struct Part {
  Index begin = 0;
  Index end = 0;

  Index size() const { return end - begin; }
  bool has(Index position) const { return begin <= position && position < end; }
};

class Dissection {
 public:
  Dissection(const Graph& graph, Interruption& interruption)
      : graph_(graph), interruption_(interruption), order_(graph.size()) {
    std::iota(order_.begin(), order_.end(), 0);
    positions_ = order_;
  }

  Indices order() {
    constexpr double kCostPerVertex = 500;
    for (std::vector<Part> parts{{0, graph_.size()}}; !parts.empty();) {
      std::vector<std::array<Part, 2>> halves(parts.size());
      parallel_tasks(std::ssize(parts), kCostPerVertex * graph_.size(),
                     [&](int64_t i) { halves[i] = divide(parts[i]); });
      parts.clear();
      for (const auto& both : halves) {
        std::ranges::copy_if(both, std::back_inserter(parts), &Part::size);
      }
    }
    return std::move(order_);
  }

 private:
  // The halves are empty if the part is finished.
  std::array<Part, 2> divide(Part part) {
    interruption_.check();
    if (part.size() > kLargestLeaf) {
      const Sides sides = bisect(inner_graph(part), interruption_);
      const auto first = static_cast<Index>(std::ranges::count(sides, 0));
      const auto second = static_cast<Index>(std::ranges::count(sides, 1));
      if (smaller(first, second) > part.size() / 16) {
        std::array cursors{0, first, first + second};
        Indices by_side(part.size());
        for (Index v = 0; v < part.size(); ++v) {
          by_side[cursors[sides[v]]++] = v;
        }
        rearrange(part, std::move(by_side));
        const Index middle = part.begin + first;
        return {Part{part.begin, middle}, Part{middle, middle + second}};
      }
    }
    rearrange(part, minimum_degree(graph_with_halo(part), part.size(), interruption_));
    return {};
  }

  void rearrange(Part part, Indices local_order) {
    for (Index& v : local_order) {
      v = order_[part.begin + v];
    }
    for (Index i = 0; i < part.size(); ++i) {
      order_[part.begin + i] = local_order[i];
      positions_[local_order[i]] = part.begin + i;
    }
  }

  // on_outer(vertex, neighbour, graph) is called for each edge that leaves the part.
  template <class F>
  Graph graph_of_part(Part part, const F& on_outer) const {
    Graph local;
    size_t edges = 0;
    for (Index i = part.begin; i < part.end; ++i) {
      edges += graph_.of(order_[i]).size();
    }
    local.starts.reserve(part.size() + 1);
    local.neighbours.reserve(edges);
    for (Index v = 0; v < part.size(); ++v) {
      for (const Index other : graph_.of(order_[part.begin + v])) {
        if (part.has(positions_[other])) {
          local.neighbours.push_back(positions_[other] - part.begin);
        } else {
          on_outer(v, other, local);
        }
      }
      local.end_vertex();
    }
    return local;
  }

  Graph inner_graph(Part part) const {
    return graph_of_part(part, [](Index, Index, Graph&) {});
  }

  Graph graph_with_halo(Part part) const {
    std::unordered_map<Index, Index> numbers;
    std::vector<std::pair<Index, Index>> edges;  // From the halo.
    Graph local = graph_of_part(part, [&](Index v, Index outer, Graph& graph) {
      const Index number =
          numbers.try_emplace(outer, part.size() + count_of(numbers)).first->second;
      graph.neighbours.push_back(number);
      edges.emplace_back(number, v);
    });
    std::ranges::sort(edges);
    for (size_t i = 0; i < edges.size(); ++i) {
      local.neighbours.push_back(edges[i].second);
      if (i + 1 == edges.size() || edges[i + 1].first != edges[i].first) {
        local.end_vertex();
      }
    }
    return local;
  }

  const Graph& graph_;
  Interruption& interruption_;
  Indices order_;
  Indices positions_;
};

}  // namespace

Indices nested_dissection(const Graph& graph, Interruption& interruption) {
  return Dissection(graph, interruption).order();
}

}  // namespace sparse_ext::cpu::linalg
