// A stand-in for 16x16x16 wmma. A lane owns half a row of the result, and holds what that needs.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

template <class Use, int kM, int kN, int kK, class T, class Layout = void>
struct fragment {
  static_assert(kM == 16 && kN == 16 && kK == 16);
  float x[std::is_same_v<Use, matrix_a> ? 16 : std::is_same_v<Use, matrix_b> ? 16 * 8 : 8];
};

using Sums = fragment<accumulator, 16, 16, 16, float>;

inline unsigned own_row() {
  return threadIdx.x % 32 / 2;
}

inline unsigned own_column(int i) {
  return threadIdx.x % 2 * 8 + i;
}

// The whole warp must come, with one pointer, aligned to 32 bytes, and a stride of whole 16 bytes.
template <class T>
void meet_at(const T* matrix, unsigned stride) {
  const auto address = static_cast<unsigned>(reinterpret_cast<uintptr_t>(matrix));
  if (emulation::meet_warp(0xffffffff, address, __LINE__)[0] != address || address % 32 != 0 ||
      stride * sizeof(T) % 16 != 0) {
    emulation::fail("a wmma matrix is misaligned, or differs between lanes");
  }
}

inline void fill_fragment(Sums& sums, float value) {
  for (float& sum : sums.x) {
    sum = value;
  }
}

template <class Use, class T, class Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, T, Layout>& to, const T* matrix, unsigned stride) {
  meet_at(matrix, stride);
  const auto at = [&](unsigned row, unsigned column) {
    return static_cast<float>(
        matrix[std::is_same_v<Layout, row_major> ? row * stride + column : column * stride + row]);
  };
  for (int i = 0; i < static_cast<int>(std::size(to.x)); ++i) {
    to.x[i] = std::is_same_v<Use, matrix_a> ? at(own_row(), i) : at(i / 8, own_column(i % 8));
  }
}

template <class A, class B>
void mma_sync(Sums& out, const A& a, const B& b, const Sums& in) {
  emulation::meet_warp(0xffffffff, 0, __LINE__);
  out = in;
  for (int i = 0; i < 16 * 8; ++i) {
    out.x[i % 8] += a.x[i / 8] * b.x[i];
  }
}

inline void store_matrix_sync(float* matrix, const Sums& sums, unsigned stride, layout_t) {
  meet_at(matrix, stride);
  for (int i = 0; i < 8; ++i) {
    matrix[own_row() * stride + own_column(i)] = sums.x[i];
  }
}

}  // namespace nvcuda::wmma
