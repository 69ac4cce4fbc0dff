// Pointer views of sparsity patterns.
//
// A "line" is a row of CSR, a column of CSC, or a row or column of blocks. A batch is stacked: its
// lines are numbered through all its matrices. An "entry" is a stored element or block.
#pragma once

#include "core/index_map.h"

namespace sparse_ext {

constexpr int kMaxCooDims = 32;  // Sparse ones. Keeps a kernel's arguments small.

// An int32 or int64 array. The width is a predictable branch, which halves the instantiations.
struct IndexArray {
  void* data = nullptr;
  bool wide = true;

  SPARSE_HD int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }

  SPARSE_HD void set(int64_t i, int64_t value) const {
    if (wide) {
      static_cast<int64_t*>(data)[i] = value;
    } else {
      static_cast<int32_t*>(data)[i] = static_cast<int32_t>(value);
    }
  }
};

// The first i in [begin, end) with array[i] >= bound, or end. The array is sorted there.
template <class Array>
SPARSE_HD int64_t first_at_least(const Array& array, int64_t begin, int64_t end, int64_t bound) {
  while (begin < end) {
    const int64_t middle = begin + (end - begin) / 2;
    if (array[middle] < bound) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

struct Range {
  int64_t begin;
  int64_t end;

  SPARSE_HD int64_t size() const { return end - begin; }
};

struct Compressed {
  IndexArray offsets;  // matrices * lines + 1
  IndexArray plain;    // nse
  int64_t matrices = 0;
  int64_t lines = 0;  // Per matrix.
  int64_t width = 0;  // The bound on plain indices.
  int64_t nse = 0;

  SPARSE_HD int64_t all_lines() const { return matrices * lines; }

  SPARSE_HD int64_t checked_plain(int64_t entry) const { return checked(plain[entry]); }

  SPARSE_HD int64_t checked(int64_t index) const {
    SPARSE_REQUIRE(static_cast<uint64_t>(index) < static_cast<uint64_t>(width),
                   "plain_indices must be within the size", ", but index ", index,
                   " is out of bounds for size ", width);
    return index;
  }

  // The entries of lines [begin, end).
  SPARSE_HD Range checked_entries(int64_t begin, int64_t end) const {
    const Range entries{offsets[begin], offsets[end]};
    SPARSE_REQUIRE(0 <= entries.begin && entries.begin <= entries.end && entries.end <= nse,
                   "compressed_indices must rise from 0 to the NSE", " (", nse, "), got ",
                   entries.begin, " then ", entries.end);
    return entries;
  }

  SPARSE_HD Range checked_line(int64_t line) const { return checked_entries(line, line + 1); }

  // The one of these entries that has this plain index, or -1.
  SPARSE_HD int64_t find(Range entries, int64_t index) const {
    const int64_t entry = first_at_least(plain, entries.begin, entries.end, index);
    return entry < entries.end && plain[entry] == index ? entry : -1;
  }

  // Always one of the lines, even where the offsets do not rise.
  SPARSE_HD int64_t line_of(int64_t entry) const {
    return first_at_least(offsets, 1, all_lines(), entry + 1) - 1;
  }

  // The same, in time logarithmic in the distance from a line that is not past the answer.
  SPARSE_HD int64_t line_of(int64_t entry, int64_t line) const {
    int64_t step = 1;
    while (line + step < all_lines() && offsets[line + step] <= entry) {
      line += step;
      step *= 2;
    }
    return first_at_least(offsets, line + 1, smaller(line + step, all_lines()), entry + 1) - 1;
  }
};

// A bitmap has a row of these for each line, with bit i % 64 of word i / 64 set for plain index i.
SPARSE_HD int64_t words_of_a_line(const Compressed& pattern) {
  return ceil_div(pattern.width, 64);
}

// `marked` bits were found in a line of `entries`, and `last` is the line's last word.
SPARSE_HD void check_marks(const Compressed& pattern, int64_t marked, int64_t entries,
                           uint64_t last) {
  SPARSE_REQUIRE(marked == entries, "a bitmap must have a bit for each entry of a line", ", got ",
                 marked, " bits for ", entries, " entries");
  SPARSE_REQUIRE(pattern.width % 64 == 0 || last >> pattern.width % 64 == 0,
                 "a bitmap must have no bit beyond the size", " (", pattern.width, ")");
}

struct Coordinates {
  int dims = 0;
  int64_t nse = 0;
  IndexArray index[kMaxCooDims];
  int64_t size[kMaxCooDims] = {};
};

// A pattern whose entries are cut into `inner.count` items each, and a position for every item:
// the entry's place by the strides here, plus inner(item within the entry).
struct Placement {
  bool is_coo = false;
  Compressed compressed;
  IndexMap line;
  int64_t plain_stride = 0;
  Coordinates coo;
  int64_t coo_stride[kMaxCooDims] = {};
  IndexMap inner;

  SPARSE_HD int64_t items() const { return (is_coo ? coo.nse : compressed.nse) * inner.count; }
};

// Padding fills a matrix's first free positions. Of `missing` fillers, this many come before a
// position that has `stored` entries before it.
SPARSE_HD int64_t fillers_before(int64_t position, int64_t stored, int64_t missing) {
  return smaller(missing, position - stored);
}

}  // namespace sparse_ext
