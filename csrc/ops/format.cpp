#include "ops/format.h"

#include <algorithm>
#include <array>

#include "core/pattern.h"

namespace sparse_ext {
namespace {

constexpr std::array kLayouts{Layout::Sparse, Layout::SparseCsr, Layout::SparseCsc,
                              Layout::SparseBsr, Layout::SparseBsc};
constexpr size_t kHeader = 5;

}  // namespace

int64_t product(IntArrayRef sizes) {
  int64_t result = 1;
  for (const int64_t size : sizes) {
    result *= size;
  }
  return result;
}

DimVector contiguous_strides(IntArrayRef sizes) {
  DimVector strides(sizes.size(), 1);
  for (size_t dim = sizes.size(); dim > 1; --dim) {
    strides[dim - 2] = strides[dim - 1] * sizes[dim - 1];
  }
  return strides;
}

DimVector joined(IntArrayRef first, IntArrayRef second) {
  DimVector both(first.begin(), first.end());
  both.append(second.begin(), second.end());
  return both;
}

bool is_compressed(Layout layout) {
  return std::find(kLayouts.begin() + 1, kLayouts.end(), layout) != kLayouts.end();
}

bool is_blocked(Layout layout) {
  return layout == Layout::SparseBsr || layout == Layout::SparseBsc;
}

bool is_column_major(Layout layout) {
  return layout == Layout::SparseCsc || layout == Layout::SparseBsc;
}

Layout compressed_layout(bool blocked, bool column_major) {
  return kLayouts[1 + (blocked ? 2 : 0) + (column_major ? 1 : 0)];
}

Format::Code Format::encode() const {
  Code code{std::find(kLayouts.begin(), kLayouts.end(), layout) - kLayouts.begin(),
            coalesced ? 1 : 0, block_rows, block_columns, dense_dim};
  code.append(shape.begin(), shape.end());
  return code;
}

Format Format::decode(IntArrayRef code) {
  SPARSE_CHECK(code.size() >= kHeader && code[0] >= 0 && code[0] < std::ssize(kLayouts),
               "expected format to be [layout, coalesced, block rows, block columns, dense_dim, "
               "*shape], got ",
               code);
  Format format{kLayouts[code[0]], DimVector(code.slice(kHeader)), code[4], code[2],
                code[3],           code[0] != 0 || code[1] != 0};
  format.check();
  return format;
}

const Format& Format::check() const {
  const IntArrayRef sizes = shape;
  SPARSE_CHECK(is_coo() || is_compressed(layout), "expected layout to be a sparse one, got ",
               layout);
  SPARSE_CHECK(is_coo() || dim() >= 2,
               "a compressed layout needs at least 2 dimensions, got shape ", sizes,
               "; pass layout=torch.sparse_coo");
  const int64_t most_dense = is_coo() ? dim() : dim() - 2;
  SPARSE_CHECK(dense_dim >= 0 && dense_dim <= most_dense, "expected dense_dim from 0 to ",
               most_dense, " for shape ", sizes, " and layout ", layout, ", got ", dense_dim);
  SPARSE_CHECK(!is_coo() || sparse_dim() <= kMaxCooDims, "expected at most ", kMaxCooDims,
               " sparse dimensions for COO, got ", sparse_dim());
  SPARSE_CHECK(block_rows > 0 && block_columns > 0, "expected a positive blocksize, got (",
               block_rows, ", ", block_columns, ")");
  SPARSE_CHECK(is_blocked() || (block_rows == 1 && block_columns == 1), "layout ", layout,
               " takes no blocksize, got (", block_rows, ", ", block_columns, ")");
  int64_t cells = 1;
  for (int64_t d = 0; d < dim(); ++d) {
    const int64_t block = d == sparse_dim() - 2   ? block_rows
                          : d == sparse_dim() - 1 ? block_columns
                                                  : 1;
    SPARSE_CHECK(shape[d] >= 0, "expected sizes that are not negative, got shape ", sizes);
    SPARSE_CHECK(shape[d] % block == 0, "expected a blocksize that divides the matrix (", rows(),
                 ", ", columns(), "), got (", block_rows, ", ", block_columns, ")");
    SPARSE_CHECK(!__builtin_mul_overflow(cells, std::max(shape[d], block), &cells),
                 "expected at most 2^63 - 1 cells, got shape ", sizes);
  }
  return *this;
}

DimVector Format::entry_shape() const {
  return is_blocked() ? joined({block_rows, block_columns}, dense_shape())
                      : DimVector(dense_shape());
}

int64_t Format::offset_count() const {
  SPARSE_CHECK(matrices() * lines() < int64_t{1} << 59, "the compressed_indices of shape ",
               IntArrayRef(shape), " are too large to allocate");
  return matrices() * lines() + 1;
}

Format Format::transposed() const {
  Format result = *this;
  result.layout = compressed_layout(is_blocked(), !is_column_major());
  std::swap(result.shape[sparse_dim() - 2], result.shape[sparse_dim() - 1]);
  std::swap(result.block_rows, result.block_columns);
  return result;
}

Format Format::grid() const {
  if (!is_blocked()) {
    return *this;
  }
  const DimVector blocks = joined(batch_shape(), {rows() / block_rows, columns() / block_columns});
  return {compressed_layout(false, is_column_major()), joined(blocks, entry_shape()),
          dense_dim + 2};
}

}  // namespace sparse_ext
