// Transposition as a counting sort of each matrix's entries by plain index. O(NSE + offsets).
#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace sparse_ext::cpu {
namespace {

constexpr int kCostPerEntry = 4;

// Entries [begin, end) of one matrix, and a counter for each of its plain indices.
struct Share {
  int64_t matrix;
  int64_t begin;
  int64_t end;
  int64_t* cursors;
};

void count_share(const Compressed in, const Share share) {
  std::fill_n(share.cursors, in.width, 0);
  for (int64_t entry = share.begin; entry < share.end; ++entry) {
    ++share.cursors[in.plain[entry]];
  }
}

// Turns the counts of a matrix's shares, which lie one after another, into cursors.
void write_offsets(const TransposeTask& task, int64_t matrix, int64_t* cursors, int shares) {
  const int64_t width = task.in.width;
  int64_t total = task.in.offsets[matrix * task.in.lines];
  for (int64_t index = 0; index < width; ++index) {
    task.out.offsets.set(matrix * width + index, total);
    for (int share = 0; share < shares; ++share) {
      total += std::exchange(cursors[share * width + index], total);
    }
  }
}

// kBytes is the size of an entry where that is a word, and 0 otherwise.
template <int64_t kBytes>
void scatter_share(const TransposeTask task, const Share share) {
  constexpr int64_t kAhead = 16;
  const int64_t bytes = kBytes > 0 ? kBytes : task.entry_bytes;
  const int64_t index_bytes = task.out.plain.wide ? 8 : 4;
  int64_t entry = share.begin;
  for (int64_t line = entry < share.end ? task.in.line_of(entry) : 0; entry < share.end; ++line) {
    const int64_t stop = smaller(share.end, task.in.offsets[line + 1]);
    for (; entry < stop; ++entry) {
      const int64_t soon = share.cursors[task.in.plain[smaller(entry + kAhead, share.end - 1)]];
      const int64_t place = share.cursors[task.in.plain[entry]]++;
      __builtin_prefetch(static_cast<char*>(task.out.plain.data) + soon * index_bytes, 1);
      task.out.plain.set(place, line - share.matrix * task.in.lines);
      if (task.order != nullptr) {
        __builtin_prefetch(task.order + soon, 1);
        task.order[place] = entry;
      }
      if (bytes > 0) {
        __builtin_prefetch(task.out_values + soon * bytes, 1);
        std::memcpy(task.out_values + place * bytes, task.values + entry * bytes, bytes);
      }
    }
  }
}

void scatter_share(const TransposeTask& task, const Share& share) {
  switch (task.entry_bytes) {
    case 2: return scatter_share<2>(task, share);
    case 4: return scatter_share<4>(task, share);
    case 8: return scatter_share<8>(task, share);
    default: return scatter_share<0>(task, share);
  }
}

}  // namespace

void transpose(Stream, const TransposeTask& task) {
  const Compressed& in = task.in;
  task.out.offsets.set(task.out.all_lines(), in.nse);
  const auto first_entry = [&](int64_t matrix) { return in.offsets[matrix * in.lines]; };
  const int64_t entry_cost = kCostPerEntry + task.entry_bytes / 16;
  const int threads = threads_for(static_cast<double>(in.nse * entry_cost + task.out.all_lines()));
  // A matrix with much of the work is shared among threads, if their counters stay within its NSE.
  const auto shares_of = [&](int64_t matrix) {
    const int64_t nse = first_entry(matrix + 1) - first_entry(matrix);
    const int64_t most = std::clamp<int64_t>(nse / larger<int64_t>(in.width, 1), 1, threads);
    return nse * threads * 2 > in.nse ? static_cast<int>(most) : 1;
  };

  parallel_ranges(in.matrices, (in.nse * entry_cost) / larger<int64_t>(in.matrices, 1) + in.width,
                  [&](int64_t begin, int64_t end) {
    Scratch<int64_t> cursors;
    for (int64_t matrix = begin; matrix < end; ++matrix) {
      if (shares_of(matrix) == 1) {
        const Share all{matrix, first_entry(matrix), first_entry(matrix + 1), cursors.reserve(in.width)};
        count_share(in, all);
        write_offsets(task, matrix, all.cursors, 1);
        scatter_share(task, all);
      }
    }
  });
  for (int64_t matrix = 0; threads > 1 && matrix < in.matrices; ++matrix) {
    const int shares = shares_of(matrix);
    if (shares == 1) {
      continue;
    }
    const Scratch<int64_t> cursors(shares * in.width);
    const int64_t first = first_entry(matrix);
    const int64_t nse = first_entry(matrix + 1) - first;
    const auto share = [&](int i) {
      return Share{matrix, first + part_begin(nse, shares, i), first + part_begin(nse, shares, i + 1),
                   cursors.data() + i * in.width};
    };
    on_threads(shares, [&](int i) { count_share(in, share(i)); });
    write_offsets(task, matrix, cursors.data(), shares);
    on_threads(shares, [&](int i) { scatter_share(task, share(i)); });
  }
}

}  // namespace sparse_ext::cpu
