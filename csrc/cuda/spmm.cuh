// How the kernels of sparse @ dense cut it into items: parts of the rows that one line gives.
#pragma once

#include "cuda/launch.cuh"

namespace sparse_ext::cuda {

// A line, or a piece of one, for one item of the batch.
struct Line {
  int64_t batch;
  int64_t number;  // Within its matrix.
  Range entries;
};

// The task with its divisors.
template <class T>
struct Product : SpmmTask {
  Scale<Accumulator<T>> scaled;
  int item_rows;
  int item_columns;
  Divisor lines;
  Divisor per_term;
  Divisor across;
  Divisor parts;  // Of a line.
  int64_t items;

  Product(const SpmmTask& task, int rows, int width)
      : SpmmTask(task),
        scaled(scale),
        item_rows(rows),
        item_columns(width),
        lines(pattern.lines),
        per_term(block_columns),
        across(ceil_div(columns, width)),
        parts(ceil_div(block_rows, rows) * across.value()),
        items(matrix.count * pattern.lines * parts.value()) {}

  // `index` counts through the whole batch.
  __device__ Line line_at(int64_t index) const {
    const Division place = lines.split(index);
    const int64_t line = matrix(place.quotient) * pattern.lines + place.remainder;
    return {place.quotient, place.remainder, pattern.checked_entries(line, line + 1)};
  }
};

// One stored element of a row.
struct Term {
  int64_t value;  // Its offset in the values.
  int64_t index;  // Its entry's plain index, not yet checked.
  int64_t within;
};

template <class T>
class Item {
 public:
  __device__ Item(const Product<T>& p, const Line& line, int64_t part)
      : first_entry(line.entries.begin), p_(p) {
    const Division place = p.across.split(part);
    const int64_t row = place.quotient * p.item_rows;
    const int64_t column = place.remainder * p.item_columns;
    terms = line.entries.size() * p.block_columns;
    rows = static_cast<int>(smaller<int64_t>(p.item_rows, p.block_rows - row));
    columns = static_cast<int>(smaller<int64_t>(p.item_columns, p.columns - column));
    values = static_cast<const T*>(p.values.data) + p.values.start(line.batch) +
             row * p.values.row_stride;
    dense = static_cast<const T*>(p.dense.data) + p.dense.start(line.batch) +
            column * p.dense.column_stride;
    out = static_cast<T*>(p.out.data) + p.out.start(line.batch) +
          (line.number * p.block_rows + row) * p.out.row_stride + column * p.out.column_stride;
    if (p.bias != nullptr) {
      bias_ = static_cast<const T*>(p.bias) +
              (p.matrix(line.batch) * p.pattern.lines + line.number) * p.block_rows + row;
    }
  }

  static __device__ Item whole(const Product<T>& p, int64_t item) {
    const Division at = p.parts.split(item);
    return {p, p.line_at(at.quotient), at.remainder};
  }

  // These two are apart so that other work can go on before the check waits for the index.
  __device__ Term term(int64_t number) const {
    const Division at = p_.per_term.split(number);
    const int64_t entry = first_entry + at.quotient;
    const int64_t index =
        p_.short_plain != nullptr ? p_.short_plain[entry] : p_.pattern.plain[entry];
    const int64_t source = p_.order.data != nullptr ? p_.order[entry] : entry;
    return {source * p_.block_rows * p_.block_columns + at.remainder * p_.values.column_stride,
            index, at.remainder};
  }

  __device__ int64_t dense_offset(const Term& term) const {
    return (p_.pattern.checked(term.index) * p_.block_columns + term.within) * p_.dense.row_stride;
  }

  __device__ DepthOffsets operator()(int64_t number) const {
    const Term at = term(number);
    return {at.value, dense_offset(at)};
  }

  // The result's element for a sum in one of these rows.
  __device__ T finished(Accumulator<T> sum, int row = 0) const {
    sum = p_.scaled(sum);
    return static_cast<T>(bias_ != nullptr ? sum + static_cast<Accumulator<T>>(bias_[row]) : sum);
  }

  int64_t first_entry;
  int64_t terms;
  int rows;
  int columns;
  const T* values;
  const T* dense;
  T* out;

 private:
  const Product<T>& p_;
  const T* bias_ = nullptr;
};

}  // namespace sparse_ext::cuda
