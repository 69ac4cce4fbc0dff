#include "core/portable/values.h"

#include "cpu/kernels.h"
#include "cpu/runtime/executor.h"

namespace sparse_ext::cpu {

ValueKernels value_kernels() {
  return portable::value_kernels<Executor>();
}

}  // namespace sparse_ext::cpu
