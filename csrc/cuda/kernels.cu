#include "core/portable/patterns.h"
#include "cuda/executor.cuh"
#include "cuda/kernels.h"

namespace sparse_ext::cuda {
namespace {

bool wants_contiguous_rows(int64_t block_rows, int64_t block_columns) {
  return !uses_tiles(block_rows, block_columns);
}

}  // namespace

const Kernels& kernels() {
  static const Kernels table{portable::pattern_kernels<Executor>(),
                             key_kernels(),
                             value_kernels(),
                             conversion_kernels(),
                             {wants_contiguous_rows, spmm, sddmm, reduce_rows},
                             /*shortcuts=*/nullptr};
  return table;
}

}  // namespace sparse_ext::cuda
