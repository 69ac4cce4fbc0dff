// Attention from the masked product, softmax and the product. It stores the scores, and so has
// every derivative and transform.
#pragma once

#include "native/sparse.h"

namespace sparse_ext {

struct AttentionOptions {
  double scale;
  bool is_causal;
  double dropout_p;
  std::optional<Tensor> seed = std::nullopt;
  double softcap = 0;
  std::optional<Tensor> sinks = std::nullopt;
};

// The arguments and results are those of the component operator. The log sums are there if wanted.
std::tuple<Tensor, Tensor> composed_attention(at::TensorList operands, const Sparse& mask,
                                              const AttentionOptions& options, bool wants_log_sums);

}  // namespace sparse_ext
