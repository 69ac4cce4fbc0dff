// Brings an operand from global to shared memory, a panel at a time.
//
// An operand has a free axis and the depth, and either may be the contiguous one. A panel has 64
// bytes of depth, in two slices that may come from different places, such as two blocks.
#pragma once

#include "cuda/tile/ptx.cuh"

namespace sparse_ext::cuda {

constexpr int kChunkBytes = 16;
constexpr int kSlices = 2;
constexpr int kPanelDepthBytes = 64;

template <class T>
constexpr int kSliceDepth = kPanelDepthBytes / kSlices / static_cast<int>(sizeof(T));

// A panel's layout: rows of chunks, which run the same way as in global memory.
template <class T, int kFree, bool kIsAlongDepth>
struct Panel {
  using Element = T;
  static constexpr int kSize = kFree;
  static constexpr bool kAlongDepth = kIsAlongDepth;
  static constexpr int kChunks =
      kAlongDepth ? kPanelDepthBytes / kChunkBytes : kSize / kPerVector<T>;

  // Rows permute their chunks, so that those which a warp reads together fall in different banks:
  // one chunk from each of eight rows, or for floats across the depth two from each of four.
  static __device__ constexpr int swizzle(int row) {
    constexpr int kTogether = !kAlongDepth && sizeof(T) == 4 ? 2 : 1;
    return row / larger(8 / kChunks, 1) * kTogether % smaller(kChunks, 8);
  }

  // In bytes.
  static __device__ constexpr unsigned offset(int row, int chunk) {
    return (row * kChunks + (chunk ^ swizzle(row))) * kChunkBytes;
  }

  // The offset some rows and chunks further on, where neither sum carries. With constants, most of
  // this becomes part of an instruction's address.
  static __device__ constexpr unsigned moved(unsigned from, int rows, int chunks) {
    return (from ^ (swizzle(rows) ^ chunks % 8) * kChunkBytes) +
           (rows * kChunks + chunks / 8 * 8) * kChunkBytes;
  }
};

// All of a thread's copies are in one slice, so that it needs one offset for a panel.
template <class Layout, int kBlockThreads>
class Loader {
  using T = typename Layout::Element;
  static constexpr bool kAlongDepth = Layout::kAlongDepth;
  static constexpr int kCopies = Layout::kSize * kPanelDepthBytes / kChunkBytes / kBlockThreads;
  static constexpr int kTeam = kAlongDepth ? kBlockThreads : kBlockThreads / kSlices;
  static constexpr int kRowsApart = kTeam / Layout::kChunks;
  static_assert(kCopies > 0 && kRowsApart > 0);

 public:
  // The operand has `size` places on its free axis, and `locate` points to one at depth 0. What it
  // gives for those beyond is not read.
  template <class Locate>
  __device__ Loader(int size, int64_t depth_stride, const Locate& locate) {
    const int row = static_cast<int>(threadIdx.x % kTeam / Layout::kChunks);
    const int chunk = static_cast<int>(threadIdx.x % Layout::kChunks);
    const int free = kAlongDepth ? row : chunk * kPerVector<T>;
    slice_ = kAlongDepth ? chunk / 2 : static_cast<int>(threadIdx.x / kTeam);
    depth_ = kAlongDepth ? chunk % 2 * kPerVector<T> : row;
    room_ = size - free;
    to_ = Layout::offset(kAlongDepth ? row : slice_ * kSliceDepth<T> + row, chunk);
    SPARSE_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      from_[i] = kAlongDepth ? in_registers(locate(free + i * kRowsApart) + depth_)
                             : in_registers(locate(free) + depth_ * depth_stride) +
                                   i * kRowsApart * depth_stride;
    }
  }

  __device__ int slice() const { return slice_; }

  // This thread's slice is `offset` elements on, and is filled with zeros beyond `depth`.
  __device__ void load(unsigned panel, int64_t offset, int depth) const {
    const int rows = kAlongDepth ? (depth_ < depth ? room_ : 0) : (room_ > 0 ? depth - depth_ : 0);
    SPARSE_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      copy_async(panel + Layout::moved(to_, i * kRowsApart, 0), from_[i] + offset,
                 i * kRowsApart < rows);
    }
  }

 private:
  const T* from_[kCopies];
  unsigned to_;
  int slice_;
  int depth_;
  int room_;
};

// Whether a loader can read an operand whose free axis is its rows.
template <class T>
bool is_loadable(const Matrices& matrices, int64_t columns) {
  return has_vector_rows<T>(matrices, columns) || has_vector_rows<T>(transposed(matrices), 0);
}

}  // namespace sparse_ext::cuda
