#include "cpu/linalg/analysis.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace sparse_ext::cpu::linalg {
namespace {

// Columns that share a front. A group goes by its last column.
struct Group {
  int64_t pivots = 1;
  int64_t border = 0;
  int64_t zeros = 0;
  Index merged_into = kNone;
};

int64_t zeros_of_merging(const Group& child, const Group& parent) {
  return child.pivots * (parent.pivots + parent.border - child.border);
}

// Merging spares the child's update and its overhead, and costs operations on zeros.
bool is_worth_merging(const Group& child, const Group& parent) {
  constexpr int64_t kZerosForANode = 24;
  constexpr int64_t kOperationsForAnAddition = 8;
  const int64_t added = zeros_of_merging(child, parent);
  const int64_t zeros = added + child.zeros + parent.zeros;
  const int64_t pivots = child.pivots + parent.pivots;
  const int64_t entries = pivots * (pivots + 1) / 2 + pivots * parent.border;
  if (added <= kZerosForANode && zeros <= 4 * kZerosForANode) {
    return true;
  }
  return 16 * zeros <= entries &&
         static_cast<double>(added) * static_cast<double>(pivots + parent.border) <=
             static_cast<double>(kOperationsForAnAddition) *
                 static_cast<double>(child.border * child.border);
}

// The last column of each column's group.
Indices supernodes_of(const Elimination& plan) {
  const Index size = count_of(plan.order);
  std::vector<Group> groups(size);
  for (Index column = 0; column < size; ++column) {
    groups[column].border = plan.counts[column] - 1;
  }
  Indices lasts(size);
  std::iota(lasts.begin(), lasts.end(), 0);
  const auto merge_where = [&](const auto& should_merge) {
    for (Index column = 0; column < size; ++column) {
      if (lasts[column] != column || plan.parents[column] == kNone) {
        continue;
      }
      Group& child = groups[column];
      Group& parent = groups[lasts[plan.parents[column]]];
      if (should_merge(child, parent)) {
        parent.zeros += child.zeros + zeros_of_merging(child, parent);
        parent.pivots += child.pivots;
        child.merged_into = lasts[plan.parents[column]];
      }
    }
    for (Index column = size - 1; column >= 0; --column) {
      const Index into = groups[column].merged_into;
      lasts[column] = into == kNone ? column : lasts[into];
    }
  };
  merge_where(
      [](const Group& child, const Group& parent) { return zeros_of_merging(child, parent) == 0; });
  merge_where(is_worth_merging);
  return lasts;
}

// Makes the nodes, and the order of the columns. Dropping columns from a postorder leaves one.
void form_nodes(const Elimination& plan, Analysis& analysis) {
  const Indices lasts = supernodes_of(plan);
  const Index size = count_of(lasts);
  Indices numbers(size);
  Index count = 0;
  for (Index column = 0; column < size; ++column) {
    numbers[column] = lasts[column] == column ? count++ : kNone;
  }
  std::vector<Node>& nodes = analysis.nodes;
  nodes.resize(count);
  for (Index column = 0; column < size; ++column) {
    Node& node = nodes[numbers[lasts[column]]];
    ++node.pivots;
    node.border = plan.counts[column] - 1;
    node.parent = plan.parents[column] == kNone ? kNone : numbers[lasts[plan.parents[column]]];
    node.subtree = numbers[lasts[column]];
  }
  Indices cursors(count);
  Index position = 0;
  int64_t borders = 0;
  analysis.filler = -plan.entries;
  for (Index i = 0; i < count; ++i) {
    Node& node = nodes[i];
    const int64_t pivots = node.pivots;
    const int64_t entries = pivots * (pivots + 1) / 2 + pivots * node.border;
    const auto rows = static_cast<double>(node.size());
    cursors[i] = node.first = std::exchange(position, position + node.pivots);
    node.border_begin = std::exchange(borders, borders + node.border);
    node.panel_begin = analysis.panel_elements;
    analysis.panel_elements += pivots * node.size();
    analysis.filler += entries;
    node.factor_cost += 300 + rows * rows * 0.3 + static_cast<double>(entries) * rows / 32;
    node.solve_cost += 60 + rows + static_cast<double>(entries) * 0.5;
    if (node.parent != kNone) {
      Node& parent = nodes[node.parent];
      parent.subtree = smaller(parent.subtree, node.subtree);
      parent.factor_cost += node.factor_cost;
      parent.solve_cost += node.solve_cost;
    }
  }
  analysis.in_parent.resize(borders);
  analysis.columns.resize(size);
  for (Index column = 0; column < size; ++column) {
    analysis.columns[cursors[numbers[lasts[column]]]++] = plan.order[column];
  }
}

// Lists each border's positions in `in_parent`. A row is in the borders on the paths from its
// entries up to its own node, and rows come in order, so the lists are sorted.
void list_borders(const Graph& graph, const Indices& positions, const Indices& node_at,
                  Analysis& analysis) {
  struct Walk {
    int64_t cursor;
    Index parent;
    Index last_row;
  };
  std::vector<Walk> walks;
  walks.reserve(analysis.nodes.size());
  for (const Node& node : analysis.nodes) {
    walks.push_back({node.border_begin, node.parent, kNone});
  }
  for (Index row = 0; row < graph.size(); ++row) {
    walks[node_at[row]].last_row = row;
    for (const Index other : graph.of(analysis.columns[row])) {
      for (Index node = node_at[smaller(positions[other], row)]; walks[node].last_row != row;
           node = walks[node].parent) {
        walks[node].last_row = row;
        analysis.in_parent[walks[node].cursor++] = row;
      }
    }
  }
}

// Sorts the entries by their nodes. Their rows and columns are still positions in the order.
void group_entries(const Structure& matrix, const Indices& positions, const Indices& node_at,
                   Analysis& analysis) {
  const auto for_entries = [&](const auto& f) {
    for (Index row = 0; row < matrix.size(); ++row) {
      const Index own = analysis.rows[row];
      for (Index entry = matrix.starts[own]; entry < matrix.starts[own + 1]; ++entry) {
        const Index column = positions[matrix.columns[entry]];
        f(2 * int64_t{node_at[smaller(row, column)]} + (row < column), Placed{entry, row, column});
      }
    }
  };
  Indices starts(2 * analysis.nodes.size() + 1, 0);
  for_entries([&](int64_t group, Placed) { ++starts[group + 1]; });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (size_t i = 0; i < analysis.nodes.size(); ++i) {
    analysis.nodes[i].entries_begin = starts[2 * i];
    analysis.nodes[i].upper_begin = starts[2 * i + 1];
    analysis.nodes[i].entries_end = starts[2 * i + 2];
  }
  analysis.entries.resize(matrix.columns.size());
  for_entries([&](int64_t group, Placed placed) { analysis.entries[starts[group]++] = placed; });
}

// Turns positions in the order into places in fronts.
void localize(Analysis& analysis) {
  Indices places(analysis.columns.size());
  const auto border_of = [&](const Node& node) {
    return std::span(analysis.in_parent).subspan(node.border_begin, node.border);
  };
  for (Index i = 0; i < count_of(analysis.nodes); ++i) {
    const Node& node = analysis.nodes[i];
    std::iota(&places[node.first], &places[node.first] + node.pivots, 0);
    Index place = node.pivots;
    for (const Index position : border_of(node)) {
      places[position] = place++;
    }
    for (Index entry = node.entries_begin; entry < node.entries_end; ++entry) {
      Placed& placed = analysis.entries[entry];
      placed = {placed.entry, places[placed.row], places[placed.column]};
    }
    analysis.for_children(i, [&](Index child) {
      for (Index& position : border_of(analysis.nodes[child])) {
        position = places[position];
      }
    });
  }
}

}  // namespace

Analysis::Analysis(const Structure& matrix, const Indices& matched, const Graph& graph,
                   const Elimination& plan) {
  form_nodes(plan, *this);
  rows = columns;
  if (!matched.empty()) {
    std::ranges::transform(columns, rows.begin(), [&](Index column) { return matched[column]; });
  }
  const Indices positions = inverse_of(columns);
  Indices node_at(columns.size());
  for (Index i = 0; i < count_of(nodes); ++i) {
    std::fill_n(&node_at[nodes[i].first], nodes[i].pivots, i);
  }
  list_borders(graph, positions, node_at, *this);
  group_entries(matrix, positions, node_at, *this);
  localize(*this);
}

}  // namespace sparse_ext::cpu::linalg
