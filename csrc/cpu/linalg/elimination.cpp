#include "cpu/linalg/elimination.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "cpu/linalg/orderings.h"

namespace sparse_ext::cpu::linalg {
namespace {

// Liu's algorithm, with shortcuts to the highest ancestor so far.
Indices tree_of(const Graph& graph, const Indices& order) {
  const Indices positions = inverse_of(order);
  Indices parents(order.size(), kNone);
  Indices shortcuts(order.size(), kNone);
  for (Index row = 0; row < graph.size(); ++row) {
    for (const Index other : graph.of(order[row])) {
      for (Index column = positions[other]; column < row;) {
        const Index next = std::exchange(shortcuts[column], row);
        if (next == kNone) {
          parents[column] = row;
          break;
        }
        column = next;
      }
    }
  }
  return parents;
}

// A row of the factor is a subtree, which adds 1 to each of its columns. That is written as +1 at
// its entries, and -1 where two consecutive ones meet and above its root, and summed upwards
// (Gilbert, Ng and Peyton, 1994).
Indices column_counts(const Graph& graph, const Indices& order, const Indices& parents) {
  const Index size = graph.size();
  const Indices positions = inverse_of(order);
  Indices counts(size, 0);
  Indices latest(size, kNone);  // Each row's last entry so far.
  Indices first(size);          // Of each subtree.
  std::iota(first.begin(), first.end(), 0);
  Indices sets = first;  // Lead from a finished column to its lowest unfinished ancestor.
  const auto add_entry = [&](Index row, Index column) {
    Index meeting = std::exchange(latest[row], column);
    if (meeting >= first[column]) {
      return;
    }
    ++counts[column];
    if (meeting != kNone) {
      while (sets[meeting] != meeting) {
        meeting = sets[meeting] = sets[sets[meeting]];
      }
      --counts[meeting];
    }
  };
  for (Index column = 0; column < size; ++column) {
    add_entry(column, column);
    for (const Index other : graph.of(order[column])) {
      if (positions[other] > column) {
        add_entry(positions[other], column);
      }
    }
    if (const Index parent = parents[column]; parent != kNone) {
      counts[parent] += counts[column] - 1;
      first[parent] = smaller(first[parent], first[column]);
      sets[column] = parent;
    }
  }
  return counts;
}

Elimination elimination_by(const Graph& graph, const Indices& order) {
  const Indices parents = tree_of(graph, order);
  const Indices visits = postorder(parents);
  const Indices renumbered = inverse_of(visits);
  Elimination plan{Indices(order.size()), Indices(order.size()), {}};
  for (Index i = 0; i < graph.size(); ++i) {
    plan.order[i] = order[visits[i]];
    plan.parents[i] = parents[visits[i]] == kNone ? kNone : renumbered[parents[visits[i]]];
  }
  plan.counts = column_counts(graph, plan.order, plan.parents);
  for (const Index count : plan.counts) {
    plan.entries += count;
    plan.operations += static_cast<double>(count) * count;
  }
  return plan;
}

// Vertices with very many neighbours would make an ordering quadratic. They go last.
template <class Ordering>
Indices with_hubs_last(const Graph& graph, const Ordering& ordering) {
  const auto most = static_cast<Index>(10 * std::sqrt(graph.size()));
  Indices vertices(graph.size());
  std::iota(vertices.begin(), vertices.end(), 0);
  const auto is_ordinary = [&](Index v) { return count_of(graph.of(v)) <= most; };
  if (std::ranges::all_of(vertices, is_ordinary)) {
    return ordering(graph);
  }
  const auto hubs = std::stable_partition(vertices.begin(), vertices.end(), is_ordinary);
  const auto count = static_cast<Index>(hubs - vertices.begin());
  const Indices numbers = inverse_of(vertices);
  Graph rest;
  for (Index v = 0; v < count; ++v) {
    for (const Index other : graph.of(vertices[v])) {
      if (numbers[other] < count) {
        rest.neighbours.push_back(numbers[other]);
      }
    }
    rest.end_vertex();
  }
  Indices order = ordering(rest);
  for (Index& v : order) {
    v = vertices[v];
  }
  order.insert(order.end(), hubs, vertices.end());
  return order;
}

}  // namespace

Indices postorder(const Indices& parents) {
  const Index size = count_of(parents);
  Indices sizes(size, 1);
  for (Index node = 0; node < size; ++node) {
    if (parents[node] != kNone) {
      sizes[parents[node]] += sizes[node];
    }
  }
  Indices visits(size);
  Indices ends(size);  // Of the room that is left for each node's children.
  Index end_of_roots = size;
  for (Index node = size - 1; node >= 0; --node) {
    Index& end = parents[node] == kNone ? end_of_roots : ends[parents[node]];
    ends[node] = end - 1;
    visits[end - 1] = node;
    end -= sizes[node];
  }
  return visits;
}

Elimination plan_elimination(const Graph& graph, Interruption& interruption) {
  // Dissection takes as long as several times this many operations for each edge and vertex. But
  // it often halves the work, and a pattern is often factored again.
  constexpr double kOperationsToDissect = 1500;
  const auto by_degree = [&](const Graph& g) { return minimum_degree(g, g.size(), interruption); };
  const auto by_parts = [&](const Graph& g) { return nested_dissection(g, interruption); };
  Elimination best = elimination_by(graph, with_hubs_last(graph, by_degree));
  if (best.operations >
      kOperationsToDissect * static_cast<double>(graph.starts.back() + graph.size())) {
    Elimination other = elimination_by(graph, with_hubs_last(graph, by_parts));
    if (other.operations < best.operations) {
      return other;
    }
  }
  return best;
}

}  // namespace sparse_ext::cpu::linalg
