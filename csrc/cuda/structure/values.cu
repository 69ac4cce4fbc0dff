// The portable kernels for values, and the long runs of repeats that their merge leaves out.
#include "core/portable/values.h"

#include "cuda/block.cuh"
#include "cuda/cuts.cuh"
#include "cuda/executor.cuh"
#include "cuda/kernels.h"
#include "cuda/scratch.h"

namespace sparse_ext::cuda {
namespace {

// The maps are cut into windows. A long run that starts in one takes in its last row.
constexpr int64_t kWindow = Executor::kLongestRun;
constexpr int kPieceBytes = 32;

// The first row of that run, or -1.
__device__ int64_t long_run_from(const MoveTask& task, int64_t window) {
  const int64_t begin = window * kWindow;
  const int64_t target = task.target[begin + kWindow - 1];
  if (task.target[begin + kWindow] != target || (begin > 0 && task.target[begin - 1] == target)) {
    return -1;
  }
  const int64_t first = first_at_least(task.target, begin, begin + kWindow - 1, target);
  return portable::is_longer_run(task, first, kWindow) ? first : -1;
}

// Long runs are added in two levels. The rows are cut into spans, and a span that lies within one
// run has its sums taken first, by a block of its own.
struct Spans {
  int64_t length;
  int64_t count;  // Whole ones. None if no run can fill one.
  Divisor pieces;
  Word16* sums;  // For each span, piece and number.

  template <class Sum>
  __device__ Sum& sum(int64_t span, int64_t piece, int column) const {
    return *reinterpret_cast<Sum*>(sums + (span * pieces.value() + piece) * kPieceBytes + column);
  }
};

__device__ int power_of_two_from(int count) {
  return 1 << (32 - __clz(count - 1));
}

// A block adds up kPieceBytes of some rows. Threads share those numbers, and then the rows. Both
// orders are fixed.
template <class T>
class PieceSum {
 public:
  using Sum = portable::WideSum<T>;

  __device__ PieceSum(const MoveTask& task, int64_t piece)
      : task_(task),
        piece_(piece),
        count_(static_cast<int>(
            smaller<int64_t>(kPieceBytes, task.row_bytes - piece * kPieceBytes) / sizeof(T))),
        width_(power_of_two_from(count_)),
        column_(Block().lane() & (width_ - 1)) {}

  __device__ void add_rows(Range rows) {
#pragma unroll 4
    for (int64_t i = first_of(rows); i < rows.end; i += kThreads / width_) {
      const int64_t source = task_.source != nullptr ? task_.source[i] : i;
      sum_.add(source < 0 ? T{} : *place_in<const T>(task_.in, source));
    }
  }

  __device__ void add_spans(const Spans& spans, Range which) {
#pragma unroll 1
    for (int64_t span = first_of(which); span < which.end; span += kThreads / width_) {
      sum_ = sum_ + spans.sum<Sum>(span, piece_, column_);
    }
  }

  __device__ void store_span(const Spans& spans, int64_t span) {
    if (reduce()) {
      spans.sum<Sum>(span, piece_, column_) = sum_;
    }
  }

  __device__ void store_row(int64_t target) {
    if (reduce()) {
      *place_in<T>(task_.out, target) = sum_.result();
    }
  }

 private:
  __device__ int64_t first_of(Range range) const {
    return column_ < count_ ? range.begin + Block().lane() / width_ : range.end;
  }

  template <class Number, class Byte>
  __device__ Number* place_in(Byte* rows, int64_t row) const {
    return reinterpret_cast<Number*>(rows + row * task_.row_bytes + piece_ * kPieceBytes) + column_;
  }

  // Whether this thread then has a column's sum.
  __device__ bool reduce() {
    sum_ = Block().reduce(
        sum_, [](Sum a, Sum b) { return a + b; }, width_);
    return Block().lane() < count_;
  }

  const MoveTask& task_;
  int64_t piece_;
  int count_;
  int width_;
  int column_;
  Sum sum_{};
};

__global__ void add_spans(const __grid_constant__ MoveTask task, Spans spans) {
  for (int64_t i = blockIdx.x; i < spans.count * spans.pieces.value(); i += gridDim.x) {
    const Division at = spans.pieces.split(i);
    const Range rows{at.quotient * spans.length, (at.quotient + 1) * spans.length};
    if (task.target[rows.begin] == task.target[rows.end - 1]) {
      portable::with_summand(task.element, [&](auto term) {
        PieceSum<decltype(term)> sum(task, at.remainder);
        sum.add_rows(rows);
        sum.store_span(spans, at.quotient);
      });
    }
  }
}

template <class T>
__device__ void add_long_run(const MoveTask& task, const Spans& spans, int64_t first,
                             int64_t piece) {
  const int64_t target = task.target[first];
  const int64_t end = first_at_least(task.target, first, task.count, target + 1);
  const Range whole{ceil_div(first, spans.length), smaller(end / spans.length, spans.count)};
  PieceSum<T> sum(task, piece);
#pragma unroll 1
  for (int side = 0; side < 2; ++side) {
    const Range within = whole.size() > 0
                             ? Range{whole.begin * spans.length, whole.end * spans.length}
                             : Range{end, end};
    sum.add_rows(side == 0 ? Range{first, within.begin} : Range{within.end, end});
  }
  sum.add_spans(spans, whole);
  sum.store_row(target);
}

// A thread looks at a window for one piece of the rows. Neighbouring ones go to different blocks.
// The merge before it has checked the maps.
__global__ void add_long_runs(const __grid_constant__ MoveTask task, Spans spans, int64_t items) {
  const Block block;
  const Divisor& pieces = spans.pieces;
  for (int64_t round = 0; round < items; round += thread_count()) {
    const auto item_of = [&](int lane) { return round + int64_t{lane} * gridDim.x + blockIdx.x; };
    const int64_t own = item_of(block.lane());
    block.help(own < items && long_run_from(task, pieces.divide(own)) >= 0, [&](int lane) {
      const Division at = pieces.split(item_of(lane));
      const int64_t first = long_run_from(task, at.quotient);
      portable::with_summand(task.element, [&](auto term) {
        add_long_run<decltype(term)>(task, spans, first, at.remainder);
      });
    });
  }
}

void merge(Stream stream, const MoveTask& task) {
  portable::merge<Executor>(stream, task);
  const int64_t longest_run = task.leaves_gaps ? task.count : task.count - task.targets + 1;
  if (task.target != nullptr && longest_run > kWindow) {
    constexpr int64_t kShortestSpan = 4096;
    const int64_t pieces = ceil_div(task.row_bytes, kPieceBytes);
    const int64_t length =
        larger(task.count / larger<int64_t>(4 * kBusyBlocks / pieces, 1), kShortestSpan);
    const int64_t count = longest_run > 2 * length ? task.count / length : 0;
    const Scratch<Word16> sums(stream, count * pieces * kPieceBytes);
    const Spans spans{length, count, Divisor(pieces), sums.data()};
    launch(Block::each(stream, count * pieces), add_spans, task, spans);
    const int64_t items = (task.count - 1) / kWindow * pieces;
    launch(Block::each(stream, items), add_long_runs, task, spans, items);
  }
}

}  // namespace

ValueKernels value_kernels() {
  ValueKernels table = portable::value_kernels<Executor>();
  table.merge = merge;
  return table;
}

}  // namespace sparse_ext::cuda
