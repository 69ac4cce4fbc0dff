#include "cpu/simd/prelude.h"

#define SPARSE_VECTOR_BYTES 16
#include "cpu/simd/install.h"

namespace sparse_ext::cpu::simd {

void install_portable(Routines& routines) {
#ifdef __aarch64__
  install(routines, "neon");
#else
  install(routines, "portable");
#endif
  install_arithmetic<Complex<float>, Complex<double>, uint8_t, uint16_t, uint32_t, uint64_t>(
      routines);
  install_fronts<Complex<float>, Complex<double>>(routines);
}

}  // namespace sparse_ext::cpu::simd
