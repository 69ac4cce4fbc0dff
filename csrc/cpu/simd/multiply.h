// Register tiles for sparse @ dense. The order of an output element's terms follows the shapes
// alone.
#pragma once

#include "cpu/simd/elements.h"

namespace sparse_ext::cpu::simd {
namespace {

// A tile of sums that fills the registers, less those for one step's operands.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;
constexpr int kBlocksAhead = 24;

// Calls tile<n>(first row) over [0, rows), in nearly equal strips of at most kTileRows.
template <class T, class Tiles>
SPARSE_HD void for_each_strip(int64_t rows, const Tiles& tiles) {
  constexpr int kMost = kIsTuned<T> ? kTileRows : 2;
  int64_t row = 0;
  for (int64_t left = ceil_div(rows, kMost); left > 0; --left) {
    const int64_t height = ceil_div(rows - row, left);
    with_count<kMost>(height, [&](auto count) { tiles.template strip<count>(row); });
    row += height;
  }
}

// The entries of each line that are taken now.
struct Run {
  Range entries[kMostLines];
  bool is_first;
};

template <class T, int kVectors, class Lanes>
struct BlockTiles {
  const LineProduct<T>& p;
  const Run& run;
  int64_t line;
  int64_t column;
  Lanes lanes;

  template <int kRows>
  __attribute__((noinline)) void strip(int64_t row) const {
    Sums<T, kRows, kVectors> sums;
    const Range entries = run.entries[line - p.begin];
    const T* first_block = p.block.data;
    const int64_t row_stride = p.block.row_stride;
    const int64_t column_stride = p.block.column_stride;
    const int64_t dense_stride = p.dense_stride;
    const int64_t depth = p.block_columns;
    const int64_t height = p.block_rows;
    T* out = p.out + ((line - p.begin) * p.block_rows + row) * p.out_stride + column;
    SPARSE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      for (int byte = 0; byte < kVectors * kVectorBytes; byte += 64) {
        prefetch(out + i * p.out_stride, byte);
      }
    }
    if (!run.is_first) {
      sums.load(out, p.out_stride, lanes);
    }
    const auto block_of = [&](int64_t entry) {
      return first_block +
             (p.order.data != nullptr ? p.order[entry] : entry - p.first_entry) * height * depth;
    };
    const auto add_entries = [&](auto steps, auto down, auto across)
        __attribute__((always_inline)) {
      for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
        const T* a = block_of(entry) + row * down;
        const T* b = p.dense + p.plain[entry] * steps * dense_stride + column;
        // Between them, a line's strips ask for all of a block that is some way ahead.
        const T* upcoming = block_of(smaller(entry + kBlocksAhead, p.nse - 1)) + row;
        for (int64_t k = 0; k < steps; ++k) {
          if (std::is_integral_v<decltype(steps)> || k * kRows * sizeof(T) % 64 == 0) {
            prefetch<kToL2>(upcoming, k * height * sizeof(T));
          }
          sums.add(a + k * across, down, b + k * dense_stride, lanes);
        }
      }
    };
    // Small square blocks have too little work for a loop, or for a prefetch at each step.
    if (kIsTuned<T> && (kRows == 2 || kRows == 4) && height == kRows && depth == kRows &&
        row_stride == kRows && column_stride == 1) {
      constexpr std::integral_constant<int64_t, kRows> kSide;
      add_entries(kSide, kSide, std::integral_constant<int64_t, 1>{});
    } else {
      add_entries(depth, row_stride, column_stride);
    }
    sums.store(out, p.out_stride, lanes);
  }
};

// Calls f.operator()<vectors>(column, lanes) over the columns from `column` on: with the widest
// tiles that fit, then with narrower ones.
template <class T, int kVectors, class F>
void cover_columns(int64_t column, int64_t columns, const F& f) {
  constexpr int64_t kWidth = int64_t{kVectors} * kLanes<T>;
  for (; column + kWidth <= columns; column += kWidth) {
    f.template operator()<kVectors>(column, AllLanes<T>{});
  }
  if constexpr (kVectors > 1) {
    cover_columns<T, kIsTuned<T> ? kVectors / 2 : 1>(column, columns, f);
  } else if (column < columns) {
    f.template operator()<1>(column, FirstLanes<T>(columns - column));
  }
}

template <class T>
struct RowColumns {
  const LineProduct<T>& p;

