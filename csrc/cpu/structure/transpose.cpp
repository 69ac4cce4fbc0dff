// Transposition as a counting sort of each matrix's entries by plain index. O(NSE + offsets).
//
// One pass over a large matrix would write to more places at once than the cache holds. So its
// entries are first dealt into a few bands of plain indices, and each band is then sorted in cache.
#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/runtime/parallel.h"
#include "cpu/runtime/partition.h"

namespace sparse_ext::cpu {
namespace {

constexpr int kCostPerEntry = 4;
constexpr int64_t kCachedEntries = 1 << 16;
constexpr int kFewestBandBits = 7;
constexpr int kMostBandBits = 10;  // Dealing to more bands costs more than their size saves.

// Word is void where no values move.
template <class Index, class Word>
class Transposer {
  static constexpr bool kHasValues = !std::is_void_v<Word>;
  using Value = std::conditional_t<kHasValues, Word, char>;

  // What goes to the output for each entry.
  struct Columns {
    Index* lines;
    int64_t* order;
    Value* values;

    SPARSE_HD void copy(int64_t place, const Columns& from, int64_t i) const {
      lines[place] = from.lines[i];
      if (order != nullptr) {
        order[place] = from.order[i];
      }
      if constexpr (kHasValues) {
        values[place] = from.values[i];
      }
    }
  };

 public:
  explicit Transposer(const TransposeTask& task)
      : task_(task),
        in_(task.in),
        out_{static_cast<Index*>(task.out.plain.data), task.order,
             reinterpret_cast<Value*>(task.out_values)} {}

  void run() const {
    task_.out.offsets.set(task_.out.all_lines(), in_.nse);
    const auto is_large = [&](int64_t matrix) {
      return first_entry(matrix + 1) - first_entry(matrix) > 2 * kCachedEntries;
    };
    parallel_ranges(in_.matrices, in_.nse * kCostPerEntry / in_.matrices + in_.width,
                    [&](int64_t begin, int64_t end) {
                      std::vector<int64_t> cursors;
                      for (int64_t matrix = begin; matrix < end; ++matrix) {
                        if (!is_large(matrix)) {
                          sort_matrix(matrix, cursors);
                        }
                      }
                    });
    for (int64_t matrix = 0; matrix < in_.matrices; ++matrix) {
      if (is_large(matrix)) {
        sort_by_bands(matrix);
      }
    }
  }

 private:
  int64_t first_entry(int64_t matrix) const { return in_.offsets[matrix * in_.lines]; }

  void count(int64_t begin, int64_t end, int shift, int64_t* counts) const {
    const IndexArray plain = in_.plain;
    for (int64_t entry = begin; entry < end; ++entry) {
      ++counts[plain[entry] >> shift];
    }
  }

  // Turns counts into cursors, and writes them as the offsets of the lines from `line` on.
  void start_lines(int64_t line, int64_t entry, std::vector<int64_t>& counts) const {
    for (int64_t& count : counts) {
      task_.out.offsets.set(line++, entry);
      entry += std::exchange(count, entry);
    }
  }

  // Sends each entry to place_of(its plain index).
  template <class PlaceOf>
  void deal(int64_t matrix, int64_t entry, int64_t end, const PlaceOf place_of) const {
    const Compressed in = in_;
    const Columns out = out_;
    const auto* values = reinterpret_cast<const Value*>(task_.values);
    for (int64_t line = entry < end ? in.line_of(entry) : 0; entry < end; ++line) {
      auto within = static_cast<Index>(line - matrix * in.lines);
      for (const int64_t stop = smaller(end, in.offsets[line + 1]); entry < stop; ++entry) {
        Value value = kHasValues ? values[entry] : Value{};
        int64_t source = entry;
        out.copy(place_of(in.plain[entry]), {&within, &source, &value}, 0);
      }
    }
  }

