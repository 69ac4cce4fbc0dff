#include "core/portable/values.h"

#include "cpu/executor.h"
#include "cpu/kernels.h"

namespace sparse_ext::cpu {

ValueKernels value_kernels() {
  return portable::value_kernels<Executor>();
}

}  // namespace sparse_ext::cpu
