// How the sums of a bitmap's tiles become the result, also where thread blocks share the depth.
#pragma once

#include <cmath>

#include "cuda/spmm/spmm.cuh"
#include "cuda/tile/marked_rows.cuh"

namespace sparse_ext::cuda {

// The lines of one tile.
struct MarkedLines {
  const Compressed& pattern;
  const uint64_t* bitmap;
  int64_t first;
  int count;  // None for the tokens of no expert.

  __device__ int words() const { return static_cast<int>((pattern.width + 63) / kWordPlaces); }
  __device__ const uint64_t* bits(int row) const { return bitmap + (first + row) * words(); }
};

template <class T>
__device__ MarkedLines lines_of(const Product<T>& p, const LineTile<T>& tile) {
  return {p.pattern, p.bitmap, p.stacked_line(tile.line), p.has_matrix(tile.line) ? tile.rows : 0};
}

// A sum of the stored terms alone. Tensor cores also multiply the missing ones, and zero times
// infinity is NaN, so a NaN from them may be wrong. Any other sum is right.
template <class T>
__device__ float exact_sum(const MarkedLines& lines, int row, const T* values, const T* column) {
  const T* value = values + lines.pattern.offsets[lines.first + row];
  float sum = 0;
#pragma unroll 1
  for (int word = 0; word < lines.words() && !std::isnan(sum); ++word) {
    for (uint64_t bits = lines.bits(row)[word]; bits != 0; bits &= bits - 1) {
      const int place = word * kWordPlaces + __ffsll(static_cast<long long>(bits)) - 1;
      sum += static_cast<float>(*value++) * static_cast<float>(column[place]);
    }
  }
  return sum;
}

// Sums are stored in runs of so many rows of one column, which is a vector of a half type.
constexpr int kRunRows = 8;

struct RowRun {
  // The nth of a tile's. Neighbours lie side by side in the result.
  __device__ RowRun(const Matrices& out, int tile_rows, int tile_columns, int n)
      : row((out.row_stride == 1 ? n % (tile_rows / kRunRows) : n / tile_columns) * kRunRows),
        column(out.row_stride == 1 ? n / (tile_rows / kRunRows) : n % tile_columns) {}

  template <class T>
  __device__ bool is_in(const LineTile<T>& tile) const {
    return row < tile.rows && tile.item.owns(column);
  }

  __device__ void add(const float* sums) {
    SPARSE_UNROLL
    for (int half = 0; half < kRunRows; half += 4) {
      const auto four = load_bundle<4>(sums + half);
      SPARSE_UNROLL
      for (int k = 0; k < 4; ++k) {
        totals[half + k] += four.at[k];
      }
    }
  }

  __device__ void put_aside(float* sums) const {
    SPARSE_UNROLL
    for (int k = 0; k < kRunRows; k += 4) {
      store_bundle(sums + k,
                   Bundle<float, 4>{totals[k], totals[k + 1], totals[k + 2], totals[k + 3]});
    }
  }

  template <class T>
  __device__ void store(const Product<T>& p, const LineTile<T>& tile, bool has_vectors) const {
    const Item<T>& item = tile.item;
    T* out = item.out + row * p.out.row_stride + column * p.out.column_stride;
    Bundle<T, kRunRows> bundle;
    unsigned doubtful = 0;
    SPARSE_UNROLL
    for (int k = 0; k < kRunRows; ++k) {
      const bool is_there = row + k < tile.rows;
      bundle.at[k] = item.finished(totals[k], is_there ? row + k : 0);
      doubtful |= is_there && std::isnan(totals[k]) ? 1U << k : 0;
      if (is_there && !has_vectors) {
        out[k * p.out.row_stride] = bundle.at[k];
      }
    }
    if (has_vectors) {
      store_bundle(out, bundle);
    }
    for (; doubtful != 0; doubtful &= doubtful - 1) {
      const int k = __ffs(static_cast<int>(doubtful)) - 1;
      const T* dense = item.dense + column * p.dense.column_stride;
      out[k * p.out.row_stride] =
          item.finished(exact_sum(lines_of(p, tile), row + k, item.values, dense), row + k);
    }
  }

  int row;
  int column;
  float totals[kRunRows] = {};
};

// Thread block b takes slice b / tiles of the depth, for tile b % tiles.
struct DepthSlices {
  int count;
  Divisor tiles;
  float* sums;  // By slice, tile and run. Null if there is one slice.
};

template <class T, int kRows, int kColumns>
__global__ void join_bitmap_slices(const __grid_constant__ Product<T> p,
                                   const __grid_constant__ LineTiles tiles, DepthSlices slices,
                                   bool out_has_vectors) {
  constexpr int kRuns = kRows / kRunRows * kColumns;
  const int64_t runs = tiles.count * kRuns;
  for (int64_t n = thread_index(); n < runs; n += thread_count()) {
    const LineTile<T> tile(p, tiles, n / kRuns);
    RowRun run(p.out, kRows, kColumns, static_cast<int>(n % kRuns));
    if (run.is_in(tile)) {
      for (int slice = 0; slice < slices.count; ++slice) {
        run.add(slices.sums + (slice * runs + n) * kRunRows);
      }
      run.store(p, tile, out_has_vectors);
    }
  }
}

}  // namespace sparse_ext::cuda
