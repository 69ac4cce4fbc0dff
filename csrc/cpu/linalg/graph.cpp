#include "cpu/linalg/graph.h"

#include <algorithm>
#include <numeric>

namespace sparse_ext::cpu::linalg {

Structure::Structure(const Compressed& batch, int64_t matrix) {
  const int64_t first_line = matrix * batch.lines;
  const Range entries = batch.checked_entries(first_line, first_line + batch.lines);
  SPARSE_REQUIRE(batch.lines < INT32_MAX && entries.size() < INT32_MAX,
                 "a direct method takes fewer than 2^31 rows and entries in a matrix", "; use cg");
  starts.resize(batch.lines + 1);
  for (int64_t row = 0; row <= batch.lines; ++row) {
    starts[row] = static_cast<Index>(batch.offsets[first_line + row] - entries.begin);
  }
  columns.resize(entries.size());
  for (int64_t entry = 0; entry < entries.size(); ++entry) {
    columns[entry] = static_cast<Index>(batch.plain[entries.begin + entry]);
  }

  // The rows ask for their mirrors in rising order, so one cursor in each row finds them all.
  diagonal.assign(size(), kNone);
  mirror.assign(columns.size(), kNone);
  Indices cursors = starts;
  for (Index row = 0; row < size(); ++row) {
    for (Index entry = starts[row]; entry < starts[row + 1] && columns[entry] <= row; ++entry) {
      const Index column = columns[entry];
      Index& cursor = cursors[column];
      while (cursor < starts[column + 1] && columns[cursor] < row) {
        ++cursor;
      }
      if (cursor < starts[column + 1] && columns[cursor] == row) {
        mirror[entry] = cursor;
        mirror[cursor] = entry;
      }
      diagonal[row] = column == row ? entry : kNone;
    }
  }
}

bool Structure::is_that_of(const Compressed& batch, int64_t matrix) const {
  if (batch.lines != size()) {
    return false;
  }
  const int64_t first_line = matrix * batch.lines;
  const int64_t first = batch.offsets[first_line];
  const auto equals = [](const Indices& own, IndexArray other, int64_t start, int64_t shift) {
    int64_t differences = 0;
    for (int64_t i = 0; i < std::ssize(own); ++i) {
      differences |= (other[start + i] - shift) ^ own[i];
    }
    return differences == 0;
  };
  return equals(starts, batch.offsets, first_line, first) && equals(columns, batch.plain, first, 0);
}

Graph graph_of(const Structure& matrix, const Indices& rows) {
  const Index size = matrix.size();
  const auto columns_of = [&](Index vertex) {
    const Index row = rows.empty() ? vertex : rows[vertex];
    return std::span(matrix.columns.data() + matrix.starts[row],
                     matrix.columns.data() + matrix.starts[row + 1]);
  };
  Graph transposed;
  transposed.starts.assign(size + 2, 0);
  if (!rows.empty() || std::ranges::count(matrix.mirror, kNone) > 0) {
    for (const Index column : matrix.columns) {
      ++transposed.starts[column + 2];
    }
    std::partial_sum(transposed.starts.begin(), transposed.starts.end(), transposed.starts.begin());
    transposed.neighbours.resize(matrix.columns.size());
    for (Index vertex = 0; vertex < size; ++vertex) {
      for (const Index column : columns_of(vertex)) {
        transposed.neighbours[transposed.starts[column + 1]++] = vertex;
      }
    }
  }
  Graph graph;
  graph.starts.resize(size + 1);
  graph.neighbours.resize(matrix.columns.size() + transposed.neighbours.size());
  auto end = graph.neighbours.begin();
  for (Index vertex = 0; vertex < size; ++vertex) {
    end = std::remove(
        end, std::ranges::set_union(columns_of(vertex), transposed.of(vertex), end).out, vertex);
    graph.starts[vertex + 1] = end - graph.neighbours.begin();
  }
  graph.neighbours.erase(end, graph.neighbours.end());
  return graph;
}

Indices inverse_of(const Indices& permutation) {
  Indices inverse(permutation.size());
  for (Index i = 0; i < count_of(permutation); ++i) {
    inverse[permutation[i]] = i;
  }
  return inverse;
}

}  // namespace sparse_ext::cpu::linalg
