// The union or the intersection of two patterns, by a merge of each pair of lines. A step has no
// branch, since which index is next cannot be predicted. It then waits for the step before it, so
// two lines are merged side by side.
#include <bit>
#include <utility>

#include "cpu/kernels.h"
#include "cpu/runtime/parallel.h"

namespace sparse_ext::cpu {
namespace {

constexpr double kCostOfAnEntry = 6;

// The next entry of each operand, and of the result.
struct Cursor {
  int64_t a;
  int64_t b;
  int64_t out;
};

// The compiler would turn two comparisons of the same numbers back into branches.
template <class T>
SPARSE_HD T disguised(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

// step(cursor, index, whether a has it, whether b has it) sees each index while both lines have
// some left, and then finish(cursor, their ends, line) takes the rest.
template <class Index, class Step, class Finish>
SPARSE_HD void merge_lines(const CombineTask& task, Range lines, Step step, const Finish& finish) {
  const auto* a = static_cast<const Index*>(task.a.plain.data);
  const auto* b = static_cast<const Index*>(task.b.plain.data);
  const auto advance = [&](Cursor & at) __attribute__((always_inline)) {
    const Index i = a[at.a];
    const Index j = b[at.b];
    const int64_t in_a = disguised<int64_t>(disguised(i) <= j);
    const int64_t in_b = disguised<int64_t>(disguised(j) <= i);
    step(at, smaller(i, j), in_a, in_b);
    at.a += in_a;
    at.b += in_b;
  };
  const auto bounds_of = [&](int64_t line) {
    const Range in_a = task.a.checked_line(line);
    const Range in_b = task.b.checked_line(line);
    const int64_t out = task.out.offsets.data != nullptr ? task.out.offsets[line] : 0;
    return std::pair(Cursor{in_a.begin, in_b.begin, out}, Cursor{in_a.end, in_b.end, 0});
  };
  const auto complete = [&](Cursor at, Cursor end, int64_t line) {
    while (at.a < end.a && at.b < end.b) {
      advance(at);
    }
    finish(at, end, line);
  };
  for (int64_t line = lines.begin; line < lines.end; line += 2) {
    const bool is_pair = line + 1 < lines.end;
    auto [first, first_end] = bounds_of(line);
    auto [second, second_end] = is_pair ? bounds_of(line + 1) : std::pair<Cursor, Cursor>{};
    while (first.a < first_end.a && first.b < first_end.b && second.a < second_end.a &&
           second.b < second_end.b) {
      advance(first);
      advance(second);
    }
    complete(first, first_end, line);
    if (is_pair) {
      complete(second, second_end, line + 1);
    }
  }
}

template <class Index>
void count_lines(const CombineTask& task, Range lines, int64_t* starts) {
  merge_lines<Index>(
      task, lines, [](Cursor& at, Index, int64_t, int64_t) { ++at.out; },
      [&](Cursor at, Cursor end, int64_t line) {
        const int64_t shared = at.a - task.a.offsets[line] + at.b - task.b.offsets[line] - at.out;
        starts[line + 1] = task.intersects ? shared : at.out + end.a - at.a + end.b - at.b;
      });
}

// Entries that both have are few, or most. Either way a branch on that is predicted.
template <class Index>
void write_intersection(const CombineTask& task, Range lines) {
  merge_lines<Index>(
      task, lines,
      [&](Cursor& at, Index index, int64_t in_a, int64_t in_b) {
        if (in_a == in_b) {
          static_cast<Index*>(task.out.plain.data)[at.out] = index;
          task.from_a[at.out] = at.a;
          task.from_b[at.out++] = at.b;
        }
      },
      [](Cursor, Cursor, int64_t) {});
}

// write(cursor, whether a has the index, whether b has it) may read both entries.
template <class Index, class Write>
__attribute__((noinline)) void write_union(const CombineTask& task, Range lines, Write write) {
  const auto step = [write, plain = static_cast<Index*>(task.out.plain.data)](
                        Cursor& at, Index index, int64_t in_a, int64_t in_b) {
    write(at, in_a, in_b);
    plain[at.out++] = index;
  };
  merge_lines<Index>(task, lines, step, [&](Cursor at, Cursor end, int64_t) {
    for (Cursor only_a{at.a, 0, at.out}; only_a.a < end.a; ++only_a.a) {
      step(only_a, static_cast<const Index*>(task.a.plain.data)[only_a.a], 1, 0);
    }
    for (Cursor only_b{0, at.b, at.out}; only_b.b < end.b; ++only_b.b) {
      step(only_b, static_cast<const Index*>(task.b.plain.data)[only_b.b], 0, 1);
    }
  });
}

template <class T>
T or_zero(T value, int64_t is_there) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  return std::bit_cast<T>(std::bit_cast<Bits>(value) & -static_cast<Bits>(is_there));
}

template <class Index>
void write_lines(const CombineTask& task, Range lines) {
  if (task.intersects) {
    return write_intersection<Index>(task, lines);
  }
  if (task.sums == nullptr) {
    return write_union<Index>(
        task, lines,
        [from_a = task.from_a, from_b = task.from_b](Cursor at, int64_t in_a, int64_t in_b) {
          from_a[at.out] = at.a | (in_a - 1);
          from_b[at.out] = at.b | (in_b - 1);
        });
  }
  with_float_or_double(task.element, [&](auto number) {
    using T = decltype(number);
    write_union<Index>(
        task, lines,
        [sums = static_cast<T*>(task.sums), a = static_cast<const T*>(task.a_values),
         b = static_cast<const T*>(task.b_values)](Cursor at, int64_t in_a, int64_t in_b) {
          sums[at.out] = or_zero(a[at.a], in_a) + or_zero(b[at.b], in_b);
        });
  });
}

const Compressed& larger_operand(const CombineTask& task) {
  return task.a.nse < task.b.nse ? task.b : task.a;
}

}  // namespace

void count_combined(Stream, const CombineTask& task, int64_t* starts) {
  parallel_lines(larger_operand(task), kCostOfAnEntry, [&](Range lines) {
    (task.a.plain.wide ? count_lines<int64_t> : count_lines<int32_t>)(task, lines, starts);
  });
}

void combine(Stream, const CombineTask& task) {
  parallel_lines(larger_operand(task), kCostOfAnEntry, [&](Range lines) {
    (task.a.plain.wide ? write_lines<int64_t> : write_lines<int32_t>)(task, lines);
  });
}

}  // namespace sparse_ext::cpu
