// Some places of every line, in one pass over the indices between the least and the greatest.
#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "cpu/kernels.h"

namespace sparse_ext::cpu {
namespace {

// An entry of the result: its plain index, and which of the line's entries it is.
struct Taken {
  uint32_t index;
  uint32_t entry;
};

// For each place from the least on, the result's indices that take it.
class Takers {
 public:
  explicit Takers(const PlaceSelection& task) {
    const auto [least, greatest] = std::minmax_element(task.places, task.places + task.count);
    span = {task.in.checked(*least), task.in.checked(*greatest) + 1};
    keeps_order = std::adjacent_find(task.places, task.places + task.count, std::greater{}) ==
                  task.places + task.count;
    is_taken.resize(span.size());
    starts.resize(span.size() + 2);
    indices.resize(task.count);
    for (int64_t i = 0; i < task.count; ++i) {
      is_taken[task.places[i] - span.begin] = 1;
      ++starts[task.places[i] - span.begin + 2];
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int64_t i = 0; i < task.count; ++i) {
      indices[starts[task.places[i] - span.begin + 1]++] = static_cast<uint32_t>(i);
    }
  }

  Range span{};
  bool keeps_order;
  std::vector<uint8_t> is_taken;
  std::vector<uint32_t> starts;  // In `indices`.
  std::vector<uint32_t> indices;
};

// Lists what some lines give to the result.
class Lister {
 public:
  Lister(const PlaceSelection& task, const Takers& takers) : task_(task), takers_(takers) {}

  void add(int64_t line, std::vector<Taken>& taken) {
    const Compressed& in = task_.in;
    const Range all = in.checked_line(line);
    const int64_t first = all.begin;
    const int64_t begin = near_first_at_least(in, all, takers_.span.begin);
    const Range entries{begin, larger(begin, near_first_at_least(in, all, takers_.span.end))};
    uint32_t* hits = hits_.reserve(entries.size() + 1);
    const int64_t count = in.plain.wide ? find_hits<int64_t>(entries, first, hits)
                                        : find_hits<int32_t>(entries, first, hits);
    const size_t before = taken.size();
    for (int64_t i = 0; i < count; ++i) {
      const int64_t place = in.plain[first + hits[i]] - takers_.span.begin;
      for (uint32_t k = takers_.starts[place]; k < takers_.starts[place + 1]; ++k) {
        taken.push_back({takers_.indices[k], hits[i]});
      }
    }
    if (!takers_.keeps_order) {
      sort(taken.data() + before, taken.data() + taken.size());
    }
  }

 private:
  // With no branch that depends on the data.
  template <class Index>
  int64_t find_hits(Range entries, int64_t first, uint32_t* __restrict hits) const {
    const auto* plain = static_cast<const Index*>(task_.in.plain.data);
    const uint8_t* is_taken = takers_.is_taken.data();
    const Range span = takers_.span;
    int64_t count = 0;
#pragma GCC unroll 4
    for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
      const uint64_t place = static_cast<uint64_t>(plain[entry]) - span.begin;
      SPARSE_REQUIRE(place < static_cast<uint64_t>(span.size()), "plain_indices must be sorted",
                     "");
      hits[count] = static_cast<uint32_t>(entry - first);
      count += is_taken[place];
    }
    return count;
  }

  // The indices differ, so a bitmap sorts them where it is not much longer than the line.
  void sort(Taken* begin, Taken* end) {
    constexpr int64_t kWordsForEach = 8;
    const int64_t words = ceil_div(task_.count, 64);
    if (words > kWordsForEach * (end - begin)) {
      return std::sort(begin, end, [](Taken a, Taken b) { return a.index < b.index; });
    }
    bits_.resize(words);
    uint32_t* entry_of = entry_of_.reserve(task_.count);
    for (const Taken* each = begin; each != end; ++each) {
      bits_[each->index / 64] |= uint64_t{1} << each->index % 64;
      entry_of[each->index] = each->entry;
    }
    for (int64_t word = 0; word < words; ++word) {
      for (uint64_t left = std::exchange(bits_[word], 0); left != 0; left &= left - 1) {
        const auto index = static_cast<uint32_t>(word * 64 + std::countr_zero(left));
        *begin++ = {index, entry_of[index]};
      }
    }
  }

