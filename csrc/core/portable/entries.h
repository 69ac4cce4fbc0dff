// EntryKernels for any executor, but for the merge of two patterns.
#pragma once

#include "core/portable/positions.h"

namespace sparse_ext::portable {

template <class Exec>
void copy_indices(Stream stream, IndexArray in, int64_t count, int64_t size, Negatives negatives,
                  int64_t* out) {
  const int64_t least = negatives == Negatives::Refused           ? 0
                        : negatives == Negatives::CountFromTheEnd ? -size
                                                                  : INT64_MIN;
  Exec::for_each(
      stream, count, SPARSE_LAMBDA(int64_t i) {
        const int64_t index = in[i];
        SPARSE_REQUIRE(least <= index && index < size, "index must be within the size",
                       ", but index ", index, " is out of bounds for size ", size);
        out[i] = index >= 0 ? index : negatives == Negatives::BecomeTheSize ? size : index + size;
      });
}

template <class Exec>
void find(Stream stream, const Compressed& pattern, const int64_t* positions, int64_t count,
          int64_t* entries) {
  const Divisor width(pattern.width);
  Exec::for_each(
      stream, count,
      SPARSE_LAMBDA(int64_t i) {
        SPARSE_REQUIRE(positions[i] >= 0 && positions[i] < pattern.all_lines() * pattern.width,
                       "positions must be within the size", ", got ", positions[i]);
        const Division place = width.split(positions[i]);
        entries[i] = pattern.find(pattern.checked_line(place.quotient), place.remainder);
      },
      /*weight=*/16);
}

template <class Exec>
void append(Stream stream, const Compressed& part, Division corner, int64_t entry,
            const Compressed& out) {
  const int64_t lines = part.all_lines();
  Exec::for_each(
      stream, lines + 1 + part.nse, SPARSE_LAMBDA(int64_t i) {
        if (i <= lines) {
          out.offsets.set(corner.quotient + i, entry + part.checked_entries(i, i).begin);
        } else {
          const int64_t own = i - lines - 1;
          out.plain.set(entry + own, corner.remainder + part.checked_plain(own));
        }
      });
}

SPARSE_HD int64_t count_true(const bool* flags, int64_t begin, int64_t end) {
  int count = 0;
  for (int64_t i = begin; i < end; ++i) {
    count += reinterpret_cast<const uint8_t*>(flags)[i] != 0 ? 1 : 0;
  }
  return count;
}

template <class Exec>
void count_kept(Stream stream, const FilterTask& task) {
  Exec::for_each(
      stream, ceil_div(task.count, Exec::kChunk),
      SPARSE_LAMBDA(int64_t chunk) {
        const int64_t begin = chunk * Exec::kChunk;
        task.kept_before[chunk + 1] =
            count_true(task.keep, begin, smaller(begin + Exec::kChunk, task.count));
      },
      /*weight=*/8);
}

template <class Exec>
void starts_of_kept(Stream stream, const FilterTask& task, const Compressed& in, int64_t* starts) {
  Exec::for_each(
      stream, in.all_lines() + 1,
      SPARSE_LAMBDA(int64_t line) {
        const int64_t entry = in.checked_entries(line, line).begin;
        const int64_t chunk = entry / Exec::kChunk;
        starts[line] = task.kept_before[chunk] + count_true(task.keep, chunk * Exec::kChunk, entry);
      },
      /*weight=*/8);
}

template <class Exec>
void list_kept(Stream stream, const FilterTask& task, int64_t nse, int64_t* source) {
  const int64_t chunks = ceil_div(task.count, Exec::kChunk);
  Exec::for_each(
      stream, larger<int64_t>(chunks, 1),
      SPARSE_LAMBDA(int64_t chunk) {
        SPARSE_REQUIRE(task.kept_before[chunks] == nse, "nse must be the number of kept entries",
                       " (", task.kept_before[chunks], "), got ", nse);
        const int64_t end = task.kept_before[smaller(chunk + 1, chunks)];
        for (int64_t i = chunk * Exec::kChunk, place = task.kept_before[chunk]; place < end; ++i) {
          source[place] = i;  // Until one that is kept stays, which takes no branch.
          place += count_true(task.keep, i, i + 1);
        }
      },
      Exec::kChunk);
}

template <class Exec>
void count_selected(Stream stream, const LineSelection& task, int64_t* starts) {
  Exec::for_each(
      stream, task.out.all_lines(),
      SPARSE_LAMBDA(int64_t i) {
        const int64_t line = task.lines[i];
        SPARSE_REQUIRE(line < task.in.all_lines(), "lines must be within the size", ", got ", line);
        starts[i + 1] = line < 0 ? 0 : task.in.checked_line(line).size();
      },
      /*weight=*/4);
}

template <class Exec>
void list_selected(Stream stream, const LineSelection& task, int64_t* source) {
  Exec::for_each_item(
      stream, task.out, Divisor(1),
      SPARSE_LAMBDA(int64_t i) {
        return task.in.offsets[larger<int64_t>(task.lines[i], 0)] - task.out.offsets[i];
      },
      SPARSE_LAMBDA(int64_t shift, int64_t entry, int64_t) { source[entry] = entry + shift; });
}

template <class Exec>
EntryKernels entry_kernels() {
  return {.copy_indices = copy_indices<Exec>,
          .find = find<Exec>,
          .append = append<Exec>,
          .count_kept = count_kept<Exec>,
          .starts_of_kept = starts_of_kept<Exec>,
          .list_kept = list_kept<Exec>,
          .count_selected = count_selected<Exec>,
          .list_selected = list_selected<Exec>};
}

}  // namespace sparse_ext::portable
