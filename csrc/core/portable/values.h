// ValueKernels for any executor. They move words, and know dtypes only to add repeats.
#pragma once

#include <cstring>

#include "core/portable/positions.h"
#include "core/portable/repeats.h"

namespace sparse_ext::portable {

template <class Exec, class Word>
void gather_words(Stream stream, const Placement& at, const char* dense, Word* values) {
  for_each_position<Exec>(
      stream, at, SPARSE_LAMBDA(int64_t item, int64_t position) {
        values[item] = *reinterpret_cast<const Word*>(dense + position);
      });
}

template <class Exec>
void gather(Stream stream, const Placement& at, int word_bytes, const char* dense, char* values) {
  with_word(word_bytes, [&](auto word) {
    gather_words<Exec>(stream, at, dense, reinterpret_cast<decltype(word)*>(values));
  });
}

template <class Exec, class Word>
void scatter_words(Stream stream, const Placement& at, const Word* values, char* dense) {
  for_each_position<Exec>(
      stream, at, SPARSE_LAMBDA(int64_t item, int64_t position) {
        *reinterpret_cast<Word*>(dense + position) = values[item];
      });
}

template <class Exec>
void scatter(Stream stream, const Placement& at, int word_bytes, const char* values, char* dense) {
  with_word(word_bytes, [&](auto word) {
    scatter_words<Exec>(stream, at, reinterpret_cast<const decltype(word)*>(values), dense);
  });
}

// Calls f(row, word) over `rows` rows of `words` words.
template <class Exec, class F>
void for_each_word(Stream stream, int64_t rows, int64_t words, F f, int64_t weight = 1) {
  if (words == 1) {
    Exec::for_each(
        stream, rows, SPARSE_LAMBDA(int64_t row) { f(row, 0); }, weight);
    return;
  }
  const Divisor per_row(words);
  Exec::for_each(
      stream, rows * words,
      SPARSE_LAMBDA(int64_t i) {
        const Division place = per_row.split(i);
        f(place.quotient, place.remainder);
      },
      weight);
}

template <class Exec, class Word>
void scatter_row_words(Stream stream, const KeyedRows& rows, const Word* values, char* dense) {
  for_each_word<Exec>(
      stream, rows.count, rows.inner.count, SPARSE_LAMBDA(int64_t row, int64_t word) {
        if (row + 1 == rows.count || rows.keys[row + 1] != rows.keys[row]) {
          *reinterpret_cast<Word*>(dense + rows.place(rows.keys[row]) + rows.inner(word)) =
              values[row * rows.inner.count + word];
        }
      });
}

template <class Exec>
void scatter_rows(Stream stream, const KeyedRows& rows, int word_bytes, const char* values,
                  char* dense) {
  with_word(word_bytes, [&](auto word) {
    scatter_row_words<Exec>(stream, rows, reinterpret_cast<const decltype(word)*>(values), dense);
  });
}

// Zeros if `from` is null.
template <class Word>
SPARSE_HD void copy_piece(const char* from, char* to, int64_t bytes) {
  if constexpr (std::is_void_v<Word>) {
    from == nullptr ? memset(to, 0, bytes) : memcpy(to, from, bytes);
  } else {
    *reinterpret_cast<Word*>(to) = from == nullptr ? Word{} : *reinterpret_cast<const Word*>(from);
  }
}

// Moves each row in pieces of kBytes: whole Words, or with no Word any length up to that.
template <class Exec, int kBytes, class Word = void>
void merge_pieces(Stream stream, const MoveTask& task) {
  // One thread adds a whole run, so where runs are long, threads share the pieces and not the rows.
  const int64_t pieces = ceil_div(task.row_bytes, kBytes);
  const bool is_by_piece = std::is_void_v<Word> && task.count > 8 * task.targets;
  for_each_word<Exec>(
      stream, is_by_piece ? pieces : task.count, is_by_piece ? task.count : pieces,
      SPARSE_LAMBDA(int64_t slow, int64_t fast) {
        const int64_t i = is_by_piece ? fast : slow;
        const int64_t piece = is_by_piece ? slow : fast;
        const int64_t source = source_of(task, i);
        const int64_t target = target_of(task, i);
        const int64_t begin = piece * kBytes;
        const int64_t bytes = smaller<int64_t>(kBytes, task.row_bytes - begin);
#ifndef __CUDA_ARCH__
        constexpr int64_t kAhead = 96;  // Sources are scattered, and a CPU waits for each.
        if (task.source != nullptr && i + kAhead < task.count && !is_by_piece) {
          prefetch(task.in, static_cast<uint64_t>(task.source[i + kAhead]) * task.row_bytes);
        }
#endif
        if (!starts_run(task, i) ||
            (Exec::kLongestRun > 0 && is_longer_run(task, i, Exec::kLongestRun))) {
          return;
        }
        char* to = task.out + target * task.row_bytes + begin;
        if (task.target != nullptr && i + 1 < task.count && task.target[i + 1] == target) {
          add_run<kBytes>(MoveTask(task), i, begin, bytes, to);
        } else {
          copy_piece<Word>(source < 0 ? nullptr : task.in + source * task.row_bytes + begin, to,
                           bytes);
        }
      },
      /*weight=*/1 + smaller<int64_t>(kBytes, task.row_bytes) / 32);
}

inline int word_bytes_of(const MoveTask& task) {
  return widest_word(address_of(task.in) | address_of(task.out) | task.row_bytes);
}

// A merge of single words with no targets, which is a plain gather.
template <class Exec, class Word>
void take_words(Stream stream, const MoveTask& task) {
  const auto* in = reinterpret_cast<const Word*>(task.in);
  auto* out = reinterpret_cast<Word*>(task.out);
  static constexpr Word kZero{};
  Exec::for_each(
      stream, task.count, SPARSE_LAMBDA(int64_t i) {
        constexpr int64_t kAhead = 96;
        prefetch(in, static_cast<uint64_t>(task.source[smaller(i + kAhead, task.count - 1)]) *
                         sizeof(Word));
        const int64_t source = source_of(task, i);
        out[i] = *(source < 0 ? &kZero : in + source);
      });
}

template <class Exec>
void merge(Stream stream, const MoveTask& task) {
  if (task.leaves_gaps) {
    Exec::zero(stream, task.out, task.targets * task.row_bytes);
  }
  if constexpr (Exec::kPieceBytes > 0) {
    if (task.row_bytes > word_bytes_of(task)) {
      return merge_pieces<Exec, Exec::kPieceBytes>(stream, task);
    }
    if (!task.leaves_gaps && task.target == nullptr && task.source != nullptr) {
      return with_word(task.row_bytes,
                       [&](auto word) { take_words<Exec, decltype(word)>(stream, task); });
    }
  }
  with_word(word_bytes_of(task),
            [&](auto word) { merge_pieces<Exec, sizeof(word), decltype(word)>(stream, task); });
}

template <class Exec, class Word>
void spread_words(Stream stream, const MoveTask& task, const int64_t* owner) {
  const int64_t words = task.row_bytes / static_cast<int64_t>(sizeof(Word));
  for_each_word<Exec>(
      stream, task.sources, words, SPARSE_LAMBDA(int64_t source, int64_t word) {
        const int64_t i = owner[source] - 1;
        reinterpret_cast<Word*>(task.out)[source * words + word] =
            i < 0 ? Word{}
                  : reinterpret_cast<const Word*>(task.in)[target_of(task, i) * words + word];
      });
}

template <class Exec>
void claim_sources(Stream stream, const MoveTask& task, int64_t* owner) {
  Exec::for_each(
      stream, task.count, SPARSE_LAMBDA(int64_t i) {
        const int64_t source = source_of(task, i);
        if (source >= 0) {
          Exec::atomic_store(owner + source, i + 1);
        }
      });
  Exec::for_each(
      stream, task.count, SPARSE_LAMBDA(int64_t i) {
        const int64_t source = source_of(task, i);
        SPARSE_REQUIRE(source < 0 || owner[source] == i + 1, "source must not repeat", ", but ",
                       source, " does");
      });
}

template <class Exec>
void spread(Stream stream, const MoveTask& task, int64_t* owner) {
  claim_sources<Exec>(stream, task, owner);
  with_word(word_bytes_of(task),
            [&](auto word) { spread_words<Exec, decltype(word)>(stream, task, owner); });
}

template <class Exec>
ValueKernels value_kernels() {
  return {.zero = Exec::zero,
          .gather = gather<Exec>,
          .scatter = scatter<Exec>,
          .scatter_rows = scatter_rows<Exec>,
          .merge = merge<Exec>,
          .spread = spread<Exec>};
}

}  // namespace sparse_ext::portable
