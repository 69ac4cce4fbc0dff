// The products that multigrid's set-up and the eigensolver spend their time in.
#include <algorithm>

#include "core/numbers.h"
#include "cpu/linalg/solvers.h"
#include "cpu/runtime/parallel.h"
#include "cpu/simd/routines.h"

namespace sparse_ext::cpu {
namespace {

// Some rows of a sparse product.
template <class T>
struct Rows {
  Range rows{};
  std::vector<int32_t> columns;
  std::vector<T> values;
};

// Gustavson's method. No branch in its inner loop depends on the data.
template <class T>
class RowAccumulator {
 public:
  explicit RowAccumulator(const WholeProduct& task)
      : task_(task),
        sums_(task.y.pattern.width),
        last_rows_(task.y.pattern.width, -1),
        met_(task.y.pattern.width + 1) {}

  void append(int64_t row, Rows<T>& out) {
    const Compressed& x = task_.x.pattern;
    const auto* offsets = static_cast<const int32_t*>(task_.y.pattern.offsets.data);
    const auto* columns = static_cast<const int32_t*>(task_.y.pattern.plain.data);
    const T* values = static_cast<const T*>(task_.y.values);
    T* sums = sums_.data();
    int32_t* met = met_.data();
    int64_t* last_rows = last_rows_.data();
    int64_t count = 0;
    for (int64_t entry = x.offsets[row], last = x.offsets[row + 1]; entry < last; ++entry) {
      const T factor = static_cast<const T*>(task_.x.values)[entry];
      const int64_t line = x.plain[entry];
      for (int64_t term = offsets[line], end = offsets[line + 1]; term < end; ++term) {
        const int32_t column = met[count] = columns[term];
        count += last_rows[column] != row ? 1 : 0;
        last_rows[column] = row;
        sums[column] += factor * values[term];
      }
    }
    const size_t first = out.columns.size();
    out.columns.resize(first + count);
    out.values.resize(first + count);
    sort(met, count, out.columns.data() + first);
    for (size_t i = first; i < first + count; ++i) {
      out.values[i] = sums[out.columns[i]];
      sums[out.columns[i]] = T{};
    }
    task_.starts[row + 1] = count;
  }

 private:
  // The columns differ, so a short row's places are their ranks, which vectors count.
  static void sort(const int32_t* columns, int64_t count, int32_t* sorted) {
    constexpr int64_t kShort = 64;
    if (count > kShort) {
      std::sort(sorted, std::copy_n(columns, count, sorted));
      return;
    }
    for (int64_t i = 0; i < count; ++i) {
      int32_t rank = 0;
      for (int64_t j = 0; j < count; ++j) {
        rank += columns[j] < columns[i] ? 1 : 0;
      }
      sorted[rank] = columns[i];
    }
  }

  const WholeProduct& task_;
  std::vector<T> sums_;
  std::vector<int64_t> last_rows_;
  std::vector<int32_t> met_;
};

template <class T>
void multiply_whole_as(const WholeProduct& task) {
  const Compressed& x = task.x.pattern;
  const double terms =
      1 + static_cast<double>(task.y.pattern.nse) / static_cast<double>(1 + task.y.pattern.lines);
  const double cost = 2 * terms * static_cast<double>(x.nse);
  const int threads = threads_for(cost);
  std::vector<Rows<T>> parts(16 * threads);
  on_threads_with_own_tasks(threads, std::ssize(parts), [&](const auto& for_each_task) {
    RowAccumulator<T> accumulator(task);
    for_each_task([&](int64_t i) {
      Rows<T>& part = parts[i];
      part.rows = {part_begin(x.lines, std::ssize(parts), i),
                   part_begin(x.lines, std::ssize(parts), i + 1)};
      for (int64_t row = part.rows.begin; row < part.rows.end; ++row) {
        accumulator.append(row, part);
      }
    });
  });
  const AssemblyTask::Arrays out = task.allocate();
  parallel_tasks(std::ssize(parts), cost, [&](int64_t i) {
    const int64_t first = task.starts[parts[i].rows.begin];
    std::ranges::copy(parts[i].columns, static_cast<int32_t*>(out.plain.data) + first);
    std::ranges::copy(parts[i].values, static_cast<T*>(out.values) + first);
  });
}

constexpr int64_t kRowsInCache = 48;

double cost_of_tall(TallMatrix x, int64_t columns) {
  return static_cast<double>(x.rows * x.columns) * static_cast<double>(columns) / 8;
}

// The tiles go down a strip's columns, which no prefetcher follows.
void prefetch_strip(TallMatrix x, int64_t first) {
  constexpr int64_t kInALine = 64 / sizeof(double);
  for (int64_t row = first; row < smaller(first + kRowsInCache, x.rows); ++row) {
    for (int64_t column = 0; column < x.columns; column += kInALine) {
      __builtin_prefetch(x.data + row * x.stride + column, 0, /*locality=*/2);
    }
  }
}

}  // namespace

void multiply_whole(Stream, const WholeProduct& task) {
  with_field(task.x.element, [&]<class T>(T) { multiply_whole_as<T>(task); });
}

void multiply_tall(Stream, TallMatrix x, TallMatrix y, TallMatrix out, bool adds) {
  const auto multiply = simd::arithmetic<double>().multiply_dense;
  const int64_t strips = ceil_div(x.rows, kRowsInCache);
  on_threads_with_own_tasks(threads_for(cost_of_tall(x, y.columns)), strips,
                            [&](const auto& for_each_task) {
                              for_each_task([&](int64_t strip) {
                                const int64_t row = strip * kRowsInCache;
                                prefetch_strip(x, row);
                                multiply({{x.data + row * x.stride, x.stride, 1},
                                          y.data,
                                          y.stride,
                                          out.data + row * out.stride,
                                          out.stride,
                                          smaller(kRowsInCache, x.rows - row),
                                          y.columns,
                                          x.columns,
                                          adds});
                              });
                            });
}

void correlate_tall(Stream, TallMatrix x, TallMatrix y, TallMatrix out) {
  constexpr int64_t kMostParts = 32;
  const auto multiply = simd::arithmetic<double>().multiply_dense;
  const int64_t size = x.columns * y.columns;
  const int64_t parts = smaller(kMostParts, ceil_div(x.rows, 8 * kRowsInCache));
  std::vector<double> sums(parts * size);
  const int threads = size == 0 ? 1 : threads_for(cost_of_tall(x, y.columns));
  on_threads_with_own_tasks(threads, size == 0 ? 0 : parts, [&](const auto& for_each_task) {
    for_each_task([&](int64_t part) {
      const int64_t end = part_begin(x.rows, parts, part + 1);
      for (int64_t row = part_begin(x.rows, parts, part); row < end; row += kRowsInCache) {
        prefetch_strip(x, row + kRowsInCache);
        prefetch_strip(y, row + kRowsInCache);
        multiply({{x.data + row * x.stride, 1, x.stride},
                  y.data + row * y.stride,
                  y.stride,
                  sums.data() + part * size,
                  y.columns,
                  x.columns,
                  y.columns,
                  smaller(kRowsInCache, end - row),
                  /*adds=*/true});
      }
    });
  });
  for (int64_t i = 0; i < size; ++i) {
    double total = 0;
    for (int64_t part = 0; part < parts; ++part) {
      total += sums[part * size + i];
    }
    out.data[i / y.columns * out.stride + i % y.columns] = total;
  }
}

}  // namespace sparse_ext::cpu
