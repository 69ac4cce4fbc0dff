// CPU memory for results.
#pragma once

#include <ATen/core/Tensor.h>

namespace sparse_ext {

at::Tensor empty_on_cpu(at::IntArrayRef sizes, at::ScalarType dtype);

}  // namespace sparse_ext
