#include "core/portable/keys.h"

#include "cuda/executor.cuh"
#include "cuda/kernels.h"

namespace sparse_ext::cuda {

KeyKernels key_kernels() {
  return portable::key_kernels<Executor>();
}

}  // namespace sparse_ext::cuda
