// The strided operands of the products: (*batch, rows, columns), where a size of 1 broadcasts.
//
// A kernel reads an operand in place where it can, and otherwise all of it is copied, here or in
// the kernel. These functions keep that copy from taking in what is broadcast, or what no entry
// needs.
#pragma once

#include "ops/pattern.h"

namespace sparse_ext {

// With size 1 wherever one of the first `dims` dimensions only repeats.
Tensor without_repeats(const Tensor& tensor, int64_t dims);

// With its own bits: not conjugated or negated lazily, and aligned.
Tensor resolved(const Tensor& tensor);

// `tensor` has at least the batch's dimensions.
IndexMap starts_of(const Tensor& tensor, IntArrayRef batch);
Matrices matrices_of(const Tensor& operand, IntArrayRef batch);

bool is_read_in_place(const Tensor& operand);

Contiguous wanted_order(const Device& device, const Format& format, const Tensor& operand);
// Resolved, and in that order.
Tensor as_kernels_want(const Device& device, const Format& format, const Tensor& operand);

// An operand with a row for each column of `format`, whose batch dimensions are its last.
class ColumnOperand {
 public:
  ColumnOperand(const Tensor& operand, const Format& format);

  // Whether it has far more rows than `nse` entries can need.
  static bool is_mostly_unread(const Tensor& operand, const Format& format, int64_t nse);
  // The rows that each entry needs, one entry after the other, in a batch that all matrices share.
  Tensor at_entries(const Device& device, const Pattern& pattern) const;
  // The way back: writes the rows of each entry that is the last of its line.
  void assign(const Device& device, const Tensor& entry_rows, const Tensor& lines) const;
  // A place for such rows.
  Tensor empty_at_entries(const Device& device, int64_t nse) const;

 private:
  Tensor as_operand(const Tensor& values) const;

  const Tensor& operand_;
  Format entries_;  // Hybrid: the pattern's grid, with what an entry needs as the dense part.
  DimVector strides_;
};

}  // namespace sparse_ext
