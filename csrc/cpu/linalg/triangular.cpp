// Row by row: triangular solves and ILU(0). Threads take the diagonal blocks, and groups of
// columns.
#include <algorithm>

#include "core/numbers.h"
#include "cpu/linalg/solvers.h"
#include "cpu/runtime/parallel.h"

namespace sparse_ext::cpu {
namespace {

template <int kColumns, class T>
void substitute_rows(const TriangularTask& task, int64_t block, int64_t column) {
  const Compressed pattern = task.matrix.pattern;
  const T* values = static_cast<const T*>(task.matrix.values);
  const int64_t stride = pattern.lines;
  const T* b = static_cast<const T*>(task.b) + column * stride;
  T* x = static_cast<T*>(task.x) + column * stride;
  const int64_t step = task.is_upper ? -1 : 1;
  int64_t row = task.is_upper ? (block + 1) * task.block - 1 : block * task.block;
  for (int64_t done = 0; done < task.block; ++done, row += step) {
    T rest[kColumns];
    for (int j = 0; j < kColumns; ++j) {
      rest[j] = b[j * stride + row];
    }
    // The newest unknown comes last, so the next row need not wait for it at once.
    int64_t entry = task.is_upper ? pattern.offsets[row + 1] - 1 : pattern.offsets[row];
    const int64_t end = task.is_upper ? pattern.offsets[row] - 1 : pattern.offsets[row + 1];
    for (; entry != end && (row - pattern.plain[entry]) * step > 0; entry += step) {
      for (int j = 0; j < kColumns; ++j) {
        rest[j] = rest[j] - values[entry] * x[j * stride + pattern.plain[entry]];
      }
    }
    const T pivot = entry != end && pattern.plain[entry] == row ? values[entry] : T{};
    for (int j = 0; j < kColumns; ++j) {
      x[j * stride + row] = task.has_unit_diagonal ? rest[j] : rest[j] / pivot;
    }
  }
}

// Returns the first row with no pivot, or -1.
template <class T>
int64_t eliminate_rows(const Compressed& pattern, Range rows, T* values) {
  constexpr int64_t kStepsOfASearch = 8;
  std::vector<int64_t> diagonals(rows.size());
  std::vector<int64_t> entry_at(rows.size(), -1);  // Of the row at hand, or of an earlier one.
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Range own{pattern.offsets[row], pattern.offsets[row + 1]};
    for (int64_t entry = own.begin; entry < own.end; ++entry) {
      entry_at[pattern.plain[entry] - rows.begin] = entry;
    }
    const int64_t diagonal = diagonals[row - rows.begin] = entry_at[row - rows.begin];
    for (int64_t entry = own.begin; entry < diagonal; ++entry) {
      const int64_t pivot = diagonals[pattern.plain[entry] - rows.begin];
      const Range theirs{pivot + 1, pattern.offsets[pattern.plain[entry] + 1]};
      const T factor = values[entry] = values[entry] / values[pivot];
      const bool searches = theirs.size() > kStepsOfASearch * (own.end - entry);
      for (int64_t i = entry + 1; searches && i < own.end; ++i) {
        if (const int64_t other = pattern.find(theirs, pattern.plain[i]); other >= 0) {
          values[i] = values[i] - factor * values[other];
        }
      }
      for (int64_t other = theirs.begin; !searches && other < theirs.end; ++other) {
        if (const int64_t i = entry_at[pattern.plain[other] - rows.begin]; i >= own.begin) {
          values[i] = values[i] - factor * values[other];
        }
      }
    }
    if (diagonal < own.begin || magnitude(values[diagonal]) == 0 ||
        !is_finite(magnitude(values[diagonal]))) {
      return row;
    }
  }
  return -1;
}

}  // namespace

void solve_triangular(Stream, const TriangularTask& task) {
  constexpr int kTogether = 4;
  const Compressed& pattern = task.matrix.pattern;
  const int64_t groups = task.columns / kTogether;
  const int64_t parts = groups + task.columns % kTogether;
  const double cost =
      static_cast<double>(pattern.nse + 4 * pattern.lines) * static_cast<double>(parts);
  with_field(task.matrix.element, [&]<class T>(T) {
    parallel_tasks(pattern.lines / task.block * parts, cost, [&](int64_t i) {
      const int64_t part = i % parts;
      part < groups ? substitute_rows<kTogether, T>(task, i / parts, part * kTogether)
                    : substitute_rows<1, T>(task, i / parts, part + groups * (kTogether - 1));
    });
  });
}

int64_t factor_incompletely(const CsrMatrices& matrix, int64_t block, void* out) {
  const Compressed& pattern = matrix.pattern;
  std::vector<int64_t> failures(pattern.lines / block);
  with_field(matrix.element, [&]<class T>(T) {
    std::copy_n(static_cast<const T*>(matrix.values), pattern.nse, static_cast<T*>(out));
    parallel_tasks(std::ssize(failures), 10 * static_cast<double>(pattern.nse), [&](int64_t i) {
      failures[i] = eliminate_rows(pattern, {i * block, (i + 1) * block}, static_cast<T*>(out));
    });
  });
  const auto first = std::ranges::find_if(failures, [](int64_t row) { return row >= 0; });
  return first == failures.end() ? -1 : *first;
}

}  // namespace sparse_ext::cpu
