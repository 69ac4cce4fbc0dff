// Orders of elimination that keep a factor sparse. Each lists the vertices, first to last, and is a
// pure function of the graph.
#pragma once

#include "core/interruption.h"
#include "cpu/linalg/graph.h"

namespace sparse_ext::cpu::linalg {

// Approximate minimum degree (Amestoy, Davis and Duff, 1996) of the first `count` vertices. The
// others are a halo: they add to degrees, and are eliminated later.
Indices minimum_degree(const Graph& graph, Index count, Interruption&);

// Each part of the graph comes before the separator that cuts it off.
Indices nested_dissection(const Graph& graph, Interruption&);

using Sides = std::vector<uint8_t>;
constexpr uint8_t kSeparator = 2;

// 0, 1 or kSeparator for each vertex, with no edge between sides 0 and 1.
Sides bisect(const Graph& graph, Interruption&);

}  // namespace sparse_ext::cpu::linalg
