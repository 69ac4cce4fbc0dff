// Nearly sorted triplets to a compressed matrix, as meshes give them. A strip of lines then finds
// its triplets in a few chunks of the input, and is sorted and summed in cache.
#include <algorithm>
#include <numeric>
#include <vector>

#include "core/portable/positions.h"
#include "core/portable/repeats.h"
#include "cpu/kernels.h"
#include "cpu/runtime/parallel.h"
#include "cpu/simd/routines.h"

namespace sparse_ext::cpu {
namespace {

constexpr int64_t kChunk = 1024;
constexpr int64_t kStripTriplets = 16 * kChunk;  // Aimed at.

// The chunks in which each strip has to look.
class Strips {
 public:
  explicit Strips(const AssemblyTask& task)
      : nse_(task.coo.nse),
        lines_(task.coo.size[task.line_dim]),
        strip_lines_(ceil_div(lines_, ceil_div(nse_, kStripTriplets))),
        chunks_(ceil_div(lines_, strip_lines_)) {}

  // False if that would be more than a few passes over the input, or one strip most of the work.
  bool find(const AssemblyTask& task) {
    const int64_t chunks = ceil_div(nse_, kChunk);
    int64_t looks = 0;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const Range lines =
          simd::routines().extremes(task.coo.index[task.line_dim], triplets_of(chunk));
      if (lines.begin < 0 || lines.end >= lines_) {
        return false;  // The general route words the error.
      }
      for (int64_t strip = lines.begin / strip_lines_; strip <= lines.end / strip_lines_; ++strip) {
        chunks_[strip].push_back(chunk);
        if (++looks > 3 * chunk + 16 || std::ssize(chunks_[strip]) * kChunk > 16 * kStripTriplets) {
          return false;
        }
      }
    }
    return true;
  }

  int64_t count() const { return std::ssize(chunks_); }
  Range lines_of(int64_t strip) const {
    return {strip * strip_lines_, smaller((strip + 1) * strip_lines_, lines_)};
  }
  Range triplets_of(int64_t chunk) const {
    return {chunk * kChunk, smaller((chunk + 1) * kChunk, nse_)};
  }
  const std::vector<int64_t>& chunks_of(int64_t strip) const { return chunks_[strip]; }

