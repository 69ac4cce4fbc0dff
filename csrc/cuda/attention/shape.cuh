// The sizes of attention's tiles, and what lies where in their shared memory.
//
// The stages come first, then the first rows of the staged slices, then each warp's held rows with
// their PairsOfRow.
#pragma once

#include "cuda/attention/fragments.cuh"
#include "cuda/attention/results.cuh"

namespace sparse_ext::cuda {

constexpr float kLog2E = 1.4426950408889634F;

// Where a held row's pairs are, at streamed row 0.
struct PairsOfRow {
  int64_t in_bias;
  int64_t in_bias_gradient;
  int64_t position;  // For dropout.
};

// Narrower rows are filled up to kRowWidth with zeros. A warp holds kHeldSlices times 16 rows.
template <class T, int kRowWidth, AttentionResult kKind, int kHeldSlices = 1>
struct AttentionTile {
  using Element = T;
  using Rows = Slices<T, kRowWidth>;
  static constexpr AttentionResult kResult = kKind;
  static constexpr bool kIsForward = kResult == AttentionResult::Output;
  static constexpr bool kByKeys = is_by_keys(kResult);
  static constexpr int kHeld = kHeldSlices;
  static constexpr bool kTakesOptions = kHeld == 1;  // A bias, a cap and dropout.
  static constexpr int kResident = kIsHalf<T> && kRowWidth == 64 && kHeld == 1 && !kByKeys ? 3 : 1;
  // Of the result. Registers hold no more, so wider rows take their scores again for each part.
  static constexpr int kColumns = smaller(kRowWidth, kByKeys && !kIsHalf<T> ? 64 : 128);
  static constexpr int kStreamed =
      larger<int>(smaller<int>(512 / (kRowWidth * sizeof(T)), kIsForward ? 4 : 2) /
                      (kByKeys && kRowWidth * sizeof(T) > 128 ? 2 : 1),
                  1);
  static constexpr int kStages = 2;
  static constexpr int kStageBytes = 2 * kStreamed * Rows::kBytes;
  static constexpr int kHeldBytes = (kIsForward ? 1 : 2) * kHeld * Rows::kBytes;
  static constexpr int kWarpBytes = kHeldBytes + kFragment * sizeof(PairsOfRow);
  // The first rows of this many slices are staged at once, so the main loop sees no index.
  static constexpr int kStagedSlices = 256;
  static constexpr int kBytesBeforeWarps = kStages * kStageBytes + kStagedSlices * sizeof(int);
  static constexpr int kPartialFloats = kIsForward ? kColumns + 2
                                        : kByKeys  ? 2 * kColumns
                                                   : kColumns;
};

}  // namespace sparse_ext::cuda
