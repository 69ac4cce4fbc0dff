#include "cpu/kernels.h"

#include <numeric>

namespace sparse_ext::cpu {
namespace {

void inclusive_scan(Stream, int64_t* data, int64_t count) {
  std::partial_sum(data, data + count, data);
}

// The CPU products pack their operands themselves, a cache-sized piece at a time.
bool wants_contiguous_rows(int64_t, int64_t) {
  return false;
}

}  // namespace

const Kernels& kernels() {
  static const ShortcutKernels shortcuts{inclusive_scan, sort,         sort_values,
                                         transpose,      count_blocks, fill_blocks};
  static const Kernels table{pattern_kernels(),
                             key_kernels(),
                             value_kernels(),
                             conversion_kernels(),
                             {wants_contiguous_rows, spmm, sddmm, reduce_rows},
                             &shortcuts};
  return table;
}

}  // namespace sparse_ext::cpu
