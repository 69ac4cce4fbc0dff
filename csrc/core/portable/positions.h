// Kernels in this folder are written once, over an executor with these static members:
//
//   kChunk                               keys that one call handles in sequence
//   kPieceBytes                          of a long row, what one call moves; 0 for a word
//   kLongestRun                          of the repeats that merge adds up; 0 for no limit
//   for_each(stream, n, f, weight)       f(i) for i in [0, n); weight is a call's relative cost
//   for_each_range(stream, n, f, weight) f(begin, end) over a partition of [0, n)
//   for_each_item(stream, pattern, items_per_entry, of_line, f)
//                                        f(of_line(line), entry, item within the entry)
//   for_each_and_entries(stream, n, f, weight, pattern, of_line, g)
//                                        for_each with f and, if there are plain indices,
//                                        for_each_item with g; on a GPU in one launch, unordered
//   zero(stream, data, bytes)
//   atomic_store(pointer, value), atomic_max(pointer, value)
#pragma once

#include "core/kernels.h"

namespace sparse_ext::portable {

SPARSE_HD int64_t checked_coordinate(const Coordinates& coo, int dim, int64_t entry) {
  const int64_t index = coo.index[dim][entry];
  SPARSE_REQUIRE(static_cast<uint64_t>(index) < static_cast<uint64_t>(coo.size[dim]),
                 "indices must be within the size", ", but index ", index,
                 " is out of bounds for dimension ", dim, " with size ", coo.size[dim]);
  return index;
}

// A fixed rank unrolls the loop, so that an entry's loads overlap.
template <class Exec, int kRank, class F>
void for_each_coo_entry(Stream stream, const Placement& at, F f) {
  Exec::for_each(
      stream, at.coo.nse, SPARSE_LAMBDA(int64_t entry) {
        int64_t position = 0;
        SPARSE_UNROLL
        for (int dim = 0; dim < kRank; ++dim) {
          position += checked_coordinate(at.coo, dim, entry) * at.coo_stride[dim];
        }
        f(entry, position);
      });
}

// Calls f(item, position) for every item. Indices are checked against their bounds on the way.
template <class Exec, class F>
void for_each_position(Stream stream, const Placement& at, F f) {
  const Divisor per_entry(at.inner.count);
  if (at.items() == 0) {
    return;
  }
  if (!at.is_coo) {
    const IndexMap line_map = at.line;
    const IndexMap inner = at.inner;
    const Compressed pattern = at.compressed;
    const int64_t plain_stride = at.plain_stride;
    Exec::for_each_item(
        stream, at.compressed, per_entry, SPARSE_LAMBDA(int64_t line) { return line_map(line); },
        SPARSE_LAMBDA(int64_t start, int64_t entry, int64_t item) {
          f(entry * inner.count + item,
            start + pattern.checked_plain(entry) * plain_stride + inner(item));
        });
  } else if (at.inner.count == 1 && at.coo.dims == 2) {
    for_each_coo_entry<Exec, 2>(stream, at, f);
  } else if (at.inner.count == 1 && at.coo.dims == 3) {
    for_each_coo_entry<Exec, 3>(stream, at, f);
  } else {
    Exec::for_each(
        stream, at.items(), SPARSE_LAMBDA(int64_t i) {
          const Division item = per_entry.split(i);
          int64_t position = at.inner(item.remainder);
          for (int dim = 0; dim < at.coo.dims; ++dim) {
            position += checked_coordinate(at.coo, dim, item.quotient) * at.coo_stride[dim];
          }
          f(i, position);
        });
  }
}

}  // namespace sparse_ext::portable
