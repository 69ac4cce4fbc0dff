#include "cpu/simd/routines.h"

#include <string_view>

#include "cpu/kernels.h"

namespace sparse_ext::cpu {
namespace {

simd::Routines choose_routines() {
  simd::Routines routines{};
  simd::install_portable(routines);
#ifdef __x86_64__
  const char* variable = std::getenv("ATEN_CPU_CAPABILITY");
  const std::string_view limit = variable == nullptr ? "" : variable;
  if (limit == "default" || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2")) {
    return routines;
  }
  simd::install_avx2(routines);
  if (limit != "avx2" && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    simd::install_avx512(routines);
  }
#endif
  return routines;
}

}  // namespace

const simd::Routines& simd::routines() {
  static const Routines chosen = choose_routines();
  return chosen;
}

const char* instruction_set() {
  return simd::routines().name;
}

}  // namespace sparse_ext::cpu
