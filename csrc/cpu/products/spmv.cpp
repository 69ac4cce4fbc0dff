// Sparse @ a few vectors. Memory bounds this, so the values are read once, as they lie, and widened
// in registers.
#include <algorithm>
#include <atomic>

#include "cpu/kernels.h"
#include "cpu/runtime/operands.h"

namespace sparse_ext::cpu {
namespace {

constexpr int64_t kRowsAtOnce = 64;
constexpr int64_t kWordBits = 64;

// One thread's part.
template <class Stored>
class VectorWorker {
  using T = Accumulator<Stored>;

 public:
  VectorWorker(const SpmmTask& task, int64_t words)
      : task_(task),
        pattern_(task.pattern),
        arithmetic_(simd::arithmetic<Stored>()),
        words_(words),
        length_(words > 0 ? words * kWordBits
                          : pattern_.width * larger(task.block_columns, arithmetic_.lanes)),
        strip_lines_(ceil_div(kRowsAtOnce, task.block_rows)),
        stride_(strip_lines_ * task.block_rows),
        pass_columns_(words > 0 ? ceil_div(task.columns,
                                           ceil_div(task.columns, simd::routines().bitmap_vectors))
                                : simd::kVectorsAtOnce),
        vectors_(length_ * task.columns),
        sums_(stride_ * task.columns) {}

  // `lines` count through the batch. False if the bitmap cannot serve.
  bool run(Range lines) {
    for (int64_t next = lines.begin; next < lines.end;) {
      const int64_t batch = next / pattern_.lines;
      const int64_t first = next % pattern_.lines;
      const int64_t count = std::min({strip_lines_, lines.end - next, pattern_.lines - first});
      const int64_t line = task_.matrix(batch) * pattern_.lines + first;
      const Stored* values = tile_at<const Stored>(task_.values, batch, 0, 0).data;
      if (!stage(tile_at<const Stored>(task_.dense, batch, 0, 0))) {
        return false;
      }
      words_ > 0 ? by_bitmap(values, {line, line + count}) : by_dots(values, {line, line + count});
      const int64_t rows = count * task_.block_rows;
      finish_sums<Stored>(task_, line, {sums_.data(), 1, stride_}, rows, task_.columns);
      arithmetic_.narrow({sums_.data(), 1, stride_},
                         tile_at<Stored>(task_.out, batch, first * task_.block_rows, 0), rows,
                         task_.columns);
      next += count;
    }
    return true;
  }

 private:
  // Calls f(first column, count) for the vectors that share a pass.
  template <class F>
  void for_each_pass(const F& f) const {
    for (int64_t column = 0; column < task_.columns; column += pass_columns_) {
      f(column, smaller(pass_columns_, task_.columns - column));
    }
  }

  // The bitmap's kernel multiplies zeros, which an infinity or NaN would not leave at zero.
  bool stage(simd::Tile<const Stored> dense) {
    if (std::exchange(staged_, dense.data) == dense.data) {
      return true;
    }
    const int64_t lanes = arithmetic_.lanes;
    const int64_t depth = pattern_.width * task_.block_columns;
    const int64_t run = words_ > 0 ? lanes : smaller(task_.block_columns, lanes);
    if (words_ > 0 && depth < length_) {
      std::fill_n(vectors_.data(), length_ * task_.columns, T{});
    }
    for_each_pass([&](int64_t column, int64_t count) {
      for (int64_t place = 0; place < count * lanes; place += run) {
        const Stored* from = dense.data + (column + place / lanes) * dense.column_stride;
        T* to = vectors_.data() + column * length_ + place;
        const int64_t whole = depth / run;
        arithmetic_.widen({from, run * dense.row_stride, dense.row_stride}, {to, count * lanes, 1},
                          whole, run);
        for (int64_t row = whole * run; row < depth; ++row) {
          to[whole * count * lanes + row % run] = static_cast<T>(from[row * dense.row_stride]);
        }
      }
    });
    return words_ == 0 || arithmetic_.are_finite(vectors_.data(), length_ * task_.columns);
  }

