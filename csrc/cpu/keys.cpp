#include "core/portable/keys.h"

#include "cpu/executor.h"
#include "cpu/kernels.h"

namespace sparse_ext::cpu {

KeyKernels key_kernels() {
  return portable::key_kernels<Executor>();
}

}  // namespace sparse_ext::cpu
