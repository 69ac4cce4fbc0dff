// What the two kinds of attention kernel share.
#pragma once

#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace sparse_ext::cuda {

// What a launch computes: a row for each query, or for the next two a row for each key.
enum class AttentionResult { Output, QueryGradient, KeyGradient, ValueGradient, BiasGradient };

SPARSE_HD constexpr bool is_by_keys(AttentionResult result) {
  return result == AttentionResult::KeyGradient || result == AttentionResult::ValueGradient;
}

bool suits_tiles(const AttentionTask& task, const AttentionGradients& gradients);

// A KeyGradient comes with the values' gradient. Tensor cores also multiply hidden pairs, by zero,
// so a NaN in the result may be wrong. `has_nan` then becomes nonzero.
void attend_in_tiles(Stream stream, AttentionResult result, const AttentionTask& task,
                     const AttentionGradients& gradients, unsigned* has_nan);

}  // namespace sparse_ext::cuda
