// A stable radix sort. One pass over memory splits the keys by their top bits, with each key's
// other bits and its index packed into one item; each bucket is then sorted in cache.
#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace sparse_ext::cpu {
namespace {

constexpr int kMaxDigitBits = 11;
constexpr int64_t kBucketItems = 4096;       // Aimed at: two buffers of these fit the L1 cache.
constexpr int64_t kCachedItems = 1 << 16;    // A larger bucket is sorted by all threads.
constexpr int64_t kComparisonSortItems = 96;
constexpr int kCostPerItem = 4;

int bits_below(int64_t bound) {
  return bound <= 1 ? 0 : static_cast<int>(std::bit_width(static_cast<uint64_t>(bound - 1)));
}

// Writes item(i) to `out` in the stable order of digit(i), and returns where each digit starts.
template <class Item, class Digit, class MakeItem>
std::vector<int64_t> partition(int64_t count, int bits, Digit digit, MakeItem item, Item* out) {
  const int64_t digits = int64_t{1} << bits;
  const int threads = threads_for(static_cast<double>(count) * kCostPerItem);
  std::vector<int64_t> cursors(threads * digits);
  const auto for_each_share = [&](const auto& visit) {
    on_threads(threads, [&, digit, item](int thread) {
      int64_t* own = &cursors[thread * digits];
      const int64_t end = part_begin(count, threads, thread + 1);
      for (int64_t i = part_begin(count, threads, thread); i < end; ++i) {
        visit(own[digit(i)], item(i));
      }
    });
  };
  for_each_share([](int64_t& cursor, Item) { ++cursor; });
  std::vector<int64_t> starts(digits + 1, count);
  for (int64_t value = 0, total = 0; value < digits; ++value) {
    starts[value] = total;
    for (int thread = 0; thread < threads; ++thread) {
      total += std::exchange(cursors[thread * digits + value], total);
    }
  }
  for_each_share([out](int64_t& cursor, Item value) {
    __builtin_prefetch(out + cursor + 16, 1);
    out[cursor++] = value;
  });
  return starts;
}

template <class Item>
class BucketSorter {
 public:
  BucketSorter(int index_bits, int key_bits) : index_bits_(index_bits), key_bits_(key_bits) {}

  // Returns the sorted items, which are in `items` or in this object.
  const Item* sort_in_cache(Item* items, int64_t count) {
    if (count <= kComparisonSortItems) {
      std::sort(items, items + count);
      return items;
    }
    Item* buffers[2] = {first_.reserve(count), second_.reserve(count)};
    const Item* from = items;
    int next = 0;
    for_each_digit(items, count, smaller(kMaxDigitBits, bits_below(count)), [&](int shift, int bits) {
      const uint32_t mask = (1U << bits) - 1;
      uint32_t cursors[1 << kMaxDigitBits];
      std::fill_n(cursors, mask + 1, 0);
      for (int64_t i = 0; i < count; ++i) {
        ++cursors[static_cast<uint32_t>(from[i] >> shift) & mask];
      }
      std::exclusive_scan(cursors, cursors + mask + 1, cursors, 0U);
      Item* to = buffers[next];
      for (int64_t i = 0; i < count; ++i) {
        to[cursors[static_cast<uint32_t>(from[i] >> shift) & mask]++] = from[i];
      }
      from = to;
      next ^= 1;
    });
    return from;
  }

  const Item* sort_in_parallel(Item* items, int64_t count, Item* spare) const {
    for_each_digit(items, count, kMaxDigitBits - 1, [&](int shift, int bits) {
      const uint32_t mask = (1U << bits) - 1;
      partition(
          count, bits, [=](int64_t i) { return static_cast<uint32_t>(items[i] >> shift) & mask; },
          [=](int64_t i) { return items[i]; }, spare);
      std::swap(items, spare);
    });
    return items;
  }

