// A line of blocks times a few vectors. Registers run along the values as they lie, and are summed
// at the line's end.
#pragma once

#include "cpu/simd/copy.h"

namespace sparse_ext::cpu::simd {
namespace {

// Register `number` of a block's has one row, or several of `run` lanes each. Writes their sums.
template <class T, int kRun = kLanes<T>>
SPARSE_HD void store_sums_of_runs(Vec<T> sums, int64_t run, T* out, int64_t number) {
  if (run >= kRun) {
    const Vec<T> totals = across_lanes<T, kRun / 2>(sums, Add{});
    SPARSE_UNROLL
    for (int i = 0; i < kLanes<T> / kRun; ++i) {
      out[number * (kLanes<T> / kRun) + i] = totals[i * kRun];
    }
  } else if constexpr (kRun > 1) {
    store_sums_of_runs<T, kRun / 2>(sums, run, out, number);
  }
}

// kRows rows of registers from `row` on. A register may hold several rows of a narrow block.
template <class Stored, int kCount, int kRows, class T = Accumulator<Stored>>
__attribute__((noinline)) void dot_rows(const BlockDots<Stored>& p, int64_t row) {
  constexpr int kParts = larger(4 / (kRows * kCount), 1);
  const int64_t length = larger<int64_t>(p.block_columns, kLanes<T>);
  const int64_t area = p.block_rows * p.block_columns;
  const IndexArray plain = p.plain;
  const T* vectors = p.vectors;
  const Stored* block = p.values + p.entries.begin * area + row * length;
  // Each strip asks for its own part of the blocks that are some way ahead.
  const uint64_t block_bytes = area * sizeof(Stored);
  const uint64_t ahead = kRows * length == area ? kStreamAhead / 2 : p.entries.size() * block_bytes;
  Vec<T> sums[kParts][kRows][kCount] = {};
  const auto add = [&](int64_t entry, Vec<T>(&to)[kRows][kCount]) __attribute__((always_inline)) {
    const T* x = vectors + plain[entry] * length * kCount;
    for (int64_t k = 0; k < length; k += kLanes<T>, x += kCount * kLanes<T>) {
      SPARSE_UNROLL
      for (int i = 0; i < kRows; ++i) {
        if (i * kLanes<T> * sizeof(Stored) % 64 == 0) {
          prefetch<kToL2>(block, ahead + (k * kRows + i * kLanes<T>)*sizeof(Stored));
        }
        const Vec<T> weights = load_as<T>(block + i * length + k);
        SPARSE_UNROLL
        for (int n = 0; n < kCount; ++n) {
          to[i][n] = multiply_add(weights, load(x + n * kLanes<T>), to[i][n]);
        }
      }
    }
    block += area;
  };
  int64_t entry = p.entries.begin;
  for (const int64_t end = p.entries.end; entry + kParts <= end; entry += kParts) {
    SPARSE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      add(entry + part, sums[part]);
    }
  }
  for (; kParts > 1 && entry < p.entries.end; ++entry) {
    add(entry, sums[0]);
  }
  SPARSE_UNROLL
  for (int j = 0; j < kRows * kCount; ++j) {
    Vec<T> sum = sums[0][j / kCount][j % kCount];
    SPARSE_UNROLL
    for (int part = 1; part < kParts; ++part) {
      sum += sums[part][j / kCount][j % kCount];
    }
    store_sums_of_runs<T>(sum, p.block_columns, p.out + j % kCount * p.out_stride,
                          row + j / kCount);
  }
}

template <class Stored, int kCount, int kRows>
void dot_rows_from(const BlockDots<Stored>& p, int64_t row, int64_t rows) {
  for (; row + kRows <= rows; row += kRows) {
    dot_rows<Stored, kCount, kRows>(p, row);
  }
  if constexpr (kRows > 1) {
    dot_rows_from<Stored, kCount, kRows / 2>(p, row, rows);
  }
}

template <class Stored>
void multiply_block_dots(const BlockDots<Stored>& p) {
  constexpr int kScale = kRegisters / 16;
  static constexpr std::array kKernels{
      dot_rows_from<Stored, 1, 8>, dot_rows_from<Stored, 2, 4 * kScale>,
      dot_rows_from<Stored, 3, 4>, dot_rows_from<Stored, 4, 2 * kScale>};
  static_assert(kKernels.size() == kVectorsAtOnce);
  const int64_t length = larger<int64_t>(p.block_columns, kLanes<Accumulator<Stored>>);
  kKernels[p.count - 1](p, 0, p.block_rows * p.block_columns / length);
}

}  // namespace
}  // namespace sparse_ext::cpu::simd
