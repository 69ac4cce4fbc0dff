#include "core/portable/keys.h"

#include "core/portable/values.h"
#include "cuda/executor.cuh"
#include "cuda/kernels.h"

namespace sparse_ext::cuda {

namespace {

template <class Word>
void place_words(Stream stream, const SortedKeys& sorted, const Compressed& out,
                 const MoveTask& task) {
  static_assert(Executor::kChunk == 1, "each key has its count of entries");
  const Divisor width(out.width);
  const int64_t words = task.row_bytes / static_cast<int64_t>(sizeof(Word));
  portable::for_each_word<Executor>(
      stream, sorted.count, words, SPARSE_LAMBDA(int64_t i, int64_t word) {
        const Division unit = sorted.units_per_entry.split(sorted.keys[i]);
        const int64_t entry = sorted.entries_before[i + 1] - 1;
        const int64_t place = entry * sorted.units_per_entry.value() + unit.remainder;
        // Keys repeat only if the indices have changed behind every counter.
        if (i == 0 || sorted.keys[i - 1] != sorted.keys[i]) {
          reinterpret_cast<Word*>(task.out)[place * words + word] =
              reinterpret_cast<const Word*>(task.in)[task.source[i] * words + word];
        }
        if (word == 0) {
          sorted.entry_before[i] = place;
          if (sorted.entries_before[i] == entry) {
            out.plain.set(entry, width.split(unit.quotient).remainder);
          }
        }
      });
}

void place_units(Stream stream, const SortedKeys& sorted, const Compressed& out,
                 const MoveTask& task) {
  Executor::zero(stream, task.out, task.targets * task.row_bytes);
  with_word(portable::word_bytes_of(task),
            [&](auto word) { place_words<decltype(word)>(stream, sorted, out, task); });
}

}  // namespace

KeyKernels key_kernels() {
  KeyKernels table = portable::key_kernels<Executor>();
  table.place_units = place_units;
  return table;
}

}  // namespace sparse_ext::cuda
