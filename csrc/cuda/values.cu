// The portable kernels for values, and the long runs of repeats that their merge leaves out.
#include "core/portable/values.h"

#include "cuda/block.cuh"
#include "cuda/executor.cuh"
#include "cuda/kernels.h"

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

// Threads share a piece's numbers, and then the rows. Both orders are fixed.
template <class T>
__device__ void add_long_run(const MoveTask& task, int64_t first, int64_t piece) {
  using Sum = portable::WideSum<T>;
  const Block block;
  const int64_t target = task.target[first];
  const int64_t end = first_at_least(task.target, first, task.count, target + 1);
  const int64_t begin = piece * kPieceBytes;
  const auto count =
      static_cast<int>(smaller<int64_t>(kPieceBytes, task.row_bytes - begin) / sizeof(T));
  const int width = 1 << (32 - __clz(count - 1));
  const int column = block.lane() & (width - 1);
  Sum sum{};
#pragma unroll 1
  for (int64_t i = first + block.lane() / width; column < count && i < end;
       i += block.size() / width) {
    const int64_t source = task.source != nullptr ? task.source[i] : i;
    if (source >= 0) {
      sum.add(reinterpret_cast<const T*>(task.in + source * task.row_bytes + begin)[column]);
    }
  }
  const auto join = [](Sum a, Sum b) {
    a.join(b);
    return a;
  };
  sum = block.reduce(sum, join, width);
  if (block.lane() < count) {
    reinterpret_cast<T*>(task.out + target * task.row_bytes + begin)[column] = sum.result();
  }
}

// A thread looks at a window for one piece of the rows. Neighbouring ones go to different blocks.
// The merge before it has checked the maps.
__global__ void add_long_runs(const __grid_constant__ MoveTask task, Divisor pieces,
                              int64_t items) {
  const Block block;
  for (int64_t round = 0; round < items; round += thread_count()) {
    const auto item_of = [&](int lane) { return round + int64_t{lane} * gridDim.x + blockIdx.x; };
    const int64_t own = item_of(block.lane());
    block.help(own < items && long_run_from(task, pieces.divide(own)) >= 0, [&](int lane) {
      const Division at = pieces.split(item_of(lane));
      const int64_t first = long_run_from(task, at.quotient);
      portable::with_summand(task.element, [&](auto term) {
        add_long_run<decltype(term)>(task, first, at.remainder);
      });
    });
  }
}

void merge(Stream stream, const MoveTask& task) {
  portable::merge<Executor>(stream, task);
  const int64_t longest_run = task.leaves_gaps ? task.count : task.count - task.targets + 1;
  if (task.target != nullptr && longest_run > kWindow) {
    const Divisor pieces(ceil_div(task.row_bytes, kPieceBytes));
    const int64_t items = (task.count - 1) / kWindow * pieces.value();
    launch(Block::each(stream, items), add_long_runs, task, pieces, items);
  }
}

}  // namespace

ValueKernels value_kernels() {
  ValueKernels table = portable::value_kernels<Executor>();
  table.merge = merge;
  return table;
}

}  // namespace sparse_ext::cuda
