// The last step of sparse @ strided: plan the kernel, give it what it asks for, and run it.
#pragma once

#include "ops/pattern.h"

namespace sparse_ext {

// `cache` is for the task's offsets, and may be null. With `may_stay_packed`, the task has the
// pattern's own lines, whose indices are packed.
void run_spmm(const Device& device, Pattern& pattern, ProductCache* cache, SpmmTask& task,
              bool may_stay_packed);

// x @ A^T + bias for one row-major matrix on the CPU, in a fraction of the overhead of `multiply`
// and with its bits. It makes no view and is no operator, so nothing may be following the tensors.
// Undefined for any but the usual, contiguous arguments.
Tensor multiply_rows_directly(const Tensor& values, at::TensorList indices, const Format& format,
                              const Tensor& x, const Tensor& bias);

}  // namespace sparse_ext