  template <int kVectors, class Lanes>
  void operator()(int64_t column, Lanes lanes) const {
    if (p.short_plain != nullptr) {
      multiply_elements<T, kVectors, Width::One>(p, p.short_plain, column, lanes);
    } else if (p.block_columns == 1) {
      constexpr Width kWidth = kIsTuned<T> ? Width::One : Width::Any;
      multiply_elements<T, kVectors, kWidth>(p, p.plain, column, lanes);
    } else if (p.block_columns % 4 == 0 && p.block_columns > 4) {
      constexpr Width kWidth = kLoadsFour<T, kVectors> ? Width::Fours : Width::Any;
      multiply_elements<T, kVectors, kWidth>(p, p.plain, column, lanes);
    } else {
      multiply_elements<T, kVectors, Width::Any>(p, p.plain, column, lanes);
    }
  }
};

template <class T>
struct BlockColumns {
  const LineProduct<T>& p;
  const Run& run;

  template <int kVectors, class Lanes>
  void operator()(int64_t column, Lanes lanes) const {
    for (int64_t line = p.begin; line < p.end; ++line) {
      for_each_strip<T>(p.block_rows, BlockTiles<T, kVectors, Lanes>{p, run, line, column, lanes});
    }
  }
};

// The lines take the dense rows a run at a time, which then stays in the L2 cache.
template <class T>
void multiply_blocks(const LineProduct<T>& p) {
  Run run;
  for (int64_t first = 0; first < p.width; first += smaller(p.run, p.width)) {
    run.is_first = first == 0;
    for (int64_t line = p.begin; line < p.end; ++line) {
      Range& entries = run.entries[line - p.begin];
      const int64_t end = end_of_line(p, line, p.offsets[line]);
      entries.begin = run.is_first ? p.offsets[line] : entries.end;
      entries.end = p.run >= p.width - first
                        ? end
                        : first_at_least(p.plain, entries.begin, end, first + p.run);
    }
    cover_columns<T, kTileVectors>(0, p.columns, BlockColumns<T>{p, run});
  }
}

// Single floats take any whole number of vectors in one pass, so that panels can be of even width.
template <class T, int... kVectors>
bool multiply_in_one_pass(const LineProduct<T>& p, std::integer_sequence<int, kVectors...>) {
  if constexpr (std::is_same_v<T, float> && kVectorBytes > 16) {
    const auto run = [&](auto plain) {
      return ((p.columns == kVectors * kLanes<T> &&
               (multiply_elements<T, kVectors, Width::One>(p, plain, 0, AllLanes<T>{}), true)) ||
              ...);
    };
    return p.block_columns == 1 && (p.short_plain != nullptr ? run(p.short_plain) : run(p.plain));
  }
  return false;
}

template <class T>
void multiply_lines(const LineProduct<T>& p) {
  if (p.block_rows > 1 || p.order.data != nullptr) {
    multiply_blocks(p);
  } else if (!p.is_by_a_vector()) {
    if (!multiply_in_one_pass(p, std::integer_sequence<int, 3, 5, 6, 7>{})) {
      cover_columns<T, kIsTuned<T> ? kWideVectors : 4>(0, p.columns, RowColumns<T>{p});
    }
  } else if (p.short_plain != nullptr) {
    multiply_vector(p, p.short_plain);
  } else if (p.plain.wide) {
    multiply_vector(p, static_cast<const int64_t*>(p.plain.data));
  } else {
    multiply_vector(p, static_cast<const int32_t*>(p.plain.data));
  }
}

template <class Stored, class T>
void scale_and_shift(Tile<T> sums, int64_t rows, int64_t columns, const T* scale,
                     const Stored* shifts) {
  const auto for_each_sum = [&](const auto& change) {
    for (int64_t column = 0; sums.row_stride == 1 && column < columns; ++column) {
      for (int64_t row = 0; row < rows; ++row) {
        change(sums.data[row + column * sums.column_stride], row);
      }
    }
    for (int64_t row = 0; sums.row_stride != 1 && row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        change(sums.data[row * sums.row_stride + column], row);
      }
    }
  };
  if (scale != nullptr) {
    for_each_sum([factor = *scale](T& sum, int64_t) { sum = sum * factor; });
  }
  if (shifts != nullptr) {
    for_each_sum([shifts](T& sum, int64_t row) { sum += static_cast<T>(shifts[row]); });
  }
}

}  // namespace
}  // namespace sparse_ext::cpu::simd
