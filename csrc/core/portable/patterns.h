// PatternKernels for any executor. The contracts are in core/kernels.h.
#pragma once

#include "core/portable/checksums.h"
#include "core/portable/positions.h"

namespace sparse_ext::portable {

template <class Exec>
void check_compressed(Stream stream, const Compressed& pattern, bool sorted) {
  const int64_t last = pattern.all_lines();
  Exec::for_each_and_entries(
      stream, last + 1,
      SPARSE_LAMBDA(int64_t line) {
        const int64_t offset = pattern.offsets[line];
        SPARSE_REQUIRE(line > 0 || offset == 0, "compressed_indices must start at 0", ", got ",
                       offset);
        SPARSE_REQUIRE(line < last || offset == pattern.nse,
                       "compressed_indices must end at the NSE", " (", pattern.nse, "), got ",
                       offset);
        SPARSE_REQUIRE(line == last || offset <= pattern.offsets[line + 1],
                       "compressed_indices must not decrease", ", got ", offset, " then ",
                       pattern.offsets[line + 1], " at position ", line);
      },
      /*weight=*/1, pattern, SPARSE_LAMBDA(int64_t line) { return pattern.offsets[line]; },
      SPARSE_LAMBDA(int64_t first, int64_t entry, int64_t) {
        const int64_t index = pattern.checked_plain(entry);
        // On a GPU, `first` may not have been checked yet.
        SPARSE_REQUIRE(!sorted || entry == 0 || entry == first || pattern.plain[entry - 1] < index,
                       "plain_indices must be sorted and unique within each row or column",
                       ", got ", pattern.plain[entry - 1], " then ", index, " at position ", entry,
                       " (to_sparse_csr, to_ragged and the other conversions take a torch tensor "
                       "in any order, and add up repeats)");
      });
}

template <class Exec>
void check_coordinates(Stream stream, const Coordinates& coo, bool sorted) {
  Exec::for_each(
      stream, coo.nse, SPARSE_LAMBDA(int64_t entry) {
        bool rises = !sorted || entry == 0;
        bool decided = rises;
        for (int dim = 0; dim < coo.dims; ++dim) {
          const int64_t index = checked_coordinate(coo, dim, entry);
          if (!decided && index != coo.index[dim][entry - 1]) {
            rises = index > coo.index[dim][entry - 1];
            decided = true;
          }
        }
        SPARSE_REQUIRE(rises, "the indices of a coalesced tensor must be sorted and unique",
                       ", but entry ", entry, " does not follow the one before it");
      });
}

// Both patterns are valid and of one size, so it is enough that each entry of `out` is in `in`.
template <class Exec>
void check_transpose(Stream stream, const TransposeTask& task, IndexArray order) {
  const Divisor lines(task.out.lines);
  Exec::for_each_item(
      stream, task.out, Divisor(1), SPARSE_LAMBDA(int64_t line) { return lines.split(line); },
      SPARSE_LAMBDA(Division place, int64_t entry, int64_t) {
        const int64_t source = order[entry];
        const int64_t line = place.quotient * task.in.lines + task.out.plain[entry];
        SPARSE_REQUIRE(task.in.plain[source] == place.remainder &&
                           task.in.offsets[line] <= source && source < task.in.offsets[line + 1],
                       "the indices have changed", "");
      });
}

template <class Exec>
void stack_offsets(Stream stream, IndexArray batched, const Compressed& stacked) {
  const Divisor row(stacked.lines + 1);
  const int64_t share = stacked.nse / larger<int64_t>(stacked.matrices, 1);
  Exec::for_each(
      stream, stacked.matrices * row.value(), SPARSE_LAMBDA(int64_t i) {
        const Division place = row.split(i);
        const int64_t offset = batched[i];
        SPARSE_REQUIRE(offset >= (place.remainder == stacked.lines ? share : 0) &&
                           offset <= (place.remainder == 0 ? 0 : share),
                       "each matrix's compressed_indices must run from 0 to the NSE", " (", share,
                       "), got ", offset, " at position ", place.remainder, " of matrix ",
                       place.quotient);
        if (place.remainder > 0) {
          stacked.offsets.set(i - place.quotient, place.quotient * share + offset);
        }
      });
}

template <class Exec>
void split_offsets(Stream stream, const Compressed& stacked, IndexArray batched) {
  const Divisor row(stacked.lines + 1);
  const int64_t share = stacked.nse / larger<int64_t>(stacked.matrices, 1);
  Exec::for_each(
      stream, stacked.matrices * row.value(), SPARSE_LAMBDA(int64_t i) {
        const Division place = row.split(i);
        const int64_t first = place.quotient * share;
        const int64_t offset = stacked.offsets[i - place.quotient];
        SPARSE_REQUIRE(offset >= first + (place.remainder == stacked.lines ? share : 0) &&
                           offset <= first + (place.remainder == 0 ? 0 : share),
                       "every matrix must have the same NSE", " (", share, "), but matrix ",
                       place.quotient, " does not");
        batched.set(i, offset - first);
      });
}

template <class Exec>
void measure(Stream stream, IndexArray starts, int64_t matrices, int64_t per_matrix,
             int64_t* sizes) {
  Exec::for_each_range(
      stream, matrices, SPARSE_LAMBDA(int64_t begin, int64_t end) {
        int64_t most = 0;
        for (int64_t matrix = begin; matrix < end; ++matrix) {
          most = larger(most, starts[(matrix + 1) * per_matrix] - starts[matrix * per_matrix]);
        }
        Exec::atomic_max(sizes + 1, most);
        if (end == matrices) {
          sizes[0] = starts[matrices * per_matrix];
        }
      });
}

SPARSE_HD void check_share(int64_t share, [[maybe_unused]] int64_t matrix, int64_t count) {
  SPARSE_REQUIRE(count <= share, "nse must be at least every matrix's NSE", ", got nse=", share,
                 " but matrix ", matrix, " has ", count);
}

template <class Exec>
void write_offsets(Stream stream, IndexArray starts, int64_t segments, bool padded,
                   const Compressed& out) {
  const Divisor lines(out.lines);
  const int64_t share = out.nse / larger<int64_t>(out.matrices, 1);
  Exec::for_each(
      stream, out.all_lines() + 1, SPARSE_LAMBDA(int64_t line) {
        if (!padded || line == out.all_lines()) {
          out.offsets.set(line, padded ? out.nse : starts[line * segments]);
          return;
        }
        const Division place = lines.split(line);
        const int64_t first = starts[(line - place.remainder) * segments];
        const int64_t count = starts[(line - place.remainder + out.lines) * segments] - first;
        check_share(share, place.quotient, count);
        const int64_t stored = starts[line * segments] - first;
        out.offsets.set(line,
                        place.quotient * share + stored +
                            fillers_before(place.remainder * out.width, stored, share - count));
      });
}

// Up to its last filler a padded matrix is full, so there an entry's place is its position. The
// first pass writes that everywhere, and the second puts the real entries over it.
template <class Exec>
void pad_plain(Stream stream, const Compressed& in, const Compressed& out, int64_t* target) {
  const Divisor share(out.nse / larger<int64_t>(out.matrices, 1));
  const Divisor lines(in.lines);
  const Divisor width(in.width);
  Exec::for_each(
      stream, out.nse, SPARSE_LAMBDA(int64_t entry) {
        out.plain.set(entry, width.split(share.split(entry).remainder).remainder);
      });
  Exec::for_each_item(
      stream, in, Divisor(1), SPARSE_LAMBDA(int64_t line) { return lines.split(line); },
      SPARSE_LAMBDA(Division line, int64_t entry, int64_t) {
        const int64_t first = in.offsets[line.quotient * in.lines];
        const int64_t count = in.offsets[(line.quotient + 1) * in.lines] - first;
        const int64_t index = in.plain[entry];
        const int64_t place =
            line.quotient * share.value() + entry - first +
            fillers_before(line.remainder * in.width + index, entry - first, share.value() - count);
        out.plain.set(place, index);
        target[entry] = place;
      });
}

template <class Exec>
void write_expert_bounds(Stream stream, IndexArray ends, int64_t count, int64_t total,
                         int64_t* bounds) {
  Exec::for_each(
      stream, count + 2, SPARSE_LAMBDA(int64_t i) {
        const auto bound = [&](int64_t j) { return j <= 0 ? 0 : j > count ? total : ends[j - 1]; };
        SPARSE_REQUIRE(bound(i - 1) <= bound(i) && bound(i) <= total,
                       "offs must not decrease, and must lie between 0 and the number of tokens",
                       " (", total, "), got ", bound(i - 1), " then ", bound(i));
        bounds[i] = bound(i);
      });
}

template <class Exec>
PatternKernels pattern_kernels() {
  return {.check_compressed = check_compressed<Exec>,
          .check_coordinates = check_coordinates<Exec>,
          .check_transpose = nullptr,
          .checksum = checksum<Exec>,
          .stack_offsets = stack_offsets<Exec>,
          .split_offsets = split_offsets<Exec>,
          .measure = measure<Exec>,
          .write_offsets = write_offsets<Exec>,
          .pad_plain = pad_plain<Exec>,
          .write_expert_bounds = write_expert_bounds<Exec>};
}

}  // namespace sparse_ext::portable
