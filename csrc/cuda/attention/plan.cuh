// How the tile kernels cut attention up.
//
// A thread block holds some rows of one side, and the rows of the other side that their line of the
// mask stores stream past them in slices of 16. The queries are held, but for the gradients of the
// keys and values. Heads that share their keys and their mask are held together, so a line has
// `line_rows` rows: `member_rows` for each of `together` heads.
#pragma once

#include "cuda/attention/results.cuh"
#include "cuda/join.cuh"
#include "cuda/tile/sums.cuh"

namespace sparse_ext::cuda {

struct HeldRow {
  int64_t item;
  int index;  // Of the query or key. Negative if there is no such row.
};

struct AttentionPlan {
  Compressed pattern;  // With a line for each block of held rows.
  IndexArray order;    // The mask's entry for each of these, if the keys are held.
  int held;
  int streamed;
  int held_block;
  int streamed_block;
  int together;
  int line_rows;
  Divisor member_rows;
  Divisor slices_per_block;

  // For each slice of the pattern, `marked_rows` masks of 16 bits: which of its rows a held row
  // sees. In each 16, those of rows i and i + 8 share a word. Further held rows repeat them.
  uint16_t* marks;
  int marked_rows;

  // An owner is a run of `run` items, whose results one thread block computes or adds up.
  int64_t run;
  Divisor lines;
  Divisor tiles;    // Of a line,
  Divisor columns;  // and the parts of a wide result's rows.
  int64_t blocks;

  BatchCuts cuts;
  // For each slot, part of the columns and held row: the sums, and forward the largest score and
  // the total.
  Partials<float> partials;
  unsigned* has_nan;

  __device__ HeldRow row(int64_t first_item, int64_t line, int place) const {
    const Division at = member_rows.split(place);
    const auto index = static_cast<int>(line * held_block + at.remainder);
    return place < line_rows && index < held ? HeldRow{first_item + at.quotient, index}
                                             : HeldRow{first_item, -1};
  }
};

// Writes plan.marks, and clears plan.has_nan.
void write_marks(Stream stream, const AttentionTask& task, const AttentionPlan& plan, bool by_keys);

}  // namespace sparse_ext::cuda
