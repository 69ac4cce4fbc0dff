// All that is known of a sparse tensor without its arrays.
#pragma once

#include <c10/core/Layout.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/DimVector.h>

#include "ops/errors.h"

namespace sparse_ext {

using c10::DimVector;
using c10::IntArrayRef;
using c10::Layout;

// Cannot overflow for any part of a checked Format's shape.
int64_t product(IntArrayRef sizes);
DimVector contiguous_strides(IntArrayRef sizes);
DimVector joined(IntArrayRef first, IntArrayRef second);

bool is_compressed(Layout layout);
bool is_blocked(Layout layout);
bool is_column_major(Layout layout);
Layout compressed_layout(bool blocked, bool column_major);

struct Format {
  Layout layout = Layout::SparseCsr;
  DimVector shape;
  int64_t dense_dim = 0;
  int64_t block_rows = 1;
  int64_t block_columns = 1;
  bool coalesced = true;  // Only COO may be otherwise.

  // In schemas a format is one list: layout (0 to 4 for COO, CSR, CSC, BSR, BSC), coalesced, block
  // rows, block columns, dense_dim, then the shape. Decoding checks it.
  using Code = c10::SmallVector<int64_t, 12>;
  Code encode() const;
  static Format decode(IntArrayRef code);
  const Format& check() const;

  bool operator==(const Format&) const = default;

  bool is_coo() const { return layout == Layout::Sparse; }
  bool is_blocked() const { return sparse_ext::is_blocked(layout); }
  bool is_column_major() const { return sparse_ext::is_column_major(layout); }
  // Whether the values lie in the order of the strided tensor's elements.
  bool is_in_row_major_order() const { return coalesced && !is_column_major() && block_rows == 1; }

  int64_t dim() const { return static_cast<int64_t>(shape.size()); }
  int64_t sparse_dim() const { return dim() - dense_dim; }  // With the batch's dimensions.
  IntArrayRef sparse_shape() const { return IntArrayRef(shape).slice(0, sparse_dim()); }
  IntArrayRef dense_shape() const { return IntArrayRef(shape).slice(sparse_dim()); }
  int64_t numel() const { return product(shape); }
  int64_t dense_size() const { return product(dense_shape()); }
  int64_t entry_size() const { return block_rows * block_columns * dense_size(); }
  DimVector entry_shape() const;
  DimVector values_shape(int64_t nse) const { return joined({nse}, entry_shape()); }

  // For compressed layouts.
  IntArrayRef batch_shape() const { return IntArrayRef(shape).slice(0, sparse_dim() - 2); }
  int64_t matrices() const { return product(batch_shape()); }
  int64_t rows() const { return shape[sparse_dim() - 2]; }
  int64_t columns() const { return shape[sparse_dim() - 1]; }
  int64_t lines() const {
    return is_column_major() ? columns() / block_columns : rows() / block_rows;
  }
  int64_t width() const {
    return is_column_major() ? rows() / block_rows : columns() / block_columns;
  }
  int64_t offset_count() const;
  // The same indices with the matrix axes swapped: CSR becomes CSC.
  Format transposed() const;
  // The same arrays as an unblocked matrix whose dense part starts with the block.
  Format grid() const;
};

}  // namespace sparse_ext
