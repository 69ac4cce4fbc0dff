// Cuts the long lines of a product into pieces, which groups add up apart.
//
// Pieces count from the start of their line, so a line's bits do not depend on where it stands. To
// hand them out with no table, all entries are cut into windows of a piece's length. At most two
// pieces start in a window: one of the line at its first entry, and one of that at its last.
#pragma once

#include "cuda/group.cuh"
#include "cuda/spmm.cuh"

namespace sparse_ext::cuda {

template <class T>
struct Pieces {
  using Sum = Accumulator<T>;

  int shift = 62;     // A piece has 1 << shift entries.
  int64_t slots = 0;  // Two for each window, and all again wherever the batch repeats the pattern.
  Divisor per_copy;
  IndexMap batch_of;  // From a copy and a matrix.
  // In the scratch: each slot's line in the whole batch if it has a first piece, or else -1;
  int64_t* heads = nullptr;
  Sum* sums = nullptr;  // and its sums, by part and column.
  int64_t scratch_bytes = 0;

  Pieces(const Product<T>& p, int group_size) {
    // A piece is what a group would get if this many threads shared the work evenly. Both figures
    // are fixed, since they show in the bits.
    constexpr double kBusyThreads = 1 << 18;
    constexpr int64_t kFewestTerms = 256;
    const int64_t copies = p.matrix.count / p.pattern.matrices;
    const double share = static_cast<double>(p.pattern.nse) * static_cast<double>(copies) *
                         static_cast<double>(p.parts.value()) * group_size / kBusyThreads;
    int bits = 0;
    while (bits < shift && (static_cast<double>(int64_t{1} << bits) < share ||
                            p.block_columns << bits < kFewestTerms)) {
      ++bits;
    }
    if (p.groups || smaller(p.longest_line, p.pattern.nse) <= int64_t{1} << bits) {
      return;
    }
    shift = bits;
    per_copy = Divisor(2 * ceil_div(p.pattern.nse, length()));
    slots = copies * per_copy.value();
    batch_of = inverse(p.matrix);
    scratch_bytes =
        slots * (8 + p.parts.value() * p.item_columns * static_cast<int64_t>(sizeof(Sum)));
    heads = static_cast<int64_t*>(p.scratch);
    sums = heads == nullptr ? nullptr : reinterpret_cast<Sum*>(heads + slots);
  }

  SPARSE_HD int64_t length() const { return int64_t{1} << shift; }

  __device__ Sum* sums_of(const Product<T>& p, int64_t slot, int64_t part) const {
    return sums + (slot * p.parts.value() + part) * p.item_columns;
  }

  // A slot's piece, which may be empty. One caller `notes` its head.
  __device__ Line piece(const Product<T>& p, int64_t slot, bool notes) const {
    const Division at = per_copy.split(slot);
    const bool is_second = at.remainder % 2 != 0;
    const int64_t window = at.remainder / 2 << shift;
    const int64_t entry = is_second ? smaller(window + length(), p.pattern.nse) - 1 : window;
    const int64_t line = p.pattern.line_of(entry);
    const Range entries = p.pattern.checked_entries(line, line + 1);
    const Division place = p.lines.split(line);
    const int64_t batch = batch_of(at.quotient * p.pattern.matrices + place.quotient);
    const int64_t first = window + ((entries.begin - window) & (length() - 1));
    const bool exists = entries.size() > length() && is_second == (entries.begin > window) &&
                        entries.begin <= first && first < entries.end;
    if (notes) {
      heads[slot] =
          exists && first == entries.begin ? batch * p.pattern.lines + place.remainder : -1;
    }
    return {
        batch, place.remainder, {first, exists ? smaller(first + length(), entries.end) : first}};
  }

 private:
  // The batch's axes again, with those that only repeat the pattern outermost.
  static IndexMap inverse(const IndexMap& matrix) {
    IndexMap result{.outermost = -1, .count = matrix.count};
    for (const bool repeats : {false, true}) {
      int64_t inner = 1;
      for (int axis = 0; axis <= matrix.outermost; ++axis) {
        const int64_t size =
            axis == matrix.outermost ? matrix.count / inner : matrix.size[axis].value();
        if ((matrix.stride[axis] == 0) == repeats) {
          result.size[++result.outermost] = Divisor(size);
          result.stride[result.outermost] = inner;
        }
        inner *= size;
      }
    }
    return result;
  }
};

// A group's item: a piece, whose sums go to the scratch, or a line that is not cut.
template <class T>
struct Share {
  __device__ Share(const Product<T>& p, const Pieces<T>& pieces, int64_t index,
                   const Group& group) {
    const Division at = p.parts.split(index);
    part = at.remainder;
    if (at.quotient < pieces.slots) {
      line = pieces.piece(p, at.quotient, part == 0 && group.lane() == 0);
      partial = pieces.sums_of(p, at.quotient, part);
      exists = line.entries.size() > 0;
    } else {
      line = p.line_at(at.quotient - pieces.slots);
      exists = line.entries.size() <= pieces.length();
    }
  }

  static SPARSE_HD int64_t count(const Product<T>& p, const Pieces<T>& pieces) {
    return pieces.slots * p.parts.value() + p.items;
  }

  Line line;
  int64_t part;
  Accumulator<T>* partial = nullptr;
  bool exists;
};

// A warp takes a part of a line. Its lanes share the columns and, if those are few, the pieces.
template <class T>
__global__ void join_pieces(const __grid_constant__ Product<T> p,
                            const __grid_constant__ Pieces<T> pieces) {
  const Group warp(kWarp);
  const int width = smaller(p.item_columns, kWarp);
  for (int64_t i = warp.index(); i < pieces.slots * p.parts.value(); i += warp.count()) {
    const auto [slot, part] = p.parts.split(i);
    if (pieces.heads[slot] < 0) {
      continue;
    }
    const Line line = p.line_at(pieces.heads[slot]);
    const Item<T> item(p, line, part);
    const int64_t count = ((line.entries.size() - 1) >> pieces.shift) + 1;
    for (int first = 0; first < item.columns; first += width) {
      const int column = first + (warp.lane() & (width - 1));
      Accumulator<T> sum{};
#pragma unroll 4
      for (int64_t n = warp.lane() / width; column < item.columns && n < count;
           n += kWarp / width) {
        sum += pieces.sums_of(p, n == 0 ? slot : slot / 2 * 2 + 2 * n, part)[column];
      }
      sum = warp.sum(sum, /*apart=*/width);
      if (warp.lane() < width && column < item.columns) {
        item.out[column * p.out.column_stride] = item.finished(sum);
      }
    }
  }
}

}  // namespace sparse_ext::cuda
