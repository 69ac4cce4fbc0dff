// ValueKernels for any executor. They move words, and know dtypes only to add repeats.
#pragma once

#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Float8_e4m3fnuz.h>
#include <c10/util/Float8_e5m2.h>
#include <c10/util/Float8_e5m2fnuz.h>

#include "core/portable/positions.h"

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
void for_each_word(Stream stream, int64_t rows, int64_t words, F f) {
  if (words == 1) {
    Exec::for_each(
        stream, rows, SPARSE_LAMBDA(int64_t row) { f(row, 0); });
    return;
  }
  const Divisor per_row(words);
  Exec::for_each(
      stream, rows * words, SPARSE_LAMBDA(int64_t i) {
        const Division place = per_row.split(i);
        f(place.quotient, place.remainder);
      });
}

SPARSE_HD int64_t source_of(const MoveTask& task, int64_t i) {
  const int64_t source = task.source != nullptr ? task.source[i] : i;
  SPARSE_REQUIRE(source < task.sources, "source must be within the values", ", got ", source,
                 " for ", task.sources, " rows");
  return source;
}

SPARSE_HD int64_t target_of(const MoveTask& task, int64_t i) {
  const int64_t target = task.target != nullptr ? task.target[i] : i;
  SPARSE_REQUIRE(target >= 0 && target < task.targets, "target must be within the size", ", got ",
                 target, " for ", task.targets, " rows");
  return target;
}

SPARSE_HD bool starts_run(const MoveTask& task, int64_t i) {
  if (task.target == nullptr || i == 0) {
    return true;
  }
  SPARSE_REQUIRE(task.target[i - 1] <= task.target[i], "target must not decrease", ", got ",
                 task.target[i - 1], " then ", task.target[i]);
  return task.target[i - 1] != task.target[i];
}

// Adds bytes [begin, end) of the rows that share the target of row `first`. One thread does so in
// order, so the sum has the same bits every time.
template <class T, class Sum = Accumulator<T>>
SPARSE_HD void add_run_as(const MoveTask& task, int64_t first, int64_t begin, int64_t end) {
  for (int64_t byte = begin; byte < end; byte += sizeof(T)) {
    Sum sum{};
    for (int64_t i = first; i < task.count && task.target[i] == task.target[first]; ++i) {
      const int64_t source = source_of(task, i);
      if (source >= 0) {
        sum +=
            static_cast<Sum>(*reinterpret_cast<const T*>(task.in + source * task.row_bytes + byte));
      }
    }
    *reinterpret_cast<T*>(task.out + task.target[first] * task.row_bytes + byte) =
        static_cast<T>(sum);
  }
}

SPARSE_COLD void add_run(const MoveTask& task, int64_t first, int64_t begin, int64_t end) {
  switch (task.element) {
    case Element::Float:
    case Element::ComplexFloat:
      return add_run_as<float>(task, first, begin, end);
    case Element::Double:
    case Element::ComplexDouble:
      return add_run_as<double>(task, first, begin, end);
    case Element::Half:
    case Element::ComplexHalf:
      return add_run_as<c10::Half>(task, first, begin, end);
    case Element::BFloat16:
      return add_run_as<c10::BFloat16>(task, first, begin, end);
    case Element::Int8:
      return add_run_as<uint8_t>(task, first, begin, end);
    case Element::Int16:
      return add_run_as<uint16_t>(task, first, begin, end);
    case Element::Int32:
      return add_run_as<uint32_t>(task, first, begin, end);
    case Element::Int64:
      return add_run_as<uint64_t>(task, first, begin, end);
    case Element::Bool:
      return add_run_as<bool, uint64_t>(task, first, begin, end);
    case Element::Float8E4M3:
      return add_run_as<c10::Float8_e4m3fn, float>(task, first, begin, end);
    case Element::Float8E5M2:
      return add_run_as<c10::Float8_e5m2, float>(task, first, begin, end);
    case Element::Float8E4M3Fnuz:
      return add_run_as<c10::Float8_e4m3fnuz, float>(task, first, begin, end);
    case Element::Float8E5M2Fnuz:
      return add_run_as<c10::Float8_e5m2fnuz, float>(task, first, begin, end);
    case Element::Opaque:
      SPARSE_FAIL("indices must not repeat for a dtype with no sum", "");
  }
}

template <class Exec, class Word>
void merge_words(Stream stream, const MoveTask& task) {
  constexpr auto kBytes = static_cast<int64_t>(sizeof(Word));
  const int64_t words = task.row_bytes / kBytes;
  for_each_word<Exec>(
      stream, task.count, words, SPARSE_LAMBDA(int64_t i, int64_t word) {
        const int64_t source = source_of(task, i);
        const int64_t target = target_of(task, i);
#ifndef __CUDA_ARCH__
        constexpr int64_t kAhead = 96;  // Sources are scattered, and a CPU waits for each.
        if (task.source != nullptr && i + kAhead < task.count) {
          prefetch(task.in, static_cast<uint64_t>(task.source[i + kAhead]) * task.row_bytes);
        }
#endif
        if (!starts_run(task, i)) {
          return;
        }
        if (task.target != nullptr && i + 1 < task.count && task.target[i + 1] == target) {
          add_run(MoveTask(task), i, word * kBytes, (word + 1) * kBytes);
        } else {
          reinterpret_cast<Word*>(task.out)[target * words + word] =
              source < 0 ? Word{} : reinterpret_cast<const Word*>(task.in)[source * words + word];
        }
      });
}

inline int word_bytes_of(const MoveTask& task) {
  return widest_word(address_of(task.in) | address_of(task.out) | task.row_bytes);
}

template <class Exec>
void merge(Stream stream, const MoveTask& task) {
  if (task.leaves_gaps) {
    Exec::zero(stream, task.out, task.targets * task.row_bytes);
  }
  with_word(word_bytes_of(task),
            [&](auto word) { merge_words<Exec, decltype(word)>(stream, task); });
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
          owner[source] = i + 1;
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
  return {Exec::zero, gather<Exec>, scatter<Exec>, merge<Exec>, spread<Exec>};
}

}  // namespace sparse_ext::portable
