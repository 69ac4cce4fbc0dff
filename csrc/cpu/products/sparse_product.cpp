// Sparse x sparse, a line of the result at a time: first its pattern, then its values.
#include "core/portable/sparse_product.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/runtime/parallel.h"

namespace sparse_ext::cpu {
namespace {

// Asks for the line of y that an entry of `user` some way ahead names, and before that its offsets.
template <int kValueBytes = 0>
SPARSE_HD void prefetch_line(const SparseProductTask& task, const Compressed& user, int64_t entry) {
  constexpr int64_t kAhead = 12;
  constexpr int64_t kMostEntries = 16;
  const Compressed& y = task.y;
  const int shift = y.plain.wide ? 3 : 2;
  const int64_t last = user.nse - 1;
  prefetch(y.offsets.data, static_cast<uint64_t>(user.plain[smaller(entry + 2 * kAhead, last)])
                               << shift);
  const Range ys = y.checked_line(user.checked_plain(smaller(entry + kAhead, last)));
  for (const int64_t each : {ys.begin, smaller(ys.end, ys.begin + kMostEntries)}) {
    prefetch(y.plain.data, each << shift);
    if constexpr (kValueBytes > 0) {
      prefetch(task.y_values, each * kValueBytes);
    }
  }
}

double terms_of_an_entry(const SparseProductTask& task) {
  return 1 + static_cast<double>(task.y.nse) / static_cast<double>(1 + task.y.all_lines());
}

// The columns of one line of the result. They are marked in a bitmap, with a second one for its
// words, from which they come out sorted. Where a bitmap would be mostly empty they are sorted.
template <class Index>
class Columns {
 public:
  explicit Columns(const SparseProductTask& task) : task_(task) {
    const int64_t words = task.y.width / 64 + 1;
    if (words <= task.x.nse + task.y.nse + task.x.all_lines()) {
      bits_.resize(words);
      used_words_.resize(words / 64 + 1);
    }
  }

  int64_t count(int64_t line) {
    const Range xs = task_.x.checked_line(line);
    if (xs.size() <= 1) {
      return xs.size() == 0 ? 0 : task_.y.checked_line(task_.x.plain[xs.begin]).size();
    }
    if (bits_.empty()) {
      return sort(xs);
    }
    uint64_t* bits = bits_.data();
    int64_t count = 0;
    int64_t terms = 0;
    for_each_term<true>(xs, [&](uint64_t column) {
      const uint64_t bit = uint64_t{1} << column % 64;
      count += (bits[column / 64] & bit) == 0 ? 1 : 0;
      bits[column / 64] |= bit;
      ++terms;
    });
    if (terms > std::ssize(bits_) / 4) {
      std::fill(bits_.begin(), bits_.end(), 0);
    } else {
      for_each_term<false>(xs, [&](uint64_t column) { bits[column / 64] = 0; });
    }
    return count;
  }

  void write(int64_t line) {
    const Range xs = task_.x.checked_line(line);
    const Range outs = task_.out.checked_line(line);
    if (bits_.empty() || std::ssize(used_words_) > 32 * outs.size()) {
      sort(xs);
      for (int64_t i = 0; i < outs.size(); ++i) {
        task_.out.plain.set(outs.begin + i, sorted_[i]);
      }
      return;
    }
    uint64_t* bits = bits_.data();
    uint64_t* used_words = used_words_.data();
    for_each_term<true>(xs, [&](uint64_t column) {
      bits[column / 64] |= uint64_t{1} << column % 64;
      used_words[column / 4096] |= uint64_t{1} << column / 64 % 64;
    });
    const IndexArray plain = task_.out.plain;
    for (int64_t top = 0, entry = outs.begin; entry < outs.end; ++top) {
      for (uint64_t used = std::exchange(used_words[top], 0); used != 0; used &= used - 1) {
        const int64_t word = top * 64 + __builtin_ctzll(used);
        uint64_t left = std::exchange(bits[word], 0);
        do {
          plain.set(entry++, word * 64 + __builtin_ctzll(left));
          left &= left - 1;
        } while (left != 0);
      }
    }
  }

