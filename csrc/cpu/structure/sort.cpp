// A stable radix sort. One pass over memory splits the keys by their top bits, with each key's
// other bits and its tag (its index, or its value) joined in one item. Each bucket is then
// sorted in cache.
#include <algorithm>
#include <bit>
#include <numeric>
#include <tuple>

#include "cpu/kernels.h"
#include "cpu/runtime/parallel.h"
#include "cpu/runtime/partition.h"

namespace sparse_ext::cpu {
namespace {

constexpr int kMaxDigitBits = 11;
constexpr int64_t kBucketItems = 2048;     // Aimed at: two buffers of these fit the L1 cache.
constexpr int64_t kCachedItems = 1 << 16;  // A larger bucket is sorted by all threads.
constexpr int kCostPerItem = 4;

// Writes item(i) to `out` in the stable order of digit(i), and returns where each digit starts.
template <class Item, class Digit, class MakeItem>
std::vector<int64_t> partition(int64_t count, int bits, Digit digit, MakeItem item, Item* out) {
  const int threads = threads_for(static_cast<double>(count) * kCostPerItem);
  Partition partition(threads, int64_t{1} << bits);
  const auto for_each_share = [&](const auto visit) {
    on_threads(threads, [&](int thread) {
      const auto [own_digit, own_item, own_visit] =
          std::tuple(digit, item, visit);  // In registers.
      int64_t* cursors = partition.cursors(thread);
      const int64_t end = part_begin(count, threads, thread + 1);
      for (int64_t i = part_begin(count, threads, thread); i < end; ++i) {
        own_visit(cursors[own_digit(i)], own_item(i));
      }
    });
  };
  for_each_share([](int64_t& cursor, Item) { ++cursor; });
  std::vector<int64_t> starts = partition.start_at(0);
  for_each_share([out](int64_t& cursor, Item value) {
    const int64_t place = cursor++;
    prefetch(out + place, 64);
    out[place] = value;
  });
  return starts;
}

// Bits [low, high) of an item.
struct Bits {
  int low;
  int high;
};

// Calls pass(shift, width), lowest first, for even digits that cover the bits.
template <class Pass>
void for_each_digit(Bits bits, int widest, const Pass& pass) {
  for (int64_t left = ceil_div(larger(bits.high - bits.low, 0), widest); left > 0; --left) {
    const auto width = static_cast<int>(ceil_div(bits.high - bits.low, left));
    pass(bits.low, width);
    bits.low += width;
  }
}

template <class Item>
class BucketSorter {
 public:
  explicit BucketSorter(int tag_bits) : tag_bits_(tag_bits) {}

  // Returns the sorted items, which are in `items` or in this object. The top two digits nearly
  // sort keys that are spread out, and insertion does the rest; only if it does not are all used.
  const Item* sort_in_cache(Item* items, int64_t count) {
    if (count <= 32) {
      insertion_sort(items, count, INT64_MAX);
      return items;
    }
    first_.reserve(count);
    second_.reserve(count);
    const int widest = smaller(kMaxDigitBits - 2, bits_below(count));
    const Bits bits = differing_bits(items, count);
    if (bits.high - bits.low > 2 * widest) {
      items = sort_by(items, count, {bits.high - 2 * widest, bits.high}, widest);
      if (insertion_sort(items, count, count)) {
        return items;
      }
    }
    return sort_by(items, count, bits, widest);
  }

  const Item* sort_in_parallel(Item* items, int64_t count, Item* spare) const {
    for_each_digit(differing_bits(items, count), kMaxDigitBits - 1, [&](int shift, int width) {
      const uint32_t mask = (1U << width) - 1;
      partition(
          count, width, [=](int64_t i) { return static_cast<uint32_t>(items[i] >> shift) & mask; },
          [=](int64_t i) { return items[i]; }, spare);
      std::swap(items, spare);
    });
    return items;
  }

 private:
  Bits differing_bits(const Item* items, int64_t count) const {
    Item differing = 0;
    for (int64_t i = 1; i < count; ++i) {
      differing |= items[i] ^ items[0];
    }
    const auto key = static_cast<uint64_t>(differing >> tag_bits_);
    return {tag_bits_ + std::countr_zero(key), tag_bits_ + static_cast<int>(std::bit_width(key))};
  }

  // Stable. Gives up, and returns false, after about `budget` moves.
  bool insertion_sort(Item* items, int64_t count, int64_t budget) const {
    const Item tag_mask = (Item{1} << tag_bits_) - 1;
    for (int64_t i = 1; i < count && budget >= 0; ++i) {
      const Item item = items[i];
      if (items[i - 1] > (item | tag_mask)) {
        int64_t place = i;
        for (; place > 0 && items[place - 1] > (item | tag_mask); --place, --budget) {
          items[place] = items[place - 1];
        }
        items[place] = item;
      }
    }
    return budget >= 0;
  }

  Item* sort_by(Item* items, int64_t count, Bits bits, int widest) {
    for_each_digit(bits, widest, [&](int shift, int width) {
      Item* to = items == first_.data() ? second_.data() : first_.data();
      sort_by_digit(items, to, count, shift, (1U << width) - 1);
      items = to;
    });
    return items;
  }

