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

// Launches nothing, and returns false, unless the task suits tensor cores.
bool attend_in_tiles(Stream stream, AttentionResult result, const AttentionTask& task,
                     const AttentionGradients& gradients);

}  // namespace sparse_ext::cuda
