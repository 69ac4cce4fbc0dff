#include "core/portable/patterns.h"

#include <atomic>

#include "cpu/kernels.h"
#include "cpu/runtime/executor.h"
#include "cpu/simd/routines.h"

namespace sparse_ext::cpu {
namespace {

bool has_valid_ends(const Compressed& pattern) {
  return pattern.offsets[0] == 0 && pattern.offsets[pattern.all_lines()] == pattern.nse;
}

// Vector code gives the verdict. The portable kernel runs only to word the error.
void check_compressed(Stream stream, const Compressed& pattern, bool sorted) {
  const int64_t lines = pattern.all_lines();
  std::atomic<bool> is_valid = has_valid_ends(pattern);
  if (is_valid) {
    parallel_ranges(lines, 1 + pattern.nse / (8 * lines + 1), [&](int64_t begin, int64_t end) {
      if (!simd::routines().lines_are_valid(pattern, begin, end, sorted)) {
        is_valid = false;
      }
    });
  }
  if (!is_valid) {
    portable::check_compressed<Executor>(stream, pattern, sorted);
  }
}

}  // namespace

void check_lines(const Compressed& pattern, Range lines, Check check) {
  if (check != Check::None &&
      !(has_valid_ends(pattern) &&
        simd::routines().lines_are_valid(pattern, lines.begin, lines.end, check == Check::All))) {
    portable::check_compressed<Executor>(nullptr, pattern, /*sorted=*/true);
  }
}

void check_offsets(const Compressed& pattern, Range lines) {
  Compressed offsets = pattern;
  offsets.plain.data = nullptr;
  check_lines(offsets, lines, Check::Bounds);
}

PatternKernels pattern_kernels() {
  PatternKernels table = portable::pattern_kernels<Executor>();
  table.check_compressed = check_compressed;
  table.check_transpose = portable::check_transpose<Executor>;
  return table;
}

}  // namespace sparse_ext::cpu
