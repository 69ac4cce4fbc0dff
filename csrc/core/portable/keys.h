// KeyKernels for any executor. A key is a unit's place in the result, were the result full.
#pragma once

#include "core/portable/positions.h"

namespace sparse_ext::portable {

SPARSE_HD int64_t quotient_by(const Divisor& divisor, int64_t n) {
  return divisor.value() == 1 ? n : divisor.divide(n);
}

template <class Exec>
void write_keys(Stream stream, const Placement& at, const KeyMap& map, int64_t* keys) {
  for_each_position<Exec>(
      stream, at, SPARSE_LAMBDA(int64_t item, int64_t position) {
        keys[item] = quotient_by(map.unit, map.storage(position));
      });
}

// COO sizes without the rest of a PatternOutput, to keep kernel arguments small.
template <int kCapacity>
struct CooWriter {
  int64_t* coo;
  int64_t nse;
  int dims;
  Divisor size[kCapacity];

  explicit CooWriter(const PatternOutput& out) : coo(out.coo), nse(out.nse), dims(out.dims) {
    for (int dim = 0; dim < dims; ++dim) {
      size[dim] = out.size[dim];
    }
  }

  SPARSE_HD void write(int64_t entry, int64_t cell) const {
    const int rank = kCapacity == kMaxCooDims ? dims : kCapacity;
    for (int dim = rank - 1; dim > 0; --dim) {
      const Division digit = size[dim].split(cell);
      coo[dim * nse + entry] = digit.remainder;
      cell = digit.quotient;
    }
    if (rank > 0) {
      coo[entry] = cell;
    }
  }
};

template <class Exec, int kCapacity>
void write_coo(Stream stream, const Placement& at, const Divisor& unit, const PatternOutput& out) {
  const CooWriter<kCapacity> writer(out);
  for_each_position<Exec>(
      stream, at, SPARSE_LAMBDA(int64_t item, int64_t position) {
        writer.write(item, quotient_by(unit, position));
      });
}

template <class Exec>
void reshape_to_coo(Stream stream, const Placement& at, const Divisor& unit,
                    const PatternOutput& out) {
  if (out.dims == 2) {
    write_coo<Exec, 2>(stream, at, unit, out);
  } else {
    write_coo<Exec, kMaxCooDims>(stream, at, unit, out);
  }
}

// The same cells in the same order, cut into lines of another width.
template <class Exec>
void reshape_lines(Stream stream, const Compressed& in, const Compressed& out) {
  const Divisor old_width(in.width);
  const Divisor new_width(out.width);
  Exec::for_each_and_entries(
      stream, out.all_lines() + 1,
      SPARSE_LAMBDA(int64_t line) {
        if (line == out.all_lines() || in.nse == 0) {
          out.offsets.set(line, in.nse);
          return;
        }
        const Division cell = old_width.split(line * out.width);
        const Range entries = in.checked_entries(cell.quotient, cell.quotient + 1);
        out.offsets.set(line, first_at_least(in.plain, entries.begin, entries.end, cell.remainder));
      },
      /*weight=*/16, in, SPARSE_LAMBDA(int64_t line) { return line * in.width; },
      SPARSE_LAMBDA(int64_t start, int64_t entry, int64_t) {
        // Any index gives some remainder, so a check, which slows this loop by half, is not needed.
        const uint64_t cell = static_cast<uint64_t>(start) + in.plain[entry];
        out.plain.set(entry, new_width.split(static_cast<int64_t>(cell & INT64_MAX)).remainder);
      });
}

SPARSE_HD int64_t entry_of(const SortedKeys& sorted, int64_t i) {
  return quotient_by(sorted.units_per_entry, sorted.keys[i]);
}

// The entries that start at keys [begin, end).
SPARSE_HD int64_t entries_starting(const SortedKeys& sorted, int64_t begin, int64_t end) {
  int64_t count = 0;
  int64_t previous = begin == 0 || begin == end ? -1 : entry_of(sorted, begin - 1);
  for (int64_t i = begin; i < end; ++i) {
    const int64_t entry = entry_of(sorted, i);
    count += entry != previous ? 1 : 0;
    previous = entry;
  }
  return count;
}

template <class Exec>
void count_entries(Stream stream, const SortedKeys& sorted) {
  Exec::for_each(
      stream, ceil_div(sorted.count, Exec::kChunk),
      SPARSE_LAMBDA(int64_t chunk) {
        const int64_t begin = chunk * Exec::kChunk;
        sorted.entry_before[chunk] = chunk == 0 ? -1 : entry_of(sorted, begin - 1);
        sorted.entries_before[chunk + 1] =
            entries_starting(sorted, begin, smaller(begin + Exec::kChunk, sorted.count));
      },
      Exec::kChunk);
}

// The entries before key i. Most chunks merge nothing, and need no look at their keys.
template <int64_t kChunk>
SPARSE_HD int64_t entries_before(const SortedKeys& sorted, int64_t i) {
  if (!sorted.merge) {
    return i;
  }
  const int64_t chunk = i / kChunk;
  const int64_t before = sorted.entries_before[chunk];
  if (i % kChunk == 0 || sorted.entries_before[chunk + 1] - before == kChunk) {
    return before + i % kChunk;
  }
  return before + entries_starting(sorted, chunk * kChunk, i);
}

template <class Exec>
void offsets_from_keys(Stream stream, const SortedKeys& sorted, const Compressed& out,
                       int64_t* sizes) {
  const int64_t keys_per_line = out.width * sorted.units_per_entry.value();
  Exec::for_each_range(
      stream, out.all_lines() + 1,
      SPARSE_LAMBDA(int64_t begin, int64_t end) {
        int64_t i = first_at_least(sorted.keys, 0, sorted.count, begin * keys_per_line);
        int64_t offset = entries_before<Exec::kChunk>(sorted, i);
        out.offsets.set(begin, offset);
        for (int64_t line = begin + 1; line < end; ++line) {
          const int64_t previous = i;
          while (i < sorted.count && sorted.keys[i] < line * keys_per_line) {
            ++i;
          }
          offset = i == previous ? offset : entries_before<Exec::kChunk>(sorted, i);
          out.offsets.set(line, offset);
        }
        for (int64_t line = sizes == nullptr ? end : round_up(begin, out.lines); line < end;
             line += out.lines) {
          if (line == out.all_lines()) {
            sizes[0] = offset;
          } else {
            const int64_t next =
                first_at_least(sorted.keys, 0, sorted.count, (line + out.lines) * keys_per_line);
            Exec::atomic_max(sizes + 1,
                             entries_before<Exec::kChunk>(sorted, next) - out.offsets[line]);
          }
        }
      },
      /*weight=*/1 + sorted.count / (out.all_lines() + 1));
}

// Calls write(place, entry) for each entry.
template <class Exec, class Write>
void for_each_merged(Stream stream, const SortedKeys& sorted, Write write) {
  Exec::for_each(
      stream, ceil_div(sorted.count, Exec::kChunk),
      SPARSE_LAMBDA(int64_t chunk) {
        const int64_t begin = chunk * Exec::kChunk;
        const int64_t end = smaller(begin + Exec::kChunk, sorted.count);
        int64_t place = sorted.entries_before[chunk] - 1;
        int64_t previous = sorted.entry_before[chunk];
        for (int64_t i = begin; i < end; ++i) {
          const int64_t entry = entry_of(sorted, i);
          if (entry != previous) {
            write(++place, entry);
          }
          previous = entry;
          sorted.keys[i] += (place - entry) * sorted.units_per_entry.value();
        }
      },
      Exec::kChunk);
}

template <class Exec>
void indices_from_keys(Stream stream, const SortedKeys& sorted, const PatternOutput& out) {
  if (out.is_coo) {
    const CooWriter<kMaxCooDims> writer(out);
    if (sorted.merge) {
      for_each_merged<Exec>(
          stream, sorted,
          SPARSE_LAMBDA(int64_t place, int64_t entry) { writer.write(place, entry); });
    } else {
      Exec::for_each(
          stream, sorted.count, SPARSE_LAMBDA(int64_t i) { writer.write(i, sorted.keys[i]); });
    }
    return;
  }
  const IndexArray plain = out.compressed.plain;
  const Divisor width = out.size[0];
  if (sorted.merge) {
    for_each_merged<Exec>(
        stream, sorted, SPARSE_LAMBDA(int64_t place, int64_t entry) {
          plain.set(place, width.split(entry).remainder);
        });
    return;
  }
  Exec::for_each(
      stream, sorted.count, SPARSE_LAMBDA(int64_t i) {
        SPARSE_REQUIRE(i == 0 || sorted.keys[i - 1] < sorted.keys[i],
                       "the indices of a coalesced tensor must be sorted and unique", "");
        plain.set(i, width.split(sorted.keys[i]).remainder);
      });
}

template <class Exec>
KeyKernels key_kernels() {
  return {.chunk = Exec::kChunk,
          .write_keys = write_keys<Exec>,
          .reshape_to_coo = reshape_to_coo<Exec>,
          .reshape_lines = reshape_lines<Exec>,
          .count_entries = count_entries<Exec>,
          .offsets_from_keys = offsets_from_keys<Exec>,
          .indices_from_keys = indices_from_keys<Exec>};
}

}  // namespace sparse_ext::portable
