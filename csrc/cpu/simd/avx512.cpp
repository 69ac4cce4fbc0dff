#ifdef __x86_64__
#include "cpu/simd/prelude.h"

#define SPARSE_VECTOR_BYTES 64
SPARSE_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c,bmi,bmi2,popcnt")
#include "cpu/simd/install.h"
SPARSE_END_TARGET

namespace sparse_ext::cpu::simd {

void install_avx512(Routines& routines) {
  install(routines, "avx512");
}

}  // namespace sparse_ext::cpu::simd
#endif