 private:
  template <bool kPrefetches, class F>
  void for_each_term(Range xs, const F& f) const {
    const auto* offsets = static_cast<const Index*>(task_.y.offsets.data);
    const auto* plain = static_cast<const Index*>(task_.y.plain.data);
    for (int64_t entry = xs.begin; entry < xs.end; ++entry) {
      if constexpr (kPrefetches) {
        prefetch_line(task_, task_.x, entry);
      }
      const int64_t line = task_.x.plain[entry];
      for (int64_t term = offsets[line], end = offsets[line + 1]; term < end; ++term) {
        f(plain[term]);
      }
    }
  }

  int64_t sort(Range xs) {
    sorted_.clear();
    for_each_term<true>(xs, [&](Index column) { sorted_.push_back(column); });
    std::sort(sorted_.begin(), sorted_.end());
    return std::unique(sorted_.begin(), sorted_.end()) - sorted_.begin();
  }

  const SparseProductTask& task_;
  std::vector<uint64_t> bits_;
  std::vector<uint64_t> used_words_;
  std::vector<Index> sorted_;
};

// Calls f(columns, line) for each line.
template <class Index, class F>
void for_each_line(const SparseProductTask& task, const F& f) {
  on_threads_with_lines(task.x, 4 * terms_of_an_entry(task), [&](const auto& for_each_part) {
    Columns<Index> columns(task);
    for_each_part([&](Range lines) {
      for (int64_t line = lines.begin; line < lines.end; ++line) {
        f(columns, line);
      }
    });
  });
}

// Counts a sample of the lines, each drawn by a bound on its size.
template <class Index>
void refuse_if_far_too_large(const SparseProductTask& task, int64_t most) {
  constexpr int kSamples = 128;
  const auto bound_of = [&](int64_t line) {
    const Range xs = task.x.checked_line(line);
    int64_t terms = 0;
    for (int64_t entry = xs.begin; entry < xs.end; ++entry) {
      terms += task.y.checked_line(task.x.plain[entry]).size();
    }
    return static_cast<double>(smaller(terms, task.y.width));
  };
  int64_t longest = 0;
  for (int64_t line = 0; line < task.y.all_lines(); ++line) {
    longest = larger(longest, task.y.offsets[line + 1] - task.y.offsets[line]);
  }
  double total = 0;
  for (int64_t line = 0; task.x.nse > most / (longest + 1) && line < task.x.all_lines(); ++line) {
    total += bound_of(line);
  }
  if (total <= static_cast<double>(most)) {
    return;
  }
  Columns<Index> columns(task);
  double estimate = 0;
  double before = total / kSamples / 2;
  for (int64_t line = 0; line < task.x.all_lines(); ++line) {
    const double bound = bound_of(line);
    const auto draws = static_cast<int64_t>((before + bound) / total * kSamples) -
                       static_cast<int64_t>(before / total * kSamples);
    if (draws > 0) {
      estimate += static_cast<double>(draws * columns.count(line)) / bound * total / kSamples;
    }
    before += bound;
  }
  SPARSE_REQUIRE(estimate < 1.25 * static_cast<double>(most), "the result is too large",
                 ": it would have about ", static_cast<int64_t>(smaller(estimate + 0.5, 0x1p62)),
                 " entries, and the memory holds ", most);
}

template <class F>
void with_index_of(const Compressed& pattern, const F& f) {
  pattern.plain.wide ? f(int64_t{}) : f(int32_t{});
}

struct Alone {
  static constexpr int size() { return 1; }
  static constexpr int lane() { return 0; }
  static void sync() {}
};

// Finds a line's entries by the low bits of their indices, in a table that stays in cache.
class HashedLine {
 public:
  static constexpr int64_t kAdvantage = 16;

