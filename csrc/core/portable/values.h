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
  for_each_position<Exec>(stream, at, SPARSE_LAMBDA(int64_t item, int64_t position) {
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
  for_each_position<Exec>(stream, at, SPARSE_LAMBDA(int64_t item, int64_t position) {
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
    Exec::for_each(stream, rows, SPARSE_LAMBDA(int64_t row) { f(row, 0); });
    return;
  }
  const Divisor per_row(words);
  Exec::for_each(stream, rows * words, SPARSE_LAMBDA(int64_t i) {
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

template <class Exec, class Word>
void copy_run_heads(Stream stream, const MoveTask& task) {
  const int64_t words = task.row_bytes / static_cast<int64_t>(sizeof(Word));
  for_each_word<Exec>(stream, task.count, words, SPARSE_LAMBDA(int64_t i, int64_t word) {
    const int64_t source = source_of(task, i);
    const int64_t target = target_of(task, i);
    if (starts_run(task, i)) {
      reinterpret_cast<Word*>(task.out)[target * words + word] =
          source < 0 ? Word{} : reinterpret_cast<const Word*>(task.in)[source * words + word];
    }
  });
}

SPARSE_HD bool starts_repeat(const MoveTask& task, int64_t i) {
  return task.target[i] == task.target[i + 1] && starts_run(task, i);
}

// One thread adds a run of equal targets in order, so the sum has the same bits every time.
template <class Exec, class T, class Sum = Accumulator<T>>
void add_runs(Stream stream, const MoveTask& task) {
  const int64_t row = task.row_bytes / static_cast<int64_t>(sizeof(T));
  for_each_word<Exec>(stream, task.count - 1, row, SPARSE_LAMBDA(int64_t first, int64_t column) {
    if (!starts_repeat(task, first)) {
      return;
    }
    Sum sum{};
    for (int64_t i = first; i < task.count && task.target[i] == task.target[first]; ++i) {
      const int64_t source = source_of(task, i);
      if (source >= 0) {
        sum += static_cast<Sum>(reinterpret_cast<const T*>(task.in)[source * row + column]);
      }
    }
    reinterpret_cast<T*>(task.out)[task.target[first] * row + column] = static_cast<T>(sum);
  });
}

template <class Exec>
void refuse_runs(Stream stream, const MoveTask& task) {
  Exec::for_each(stream, task.count - 1, SPARSE_LAMBDA(int64_t i) {
    SPARSE_REQUIRE(!starts_repeat(task, i), "indices must not repeat for a dtype with no sum", "");
  });
}

template <class Exec>
void add_repeats(Stream stream, const MoveTask& task) {
  switch (task.element) {
    case Element::Float: case Element::ComplexFloat: return add_runs<Exec, float>(stream, task);
    case Element::Double: case Element::ComplexDouble: return add_runs<Exec, double>(stream, task);
    case Element::Half: case Element::ComplexHalf: return add_runs<Exec, c10::Half>(stream, task);
    case Element::BFloat16: return add_runs<Exec, c10::BFloat16>(stream, task);
    case Element::Int8: return add_runs<Exec, uint8_t>(stream, task);
    case Element::Int16: return add_runs<Exec, uint16_t>(stream, task);
    case Element::Int32: return add_runs<Exec, uint32_t>(stream, task);
    case Element::Int64: return add_runs<Exec, uint64_t>(stream, task);
    case Element::Bool: return add_runs<Exec, bool, uint64_t>(stream, task);
    case Element::Float8E4M3: return add_runs<Exec, c10::Float8_e4m3fn, float>(stream, task);
    case Element::Float8E5M2: return add_runs<Exec, c10::Float8_e5m2, float>(stream, task);
    case Element::Float8E4M3Fnuz: return add_runs<Exec, c10::Float8_e4m3fnuz, float>(stream, task);
    case Element::Float8E5M2Fnuz: return add_runs<Exec, c10::Float8_e5m2fnuz, float>(stream, task);
    case Element::Opaque: return refuse_runs<Exec>(stream, task);
  }
}

inline int word_bytes_of(const MoveTask& task) {
  return widest_word(address_of(task.in) | address_of(task.out) | task.row_bytes);
}

template <class Exec>
void merge(Stream stream, const MoveTask& task) {
  if (task.target != nullptr || task.count != task.targets) {
    Exec::zero(stream, task.out, task.targets * task.row_bytes);
  }
  with_word(word_bytes_of(task),
            [&](auto word) { copy_run_heads<Exec, decltype(word)>(stream, task); });
  if (task.target != nullptr && task.count > 1) {
    add_repeats<Exec>(stream, task);
  }
}

template <class Exec, class Word>
void spread_words(Stream stream, const MoveTask& task, const int64_t* owner) {
  const int64_t words = task.row_bytes / static_cast<int64_t>(sizeof(Word));
  for_each_word<Exec>(stream, task.sources, words, SPARSE_LAMBDA(int64_t source, int64_t word) {
    const int64_t i = owner[source] - 1;
    reinterpret_cast<Word*>(task.out)[source * words + word] =
        i < 0 ? Word{} : reinterpret_cast<const Word*>(task.in)[target_of(task, i) * words + word];
  });
}

template <class Exec>
void claim_sources(Stream stream, const MoveTask& task, int64_t* owner) {
  Exec::for_each(stream, task.count, SPARSE_LAMBDA(int64_t i) {
    const int64_t source = source_of(task, i);
    if (source >= 0) {
      owner[source] = i + 1;
    }
  });
  Exec::for_each(stream, task.count, SPARSE_LAMBDA(int64_t i) {
    const int64_t source = source_of(task, i);
    SPARSE_REQUIRE(source < 0 || owner[source] == i + 1, "source must not repeat", ", but ", source,
                   " does");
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
