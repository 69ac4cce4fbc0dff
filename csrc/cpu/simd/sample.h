// Register tiles for dense @ dense at a pattern. An element's bits do not depend on its tile.
#pragma once

#include "cpu/simd/multiply.h"

namespace sparse_ext::cpu::simd {
namespace {

// Walks over a line's entries, `pieces` steps for each. A piece is one column of a block, or one
// vector of its columns.
template <class T>
struct Pieces {
  const LineSample<T>& s;
  int64_t pieces;
  int64_t piece_columns;
  int64_t entry;
  int64_t end;
  int64_t piece = 0;

  SPARSE_HD int64_t left() const { return (end - entry) * pieces - piece; }
  SPARSE_HD const T* y() const { return s.y + (s.plain[entry] * pieces + piece) * s.y_stride; }
  SPARSE_HD int64_t columns() const {
    return smaller(piece_columns, s.block_columns - piece * piece_columns);
  }
  SPARSE_HD T* out() const {
    return s.out + (entry - s.begin) * s.block_rows * s.block_columns + piece * piece_columns;
  }
  SPARSE_HD void advance() {
    if (++piece == pieces) {
      piece = 0;
      ++entry;
    }
  }
};

// Covers what is left of a line with Tile<kCount>, then with narrower tiles.
template <template <class, int> class TileOf, int kCount, class T>
SPARSE_HD void cover_line(Pieces<T>& pieces, const T* x) {
  while (pieces.left() >= kCount) {
    TileOf<T, kCount>(pieces, x).run();
  }
  if constexpr (kCount > 1) {
    cover_line<TileOf, kCount / 2>(pieces, x);
  }
}

template <template <class, int> class TileOf, int kCount, class T>
SPARSE_HD void cover_lines(const LineSample<T>& s, int64_t piece_columns) {
  const int64_t per_entry = ceil_div(s.block_columns, piece_columns);
  for (int64_t line = s.line, entry = s.begin; entry < s.end; ++line) {
    const int64_t end = smaller(s.end, s.offsets[line + 1]);
    Pieces<T> pieces{s, per_entry, piece_columns, entry, end};
    cover_line<TileOf, kCount>(pieces, s.x + (line - s.line) * s.block_rows * s.x_stride);
    entry = end;
  }
}

// Takes the next kCount pieces.
template <class T, int kCount>
struct TakenPieces {
  const LineSample<T>& s;
  const T* x;
  const T* y[kCount];
  T* out[kCount];
  int64_t columns[kCount];

  SPARSE_HD TakenPieces(Pieces<T>& pieces, const T* x_rows) : s(pieces.s), x(x_rows) {
    SPARSE_UNROLL
    for (int i = 0; i < kCount; ++i, pieces.advance()) {
      y[i] = pieces.y();
      out[i] = pieces.out();
      columns[i] = pieces.columns();
    }
  }
};

// Vectors run along the depth, and are summed at the end.
template <class T, int kCount>
struct DotTile : TakenPieces<T, kCount> {
  SPARSE_HD DotTile(Pieces<T>& pieces, const T* x_rows) : TakenPieces<T, kCount>(pieces, x_rows) {}

  template <int kRows, class Lanes>
  SPARSE_HD void step(Sums<T, kRows, kCount>& sums, const T* x_rows, int64_t k, Lanes lanes) const {
    SPARSE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Vec<T> factor = lanes.load(x_rows + row * this->s.x_stride + k);
      SPARSE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        sums.at[row][i] = multiply_add(factor, lanes.load(this->y[i] + k), sums.at[row][i]);
      }
    }
  }

  template <int kRows>
  SPARSE_HD void strip(int64_t first) const {
    const LineSample<T>& s = this->s;
    const T* x_rows = this->x + first * s.x_stride;
    Sums<T, kRows, kCount> sums;
    int64_t k = 0;
    for (; k + kLanes<T> <= s.depth; k += kLanes<T>) {
      step(sums, x_rows, k, AllLanes<T>{});
    }
    if (k < s.depth) {
      step(sums, x_rows, k, FirstLanes<T>(s.depth - k));
    }
    SPARSE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      SPARSE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        this->out[i][(first + row) * s.block_columns] = sum_of_lanes<T>(sums.at[row][i]);
      }
    }
  }

  SPARSE_HD void run() const {
    constexpr int kRows = kRegisters / 8;
    int64_t row = 0;
    for (; row + kRows <= this->s.block_rows; row += kRows) {
      strip<kRows>(row);
    }
    for (; row < this->s.block_rows; ++row) {
      strip<1>(row);
    }
  }
};

// Vectors run along the blocks' columns, and may come from several blocks.
template <class T, int kCount>
struct OuterTile : TakenPieces<T, kCount> {
  SPARSE_HD OuterTile(Pieces<T>& pieces, const T* x_rows)
      : TakenPieces<T, kCount>(pieces, x_rows) {}

  template <int kRows>
  __attribute__((noinline)) void strip(int64_t first) const {
    const int64_t x_stride = this->s.x_stride;
    const int64_t out_stride = this->s.block_columns;
    const T* x_rows = this->x + first * x_stride;
    Sums<T, kRows, kCount> sums;
    for (int64_t k = 0; k < this->s.depth; ++k) {
      Vec<T> vectors[kCount];
      SPARSE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        vectors[i] = load(this->y[i] + k * kLanes<T>);
      }
      sums.add(x_rows + k, x_stride, vectors);
    }
    SPARSE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      T* out = this->out[i] + first * out_stride;
      const bool is_full = this->columns[i] == kLanes<T>;
      const FirstLanes<T> lanes(this->columns[i]);
      SPARSE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        is_full ? store(out + row * out_stride, sums.at[row][i])
                : lanes.store(out + row * out_stride, sums.at[row][i]);
      }
    }
  }

  SPARSE_HD void run() const { for_each_strip(this->s.block_rows, *this); }
};

template <class T>
void sample_dots(const LineSample<T>& sample) {
  const LineSample<T> s = sample;
  cover_lines<DotTile, 4>(s, 1);
}

template <class T>
void sample_blocks(const LineSample<T>& s) {
  cover_lines<OuterTile, kTileVectors>(s, kLanes<T>);
}

template <class T>
void scale_or_fill(T* values, int64_t count, T scale, const bool* keep, T fill) {
  for (int64_t i = 0; i < count; ++i) {
    values[i] = values[i] * scale;
  }
  const auto* flags = reinterpret_cast<const uint8_t*>(keep);
  for (int64_t i = 0; flags != nullptr && i < count; ++i) {
    const T value = values[i];
    values[i] = flags[i] != 0 ? value : fill;
  }
}

}  // namespace
}  // namespace sparse_ext::cpu::simd
