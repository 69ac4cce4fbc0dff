// The portable kernels for entries, and the merge of two patterns with a thread for each entry. An
// entry's place follows from its rank in the other operand, so no line's length matters.
#include "core/portable/entries.h"

#include "cuda/executor.cuh"
#include "cuda/kernels.h"

namespace sparse_ext::cuda {
namespace {

// Calls f(entry, index, the entries of `other` before it, whether `other` has it too).
template <class F>
void for_each_ranked(Stream stream, const Compressed& own, const Compressed& other, F f) {
  Executor::for_each_item(
      stream, own, Divisor(1),
      SPARSE_LAMBDA(int64_t line) {
        return Range{other.offsets[line], other.offsets[line + 1]};
      },
      SPARSE_LAMBDA(Range others, int64_t entry, int64_t) {
        const int64_t index = own.plain[entry];
        const int64_t rank = first_at_least(other.plain, others.begin, others.end, index);
        f(entry, index, rank, rank < others.end && other.plain[rank] == index);
      });
}

void mark_shared(Stream stream, const CombineTask& task) {
  int64_t* shared_before = task.shared_before;
  for_each_ranked(
      stream, task.a, task.b, SPARSE_LAMBDA(int64_t entry, int64_t, int64_t, bool is_shared) {
        shared_before[entry + 1] = is_shared ? 1 : 0;
      });
}

void count_combined(Stream stream, const CombineTask& task, int64_t* starts) {
  Executor::for_each(
      stream, task.a.all_lines(), SPARSE_LAMBDA(int64_t line) {
        const Range a = task.a.checked_line(line);
        const int64_t shared = task.shared_before[a.end] - task.shared_before[a.begin];
        starts[line + 1] =
            task.intersects ? shared : a.size() + task.b.checked_line(line).size() - shared;
      });
}

__device__ void write_entry(const CombineTask& task, int64_t place, int64_t index, int64_t from_a,
                            int64_t from_b) {
  task.out.plain.set(place, index);
  task.from_a[place] = from_a;
  task.from_b[place] = from_b;
}

void combine(Stream stream, const CombineTask& task) {
  for_each_ranked(
      stream, task.a, task.b,
      SPARSE_LAMBDA(int64_t entry, int64_t index, int64_t rank, bool is_shared) {
        const int64_t shared = task.shared_before[entry];
        if (is_shared || !task.intersects) {
          write_entry(task, task.intersects ? shared : entry + rank - shared, index, entry,
                      is_shared ? rank : -1);
        }
      });
  if (!task.intersects) {
    for_each_ranked(
        stream, task.b, task.a,
        SPARSE_LAMBDA(int64_t entry, int64_t index, int64_t rank, bool is_shared) {
          if (!is_shared) {
            write_entry(task, entry + rank - task.shared_before[rank], index, -1, entry);
          }
        });
  }
}

}  // namespace

EntryKernels entry_kernels() {
  EntryKernels table = portable::entry_kernels<Executor>();
  table.mark_shared = mark_shared;
  table.count_combined = count_combined;
  table.combine = combine;
  return table;
}

}  // namespace sparse_ext::cuda
