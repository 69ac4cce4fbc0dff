#include "core/portable/patterns.h"

#include <atomic>

#include "cpu/executor.h"
#include "cpu/kernels.h"
#include "cpu/simd/routines.h"

namespace sparse_ext::cpu {
namespace {

// Every operator pays for this check, so vector code gives the verdict. The portable kernel runs
// only to word the error.
void check_compressed(Stream stream, const Compressed& pattern) {
  const int64_t lines = pattern.all_lines();
  std::atomic<bool> is_valid = pattern.offsets[0] == 0 && pattern.offsets[lines] == pattern.nse;
  if (is_valid) {
    parallel_ranges(lines, 1 + pattern.nse / (8 * lines + 1), [&](int64_t begin, int64_t end) {
      if (!simd::routines().lines_are_valid(pattern, begin, end)) {
        is_valid = false;
      }
    });
  }
  if (!is_valid) {
    portable::check_compressed<Executor>(stream, pattern);
  }
}

}  // namespace

PatternKernels pattern_kernels() {
  PatternKernels table = portable::pattern_kernels<Executor>();
  table.check_compressed = check_compressed;
  return table;
}

}  // namespace sparse_ext::cpu
