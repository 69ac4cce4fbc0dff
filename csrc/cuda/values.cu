#include "core/portable/values.h"

#include "cuda/executor.cuh"
#include "cuda/kernels.h"

namespace sparse_ext::cuda {

ValueKernels value_kernels() {
  return portable::value_kernels<Executor>();
}

}  // namespace sparse_ext::cuda
