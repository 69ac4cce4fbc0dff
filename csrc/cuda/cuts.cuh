// Cuts the long lines of a pattern into pieces, so that no thread block gets much of the work.
//
// Pieces count from the start of their line, so a line's bits do not depend on where it stands. To
// hand them out with no table, all entries are cut into windows of a piece's length. At most two
// pieces start in a window: one of the line at its first entry, and one of that at its last. So
// each window has two slots, and a kernel keeps a partial result for each slot.
#pragma once

#include <algorithm>

#include "cuda/launch.cuh"

namespace sparse_ext::cuda {

// Twice the processors of an H100. It is fixed, since it shows in the bits of a sum that is cut.
constexpr int kBusyBlocks = 264;

struct Piece {
  int64_t batch;  // Its item,
  int64_t line;   // and its line among all the pattern's.
  Range entries;  // Empty if the slot has no piece.
  int64_t number;
  int64_t count;  // Of the line's pieces.
  int64_t first_slot;

  __device__ bool exists() const { return entries.size() > 0; }
  __device__ bool is_first() const { return exists() && number == 0; }
  // Of the line's nth piece.
  __device__ int64_t slot(int64_t n) const {
    return n == 0 ? first_slot : first_slot / 2 * 2 + 2 * n;
  }
};

class Cuts {
 public:
  Cuts() = default;

  // A piece has the power of two from `entries` on. `longest` is a bound on a line's entries.
  Cuts(int64_t nse, int64_t longest, double entries) {
    int bits = 0;
    while (bits < shift_ && static_cast<double>(int64_t{1} << bits) < entries) {
      ++bits;
    }
    if (smaller(longest, nse) > int64_t{1} << bits) {
      shift_ = bits;
      slots_ = 2 * ceil_div(nse, length());
    }
  }

  SPARSE_HD int64_t length() const { return int64_t{1} << shift_; }
  SPARSE_HD int64_t slots() const { return slots_; }  // None if no line can be too long.
  __device__ bool is_cut(Range entries) const { return entries.size() > length(); }

  __device__ Piece piece(const Compressed& pattern, int64_t slot) const {
    const bool is_second = slot % 2 != 0;
    const int64_t window = slot / 2 << shift_;
    const int64_t line =
        pattern.line_of(is_second ? smaller(window + length(), pattern.nse) - 1 : window);
    const Range all = pattern.checked_line(line);
    const int64_t first = window + ((all.begin - window) & (length() - 1));
    const bool exists =
        is_cut(all) && is_second == (all.begin > window) && all.begin <= first && first < all.end;
    return {0,
            line,
            {first, exists ? smaller(first + length(), all.end) : first},
            (first - all.begin) >> shift_,
            ((all.size() - 1) >> shift_) + 1,
            (all.begin >> shift_) * 2 + ((all.begin & (length() - 1)) != 0 ? 1 : 0)};
  }

 private:
  int shift_ = 62;
  int64_t slots_ = 0;
};

// The same for a batch whose items may share a matrix. The slots repeat for each copy of the
// pattern.
class BatchCuts : public Cuts {
 public:
  BatchCuts() = default;

  // `matrix` gives each item's. Runs of `together` items that share one count as their first.
  BatchCuts(const Cuts& cuts, const Compressed& pattern, const IndexMap& matrix,
            int64_t together = 1)
      : Cuts(cuts), together_(together) {
    if (cuts.slots() > 0) {
      per_copy_ = Divisor(cuts.slots());
      lines_ = Divisor(pattern.lines);
      slots_ = matrix.count / pattern.matrices / together * cuts.slots();
      item_of_ = inverse(matrix);
    }
  }

  SPARSE_HD int64_t slots() const { return slots_; }

  __device__ Piece piece(const Compressed& pattern, int64_t slot) const {
    const Division at = per_copy_.split(slot);
    Piece piece = Cuts::piece(pattern, at.remainder);
    piece.batch = item_of_(at.quotient * together_ * pattern.matrices + lines_.divide(piece.line));
    piece.first_slot += slot - at.remainder;
    return piece;
  }

  __device__ int64_t within_matrix(const Piece& piece) const {
    return lines_.split(piece.line).remainder;
  }

 private:
  // The batch's axes again: first those of the matrices, in the pattern's order, which may differ
  // from the batch's, and outermost those that only repeat the pattern.
  static IndexMap inverse(const IndexMap& matrix) {
    struct Axis {
      int64_t size;
      int64_t item_stride;
      int64_t rank;
    };
    Axis axes[IndexMap::kMaxAxes];
    int64_t inner = 1;
    for (int axis = 0; axis <= matrix.outermost; ++axis) {
      const int64_t size =
          axis == matrix.outermost ? matrix.count / inner : matrix.size[axis].value();
      axes[axis] = {size, inner, matrix.stride[axis] == 0 ? INT64_MAX : matrix.stride[axis]};
      inner *= size;
    }
    std::stable_sort(axes, axes + matrix.outermost + 1,
                     [](const Axis& a, const Axis& b) { return a.rank < b.rank; });
    IndexMap result{.outermost = matrix.outermost, .count = matrix.count};
    for (int axis = 0; axis <= matrix.outermost; ++axis) {
      result.size[axis] = Divisor(axes[axis].size);
      result.stride[axis] = axes[axis].item_stride;
    }
    return result;
  }

  int64_t together_ = 1;
  int64_t slots_ = 0;
  Divisor per_copy_;
  Divisor lines_;
  IndexMap item_of_;  // From a copy and a matrix.
};

}  // namespace sparse_ext::cuda
