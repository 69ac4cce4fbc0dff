// BSR @ dense in pipelined tiles. A line's blocks, side by side, are the left operand.
#include <atomic>

#include "cuda/kernels.h"
#include "cuda/spmm/long_lines.cuh"
#include "cuda/spmm/spmm_tiles.cuh"

namespace sparse_ext::cuda {
namespace {

// The offsets of this many slices are staged at once, so the main loop sees no index.
constexpr int kStagedSlices = 128;

template <class Shape, class A, class B, class T>
__device__ void add_line(const Product<T>& p, const Item<T>& item, typename Shape::Sums& sums) {
  auto* offsets = reinterpret_cast<DepthOffsets*>(shared_memory<char>() + Shape::kSharedBytes);
  const Loader<A, Shape::kBlockThreads> left(Shape::kRows, p.values.column_stride, [&](int row) {
    return item.values + row * (A::kAlongDepth ? p.values.row_stride : 1);
  });
  const auto right = dense_loader<Shape, B>(p, item);
  const int64_t slices = item.terms / kSliceDepth<T>;
  for (int64_t first = 0; first < slices; first += kStagedSlices) {
    const auto count = static_cast<int>(smaller<int64_t>(kStagedSlices, slices - first));
    const int steps = (count + kSlices - 1) / kSlices;
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x); i < steps * kSlices; i += Shape::kBlockThreads) {
      offsets[i] = item((first + smaller(i, count - 1)) * kSliceDepth<T>);
    }
    __syncthreads();
    Shape::template accumulate<A, B>(sums, steps, [&](int step, unsigned a, unsigned b) {
      const int of_a = step * kSlices + left.slice();
      const int of_b = step * kSlices + right.slice();
      left.load(a, offsets[of_a].a, of_a < count ? kSliceDepth<T> : 0);
      right.load(b, offsets[of_b].b, of_b < count ? kSliceDepth<T> : 0);
    });
  }
}

template <class Shape, class T = typename Shape::Element>
__global__ void __launch_bounds__(Shape::kBlockThreads, 1)
    multiply_tiles(const __grid_constant__ Product<T> p, const __grid_constant__ Pieces<T> pieces,
                   Orders orders) {
  if constexpr (kHasTileInstructions) {
    for (int64_t i = blockIdx.x; i < pieces.items(p); i += gridDim.x) {
      const Share<T> before(p, pieces, i, threadIdx.x == 0);
      if (!before.exists) {
        continue;
      }
      const Item<T> read(p, before.line, before.part);
      auto sums = Shape::zeros();
      with_panels<Shape>(orders.values_along_depth, orders.dense_along_depth, [&](auto a, auto b) {
        add_line<Shape, decltype(a), decltype(b)>(p, read, sums);
      });
      if (i < pieces.items(p) - p.items) {
        float* partial = pieces.partials.values + i * (Shape::kRows * Shape::kColumns);
        store_floats(sums,
                     [&](int row, int column) { return partial + row * Shape::kColumns + column; });
        continue;
      }
      // Again, since the main loop needs every register.
      const Division at = p.parts.split(i - (pieces.items(p) - p.items));
      const Item<T> item(p, p.place_at(at.quotient), at.remainder);
      store_rows<Shape>(p, item, orders, Shape::kRows, sums,
                        [&](float sum, int row) { return item.finished(sum, row); });
    }
  }
}

template <class Shape>
void launch_tiles(Stream stream, const SpmmTask& task) {
  using T = typename Shape::Element;
  const Product<T> p(task, Shape::kRows, Shape::kColumns);
  multiply_in_pieces(stream, p, cuts_for_tiles(task), [&](const Pieces<T>& pieces) {
    launch({stream, pieces.items(p), Shape::kBlockThreads,
            Shape::kSharedBytes + kStagedSlices * sizeof(DepthOffsets)},
           multiply_tiles<Shape>, p, pieces, Orders::of<T>(task));
  });
}

// A wide tile reads the values less often. It must be mostly full, and leave no processor idle.
// Every tile adds in one order, so the choice does not show in the bits.
template <class Shape>
bool launch_if_it_pays(Stream stream, const SpmmTask& task) {
  const int64_t padded = round_up(columns_each(task), Shape::kColumns);
  const int64_t tiles = task.matrix.count * task.pattern.lines * (task.block_rows / Shape::kRows) *
                        (padded / Shape::kColumns);
  const bool pays = task.block_rows % Shape::kRows == 0 && padded * 4 <= columns_each(task) * 5 &&
                    tiles >= processors();
  if (pays) {
    launch_tiles<Shape>(stream, task);
  }
  return pays;
}

template <class T, bool kUsesTensorCores>
bool choose_tile(Stream stream, const SpmmTask& task) {
  if (!is_loadable<T>(task.values, 0) || !is_loadable<T>(task.dense, task.columns)) {
    return false;
  }
  if constexpr (kIsHalf<T>) {
    if (multiply_in_bands(stream, task) ||
        launch_if_it_pays<Tile<T, true, 128, 128>>(stream, task) ||
        launch_if_it_pays<Tile<T, true, 64, 256>>(stream, task) ||
        launch_if_it_pays<Tile<T, true, 32, 256>>(stream, task)) {
      return true;
    }
  }
  with_narrow_tile<T, kUsesTensorCores>(
      task.block_rows, [&](auto shape) { launch_tiles<decltype(shape)>(stream, task); });
  return true;
}

// What counts is the code that will run: that for sm_75 also serves later GPUs, through its PTX.
bool code_has_tile_instructions() {
  constexpr int kDevices = 128;  // As many as torch takes.
  static std::atomic<int> architectures[kDevices];
  std::atomic<int>& architecture = architectures[current_device() % kDevices];
  if (architecture == 0) {
    cudaFuncAttributes attributes{};
    void (*any_kernel)(Product<c10::Half>, Pieces<c10::Half>, Orders) =
        multiply_tiles<Tile<c10::Half, true, 16, kWarpColumns>>;
    check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(any_kernel)));
    architecture = attributes.ptxVersion;
  }
  return architecture >= 80;
}

}  // namespace

bool fits_pipelined_tiles(Element element, int64_t block_rows, int64_t block_columns) {
  return (element == Element::Float || element == Element::Half || element == Element::BFloat16) &&
         block_rows % kFragment == 0 && block_columns % kFragment == 0 &&
         code_has_tile_instructions();
}

bool multiply_in_pipelined_tiles(Stream stream, const SpmmTask& task) {
  bool has_run = false;
  with_tile_arithmetic(task.element, task.allows_tf32, [&](auto stored, auto uses_tensor_cores) {
    has_run = choose_tile<decltype(stored), uses_tensor_cores>(stream, task);
  });
  return has_run;
}

}  // namespace sparse_ext::cuda
