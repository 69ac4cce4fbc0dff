// Attention from the masked product, softmax and the product. It stores the scores, and so has
// every derivative and transform.
#pragma once

#include "native/sparse.h"

namespace sparse_ext {

struct AttentionOptions {
  double scale;
  bool is_causal;
  double dropout_p;
  std::optional<Tensor> seed;
};

// The arguments are those of the component operator: q, k, v and perhaps a bias.
Tensor composed_attention(at::TensorList operands, const Sparse& mask,
                          const AttentionOptions& options);

}  // namespace sparse_ext
