// The pattern of sparse x sparse. A line's columns are marked as bits, and so come out sorted. They
// are counted into `starts` or, if that is null, written.
//
// A warp marks an ordinary line in shared memory. A line with many terms is listed, and gets a
// bitmap in global memory that the whole GPU marks. The result is the same either way, so it does
// not matter which lines find room in the list.
#include "cuda/cuts.cuh"
#include "cuda/executor.cuh"
#include "cuda/group.cuh"
#include "cuda/kernels.h"
#include "cuda/scratch.h"

namespace sparse_ext::cuda {
namespace {

constexpr int kMostWordsPerLane = 32;
constexpr int kWordsOfAWarp = 8 * kWarp;  // Of a listed line's bitmap, for one warp.

struct Listed {
  int64_t capacity;
  int64_t fewest_terms;
  Divisor segments;  // Of a line.
  // All are zeros at first.
  unsigned long long* asked = nullptr;
  int64_t* lines = nullptr;
  int* counts = nullptr;  // For each segment.
  unsigned* bits = nullptr;

  __device__ int64_t count() const { return smaller(static_cast<int64_t>(*asked), capacity); }
};

// Calls f(first entry, end, step) for the lines of y that some entries of x name: all lanes share
// one that is long, and each has a short one for itself. Only entries from `column` on count.
template <class F>
__device__ void walk_lines(const SparseProductTask& task, Range xs, int64_t column, const F& f) {
  const Group warp(kWarp);
  for (int64_t entry = xs.begin + warp.lane(); entry - warp.lane() < xs.end; entry += kWarp) {
    Range ys = entry < xs.end ? task.y.checked_line(task.x.plain[entry]) : Range{0, 0};
    ys.begin = column == 0 ? ys.begin : first_at_least(task.y.plain, ys.begin, ys.end, column);
    const bool is_long = ys.size() > 2 * kWarp;
    if (!is_long) {
      f(ys.begin, ys.end, 1);
    }
    for (unsigned lanes = __ballot_sync(~0U, is_long ? 1 : 0); lanes != 0; lanes &= lanes - 1) {
      const Range shared = warp.from_lane(ys, __ffs(static_cast<int>(lanes)) - 1);
      f(shared.begin + warp.lane(), shared.end, kWarp);
    }
  }
}

__device__ bool try_to_list(const SparseProductTask& task, const Listed& listed, int64_t line,
                            Range xs) {
  const Group warp(kWarp);
  int64_t terms = 0;
  for (int64_t entry = xs.begin + warp.lane(); xs.size() < listed.fewest_terms && entry < xs.end;
       entry += kWarp) {
    terms += task.y.checked_line(task.x.plain[entry]).size();
  }
  if (xs.size() + warp.sum(terms) < listed.fewest_terms) {
    return false;
  }
  const auto place = static_cast<int64_t>(warp.lane() == 0 ? atomicAdd(listed.asked, 1ULL) : 0);
  if (warp.lane() == 0 && place < listed.capacity) {
    listed.lines[place] = line;
  }
  return warp.from_lane(place, 0) < listed.capacity;
}

// Each lane has `words` neighbouring words of bits, whose first stands for `column`. Returns the
// bits of all lanes. With a `place` for the first, it writes their columns.
__device__ int list_columns(const SparseProductTask& task, const unsigned* own, int words,
                            int64_t column, int64_t place) {
  const Group warp(kWarp);
  int count = 0;
  for (int word = 0; word < words; ++word) {
    count += __popc(own[word]);
  }
  const int before = warp.sum_before(count);
  for (int word = 0, done = before; place >= 0 && count > 0 && word < words; ++word) {
    for (unsigned bits = own[word]; bits != 0; bits &= bits - 1) {
      task.out.plain.set(place + done++, column + word * 32 + __ffs(static_cast<int>(bits)) - 1);
    }
  }
  return warp.from_lane(before + count, kWarp - 1);
}

// A warp's window of bits starts at the line's first column that is left.
__global__ void product_pattern(const __grid_constant__ SparseProductTask task, int words_per_lane,
                                Listed listed, int64_t* starts) {
  const Group warp(kWarp);
  const int words = words_per_lane * kWarp;
  unsigned* window = shared_memory<unsigned>() + threadIdx.x / kWarp * words;
  unsigned* own = window + warp.lane() * words_per_lane;
  for (int64_t line = warp.index(); line < task.x.all_lines(); line += warp.count()) {
    const Range xs = task.x.checked_line(line);
    if (listed.capacity > 0 && try_to_list(task, listed, line, xs)) {
      continue;
    }
    int64_t done = 0;
    for (int64_t first = xs.size() > 0 ? 0 : INT64_MAX; first != INT64_MAX;) {
      for (int word = 0; word < words_per_lane; ++word) {
        own[word] = 0;
      }
      warp.sync();
      int64_t next = INT64_MAX;
      walk_lines(task, xs, first, [&](int64_t term, int64_t end, int step) {
        for (; term < end; term += step) {
          const int64_t bit = task.y.plain[term] - first;
          if (bit >= int64_t{words} * 32) {
            next = smaller(next, first + bit);
            break;
          }
          atomicOr(window + bit / 32, 1U << bit % 32);
        }
      });
      warp.sync();
      done += list_columns(task, own, words_per_lane, first + warp.lane() * words_per_lane * 32,
                           starts == nullptr ? task.out.offsets[line] + done : -1);
      first = warp.reduce(next, [](int64_t a, int64_t b) { return smaller(a, b); });
    }
    if (starts != nullptr && warp.lane() == 0) {
      starts[line + 1] = done;
    }
  }
}

// The warps are shared out among the listed lines. A line's warps share its entries or, where
// those are fewer, the lines of y that they name.
__global__ void mark_listed(const __grid_constant__ SparseProductTask task, Listed listed) {
  const Group warp(kWarp);
  const int64_t count = listed.count();
  const int64_t sharers = count == 0 ? 0 : larger<int64_t>(warp.count() / count, 1);
  for (int64_t i = warp.index(); i < count * sharers; i += warp.count()) {
    const Range xs = task.x.checked_line(listed.lines[i % count]);
    unsigned* bits = listed.bits + i % count * listed.segments.value() * kWordsOfAWarp;
    const auto mark = [&](int64_t term, int64_t end, int64_t step) {
      for (; term < end; term += step) {
        const int64_t column = task.y.plain[term];
        atomicOr(bits + column / 32, 1U << column % 32);
      }
    };
    const int64_t sharer = i / count;
    if (const int64_t each = sharers / xs.size(); each == 0) {
      const int64_t length = ceil_div(xs.size(), sharers);
      const int64_t begin = xs.begin + sharer * length;
      walk_lines(task, {begin, smaller(begin + length, xs.end)}, 0, mark);
    } else if (sharer < each * xs.size()) {
      const Range ys = task.y.checked_line(task.x.plain[xs.begin + sharer / each]);
      mark(ys.begin + sharer % each * kWarp + warp.lane(), ys.end, each * kWarp);
    }
  }
}

// A warp takes a segment. The columns are written in a launch after the one that counts.
__global__ void read_listed(const __grid_constant__ SparseProductTask task, Listed listed,
                            bool writes, int64_t* starts) {
  constexpr int kOwnWords = kWordsOfAWarp / kWarp;
  const Group warp(kWarp);
  for (int64_t i = warp.index(); i < listed.count() * listed.segments.value(); i += warp.count()) {
    const auto [number, segment] = listed.segments.split(i);
    const int64_t line = listed.lines[number];
    int64_t before = 0;
    for (int64_t n = i - segment + warp.lane(); writes && n < i; n += kWarp) {
      before += listed.counts[n];
    }
    before = warp.sum(before);
    const int count = list_columns(task, listed.bits + i * kWordsOfAWarp + warp.lane() * kOwnWords,
                                   kOwnWords, (segment * kWarp + warp.lane()) * kOwnWords * 32,
                                   writes ? task.out.offsets[line] + before : -1);
    if (!writes && warp.lane() == 0) {
      listed.counts[i] = count;
      if (starts != nullptr) {
        atomicAdd(reinterpret_cast<unsigned long long*>(starts) + line + 1,
                  static_cast<unsigned long long>(count));
      }
    }
  }
}

// The bitmaps take no more memory than the operands' indices, or than a few megabytes.
Listed room_for_heavy_lines(const SparseProductTask& task) {
  constexpr int64_t kFewestTerms = 4096;
  constexpr int64_t kMostLines = 4 * kBusyBlocks;
  const int64_t segments = ceil_div(task.y.width, int64_t{kWordsOfAWarp} * 32);
  const auto entries = static_cast<double>(task.x.nse);
  const double mean_terms =
      static_cast<double>(task.y.nse) / static_cast<double>(larger<int64_t>(task.y.all_lines(), 1));
  const int64_t words = larger<int64_t>(task.x.nse + task.y.nse, 1 << 18);
  const int64_t capacity =
      task.x.nse + task.y.nse < kFewestTerms || segments == 0
          ? 0
          : smaller(smaller(words / kWordsOfAWarp / segments, kMostLines), task.x.all_lines());
  const double share =
      entries * (1 + mean_terms) / static_cast<double>(larger<int64_t>(capacity, kBusyBlocks));
  return {capacity, larger(static_cast<int64_t>(share), kFewestTerms), Divisor(segments)};
}

void launch_pattern(Stream stream, const SparseProductTask& task, int64_t* starts) {
  Listed listed = room_for_heavy_lines(task);
  const int64_t segments = listed.capacity * listed.segments.value();
  const int64_t words =
      listed.capacity == 0 ? 0 : 1 + listed.capacity + ceil_div(segments * (kWordsOfAWarp + 1), 2);
  const Scratch<int64_t> memory(stream, words);
  if (words > 0) {
    Executor::zero(stream, memory.data(), words * 8);
    listed.asked = reinterpret_cast<unsigned long long*>(memory.data());
    listed.lines = memory.data() + 1;
    listed.counts = reinterpret_cast<int*>(listed.lines + listed.capacity);
    listed.bits = reinterpret_cast<unsigned*>(listed.counts + segments);
  }
  // An odd number keeps the lanes' words in different banks.
  const int words_per_lane = static_cast<int>(
      smaller<int64_t>(ceil_div(task.y.width, int64_t{32} * kWarp), kMostWordsPerLane) | 1);
  launch(one_group_each(stream, task.x.all_lines(), kWarp, words_per_lane * sizeof(unsigned)),
         product_pattern, task, words_per_lane, listed, starts);
  launch({stream, words > 0 ? 4 * processors() : 0}, mark_listed, task, listed);
  launch(one_group_each(stream, segments, kWarp), read_listed, task, listed, false, starts);
  if (starts == nullptr) {
    launch(one_group_each(stream, segments, kWarp), read_listed, task, listed, true, starts);
  }
}

}  // namespace

void count_product(Stream stream, const SparseProductTask& task, int64_t, int64_t* starts) {
  launch_pattern(stream, task, starts);
}

void write_product_pattern(Stream stream, const SparseProductTask& task) {
  launch_pattern(stream, task, nullptr);
}

}  // namespace sparse_ext::cuda
