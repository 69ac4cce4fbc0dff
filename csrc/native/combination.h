// Pairs up the entries of two sparse operands that broadcast, and may differ in layout and blocks.
#pragma once

#include "native/sparse.h"

namespace sparse_ext {

// What becomes of the two values at a position. `Both` keeps them, in one more dense dimension.
enum class Pairing { Sum, Product, Both };

// On the union or the intersection of the patterns, in the layout of `a`. They have one dtype.
Sparse combined(const Sparse& a, const Sparse& b, bool intersects, Pairing pairing);

// An error unless the shapes broadcast.
SymDimVector broadcast_shape(SymIntArrayRef a, SymIntArrayRef b);

}  // namespace sparse_ext
