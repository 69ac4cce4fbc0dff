// What the array operations are made of. An entry is a stored element or block, and a cell is an
// element of it in the sparse dimensions.
#pragma once

#include "native/sparse.h"

namespace sparse_ext {

// The same arrays, with each block as the start of the dense part.
Sparse on_grid(const Sparse& input);
// The values, with a row for each cell.
Tensor cell_rows(const Sparse& input);

// The sum of each one's coordinates times `strides`. An entry's are in blocks.
Tensor cell_positions(const Sparse& input, SymIntArrayRef strides);
Tensor entry_positions(const Sparse& input, SymIntArrayRef strides);
Tensor coordinate_of(const Sparse& input, int64_t dim);

// For sources that do not repeat. A negative one gives zeros.
Tensor rows_at(const Tensor& values, const Tensor& source);

// The host waits unless it is told `nse`.
Sparse filtered(const Sparse& input, const Tensor& keep,
                const std::optional<SymInt>& nse = std::nullopt);

// Rows of values at row-major positions of an unblocked format. Unless that is uncoalesced they
// must differ. The host does not wait.
Sparse from_positions(const Tensor& values, const Tensor& positions, bool are_sorted,
                      const SymFormat& to, ScalarType index_dtype);

struct Grouping {
  Sparse pattern;
  Tensor order;   // The triplets by their cells,
  Tensor target;  // and each one's cell.
};

// The pattern of COO indices that may repeat. Neither format has dense dimensions.
Grouping grouped(at::TensorList triplets, const SymFormat& from, const SymFormat& to);

// Coalesced COO as a CSR matrix of one row.
Sparse as_one_line(const Sparse& coo);

}  // namespace sparse_ext
