// An order of elimination, with the factor's size that follows from it.
#pragma once

#include "core/interruption.h"
#include "cpu/linalg/graph.h"

namespace sparse_ext::cpu::linalg {

// The last two arrays are by position in the order, in which each subtree is a range.
struct Elimination {
  Indices order;
  Indices parents;  // In the elimination tree, or kNone.
  Indices counts;   // The entries of each column of the factor, with the diagonal.
  int64_t entries = 0;
  double operations = 0;  // Of a real Cholesky factorization.
};

// By minimum degree, or by nested dissection where its time is likely to come back. Nearly linear
// in the graph, however large the factor.
Elimination plan_elimination(const Graph& graph, Interruption&);

// The nodes of a forest whose parents come after their children, so that each subtree is a range.
Indices postorder(const Indices& parents);

}  // namespace sparse_ext::cpu::linalg
