// A sparse operand of either kind, as the entries that it stands for: those that are not padding.
//
// To drop padding, the host has to know how much there is. It does on the CPU, and for most tensors
// that we made. For the others an operator either works around the padding, or learns its amount in
// the wait that it has anyway.
#pragma once

#include "native/torch_sparse.h"

namespace sparse_ext {

// Whether a stored zero changes an operator's result. If so, one that may be padding is an error.
enum class Zeros { Harmless, Matter, MatterUnlessBool };

class Operand {
 public:
  explicit Operand(Sparse ragged) : stored_(std::move(ragged)) {}
  Operand(const char* argument, const Tensor& tensor, Zeros zeros, Order order = Order::Sorted);

  // With any padding.
  const Sparse& stored() const { return stored_; }
  const Padding& padding() const { return padding_; }
  bool is_padded() const { return padding_.flags.defined(); }
  // Whether entries() would make the host wait.
  bool needs_a_wait() const { return padding_.flags.defined() && !padding_.entries; }
  // With `is_read_only` the indices may be kept from an earlier call, and must reach no result.
  Sparse entries(bool is_read_only = false) const;

  // Ways around the padding. Here it has this value, and gets no gradient.
  Sparse with_padding_as(const at::Scalar& value) const;
  // The same for a zero of either sign, which costs nothing where no gradient is wanted.
  Sparse with_idle_padding() const;
  // Here a new first dimension has the entries at 0 and the padding at 1. Ones after it make `rank`
  // dimensions in all.
  Sparse with_padding_apart(int64_t rank) const;
  // And here the stored pattern, perhaps repeated over a larger batch, becomes a torch tensor with
  // the same padding. The result is undefined if `result` has another format.
  Tensor padded_alike(const Sparse& result) const;
  // The same for any result whose matrices have padding at these entries, in their leading runs.
  Tensor with_padding_at(const Sparse& result, const Tensor& is_padding) const;

 private:
  Tensor tensor_;
  Sparse stored_;
  Padding padding_;
};

using Operands = c10::ArrayRef<Operand>;

// Calls `run` with each operand's entries. It may be called twice, and the last call counts.
void with_entries(Operands operands, c10::function_ref<void(Inputs)> run);

// Makes a sparse `result` as doubtful as its operands, whose zeros it may have moved.
Tensor with_doubts_of(Operands operands, const Tensor& result);

}  // namespace sparse_ext
