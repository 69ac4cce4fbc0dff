#include "core/portable/patterns.h"
#include "cuda/executor.cuh"
#include "cuda/kernels.h"
#include "cuda/tile/loader.cuh"

namespace sparse_ext::cuda {
namespace {

Contiguous wanted_order(Element element, int64_t block_rows, int64_t block_columns,
                        const Matrices& operand, int64_t columns) {
  if (!uses_tiles(block_rows, block_columns)) {
    return operand.column_stride == 1 ? Contiguous::AsItIs : Contiguous::Rows;
  }
  // A column is whole blocks long, and so whole vectors. General tiles read any strides well.
  const bool is_fine = !fits_pipelined_tiles(element, block_rows, block_columns) ||
                       (element == Element::Float ? is_loadable<float>(operand, columns)
                                                  : is_loadable<c10::Half>(operand, columns));
  return is_fine ? Contiguous::AsItIs : Contiguous::Columns;
}

}  // namespace

const Kernels& kernels() {
  static const Kernels table{.patterns = portable::pattern_kernels<Executor>(),
                             .packing = packing_kernels(),
                             .keys = key_kernels(),
                             .values = value_kernels(),
                             .conversion = conversion_kernels(),
                             .compute = {.wanted_order = wanted_order,
                                         .plan_spmm = plan_spmm,
                                         .spmm = spmm,
                                         .sddmm = sddmm,
                                         .reduce_rows = reduce_rows,
                                         .sum_lines = sum_lines,
                                         .prefers_bitmap = prefers_bitmap,
                                         .spmm_by_bitmap = spmm_by_bitmap,
                                         .samples_whole_tiles = samples_whole_tiles},
                             .entries = entry_kernels(),
                             .sparse_products = {.count = count_product,
                                                 .write_pattern = write_product_pattern,
                                                 .multiply = multiply_sparse,
                                                 .extremes = extremes,
                                                 .winners_to_values = winners_to_values,
                                                 .winners_to_rows = winners_to_rows,
                                                 .winners_to_dense = nullptr},
                             .attention = attention_kernels(),
                             .solvers = &solver_kernels(),
                             .optional = {}};
  return table;
}

}  // namespace sparse_ext::cuda
