#include "core/portable/values.h"

#include <utility>

#include "cpu/kernels.h"
#include "cpu/runtime/executor.h"

namespace sparse_ext::cpu {

void merge_sorted(Stream stream, const SortedKeys& sorted, const Compressed& out,
                  const MoveTask& task) {
  constexpr int64_t kAhead = 96;
  with_word(task.row_bytes, [&](auto word) {
    using Word = decltype(word);
    const auto* in = reinterpret_cast<const Word*>(task.in);
    auto* sums = reinterpret_cast<Word*>(task.out);
    const auto merge_chunk = [=, plain = out.plain, width = Divisor(out.width)](int64_t chunk) {
      const int64_t end = smaller((chunk + 1) * Executor::kChunk, task.count);
      int64_t place = sorted.entries_before[chunk];
      int64_t previous = sorted.entry_before[chunk];
      for (int64_t i = chunk * Executor::kChunk; i < end; ++i) {
        if (task.source != nullptr) {
          prefetch(in, task.source[smaller(i + kAhead, task.count - 1)] * sizeof(Word));
        }
        const int64_t key = task.target[i];
        if (key == std::exchange(previous, key)) {
          continue;
        }
        plain.set(place, width.split(key).remainder);
        if (i + 1 < task.count && task.target[i + 1] == key) {
          portable::add_run<sizeof(Word)>(MoveTask(task), i, 0, sizeof(Word),
                                          reinterpret_cast<char*>(sums + place));
        } else {
          sums[place] = in[task.source != nullptr ? task.source[i] : i];
        }
        ++place;
      }
    };
    Executor::for_each(stream, ceil_div(task.count, Executor::kChunk), merge_chunk,
                       Executor::kChunk);
  });
}

ValueKernels value_kernels() {
  return portable::value_kernels<Executor>();
}

}  // namespace sparse_ext::cpu
