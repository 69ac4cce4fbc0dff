// The symbolic analysis: a tree of dense frontal matrices, and where everything goes in them.
//
// A front's rows and columns are its pivots, and then its border, which its parent's front has too.
// Eliminating the pivots gives a panel of the factor, and an update of the border for the parent.
#pragma once

#include "cpu/linalg/elimination.h"

namespace sparse_ext::cpu::linalg {

struct Node {
  Index first = 0;  // The position of its first pivot in the order.
  Index pivots = 0;
  Index border = 0;
  Index parent = kNone;
  Index subtree = 0;  // The first node of its subtree, which ends with this one.
  // Of the matrix: those on or below the front's diagonal, and then the others.
  Index entries_begin = 0;
  Index upper_begin = 0;
  Index entries_end = 0;
  int64_t border_begin = 0;
  int64_t panel_begin = 0;
  // Of the whole subtree, in about nanoseconds.
  double factor_cost = 0;
  double solve_cost = 0;

  Index size() const { return pivots + border; }
};

struct Placed {
  Index entry;
  Index row;  // In the front.
  Index column;
};

struct Analysis {
  // `matched` is as for graph_of, and `plan` is for that graph.
  Analysis(const Structure& matrix, const Indices& matched, const Graph& graph,
           const Elimination& plan);

  // Calls f(child) for each, last to first.
  template <class F>
  void for_children(Index node, const F& f) const {
    for (Index child = node - 1; child >= nodes[node].subtree; child = nodes[child].subtree - 1) {
      f(child);
    }
  }

  Indices rows;  // Of the matrix, in the order of elimination.
  Indices columns;
  std::vector<Node> nodes;
  Indices in_parent;  // For each place in each border. They rise.
  std::vector<Placed> entries;
  int64_t panel_elements = 0;
  int64_t filler = 0;  // The zeros on and below the panels' diagonals that merging has added.
};

}  // namespace sparse_ext::cpu::linalg
