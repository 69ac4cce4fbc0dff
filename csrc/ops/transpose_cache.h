// Transposed patterns, computed once and kept while the indices that they came from live.
#pragma once

#include "ops/pattern.h"

namespace sparse_ext {

struct TransposedPattern {
  Tensor compressed;
  Tensor plain;
  Tensor order;  // The original entry for each of these.

  Compressed view(const Compressed& original) const {
    return {index_array(compressed), index_array(plain), original.matrices,
            original.width,          original.lines,     original.nse};
  }
};

// `pattern` is the checked view of `indices`, and has entries. A kept result is checked against it
// before it is returned, because indices can change without their version counter.
TransposedPattern transposed_pattern(const Device& device, at::TensorList indices,
                                     const Compressed& pattern);

}  // namespace sparse_ext
