// One square matrix's pattern, and the undirected graph that orderings work on.
#pragma once

#include <span>
#include <vector>

#include "core/pattern.h"

namespace sparse_ext::cpu::linalg {

// A row, column or entry of one matrix.
using Index = int32_t;
using Indices = std::vector<Index>;
constexpr Index kNone = -1;

template <class Container>
Index count_of(const Container& items) {
  return static_cast<Index>(items.size());
}

// Each edge is listed at both ends, and no vertex is its own neighbour.
struct Graph {
  std::vector<int64_t> starts{0};
  Indices neighbours;

  Index size() const { return count_of(starts) - 1; }
  std::span<const Index> of(Index vertex) const {
    return {neighbours.data() + starts[vertex], neighbours.data() + starts[vertex + 1]};
  }
  void end_vertex() { starts.push_back(std::ssize(neighbours)); }
};

struct Structure {
  Structure(const Compressed& batch, int64_t matrix);

  bool is_that_of(const Compressed& batch, int64_t matrix) const;
  Index size() const { return count_of(starts) - 1; }

  Indices starts;
  Indices columns;
  Indices diagonal;  // Each row's entry there, or kNone.
  Indices mirror;    // The entry at each one's transposed position, or kNone.
};

// Of B + B^T, where row i of B is row rows[i] of the matrix, or row i if `rows` is empty.
Graph graph_of(const Structure& matrix, const Indices& rows);

Indices inverse_of(const Indices& permutation);

}  // namespace sparse_ext::cpu::linalg