  void sort_matrix(int64_t matrix, std::vector<int64_t>& cursors) const {
    cursors.assign(in_.width, 0);
    count(first_entry(matrix), first_entry(matrix + 1), 0, cursors.data());
    start_lines(matrix * in_.width, first_entry(matrix), cursors);
    deal(matrix, first_entry(matrix), first_entry(matrix + 1),
         [at = cursors.data()](int64_t index) { return at[index]++; });
  }

  void sort_by_bands(int64_t matrix) const {
    const int64_t first = first_entry(matrix);
    const int64_t nse = first_entry(matrix + 1) - first;
    const int band_bits =
        std::clamp(bits_below(nse / kCachedEntries), kFewestBandBits, kMostBandBits);
    const int shift = std::clamp(bits_below(in_.width) - band_bits, 0, 16);
    const int64_t bands = ((in_.width - 1) >> shift) + 1;
    const int threads = threads_for(static_cast<double>(nse) * kCostPerEntry);
    const auto share = [&](int thread) { return first + part_begin(nse, threads, thread); };
    Partition partition(threads, bands);
    on_threads(threads, [&](int thread) {
      count(share(thread), share(thread + 1), shift, partition.cursors(thread));
    });
    const std::vector<int64_t> starts = partition.start_at(first);

    const Scratch<uint16_t> low_bits(nse);
    on_threads(threads, [&](int thread) {
      deal(matrix, share(thread), share(thread + 1),
           [=, out = out_, at = partition.cursors(thread), low = low_bits.data()](int64_t index) {
             const int64_t place = at[index >> shift]++;
             __builtin_prefetch(out.lines + place + 16, 1);
             if constexpr (kHasValues) {
               __builtin_prefetch(out.values + place + 32, 1);
             }
             __builtin_prefetch(low + (place - first) + 64, 1);
             low[place - first] = static_cast<uint16_t>(index & ((1 << shift) - 1));
             return place;
           });
    });
    TaskQueue queue(bands);
    on_threads(threads, [&](int) {
      BandScratch scratch;
      for (int64_t band = 0; queue.take(band);) {
        scratch.cursors.assign(smaller(int64_t{1} << shift, in_.width - (band << shift)), 0);
        sort_band(matrix * in_.width + (band << shift), starts[band],
                  starts[band + 1] - starts[band], low_bits.data() + (starts[band] - first),
                  scratch);
      }
    });
  }

  struct BandScratch {
    std::vector<int64_t> cursors;
    Scratch<Index> lines;
    Scratch<int64_t> order;
    Scratch<Value> values;
  };

  template <class T>
  static T* copy_of(const T* array, int64_t first, int64_t count, Scratch<T>& scratch) {
    return array == nullptr ? nullptr
                            : std::copy_n(array + first, count, scratch.reserve(count)) - count;
  }

  void sort_band(int64_t line, int64_t first, int64_t count, const uint16_t* low_bits,
                 BandScratch& scratch) const {
    int64_t* cursors = scratch.cursors.data();
    for (int64_t i = 0; i < count; ++i) {
      ++cursors[low_bits[i]];
    }
    start_lines(line, first, scratch.cursors);
    const Columns out = out_;
    const Columns dealt{copy_of(out.lines, first, count, scratch.lines),
                        copy_of(out.order, first, count, scratch.order),
                        copy_of(out.values, first, count, scratch.values)};
    for (int64_t i = 0; i < count; ++i) {
      out.copy(cursors[low_bits[i]]++, dealt, i);
    }
  }

  const TransposeTask& task_;
  const Compressed& in_;
  Columns out_;
};

template <class Word>
void transpose_words(const TransposeTask& task) {
  task.out.plain.wide ? Transposer<int64_t, Word>(task).run()
                      : Transposer<int32_t, Word>(task).run();
}

}  // namespace

void transpose(Stream, const TransposeTask& task) {
  if (task.out_values == nullptr) {
    transpose_words<void>(task);
  } else {
    with_word(task.entry_bytes, [&](auto word) { transpose_words<decltype(word)>(task); });
  }
}

}  // namespace sparse_ext::cpu
