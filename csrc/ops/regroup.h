// A product's kernel adds up lines. Where the product runs against the layout, or sums over some of
// the batch, the entries are first put into lines that are the rows of its result.
#pragma once

#include "ops/pattern.h"

namespace sparse_ext {

class Regrouping {
 public:
  // `batch` is the result's size in each batch dimension of `format`.
  Regrouping(const Format& format, IntArrayRef batch, bool may_list_lines = true);

  bool is_needed() const { return format_.is_column_major() || summed_ != 1; }
  bool sums(int64_t dim) const { return sums_[dim]; }
  int64_t summed() const { return summed_; }  // The matrices in each sum.

  // In the result, a plain index counts through the summed matrices, and then the columns of
  // blocks. The pattern has entries. Its owner keeps the result.
  Regrouped apply(const Device& device, Pattern& pattern) const;
  Compressed view(const Regrouped& regrouped) const;

 private:
  bool lists_lines(const Pattern& pattern) const;
  bool is_transposition() const;
  // The pattern as it is stored, with the matrices of each sum one below the other.
  Compressed stacked(const Pattern& pattern) const;
  Regrouped compute(const Device& device, Pattern& pattern) const;

  const Format& format_;
  bool may_list_lines_;
  c10::SmallVector<bool, 8> sums_;
  int64_t kept_ = 1;
  int64_t summed_ = 1;
};

}  // namespace sparse_ext