  const PlaceSelection& task_;
  const Takers& takers_;
  Scratch<uint32_t> hits_;
  Scratch<uint32_t> entry_of_;
  std::vector<uint64_t> bits_;
};

// Calls f(move), where move(to, from) gives an entry of the result its value, or else its source.
template <class F>
void with_mover(const PlaceSelection& task, void* out, const F& f) {
  if (task.values == nullptr) {
    return f([out](int64_t to, int64_t from) { static_cast<int64_t*>(out)[to] = from; });
  }
  with_word(task.value_bytes, [&](auto word) {
    using Word = decltype(word);
    f([out, in = reinterpret_cast<const Word*>(task.values)](int64_t to, int64_t from) {
      static_cast<Word*>(out)[to] = in[from];
    });
  });
}

void select_listed(const PlaceSelection& task) {
  const Compressed& in = task.in;
  const Takers takers(task);
  const auto cost = static_cast<double>(in.nse + in.all_lines());
  const int64_t parts = smaller<int64_t>(in.all_lines(), 32 * threads_for(cost));
  const auto lines_of = [&](int64_t part) {
    const auto start = [&](int64_t number) {
      return number == parts
                 ? in.all_lines()
                 : first_at_least(in.offsets, 0, in.all_lines(), part_begin(in.nse, parts, number));
    };
    return Range{start(part), start(part + 1)};
  };
  std::vector<std::vector<Taken>> taken(parts);
  on_threads_with_own_tasks(threads_for(cost), parts, [&](const auto& for_each_task) {
    Lister lister(task, takers);
    std::vector<Taken> growing;
    for_each_task([&](int64_t part) {
      growing.clear();
      for (int64_t line = lines_of(part).begin, end = lines_of(part).end; line < end; ++line) {
        const size_t before = growing.size();
        lister.add(line, growing);
        task.starts[line + 1] = static_cast<int64_t>(growing.size() - before);
      }
      taken[part] = growing;
    });
  });
  const auto [plain, values] = task.allocate();
  with_mover(task, values, [&, plain = plain](const auto& move) {
    parallel_tasks(parts, cost, [&](int64_t part) {
      const Taken* next = taken[part].data();
      for (int64_t line = lines_of(part).begin, end = lines_of(part).end; line < end; ++line) {
        const int64_t first = in.offsets[line];
        for (int64_t to = task.starts[line], last = task.starts[line + 1]; to < last;
             ++to, ++next) {
          plain.set(to, next->index);
          move(to, first + next->entry);
        }
      }
    });
  });
}

void select_stretch(const PlaceSelection& task) {
  constexpr int64_t kLinesAhead = 4;
  constexpr int64_t kSearch = 100;  // Nanoseconds for a line.
  const Compressed& in = task.in;
  const Range span{task.first, task.first + task.count};
  const Scratch<int64_t> sources(in.all_lines());
  const int64_t index_bytes = in.plain.wide ? 8 : 4;
  parallel_ranges(in.all_lines(), kSearch, [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      // Where the two ends would be if the entries were spread evenly.
      const Range ahead = in.checked_line(smaller(line + kLinesAhead, end - 1));
      const double share = static_cast<double>(ahead.size()) / static_cast<double>(in.width);
      for (const int64_t place : {span.begin, span.end}) {
        const auto guess = ahead.begin + static_cast<int64_t>(share * static_cast<double>(place));
        prefetch(in.plain.data, guess * index_bytes - 32);
        prefetch(in.plain.data, guess * index_bytes + 32);
      }
      const Range all = in.checked_line(line);
      const int64_t first = near_first_at_least(in, all, span.begin);
      sources.data()[line] = first;
      task.starts[line + 1] = larger(near_first_at_least(in, all, span.end), first) - first;
    }
  });
  const auto [plain, values] = task.allocate();
  const int64_t each = task.starts[in.all_lines()] / in.all_lines();
  with_mover(task, values, [&, plain = plain](const auto& move) {
    parallel_ranges(in.all_lines(), 10 + each, [&](int64_t begin, int64_t end) {
      for (int64_t line = begin; line < end; ++line) {
        const int64_t ahead = sources.data()[smaller(line + kLinesAhead, end - 1)];
        for (int64_t entry = ahead; entry <= ahead + smaller<int64_t>(each, 128); entry += 8) {
          prefetch(in.plain.data, entry * index_bytes);
          prefetch(task.values, entry * task.value_bytes);
        }
        const int64_t shift = sources.data()[line] - task.starts[line];
        for (int64_t to = task.starts[line], last = task.starts[line + 1]; to < last; ++to) {
          plain.set(to, in.plain[to + shift] - span.begin);
          move(to, to + shift);
        }
      }
    });
  });
}

}  // namespace

void select_places(Stream, const PlaceSelection& task) {
  task.places != nullptr ? select_listed(task) : select_stretch(task);
}

}  // namespace sparse_ext::cpu