  // `slots` is all zeros, and is so again afterwards.
  HashedLine(const Compressed& pattern, Range entries, std::vector<int32_t>& slots)
      : pattern_(pattern), entries_(entries) {
    constexpr int64_t kSlotsPerEntry = 32;
    constexpr int64_t kMostSlots = 1 << 24;
    const auto count = std::bit_ceil(static_cast<uint64_t>(std::min(
        {kSlotsPerEntry * smaller(entries.size(), kMostSlots), pattern.width, kMostSlots})));
    slots.resize(larger<size_t>(slots.size(), count));
    slots_ = slots.data();
    mask_ = static_cast<int64_t>(count - 1);
    for (int64_t i = 0; i < entries.size(); ++i) {
      int32_t& slot = slots_[pattern.plain[entries.begin + i] & mask_];
      slot = slot == 0 && i < kMostSlots ? static_cast<int32_t>(i + 1) : kSeveral;
    }
  }

  HashedLine(const HashedLine&) = delete;
  HashedLine& operator=(const HashedLine&) = delete;

  ~HashedLine() {
    for (int64_t entry = entries_.begin; entry < entries_.end; ++entry) {
      slots_[pattern_.plain[entry] & mask_] = 0;
    }
  }

  int64_t find(int64_t plain) const {
    const int32_t slot = slots_[plain & mask_];
    if (slot == kSeveral) [[unlikely]] {
      return pattern_.find(entries_, plain);
    }
    const int64_t entry = entries_.begin + slot - 1;
    return slot > 0 && pattern_.plain[entry] == plain ? entry : -1;
  }

 private:
  static constexpr int32_t kSeveral = -1;

  const Compressed& pattern_;
  Range entries_;
  int32_t* slots_;
  int64_t mask_;
};

template <class T, bool kIsSingle>
__attribute__((flatten)) void multiply_lines(const SparseProductTask& given, Range lines,
                                             std::vector<int32_t>& slots) {
  const SparseProductTask task = given;
  const Compressed indexed = task.transposes ? task.x : task.out;
  const Compressed user = task.transposes ? task.out : task.x;
  for (int64_t line = lines.begin; line < lines.end; ++line) {
    const Range uses = user.checked_line(line);
    for (int64_t entry = uses.begin; kIsSingle && entry < uses.end; ++entry) {
      prefetch_line<sizeof(T)>(task, user, entry);
    }
    if (uses.size() > 0) {
      portable::multiply_sparse_line<T, kIsSingle>(
          task, task.x.checked_line(line), task.out.checked_line(line), Alone{},
          HashedLine(indexed, indexed.checked_line(line), slots));
    }
  }
}

}  // namespace

void count_product(Stream, const SparseProductTask& task, int64_t most, int64_t* starts) {
  with_index_of(task.y, [&](auto index) {
    refuse_if_far_too_large<decltype(index)>(task, most);
    for_each_line<decltype(index)>(
        task, [&](auto& columns, int64_t line) { starts[line + 1] = columns.count(line); });
  });
}

void write_product_pattern(Stream, const SparseProductTask& task) {
  with_index_of(task.y, [&](auto index) {
    for_each_line<decltype(index)>(task, [](auto& columns, int64_t line) { columns.write(line); });
  });
}

void multiply_sparse(Stream, const SparseProductTask& task) {
  const int64_t volume = task.rows * task.depth * task.columns;
  const double weight = terms_of_an_entry(task) * (4 + static_cast<double>(volume) / 4);
  with_wide_number(task.element, [&](auto number) {
    using T = decltype(number);
    on_threads_with_lines(task.transposes ? task.out : task.x, weight, [&](const auto& for_each) {
      std::vector<int32_t> slots;
      for_each([&](Range lines) {
        (volume == 1 ? multiply_lines<T, true> : multiply_lines<T, false>)(task, lines, slots);
      });
    });
  });
}

}  // namespace sparse_ext::cpu
