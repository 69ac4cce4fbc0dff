// Fills a Routines table with this instruction set's loops, which all have internal linkage.
#pragma once

#include "cpu/simd/attention.h"
#include "cpu/simd/bitmap.h"
#include "cpu/simd/bits.h"
#include "cpu/simd/copy.h"
#include "cpu/simd/dots.h"
#include "cpu/simd/extremes.h"
#include "cpu/simd/fronts.h"
#include "cpu/simd/indices.h"
#include "cpu/simd/multiply.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/sample.h"
#include "cpu/simd/sample_panel.h"
#include "cpu/simd/scatter.h"

#if SPARSE_VECTOR_BYTES == 64
#include "cpu/simd/marked_lines.h"
#else
#include "cpu/simd/shared_loads.h"
#endif

namespace sparse_ext::cpu::simd {
namespace {

template <class Stored, class T = Accumulator<Stored>>
Arithmetic<Stored> make_arithmetic() {
  Arithmetic<Stored> table{
      kLanes<T>,      copy_tile<Stored, T>, copy_tile<T, Stored>, multiply_lines<T>,
      sample_dots<T>, sample_blocks<T>,     scale_or_fill<T>,     scale_and_shift<Stored, T>};
  if constexpr (std::is_floating_point_v<T>) {
    table.reduce_line = reduce_line<T>;
    table.multiply_block_dots = multiply_block_dots<Stored>;
    table.scatter_lines = scatter_lines<Stored, T>;
    table.scatter_rows = scatter_rows<Stored>;
  }
  if constexpr (std::is_floating_point_v<Stored>) {
    table.take_extremes = take_extremes<T>;
    table.multiply_dense = multiply_dense<T>;
    table.multiply_rows = multiply_rows<T>;
    table.hide_scores = hide_scores<T>;
    table.cap_scores = cap_scores<T>;
    table.advance_softmax = advance_softmax<T>;
    table.differentiate_softmax = differentiate_softmax<T>;
  }
  if constexpr (std::is_same_v<T, float>) {
#if SPARSE_VECTOR_BYTES > 16
    table.are_finite = are_finite;
    table.multiply_bitmap = multiply_bitmap<Stored>;
#endif
    table.prepare_run = prepare_run<Stored>;
    table.sample_panel = sample_panel;
  }
  return table;
}

template <class... Stored>
void install_arithmetic(Routines& routines) {
  ((std::get<Arithmetic<Stored>>(routines.arithmetic) = make_arithmetic<Stored>()), ...);
}

inline void install(Routines& routines, const char* name) {
  routines.name = name;
  routines.lines_are_valid = lines_are_valid;
  routines.extremes = extremes;
  routines.mark_nonzero = prefers_several_streams() ? mark_nonzero<true> : mark_nonzero<false>;
  routines.count_bits = count_bits;
  routines.count_bit_columns = count_bit_columns;
  routines.list_bits = list_bits;
#if SPARSE_VECTOR_BYTES == 64
  if (has_vbmi2()) {
    routines.list_bits = list_bits_by_compression;
  }
#endif
  routines.greatest_short = greatest_short;
  routines.copy_runs = copy_runs;
  routines.bitmap_vectors = kBitmapVectors;
  routines.strip_shape = strip_shape;
  routines.multiply_run = multiply_run;
  install_arithmetic<float, double, c10::Half, c10::BFloat16>(routines);
  install_fronts<float, double>(routines);
}

}  // namespace
}  // namespace sparse_ext::cpu::simd
