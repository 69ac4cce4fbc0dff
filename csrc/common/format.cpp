#include "common/format.h"

#include <algorithm>
#include <array>

#include "core/pattern.h"

namespace sparse_ext {
namespace {

constexpr std::array kLayouts{Layout::Sparse, Layout::SparseCsr, Layout::SparseCsc,
                              Layout::SparseBsr, Layout::SparseBsc};
constexpr size_t kHeader = 5;

// Limits that no real size comes near are checked when the graph runs, and need no guard.
int64_t unless_symbolic(const SymInt& size) {
  return size.maybe_as_int().value_or(1);
}

}  // namespace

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

template <class Int>
FormatCode BasicFormat<Int>::encode() const {
  FormatCode code{std::find(kLayouts.begin(), kLayouts.end(), layout) - kLayouts.begin(),
                  coalesced ? 1 : 0, block_rows, block_columns, dense_dim};
  code.append(shape.begin(), shape.end());
  return code;
}

template <class Int>
BasicFormat<Int> BasicFormat<Int>::decode(SymIntArrayRef code) {
  SPARSE_CHECK(code.size() >= kHeader && code[0] >= 0 && code[0] < std::ssize(kLayouts),
               "expected format to be [layout, coalesced, block rows, block columns, dense_dim, "
               "*shape], got ",
               code);
  BasicFormat format{kLayouts[concrete(code[0])], {},          concrete(code[4]), concrete(code[2]),
                     concrete(code[3]),           code[1] != 0};
  if constexpr (std::is_same_v<Int, SymInt>) {
    format.shape = SymDimVector(code.slice(kHeader));
  } else {
    format.shape = concrete(code.slice(kHeader));
  }
  format.check();
  return format;
}

template <class Int>
const BasicFormat<Int>& BasicFormat<Int>::check() const {
  SPARSE_CHECK(is_coo() || is_compressed(layout), "expected layout to be a sparse one, got ",
               layout);
  SPARSE_CHECK(is_coo() || dim() >= 2,
               "a compressed layout needs at least 2 dimensions, got shape ", sizes(),
               "; pass layout=torch.sparse_coo");
  const int64_t most_dense = is_coo() ? dim() : dim() - 2;
  SPARSE_CHECK(dense_dim >= 0 && dense_dim <= most_dense, "expected dense_dim from 0 to ",
               most_dense, " for shape ", sizes(), " and layout ", layout, ", got ", dense_dim);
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
    SPARSE_CHECK(shape[d] >= 0, "expected sizes that are not negative, got shape ", sizes());
    SPARSE_CHECK(block == 1 || shape[d] % block == 0,
                 "expected a blocksize that divides the matrix (", rows(), ", ", columns(),
                 "), got (", block_rows, ", ", block_columns, ")");
    SPARSE_CHECK(!__builtin_mul_overflow(cells, std::max(unless_symbolic(shape[d]), block), &cells),
                 "expected at most 2^63 - 1 cells, got shape ", sizes());
  }
  return *this;
}

template <class Int>
Dims<Int> BasicFormat<Int>::entry_shape() const {
  return is_blocked() ? joined(Dims<Int>{block_rows, block_columns}, dense_shape())
                      : Dims<Int>(dense_shape());
}

template <class Int>
BasicFormat<Int> BasicFormat<Int>::with_coalesced(bool is_coalesced) const {
  BasicFormat result = *this;
  result.coalesced = is_coalesced;
  return result;
}

template <class Int>
BasicFormat<Int> BasicFormat<Int>::with_dense_dim(const Int& size) const {
  BasicFormat result = *this;
  result.shape.push_back(size);
  ++result.dense_dim;
  return result;
}

template <class Int>
BasicFormat<Int> BasicFormat<Int>::with_shape(Sizes other) const {
  return {layout, Dims<Int>(other), dense_dim, block_rows, block_columns, coalesced};
}

template <class Int>
BasicFormat<Int> BasicFormat<Int>::with_dense_shape(Sizes dense) const {
  return {layout,   joined(sparse_shape(), dense), std::ssize(dense), block_rows, block_columns,
          coalesced};
}

template <class Int>
BasicFormat<Int> BasicFormat<Int>::cells() const {
  return with_dense_shape({});
}

template <class Int>
Int BasicFormat<Int>::offset_count() const {
  const Int all_lines = matrices() * lines();
  SPARSE_CHECK(unless_symbolic(all_lines) < int64_t{1} << 59, "the compressed_indices of shape ",
               sizes(), " are too large to allocate");
  return all_lines + 1;
}

template <class Int>
BasicFormat<Int> BasicFormat<Int>::with_batch(Sizes batch) const {
  BasicFormat result = *this;
  result.shape = joined(batch, sizes().slice(batch_dim()));
  return result;
}

template <class Int>
BasicFormat<Int> BasicFormat<Int>::transposed() const {
  BasicFormat result = *this;
  result.layout = compressed_layout(is_blocked(), !is_column_major());
  std::swap(result.shape[sparse_dim() - 2], result.shape[sparse_dim() - 1]);
  std::swap(result.block_rows, result.block_columns);
  return result;
}

template <class Int>
BasicFormat<Int> BasicFormat<Int>::grid() const {
  if (!is_blocked()) {
    return *this;
  }
  const Dims<Int> blocks = joined(batch_shape(), Dims<Int>{grid_rows(), grid_columns()});
  return {compressed_layout(false, is_column_major()),
          joined(blocks, entry_shape()),
          dense_dim + 2,
          1,
          1,
          coalesced};
}

template struct BasicFormat<int64_t>;
template struct BasicFormat<SymInt>;

}  // namespace sparse_ext