 private:
  // Calls pass(shift, bits), lowest first, for digits that cover the key bits in which items differ.
  template <class Pass>
  void for_each_digit(const Item* items, int64_t count, int most_bits, const Pass& pass) const {
    Item differing = 0;
    for (int64_t i = 1; i < count; ++i) {
      differing |= items[i] ^ items[0];
    }
    const auto key = static_cast<uint64_t>(differing >> index_bits_);
    int low = std::countr_zero(key | uint64_t{1} << key_bits_);
    const int high = static_cast<int>(std::bit_width(key));
    for (auto left = static_cast<int>(ceil_div(larger(high - low, 0), most_bits)); left > 0; --left) {
      const auto bits = static_cast<int>(ceil_div(high - low, left));
      pass(index_bits_ + low, bits);
      low += bits;
    }
  }

  int index_bits_;
  int key_bits_;
  Scratch<Item> first_;
  Scratch<Item> second_;
};

// `items` and `spare` hold `count` items each, and may be the memory of `order` and `keys`.
template <class Item>
void radix_sort(int64_t* keys, int64_t* order, int64_t count, int top_bits, int low_bits,
                Item* items, Item* spare) {
  const int index_bits = bits_below(count);
  const uint64_t low_mask = (uint64_t{1} << low_bits) - 1;
  const std::vector<int64_t> starts = partition(
      count, top_bits, [=](int64_t i) { return keys[i] >> low_bits; },
      [=](int64_t i) { return static_cast<Item>(keys[i] & low_mask) << index_bits | i; }, items);

  const auto unpack = [=](int64_t bucket, const Item* sorted, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const Item item = *sorted++;
      keys[i] = bucket << low_bits | static_cast<int64_t>(item >> index_bits);
      order[i] = static_cast<int64_t>(item & ((Item{1} << index_bits) - 1));
    }
  };
  const int64_t buckets = int64_t{1} << top_bits;
  const int threads = threads_for(static_cast<double>(count) * kCostPerItem);
  const int64_t cached = larger(kCachedItems, 2 * count / buckets);
  TaskQueue queue(buckets);
  on_threads(threads, [&](int) {
    BucketSorter<Item> sorter(index_bits, low_bits);
    for (int64_t bucket = 0; queue.take(bucket);) {
      const int64_t begin = starts[bucket];
      const int64_t end = starts[bucket + 1];
      if (end - begin <= cached) {
        unpack(bucket, sorter.sort_in_cache(items + begin, end - begin), begin, end);
      }
    }
  });
  for (int64_t bucket = 0; bucket < buckets; ++bucket) {
    const int64_t first = starts[bucket];
    const int64_t size = starts[bucket + 1] - first;
    if (size > cached) {
      const Item* sorted = BucketSorter<Item>(index_bits, low_bits)
                               .sort_in_parallel(items + first, size, spare + first);
      parallel_ranges(size, 1, [&](int64_t begin, int64_t end) {
        unpack(bucket, sorted + begin, first + begin, first + end);
      });
    }
  }
}

}  // namespace

void sort(Stream, int64_t* keys, int64_t* order, int64_t count, int64_t bound) {
  if (std::is_sorted(keys, keys + count)) {
    parallel_ranges(count, 1, [&](int64_t begin, int64_t end) {
      std::iota(order + begin, order + end, begin);
    });
    return;
  }
  const int key_bits = bits_below(bound);
  const int top_bits = std::min({key_bits, kMaxDigitBits, bits_below(count / kBucketItems + 1)});
  const int low_bits = key_bits - top_bits;
  if (low_bits + bits_below(count) <= 64) {
    radix_sort(keys, order, count, top_bits, low_bits, reinterpret_cast<uint64_t*>(order),
               reinterpret_cast<uint64_t*>(keys));
  } else {
    const Scratch<unsigned __int128> items(2 * count);
    radix_sort(keys, order, count, top_bits, low_bits, items.data(), items.data() + count);
  }
}

}  // namespace sparse_ext::cpu
