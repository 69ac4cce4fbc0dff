// All that is known of a sparse tensor without its arrays.
#pragma once

#include <c10/core/Layout.h>

#include "common/errors.h"
#include "common/sizes.h"

namespace sparse_ext {

using c10::Layout;

bool is_compressed(Layout layout);
bool is_blocked(Layout layout);
bool is_column_major(Layout layout);
Layout compressed_layout(bool blocked, bool column_major);

// In schemas a format is one list: layout (0 to 4 for COO, CSR, CSC, BSR, BSC), coalesced, block
// rows, block columns, dense_dim, then the shape.
using FormatCode = c10::SmallVector<SymInt, 12>;

template <class Int>
struct BasicFormat {
  using Sizes = c10::ArrayRef<Int>;

  Layout layout = Layout::SparseCsr;
  Dims<Int> shape;
  int64_t dense_dim = 0;
  int64_t block_rows = 1;
  int64_t block_columns = 1;
  bool coalesced = true;  // Otherwise entries may come in any order (within a line), and repeat.

  FormatCode encode() const;
  static BasicFormat decode(SymIntArrayRef code);  // Checks it.
  const BasicFormat& check() const;

  bool operator==(const BasicFormat&) const = default;

  bool is_coo() const { return layout == Layout::Sparse; }
  bool is_blocked() const { return sparse_ext::is_blocked(layout); }
  bool is_column_major() const { return sparse_ext::is_column_major(layout); }
  // Whether the values lie in the order of the strided tensor's elements.
  bool is_in_row_major_order() const { return coalesced && !is_column_major() && block_rows == 1; }

  Sizes sizes() const { return shape; }
  int64_t dim() const { return static_cast<int64_t>(shape.size()); }
  int64_t sparse_dim() const { return dim() - dense_dim; }  // With the batch's dimensions.
  Sizes sparse_shape() const { return sizes().slice(0, sparse_dim()); }
  Sizes dense_shape() const { return sizes().slice(sparse_dim()); }
  Int numel() const { return product(sizes()); }
  Int dense_size() const { return product(dense_shape()); }
  Int entry_size() const { return dense_size() * (block_rows * block_columns); }
  Dims<Int> entry_shape() const;
  Dims<Int> values_shape(const Int& nse) const { return joined(Sizes(nse), entry_shape()); }
  BasicFormat with_coalesced(bool is_coalesced) const;
  // With one more dense dimension, at the end.
  BasicFormat with_dense_dim(const Int& size) const;
  BasicFormat with_shape(Sizes other) const;
  BasicFormat with_dense_shape(Sizes dense) const;

  // For compressed layouts.
  int64_t batch_dim() const { return sparse_dim() - 2; }
  Sizes batch_shape() const { return sizes().slice(0, batch_dim()); }
  Int matrices() const { return product(batch_shape()); }
  const Int& rows() const { return shape[sparse_dim() - 2]; }
  const Int& columns() const { return shape[sparse_dim() - 1]; }
  Int grid_rows() const { return block_rows == 1 ? rows() : rows() / block_rows; }
  Int grid_columns() const { return block_columns == 1 ? columns() : columns() / block_columns; }
  Int lines() const { return is_column_major() ? grid_columns() : grid_rows(); }
  Int width() const { return is_column_major() ? grid_rows() : grid_columns(); }
  Int offset_count() const;
  BasicFormat with_batch(Sizes batch) const;
  // The same indices with the matrix axes swapped: CSR becomes CSC.
  BasicFormat transposed() const;
  // The same arrays as an unblocked matrix whose dense part starts with the block.
  BasicFormat grid() const;
  // The same indices with no dense dimensions: blocks stay in the first, and go in the second.
  BasicFormat cells() const;
  BasicFormat entries() const { return grid().cells(); }
};

using Format = BasicFormat<int64_t>;
using SymFormat = BasicFormat<SymInt>;

}  // namespace sparse_ext