  static void sort_by_digit(const Item* __restrict from, Item* __restrict to, int64_t count,
                            int shift, uint32_t mask) {
    uint32_t cursors[1 << kMaxDigitBits];
    std::fill_n(cursors, mask + 1, 0);
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) {
      ++cursors[static_cast<uint32_t>(from[i] >> shift) & mask];
    }
    std::exclusive_scan(cursors, cursors + mask + 1, cursors, 0U);
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) {
      to[cursors[static_cast<uint32_t>(from[i] >> shift) & mask]++] = from[i];
    }
  }

  int tag_bits_;
  Scratch<Item> first_;
  Scratch<Item> second_;
};

struct KeySplit {
  int top_bits;
  int low_bits;

  KeySplit(int64_t count, int64_t bound)
      : top_bits(
            std::min({bits_below(bound), kMaxDigitBits, bits_below(count / kBucketItems + 1)})),
        low_bits(bits_below(bound) - top_bits) {}
};

// Sorts the keys, and writes tag_of(i) to `tags` in their new order. `items` and `spare` hold
// `count` items each, and may be the memory of `tags` and of `keys`.
template <class Item, class Tag, class TagOf>
void radix_sort(int64_t* keys, int64_t count, KeySplit split, int tag_bits, TagOf tag_of, Tag* tags,
                Item* items, Item* spare) {
  const int low_bits = split.low_bits;
  const uint64_t low_mask = (uint64_t{1} << low_bits) - 1;
  const std::vector<int64_t> starts = partition(
      count, split.top_bits, [=](int64_t i) { return keys[i] >> low_bits; },
      [=](int64_t i) { return static_cast<Item>(keys[i] & low_mask) << tag_bits | tag_of(i); },
      items);

  const auto write_out = [=](int64_t bucket, const Item* sorted, int64_t begin, int64_t end) {
    const int shift = tag_bits;
    const int64_t top = bucket << low_bits;
    for (int64_t i = begin; i < end; ++i) {
      const Item item = *sorted++;
      keys[i] = top | static_cast<int64_t>(item >> shift);
      tags[i] = static_cast<Tag>(item & ((Item{1} << shift) - 1));
    }
  };
  const int64_t buckets = int64_t{1} << split.top_bits;
  const int64_t cached = larger(kCachedItems, 2 * count / buckets);
  parallel_ranges(buckets, 1 + count * kCostPerItem / buckets, [&](int64_t first, int64_t last) {
    BucketSorter<Item> sorter(tag_bits);
    for (int64_t bucket = first; bucket < last; ++bucket) {
      const int64_t begin = starts[bucket];
      const int64_t end = starts[bucket + 1];
      if (end - begin <= cached) {
        write_out(bucket, sorter.sort_in_cache(items + begin, end - begin), begin, end);
      }
    }
  });
  for (int64_t bucket = 0; bucket < buckets; ++bucket) {
    const int64_t first = starts[bucket];
    const int64_t size = starts[bucket + 1] - first;
    if (size > cached) {
      const Item* sorted =
          BucketSorter<Item>(tag_bits).sort_in_parallel(items + first, size, spare + first);
      parallel_ranges(size, 1, [&](int64_t begin, int64_t end) {
        write_out(bucket, sorted + begin, first + begin, first + end);
      });
    }
  }
}

template <class Tag, class TagOf>
void sort_tagged(int64_t* keys, int64_t count, int64_t bound, int tag_bits, TagOf tag_of,
                 Tag* tags) {
  const KeySplit split(count, bound);
  auto* spare = reinterpret_cast<uint64_t*>(keys);
  if (std::is_sorted(keys, keys + count)) {
    parallel_ranges(count, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        tags[i] = tag_of(i);
      }
    });
  } else if (split.low_bits + tag_bits > 64) {
    const Scratch<unsigned __int128> items(2 * count);
    radix_sort(keys, count, split, tag_bits, tag_of, tags, items.data(), items.data() + count);
  } else if constexpr (sizeof(Tag) == sizeof(uint64_t)) {
    radix_sort(keys, count, split, tag_bits, tag_of, tags, reinterpret_cast<uint64_t*>(tags),
               spare);
  } else {
    const Scratch<uint64_t> items(count);
    radix_sort(keys, count, split, tag_bits, tag_of, tags, items.data(), spare);
  }
}

}  // namespace

void sort(Stream, int64_t* keys, int64_t* order, int64_t count, int64_t bound) {
  sort_tagged(
      keys, count, bound, bits_below(count), [](int64_t i) { return i; }, order);
}

void sort_values(Stream stream, int64_t* keys, const char* values, char* sorted, int value_bytes,
                 int64_t count, int64_t bound) {
  with_word(value_bytes, [&](auto word) {
    using Word = decltype(word);
    if constexpr (sizeof(Word) <= 4) {
      const auto* words = reinterpret_cast<const Word*>(values);
      auto* out = reinterpret_cast<Word*>(sorted);
      const int free_bits = 64 - KeySplit(count, bound).low_bits;
      if (free_bits >= 8 * value_bytes || free_bits < bits_below(count)) {
        sort_tagged(
            keys, count, bound, 8 * value_bytes, [words](int64_t i) { return words[i]; }, out);
        return;
      }
      // Only an index fits beside the key. Wider items would take twice the memory.
      const Scratch<int64_t> order(count);
      sort(stream, keys, order.data(), count, bound);
      parallel_ranges(count, kCostPerItem, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          out[i] = words[order.data()[i]];
        }
      });
    }
  });
}

}  // namespace sparse_ext::cpu
