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
  static const Kernels table{.patterns = pattern_kernels(),
                             .packing = packing_kernels(),
                             .keys = key_kernels(),
                             .values = value_kernels(),
                             .conversion = conversion_kernels(),
                             .compute = {.wanted_order = wanted_order,
                                         .plan_spmm = plan_spmm,
                                         .spmm = spmm,
                                         .sddmm = sddmm,
                                         .reduce_rows = reduce_rows,
                                         .sum_lines = sum_lines},
                             .entries = entry_kernels(),
                             .sparse_products = {.count = count_product,
                                                 .write_pattern = write_product_pattern,
                                                 .multiply = multiply_sparse,
                                                 .extremes = extremes,
                                                 .winners_to_values = winners_to_values,
                                                 .winners_to_rows = winners_to_rows,
                                                 .winners_to_dense = winners_to_dense},
                             .attention = attention_kernels(),
                             .solvers = &solver_kernels(),
                             .optional = {.inclusive_scan = inclusive_scan,
                                          .sort = sort,
                                          .sort_values = sort_values,
                                          .merge_sorted = merge_sorted,
                                          .transpose = transpose,
                                          .count_blocks = count_blocks,
                                          .fill_blocks = fill_blocks,
                                          .assemble = assemble,
                                          .needs_no_transpose = needs_no_transpose,
                                          .multiply_transposed = multiply_transposed,
                                          .select_places = select_places,
                                          .find_top = find_top,
                                          .copy_selected = copy_selected,
                                          .add_at = add_at}};
  return table;
}

}  // namespace sparse_ext::cpu
