// Between torch's sparse tensors and Sparse, with gradients.
#pragma once

#include "native/sparse.h"

namespace sparse_ext {

inline bool is_sparse(const Tensor& tensor) {
  return tensor.defined() && (tensor.layout() == Layout::Sparse || is_compressed(tensor.layout()));
}

// Shares the tensor's memory where it can. Its indices are not read, but for batched offsets.
Sparse unpacked(const char* argument, const Tensor& tensor);

// Pads the matrices to one NSE.
Tensor packed(const Sparse& sparse);

// Makes `result`'s backward fail if the values of `sparse` change first, through it or through the
// strided tensor that it was built from. torch gives the two separate version counters.
void watch_values(const Tensor& result, const Tensor& sparse);

}  // namespace sparse_ext
