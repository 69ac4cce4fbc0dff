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

  template <int kRows>
  SPARSE_HD void strip(int64_t first) const {
    const LineSample<T>& s = this->s;
    Sums<T, kRows, kCount> sums;
    sums.add_dots(this->x + first * s.x_stride, s.x_stride, this->y, s.depth);
    SPARSE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      SPARSE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        this->out[i][(first + row) * s.block_columns] = sum_of_lanes<T>(sums.at[row][i]);
      }
    }
  }

  SPARSE_HD void run() const {
    constexpr int kRows = kIsTuned<T> ? kRegisters / 8 : 1;
    int64_t row = 0;
    for (; row + kRows <= this->s.block_rows; row += kRows) {
      strip<kRows>(row);
    }
    for (; kRows > 1 && row < this->s.block_rows; ++row) {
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

  SPARSE_HD void run() const { for_each_strip<T>(this->s.block_rows, *this); }
};

// Single floats, four at a time. A line's last entry stands in for those beyond it, whose places
// the next line writes again.
template <class Index>
void sample_elements(const LineSample<float>& sample) {
  const LineSample<float> s = sample;
  const auto* plain = static_cast<const Index*>(s.plain.data);
  const float* x = s.x;
  for (int64_t line = s.line, first = s.begin; first < s.end; ++line, x += s.x_stride) {
    const int64_t end = smaller(s.end, s.offsets[line + 1]);
    for (int64_t entry = first; entry < end; entry += 4) {
      const float* y[4];
      SPARSE_UNROLL
      for (int i = 0; i < 4; ++i) {
        y[i] = s.y + plain[smaller(entry + i, end - 1)] * s.y_stride;
      }
      Sums<float, 1, 4> sums;
      sums.add_dots(x, 0, y, s.depth);
      const Short<float> four = sums_of_four(sums.at[0]);
      float* out = s.out + (entry - s.begin);
      if (entry + 4 <= s.end) {
        std::memcpy(out, &four, sizeof(four));
        continue;
      }
      for (int i = 0; entry + i < end; ++i) {
        out[i] = four[i];
      }
    }
    first = end;
  }
}

template <class T>
void sample_dots(const LineSample<T>& sample) {
  const LineSample<T> s = sample;
  if constexpr (std::is_same_v<T, float>) {
    if (s.block_rows * s.block_columns == 1) {
      return s.plain.wide ? sample_elements<int64_t>(s) : sample_elements<int32_t>(s);
    }
  }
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
