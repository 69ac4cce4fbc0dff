// Tells the padding of a torch batch from its stored zeros.
//
// Padding takes a matrix's first free positions, so it lies in the leading run: the entries from
// the first position up to the first gap. Where the dtype has a -0, the first number of each
// padding entry is that, and of no other entry in a padded batch. This mark survives copies, casts
// and saving. For a tensor that we made, and that is unchanged, we also remember the padding
// itself.
#pragma once

#include "native/sparse.h"

namespace sparse_ext {

struct Padding {
  Tensor flags;         // A bool for each entry. Undefined if there is known to be none.
  OptionalInt entries;  // How many are not padding, if the host knows.
  Tensor
      doubt;  // One bool: whether some other zero may be padding. Undefined if known to be false.
};

// What a tensor's origin says about its zeros.
enum class Origin {
  Ours,         // It is as we made it.
  PartOfOurs,   // It is a view of such a one, so its marks are whole.
  PartOfOther,  // It is a view of another batch.
  Other,
};

// `input` has the arrays of a compressed torch tensor. For Ours, `known` is what mark_padding got.
Padding find_padding(const Sparse& input, Origin origin, const Padding& known);

// Writes the marks into `even`'s own, contiguous values, and takes them from true zeros. Without a
// -0 in the dtype, the mark is 0.
void mark_padding(const Sparse& even, const Padding& padding);

// An error unless `doubt` is undefined or false. The host does not wait.
void require_no_doubt(const char* argument, const Tensor& doubt);

}  // namespace sparse_ext
