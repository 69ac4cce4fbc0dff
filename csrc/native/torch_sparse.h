// Between torch's sparse tensors and Sparse, with gradients.
#pragma once

#include "native/padding.h"

namespace sparse_ext {

inline bool is_sparse(const Tensor& tensor) {
  return tensor.defined() && (tensor.layout() == Layout::Sparse || is_compressed(tensor.layout()));
}

// What the plain indices of a compressed tensor are taken to be. torch's own product leaves them
// unsorted.
enum class Order {
  Sorted,  // An operator that finds otherwise raises an error.
  Any,     // The result is not coalesced unless the indices are known to be sorted.
};

// Shares the tensor's memory where it can. Any padding is among its entries; see Operand.
Sparse from_torch(const char* argument, const Tensor& tensor, Order order = Order::Sorted);

// Of a tensor whose arrays are `stored`. A single matrix from elsewhere has none, but may be in
// doubt, which is looked into only if that `matters`.
Padding padding_of(const Tensor& tensor, const Sparse& stored, bool matters);
// Whether we made it with padding, and it is unchanged.
bool is_known_to_be_padded(const Tensor& tensor);
void add_doubt(const Tensor& tensor, const Tensor& doubt);
// `indices` are those of the tensor without its padding. Returns the last call's if they are equal,
// so that what products have kept for those still serves.
internals::Tensors with_known_owner(const Tensor& tensor, const internals::Tensors& indices);

// With copies of the arrays that it shares with `input`. torch's in-place operators rewrite a
// sparse tensor's arrays, which would scramble another tensor that has some of them.
Sparse unshared(Sparse result, const Sparse& input);

// Pads the matrices to one NSE. Of the arrays of `input`, the result shares at most the values,
// from COO to COO: there torch's operators either scale them or replace them.
Tensor to_torch(const Sparse& result, const Sparse& input);

// Makes `result`'s backward fail if the values of `sparse` change first, through it or through the
// strided tensor that it was built from. torch gives the two separate version counters.
void watch_values(const Tensor& result, const Tensor& sparse);

// `function`, for one whose backward reads the values of those of `tensors` that are sparse.
template <class Function>
auto watching(internals::Tensors tensors, Function function) {
  return [=](const auto&... arguments) {
    const Array result = function(arguments...);
    const Sparse* sparse = std::get_if<Sparse>(&result);
    for (const Tensor& tensor : tensors) {
      if (is_sparse(tensor)) {
        watch_values(sparse != nullptr ? sparse->values : std::get<Tensor>(result), tensor);
      }
    }
    return result;
  };
}

}  // namespace sparse_ext
