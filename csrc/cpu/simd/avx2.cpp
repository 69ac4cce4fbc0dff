#ifdef __x86_64__
#include "cpu/simd/prelude.h"

#define SPARSE_VECTOR_BYTES 32
SPARSE_BEGIN_TARGET("avx2,fma,f16c,bmi,bmi2,popcnt")
#include "cpu/simd/install.h"
SPARSE_END_TARGET

namespace sparse_ext::cpu::simd {

void install_avx2(Routines& routines) {
  install(routines, "avx2");
}

}  // namespace sparse_ext::cpu::simd
#endif
