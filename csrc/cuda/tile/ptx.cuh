// The instructions of sm_80 that tiles are made of. Shared memory goes by 32-bit addresses.
#pragma once

#include "cuda/launch.cuh"

#ifdef __CUDACC__
#define SPARSE_PTX(...) asm volatile(__VA_ARGS__)
#else
#define SPARSE_PTX(...)
#endif

// clang-tidy does not see the assembly.
// NOLINTBEGIN(misc-unused-parameters,bugprone-branch-clone)
namespace sparse_ext::cuda {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool kHasTileInstructions = false;
#else
constexpr bool kHasTileInstructions = true;
#endif

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ char* shared_pointer(unsigned address) {
  return shared_memory<char>() + (address - shared_address(shared_memory<char>()));
}

// For a value that a loop needs, and that the compiler would compute again in every round.
__device__ __forceinline__ unsigned kept_in_a_register(unsigned value) {
  return __shfl_sync(~0U, value, static_cast<int>(threadIdx.x % kWarp));
}

// Copies the first `bytes` of 16 past the L1 cache, and writes zeros after them.
__device__ __forceinline__ void copy_start_async(unsigned to, const void* from, int bytes) {
  SPARSE_PTX("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
             : "memory");
}

__device__ __forceinline__ void copy_async(unsigned to, const void* from) {
  SPARSE_PTX("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// Copies all 16, or writes zeros and reads nothing.
__device__ __forceinline__ void copy_async(unsigned to, const void* from, bool reads) {
  copy_start_async(to, from, reads ? 16 : 0);
}

__device__ __forceinline__ void prefetch_to_l2(const void* from) {
  SPARSE_PTX("prefetch.global.L2 [%0];" ::"l"(from));
}

// Spreads 16-bit values from a shared address, which moves past them, to the places of two pairs
// that the four bits from `first` on mark. The other places get zeros. It takes no branch.
__device__ __forceinline__ void spread_four(unsigned& low, unsigned& high, unsigned& from,
                                            unsigned bits, int first) {
  low = high = 0;
  SPARSE_PTX(
      "{\n.reg .pred p0, p1, p2, p3;\n.reg .b32 second, fourth;\n"
      "setp.ne.u32 p0, %3, 0;\nsetp.ne.u32 p1, %4, 0;\n"
      "setp.ne.u32 p2, %5, 0;\nsetp.ne.u32 p3, %6, 0;\n"
      "@p0 ld.shared.u16 %0, [%2];\n@p0 add.u32 %2, %2, 2;\n"
      "@p1 ld.shared.u16 second, [%2];\n@p1 add.u32 %2, %2, 2;\n"
      "@p2 ld.shared.u16 %1, [%2];\n@p2 add.u32 %2, %2, 2;\n"
      "@p3 ld.shared.u16 fourth, [%2];\n@p3 add.u32 %2, %2, 2;\n"
      "@p1 mad.lo.u32 %0, second, 65536, %0;\n@p3 mad.lo.u32 %1, fourth, 65536, %1;\n}"
      : "+r"(low), "+r"(high), "+r"(from)
      : "r"(bits & 1U << first), "r"(bits & 2U << first), "r"(bits & 4U << first),
        "r"(bits & 8U << first)
      : "memory");
}

__device__ __forceinline__ void commit_copies() {
  SPARSE_PTX("cp.async.commit_group;" ::: "memory");
}

// For this thread's copies, but those of its last kLeft commits.
template <int kLeft>
__device__ __forceinline__ void wait_for_copies() {
  SPARSE_PTX("cp.async.wait_group %0;" ::"n"(kLeft) : "memory");
}

// Four matrices of 8 rows of 16 bytes. Each lane gives the address of one row.
template <bool kTransposes>
__device__ __forceinline__ void load_matrices(unsigned (&to)[4], unsigned row) {
#define SPARSE_LOAD_MATRICES(how)                                                      \
  SPARSE_PTX("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
             : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                      \
             : "r"(row)                                                                \
             : "memory")
  if constexpr (kTransposes) {
    SPARSE_LOAD_MATRICES(".trans");
  } else {
    SPARSE_LOAD_MATRICES("");
  }
}

__device__ __forceinline__ void round_to_tf32(unsigned& bits) {
  SPARSE_PTX("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
}

__device__ __forceinline__ float power_of_two(float exponent) {
  SPARSE_PTX("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

// Both, rounded to a half type.
template <class T>
__device__ __forceinline__ unsigned pair_of(float first, float second) {
  unsigned pair = 0;
  if constexpr (std::is_same_v<T, c10::Half>) {
    SPARSE_PTX("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    SPARSE_PTX("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

// sums += a b, for 16 rows, 8 columns and 32 bytes of depth. A float is taken as TF32.
template <class T>
__device__ __forceinline__ void multiply_fragments(float (&sums)[4], const unsigned (&a)[4],
                                                   const unsigned* b) {
#define SPARSE_MULTIPLY_FRAGMENTS(shape, type)                                      \
  SPARSE_PTX("mma.sync.aligned." shape ".row.col.f32." type "." type                \
             ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
             : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
             : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, c10::Half>) {
    SPARSE_MULTIPLY_FRAGMENTS("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<T, c10::BFloat16>) {
    SPARSE_MULTIPLY_FRAGMENTS("m16n8k16", "bf16");
  } else {
    SPARSE_MULTIPLY_FRAGMENTS("m16n8k8", "tf32");
  }
}

}  // namespace sparse_ext::cuda
// NOLINTEND(misc-unused-parameters,bugprone-branch-clone)
