// What comes before an LU factorization: large entries go on the diagonal, and all are scaled to
// about 1 at most, so that few pivots are refused.
#pragma once

#include "cpu/linalg/factor.h"

namespace sparse_ext::cpu::linalg {

struct Matching {
  Outcome outcome;  // Singular if no permutation has a diagonal of nonzeros.
  Indices rows;     // The row for each column. Empty if the diagonal is good as it is.
  Scales scales;    // Powers of two, which round nothing.
};

// `sizes` are the entries' finite magnitudes. Scales are kept within 2^±range, where they can be.
Matching match_rows(const Structure&, const std::vector<double>& sizes, int range, Interruption&);

}  // namespace sparse_ext::cpu::linalg
