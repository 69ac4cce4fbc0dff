#include "ops/addressing.h"

#include <algorithm>
#include <numeric>

namespace sparse_ext {

Axes::Axes(IntArrayRef sizes, IntArrayRef strides) {
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    add(sizes[dim], strides[dim]);
  }
}

Axes& Axes::add(int64_t size, int64_t stride) {
  int64_t extent = 0;
  if (size == 1) {
    return *this;
  }
  if (!axes_.empty() && !__builtin_mul_overflow(size, stride, &extent) &&
      axes_.back().second == extent) {
    axes_.back() = {axes_.back().first * size, stride};
  } else {
    axes_.emplace_back(size, stride);
  }
  return *this;
}

int64_t Axes::run() const {
  return !axes_.empty() && axes_.back().second == 1 ? axes_.back().first : 1;
}

Axes Axes::in_units(int64_t unit) const {
  if (unit <= 1) {
    return *this;
  }
  Axes result = *this;
  result.axes_.pop_back();
  return result.add(run() / unit, unit);
}

Axes Axes::in_memory_order() const {
  auto sorted = axes_;
  std::sort(sorted.begin(), sorted.end(), [](auto a, auto b) { return a.second > b.second; });
  Axes result;
  for (const auto& [size, stride] : sorted) {
    result.add(stride == 0 ? 1 : size, stride);
  }
  return result;
}

int64_t Axes::common_stride() const {
  int64_t common = 0;
  for (size_t axis = 0; axis + (run() != 1 ? 1 : 0) < axes_.size(); ++axis) {
    common = std::gcd(common, axes_[axis].second);
  }
  return common;
}

IndexMap Axes::map() const {
  SPARSE_CHECK(axes_.size() <= IndexMap::kMaxAxes, "expected at most ", IndexMap::kMaxAxes,
               " dimensions that cannot be merged with a neighbour, got ", axes_.size());
  IndexMap map;
  int axis = 0;
  for (auto it = axes_.rbegin(); it != axes_.rend(); ++it, ++axis) {
    map.outermost = axis;
    map.count *= it->first;
    map.size[axis] = Divisor(it->first);
    map.stride[axis] = it->second;
  }
  return map;
}

Addressing::Addressing(const Format& format, IntArrayRef strides, int64_t element_size) {
  // A dimension of size 1 may have any stride.
  const auto stride = [&](int64_t dim) {
    return format.shape[dim] > 1 ? strides[dim] * element_size : 0;
  };
  const int64_t sparse_dim = format.sparse_dim();
  for (int64_t dim = 0; dim < sparse_dim; ++dim) {
    if (format.is_coo()) {
      coo.push_back(stride(dim));
    } else if (dim < sparse_dim - 2) {
      batch.add(format.shape[dim], stride(dim));
    }
  }
  if (!format.is_coo()) {
    line_stride =
        format.rows() > format.block_rows ? stride(sparse_dim - 2) * format.block_rows : 0;
    plain_stride =
        format.columns() > format.block_columns ? stride(sparse_dim - 1) * format.block_columns : 0;
    if (format.is_column_major()) {
      std::swap(line_stride, plain_stride);
    }
    line = batch;
    line.add(format.lines(), line_stride);
    inner.add(format.block_rows, stride(sparse_dim - 2))
        .add(format.block_columns, stride(sparse_dim - 1));
  }
  for (int64_t dim = sparse_dim; dim < format.dim(); ++dim) {
    inner.add(format.shape[dim], stride(dim));
  }
  inner.add(element_size, 1);
}

int64_t Addressing::unit() const {
  int64_t unit = std::gcd(std::gcd(inner.run(), inner.common_stride()), plain_stride);
  unit = line.run() != 1 ? 1 : std::gcd(unit, line.common_stride());
  return std::accumulate(coo.begin(), coo.end(), unit,
                         [](int64_t a, int64_t b) { return std::gcd(a, b); });
}

KeyMap key_map(const Format& to, int64_t unit) {
  Axes storage;
  if (to.is_coo()) {
    storage.add(to.numel(), 1);
  } else {
    const int64_t entry = to.entry_size();
    const int64_t line = to.width() * entry;
    const int64_t block_row = to.block_columns * to.dense_size();
    storage.add(to.matrices(), to.lines() * line)
        .add(to.rows() / to.block_rows, to.is_column_major() ? entry : line)
        .add(to.block_rows, block_row)
        .add(to.columns() / to.block_columns, to.is_column_major() ? line : entry)
        .add(block_row, 1);
  }
  return {storage.map(), Divisor(unit)};
}

}  // namespace sparse_ext
