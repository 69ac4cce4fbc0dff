#include "cpu/kernels.h"

#include <numeric>

namespace sparse_ext::cpu {
namespace {

void inclusive_scan(Stream, int64_t* data, int64_t count) {
  std::partial_sum(data, data + count, data);
}

// The CPU products stage their operands themselves, a cache-sized piece at a time.
Contiguous wanted_order(Element, int64_t, int64_t, const Matrices&, int64_t) {
  return Contiguous::AsItIs;
}

}  // namespace

const Kernels& kernels() {
  static const ShortcutKernels shortcuts{
      inclusive_scan, sort,     sort_values,         transpose,     count_blocks,
      fill_blocks,    assemble, multiply_transposed, copy_selected, add_at};
  static const Kernels table{pattern_kernels(),
                             packing_kernels(),
                             key_kernels(),
                             value_kernels(),
                             conversion_kernels(),
                             {wanted_order, spmm_needs, spmm, sddmm, reduce_rows, sum_lines},
                             entry_kernels(),
                             {count_product, write_product_pattern, multiply_sparse, extremes,
                              winners_to_values, winners_to_rows, winners_to_dense},
                             attention_kernels(),
                             &shortcuts};
  return table;
}

}  // namespace sparse_ext::cpu
