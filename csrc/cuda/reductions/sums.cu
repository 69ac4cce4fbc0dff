// The sums of the rows of values that each line has.
#include "core/portable/repeats.h"
#include "cuda/kernels.h"
#include "cuda/reductions/line_sums.cuh"

namespace sparse_ext::cuda {
namespace {

template <class T>
struct RowTerms {
  using Partial = portable::WideSum<T>;

  GroupSums task;
  Compressed lines;

  __device__ T load(int64_t entry, int64_t column) const {
    const int64_t row = lines.plain.data != nullptr ? lines.checked_plain(entry) : entry;
    return static_cast<const T*>(task.values)[row * task.row_size + column];
  }
  __device__ void add(Partial& sum, T term) const { sum.add(term); }
  __device__ void store(int64_t line, int64_t column, Partial sum) const {
    static_cast<T*>(task.out)[line * task.row_size + column] = sum.result();
  }
};

}  // namespace

void sum_lines(Stream stream, const GroupSums& task, const Compressed& lines) {
  Compressed offsets = lines;
  offsets.plain = {};
  kernels().patterns.check_compressed(stream, offsets, /*sorted=*/false);
  with_real(task.element, [&](auto stored) {
    sum_along_lines(stream, lines, task.row_size, RowTerms<decltype(stored)>{task, lines});
  });
}

}  // namespace sparse_ext::cuda