  void by_dots(const Stored* values, Range lines) {
    check_lines(pattern_, lines, task_.check);
    for (int64_t line = lines.begin; line < lines.end; ++line) {
      for_each_pass([&](int64_t column, int64_t count) {
        arithmetic_.multiply_block_dots(
            {.plain = pattern_.plain,
             .entries = {pattern_.offsets[line], pattern_.offsets[line + 1]},
             .values = values,
             .block_rows = task_.block_rows,
             .block_columns = task_.block_columns,
             .vectors = vectors_.data() + column * length_,
             .count = count,
             .out = sums_.data() + column * stride_ + (line - lines.begin) * task_.block_rows,
             .out_stride = stride_});
      });
    }
  }

  void by_bitmap(const Stored* values, Range lines) {
    const uint64_t* bits = bits_of(lines);
    // A row is read as far as its bits say, and a register further. Near the end of the values
    // that goes through a copy.
    const int64_t reach = length_ + arithmetic_.lanes;
    const int64_t tail = larger<int64_t>(pattern_.nse - reach, 0);
    const Stored* rows[kRowsAtOnce];
    for (int64_t line = lines.begin; line < lines.end; ++line) {
      const int64_t first = pattern_.checked_entries(line, line + 1).begin;
      if (first >= tail && std::exchange(copied_, values) != values) {
        Stored* copy = tail_.reserve(2 * reach);
        std::fill(std::copy(values + tail, values + pattern_.nse, copy), copy + 2 * reach,
                  Stored{});
      }
      rows[line - lines.begin] = first < tail ? values + first : tail_.data() + (first - tail);
    }
    for_each_pass([&](int64_t column, int64_t count) {
      arithmetic_.multiply_bitmap({.bitmap = bits,
                                   .words = words_,
                                   .rows = lines.size(),
                                   .values = rows,
                                   .vectors = vectors_.data() + column * length_,
                                   .count = count,
                                   .out = sums_.data() + column * stride_,
                                   .out_stride = stride_});
    });
  }

  // Bits that are not kept are made in cache, so that every call adds in the same order.
  const uint64_t* bits_of(Range lines) {
    if (task_.bitmap != nullptr) {
      return task_.bitmap + lines.begin * words_;
    }
    write_bits(pattern_, lines, flags_.reserve(length_), bits_.reserve(kRowsAtOnce * words_));
    return bits_.data();
  }

  const SpmmTask& task_;
  const Compressed& pattern_;
  const simd::Arithmetic<Stored>& arithmetic_;
  int64_t words_;   // Of a line's bits, or 0 for blocks.
  int64_t length_;  // Of a staged vector.
  int64_t strip_lines_;
  int64_t stride_;
  int64_t pass_columns_;
  Scratch<T> vectors_;
  Scratch<T> sums_;  // Column-major.
  Scratch<Stored> tail_;
  Scratch<uint8_t> flags_;
  Scratch<uint64_t> bits_;
  const Stored* staged_ = nullptr;
  const Stored* copied_ = nullptr;
};

template <class Stored>
bool multiply_few_columns(const SpmmTask& task, int64_t words) {
  const int64_t lines = task.matrix.count * task.pattern.lines;
  const double elements =
      static_cast<double>(task.pattern.nse * task.block_rows * task.block_columns) *
      static_cast<double>(task.matrix.count) / static_cast<double>(task.pattern.matrices);
  const int threads = threads_for(elements * (0.3 + 0.1 * static_cast<double>(task.columns)));
  std::atomic<bool> has_served = true;
  const int64_t parts = smaller<int64_t>(lines, threads == 1 ? 1 : 8 * threads);
  on_threads_with_own_tasks(threads, parts, [&](const auto& for_each_task) {
    VectorWorker<Stored> worker(task, words);
    for_each_task([&](int64_t part) {
      if (has_served &&
          !worker.run({part_begin(lines, parts, part), part_begin(lines, parts, part + 1)})) {
        has_served = false;
      }
    });
  });
  return has_served;
}

}  // namespace

bool multiply_by_bitmap(const SpmmTask& task) {
  bool has_served = false;
  with_real(task.element, [&](auto stored) {
    has_served = multiply_few_columns<decltype(stored)>(task, words_of_a_line(task.pattern));
  });
  return has_served;
}

void multiply_by_block_dots(const SpmmTask& task) {
  with_real(task.element,
            [&](auto stored) { multiply_few_columns<decltype(stored)>(task, /*words=*/0); });
}

}  // namespace sparse_ext::cpu
