// Adds up a term for each entry and column, along each line of a pattern.
//
// `Terms` has a type Partial, with + and the zero Partial{}. Its load(entry, column) reads what
// add(Partial&, that) takes, and store(line, column, Partial) writes a result.
#pragma once

#include "cuda/group.cuh"
#include "cuda/join.cuh"

namespace sparse_ext::cuda {

// A group takes `across` columns of a line or of a piece. Its other lanes share the entries.
struct LineSums {
  Compressed pattern;
  int64_t columns;
  int across;
  int group_size;
  Divisor parts;  // Of the columns.
  Cuts cuts;

  SPARSE_HD int64_t items() const { return (cuts.slots() + pattern.all_lines()) * parts.value(); }
};

template <class Terms, class Partial = typename Terms::Partial>
__global__ void __launch_bounds__(kThreads, 3)
    add_lines(const __grid_constant__ LineSums sums, Partials<Partial> partials,
              const __grid_constant__ Terms terms) {
  constexpr int kAtOnce = 2 * kInFlight;
  const Group group(sums.group_size);
  const int apart = sums.group_size / sums.across;
  for (int64_t i = group.index(); i < sums.items(); i += group.count()) {
    const auto [slot, part] = sums.parts.split(i);
    const int64_t line = slot - sums.cuts.slots();
    Range entries{};
    if (line < 0) {
      const Piece piece = sums.cuts.piece(sums.pattern, slot);
      entries = piece.entries;
      if (part == 0 && group.lane() == 0) {
        partials.note(slot, piece, piece.line);
      }
    } else if (entries = sums.pattern.checked_line(line); sums.cuts.is_cut(entries)) {
      continue;
    }
    const int64_t column = part * sums.across + (group.lane() & (sums.across - 1));
    const int64_t end = column < sums.columns ? entries.end : 0;
    int64_t entry = entries.begin + group.lane() / sums.across;
    Partial sum{};
#pragma unroll 1
    for (; entry < end; entry += kAtOnce * apart) {
      decltype(terms.load(entry, column)) loaded[kAtOnce];
      const auto room = static_cast<int>(smaller<int64_t>(end - entry, kAtOnce * apart));
      SPARSE_UNROLL
      for (int n = 0; n < kAtOnce; ++n) {
        loaded[n] = terms.load(entry + (n * apart < room ? n * apart : 0), column);
      }
      SPARSE_UNROLL
      for (int n = 0; n < kAtOnce; ++n) {
        if (n * apart < room) {
          terms.add(sum, loaded[n]);
        }
      }
    }
    sum = group.sum(sum, sums.across);
    if (group.lane() < sums.across && column < sums.columns) {
      line < 0 ? void(partials.of(slot)[column] = sum) : terms.store(line, column, sum);
    }
  }
}

template <class Terms>
struct StoreSum {
  Terms terms;

  __device__ void operator()(int64_t line, int64_t column, typename Terms::Partial sum) const {
    terms.store(line, column, sum);
  }
};

// There are lines and columns. It checks the bounds of the offsets.
template <class Terms>
void sum_along_lines(Stream stream, const Compressed& pattern, int64_t columns,
                     const Terms& terms) {
  constexpr double kBusyThreads = 1 << 19;
  constexpr double kFewestRounds = 128;
  LineSums sums{pattern, columns, group_size_for(columns)};
  const int64_t mean = pattern.nse / pattern.all_lines();
  sums.group_size = group_size_for(sums.across * group_size_for(mean / (2 * kInFlight)));
  sums.parts = Divisor(ceil_div(columns, sums.across));
  const double rounds = static_cast<double>(pattern.nse) * static_cast<double>(sums.parts.value()) *
                        sums.across / kBusyThreads;
  sums.cuts = Cuts(pattern.nse, pattern.width,
                   larger(rounds, kFewestRounds) * sums.group_size / sums.across);
  const Joiner<typename Terms::Partial> joiner(stream, sums.cuts.slots(), columns);
  launch(one_group_each(stream, sums.items(), sums.group_size), add_lines<Terms>, sums,
         joiner.partials(), terms);
  joiner.join(StoreSum<Terms>{terms});
}

}  // namespace sparse_ext::cuda