 private:
  int64_t nse_;
  int64_t lines_;
  int64_t strip_lines_;
  std::vector<std::vector<int64_t>> chunks_;
};

// An index in the high half, and its triplet's number in the low one, so that sorting is stable.
using Item = uint64_t;

void sort_line(Item* first, Item* last) {
  constexpr int64_t kFewItems = 32;
  if (last - first > kFewItems) {
    return std::sort(first, last);
  }
  for (Item* next = first + 1; next < last; ++next) {
    const Item item = *next;
    Item* place = next;
    for (; place > first && place[-1] > item; --place) {
      *place = place[-1];
    }
    *place = item;
  }
}

template <class T>
struct Strip {
  Scratch<uint32_t> plain;
  Scratch<T> values;
  int64_t entries = 0;
};

// Writes the strip's offsets as if it were the first.
template <class T>
void assemble_strip(const AssemblyTask& task, const Strips& strips, int64_t number, Strip<T>& out,
                    Scratch<Item>& scratch) {
  const Range lines = strips.lines_of(number);
  const auto for_each_triplet = [&, index = task.coo.index[task.line_dim]](const auto& visit) {
    for (const int64_t chunk : strips.chunks_of(number)) {
      for (auto [i, end] = strips.triplets_of(chunk); i < end; ++i) {
        if (const auto line = static_cast<uint64_t>(index[i] - lines.begin);
            line < static_cast<uint64_t>(lines.size())) {
          visit(line, i);
        }
      }
    }
  };
  std::vector<uint32_t> cursors(lines.size());
  const auto* values = static_cast<const T*>(task.values);
  const auto* others = static_cast<const char*>(task.coo.index[1 - task.line_dim].data);
  const int64_t other_bytes = task.coo.index[1 - task.line_dim].wide ? 8 : 4;
  // This pass also fetches for the later ones. The last reads in an order that no prefetcher
  // follows.
  for_each_triplet([&](uint64_t line, int64_t i) {
    __builtin_prefetch(values + i, 0, /*locality=*/2);
    __builtin_prefetch(others + i * other_bytes, 0, /*locality=*/2);
    ++cursors[line];
  });
  const int64_t count = std::reduce(cursors.begin(), cursors.end(), int64_t{0});
  std::exclusive_scan(cursors.begin(), cursors.end(), cursors.begin(), 0U);
  Item* items = scratch.reserve(count);
  const Coordinates coo = task.coo;  // A copy, which no store can change.
  for_each_triplet([&, dim = 1 - task.line_dim](uint64_t line, int64_t i) {
    items[cursors[line]++] = portable::checked_coordinate(coo, dim, i) << 32 | i;
  });

  const auto value_of = [&](Item item) { return values[static_cast<uint32_t>(item)]; };
  uint32_t* plain = out.plain.reserve(count);
  T* sums = out.values.reserve(count);
  int64_t entry = 0;
  Item* next = items;
  for (int64_t line = 0; line < lines.size(); ++line) {
    task.offsets.set(lines.begin + line, entry);
    Item* last = items + cursors[line];
    for (sort_line(next, last); next < last; ++entry) {
      const Item first = *next++;
      const auto repeats = [&] { return next < last && *next >> 32 == first >> 32; };
      plain[entry] = first >> 32;
      sums[entry] = value_of(first);
      if (repeats()) {
        portable::WideSum<T> sum{};
        for (sum.add(value_of(first)); repeats(); ++next) {
          sum.add(value_of(*next));
        }
        sums[entry] = sum.result();
      }
    }
  }
  out.entries = entry;
}

template <class T>
void assemble_as(const AssemblyTask& task, const Strips& strips) {
  std::vector<Strip<T>> results(strips.count());
  const auto nse = static_cast<double>(task.coo.nse);
  on_threads_with_own_tasks(threads_for(8 * nse), strips.count(), [&](const auto& for_each_task) {
    Scratch<Item> items;
    for_each_task(
        [&](int64_t strip) { assemble_strip(task, strips, strip, results[strip], items); });
  });
  std::vector<int64_t> starts{0};
  for (const Strip<T>& strip : results) {
    starts.push_back(starts.back() + strip.entries);
  }
  const AssemblyTask::Arrays out = task.allocate(starts.back());
  task.offsets.set(task.coo.size[task.line_dim], starts.back());
  parallel_tasks(strips.count(), nse, [&](int64_t number) {
    const Strip<T>& strip = results[number];
    for (auto [line, end] = strips.lines_of(number); line < end; ++line) {
      task.offsets.set(line, task.offsets[line] + starts[number]);
    }
    const auto copy_to = [&](auto* plain) {
      std::copy_n(strip.plain.data(), strip.entries, plain + starts[number]);
    };
    out.plain.wide ? copy_to(static_cast<int64_t*>(out.plain.data))
                   : copy_to(static_cast<int32_t*>(out.plain.data));
    std::copy_n(strip.values.data(), strip.entries, static_cast<T*>(out.values) + starts[number]);
  });
}

}  // namespace

void assemble(Stream, const AssemblyTask& task) {
  const Coordinates& coo = task.coo;
  if (task.element > Element::BFloat16 || coo.nse < kChunk || coo.nse > INT32_MAX ||
      coo.size[task.line_dim] > coo.nse || coo.size[1 - task.line_dim] > INT32_MAX) {
    return;
  }
  if (Strips strips(task); strips.find(task)) {
    with_real(task.element, [&](auto value) { assemble_as<decltype(value)>(task, strips); });
  }
}

}  // namespace sparse_ext::cpu
