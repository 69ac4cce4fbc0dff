// How the kernels of sparse @ dense cut it into items: parts of the rows that one line gives.
#pragma once

#include "cuda/launch.cuh"

namespace sparse_ext::cuda {

// A line, or a piece of one, for one item of the batch.
struct Line {
  int64_t batch;
  int64_t number;  // Within its matrix.
  Range entries;
  int64_t expert = 0;  // If there are experts,
  int64_t window = 0;  // and which `item_columns` of the columns this is for.
};

// The task with its divisors.
//
// With experts, the batch runs through slots in place of matrices. A slot is one expert's share of
// an aligned window of columns, so loads are as they are without experts, and only stores are
// masked. Expert g's last slot is g plus the window of its end, which needs no table and no wait.
template <class T>
struct Product : SpmmTask {
  Scale<Accumulator<T>> scaled;
  int item_rows;
  int item_columns;
  Divisor lines;
  Divisor per_term;
  Divisor across;
  Divisor parts;  // Of a line.
  Divisor window;
  Divisor slots;
  int64_t items;

  Product(const SpmmTask& task, int rows, int width)
      : SpmmTask(task),
        scaled(scale),
        item_rows(rows),
        item_columns(width),
        lines(pattern.lines),
        per_term(block_columns),
        across(experts ? 1 : ceil_div(columns, width)),
        parts(ceil_div(block_rows, rows) * across.value()),
        window(width),
        slots(columns / width + pattern.matrices + 1),
        items((experts ? matrix.count / pattern.matrices * slots.value() : matrix.count) *
              pattern.lines * parts.value()) {}

  // `index` counts through the whole batch. The result has no entries yet.
  __device__ Line place_at(int64_t index) const {
    const Division place = lines.split(index);
    if (!experts) {
      return {place.quotient, place.remainder, {0, 0}};
    }
    const Division slot = slots.split(place.quotient);
    const int64_t expert = first_at_least(LastSlots{*this}, 0, pattern.matrices, slot.remainder);
    return {slot.quotient * pattern.matrices + smaller(expert, pattern.matrices - 1),
            place.remainder,
            {0, 0},
            expert,
            slot.remainder - expert};
  }

  __device__ Line line_at(int64_t index) const {
    Line line = place_at(index);
    if (has_matrix(line)) {
      line.entries = pattern.checked_line(stacked_line(line));
    }
    return line;
  }

  // The columns after the last expert have none.
  __device__ bool has_matrix(const Line& line) const { return line.expert < pattern.matrices; }

  __device__ int64_t stacked_line(const Line& line) const {
    return matrix(line.batch) * pattern.lines + line.number;
  }

 private:
  struct LastSlots {
    const Product& p;
    SPARSE_HD int64_t operator[](int64_t expert) const {
      return p.window.divide(p.experts[expert].end) + expert;
    }
  };
};

// Of one matrix, on average.
inline int64_t columns_each(const SpmmTask& task) {
  return task.experts ? ceil_div(task.columns, task.pattern.matrices) : task.columns;
}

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
    const int64_t column = (place.remainder + line.window) * p.item_columns;
    terms = line.entries.size() * p.block_columns;
    rows = static_cast<int>(smaller<int64_t>(p.item_rows, p.block_rows - row));
    columns = static_cast<int>(smaller<int64_t>(p.item_columns, p.columns - column));
    if (p.experts) {
      const Range own = p.experts[line.expert];
      first_column = static_cast<int>(larger<int64_t>(own.begin - column, 0));
      columns = static_cast<int>(smaller<int64_t>(columns, own.end - column));
      if (columns <= first_column) {
        terms = columns = 0;
      }
    }
    values = static_cast<const T*>(p.values.data) + p.values.start(line.batch) +
             row * p.values.row_stride;
    dense = static_cast<const T*>(p.dense.data) + p.dense.start(line.batch) +
            column * p.dense.column_stride;
    out = static_cast<T*>(p.out.data) + p.out.start(line.batch) +
          (line.number * p.block_rows + row) * p.out.row_stride + column * p.out.column_stride;
    if (p.bias != nullptr && p.has_matrix(line)) {
      bias_ = static_cast<const T*>(p.bias) + p.stacked_line(line) * p.block_rows + row;
    }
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

  // Whether it has to store all of these columns.
  __device__ bool owns(int column, int count = 1) const {
    return column >= first_column && column + count <= columns;
  }

  // Those that it owns of a bundle along a row.
  template <int kCount>
  __device__ void store(T* first, int column, const Bundle<T, kCount>& bundle,
                        bool is_aligned = true) const {
    if (is_aligned && owns(column, kCount)) {
      return store_bundle(first, bundle);
    }
    SPARSE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (owns(column + i)) {
        first[i * p_.out.column_stride] = bundle.at[i];
      }
    }
  }

  // For a half type. Without one it is -0, which changes no sum.
  __device__ float bias(int row) const {
    return bias_ != nullptr ? static_cast<float>(bias_[row]) : -0.0F;
  }

  // The result's element for a sum in one of these rows.
  __device__ T finished(Accumulator<T> sum, int row = 0) const {
    sum = p_.scaled(sum);
    return static_cast<T>(bias_ != nullptr ? sum + static_cast<Accumulator<T>>(bias_[row]) : sum);
  }

  int64_t first_entry;
  int64_t terms;
  int rows;
  int first_column = 0;
  int columns;
  const T* values;
  const T* dense;
  T* out;

 private:
  const Product<T>& p_;
  const T* bias_ = nullptr;
};

// For kernels whose tiles have several lines. Tiles of the same lines are neighbours, so that they
// find the values in the L2 cache.
struct LineTiles {
  // Deals each matrix's lines evenly among so many tiles, in runs of `run_lines`.
  template <class T>
  LineTiles(const Product<T>& p, int64_t run_lines, int64_t tiles_down)
      : run(run_lines),
        down(tiles_down),
        runs(down.split(ceil_div(p.pattern.lines, run))),
        count(p.items / p.pattern.lines * tiles_down) {}

  template <class T>
  LineTiles(const Product<T>& p, int64_t lines_each)
      : LineTiles(p, lines_each, ceil_div(p.pattern.lines, lines_each)) {}

  __device__ int64_t first_line(int64_t tile) const {
    return (tile * runs.quotient + smaller(tile, runs.remainder)) * run;
  }

  int64_t run;
  Divisor down;
  Division runs;  // Of each tile, and how many tiles have one more.
  int64_t count;
};

// The line and the item are those of its first line. An item has all rows of a block.
template <class T>
struct LineTile {
  __device__ LineTile(const Product<T>& p, const LineTiles& tiles, int64_t index)
      : LineTile(p, tiles, tiles.down.split(p.parts.divide(index)),
                 p.parts.split(index).remainder) {}

  Line line;
  Item<T> item;
  int rows;

 private:
  __device__ LineTile(const Product<T>& p, const LineTiles& tiles, Division place, int64_t part)
      : line(p.place_at(place.quotient * p.pattern.lines + tiles.first_line(place.remainder))),
        item(p, line, part),
        rows(static_cast<int>(
            (smaller(tiles.first_line(place.remainder + 1), p.pattern.lines) - line.number) *
            p.block_rows)) {}
};

}  // namespace sparse_ext::cuda
