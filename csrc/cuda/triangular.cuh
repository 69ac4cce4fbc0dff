// A triangular solve in one launch, with no analysis. Each row has a thread, which adds its terms
// in order as their unknowns arrive. Thread blocks draw their rows from a counter, so whatever one
// waits for belongs to a block that is already running.
//
// Within a block, unknowns pass through shared memory. Between blocks each is its own flag: x
// starts with all bits set, which no result has, and is written and read by atomics, so no fence is
// needed.
#pragma once

#include "core/numbers.h"
#include "core/solver_kernels.h"
#include "cuda/launch.cuh"
#include "cuda/scratch.h"

namespace sparse_ext::cuda {

template <class T>
struct Words {
  using Word = std::conditional_t<sizeof(Real<T>) == 4, unsigned, unsigned long long>;
  static constexpr Word kPending = ~Word{0};
  static constexpr int kCount = kIsComplex<T> ? 2 : 1;

  Word at[kCount];

  // One NaN has the bits of kPending, and becomes another.
  __device__ static Words of(T value) {
    Words words;
    memcpy(&words, &value, sizeof(T));
    for (Word& word : words.at) {
      word = word == kPending ? kPending >> 1 : word;
    }
    return words;
  }

  __device__ static Words polled(T* place) {
    Words words;
    for (int i = 0; i < kCount; ++i) {
      words.at[i] = atomicOr(reinterpret_cast<Word*>(place) + i, Word{0});
    }
    return words;
  }

  __device__ void publish(T* place) const {
    for (int i = 0; i < kCount; ++i) {
      atomicExch(reinterpret_cast<Word*>(place) + i, at[i]);
    }
  }

  __device__ bool has_arrived() const { return at[0] != kPending && at[kCount - 1] != kPending; }

  __device__ T value() const {
    T value;
    memcpy(&value, this, sizeof(T));
    return value;
  }
};

template <class T>
struct Board {
  Words<T> unknowns[kThreads];
  unsigned long long ticket;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    substitute_rows(const __grid_constant__ TriangularTask task, unsigned long long* tickets) {
  const Compressed& pattern = task.matrix.pattern;
  const T* values = static_cast<const T*>(task.matrix.values);
  Board<T>& board = *shared_memory<Board<T>>();
  if (threadIdx.x == 0) {
    board.ticket = atomicAdd(tickets, 1ULL);
  }
  board.unknowns[threadIdx.x].at[0] = Words<T>::kPending;
  __syncthreads();
  const auto ticket = static_cast<int64_t>(board.ticket);
  // A turn is a row's place in the order of solving.
  const auto turn_of = [&](int64_t row) { return task.is_upper ? pattern.lines - 1 - row : row; };
  const int64_t first_turn = ticket / task.columns * kThreads;
  const int64_t turn = first_turn + threadIdx.x;
  const int64_t row = turn_of(turn);
  const int64_t start = ticket % task.columns * pattern.lines;
  T* x = static_cast<T*>(task.x) + start;

  bool is_open = turn < pattern.lines;
  const int step = task.is_upper ? -1 : 1;
  int64_t entry = 0;
  int64_t end = 0;
  T rest{};
  if (is_open) {
    entry = task.is_upper ? pattern.offsets[row + 1] - 1 : pattern.offsets[row];
    end = task.is_upper ? pattern.offsets[row] - 1 : pattern.offsets[row + 1];
    rest = static_cast<const T*>(task.b)[start + row];
  }
  do {
    int64_t theirs = turn;
    for (;; entry += step) {
      theirs = !is_open || entry == end ? turn + 1 : turn_of(pattern.plain[entry]);
      if (theirs >= turn) {
        break;
      }
      const Words<T> unknown = theirs >= first_turn ? board.unknowns[theirs - first_turn]
                                                    : Words<T>::polled(x + turn_of(theirs));
      if (!unknown.has_arrived()) {
        break;
      }
      rest = rest - values[entry] * unknown.value();
    }
    __syncthreads();
    if (is_open && theirs >= turn) {
      const T pivot = theirs == turn ? values[entry] : T{};
      const auto result = Words<T>::of(task.has_unit_diagonal ? rest : rest / pivot);
      board.unknowns[threadIdx.x] = result;
      result.publish(x + row);
      is_open = false;
    }
  } while (__syncthreads_or(is_open ? 1 : 0) != 0);
}

inline void solve_triangular(Stream stream, const TriangularTask& task) {
  const int64_t rows = task.matrix.pattern.lines;
  const Scratch<unsigned long long> tickets(stream, 1);
  const auto own = static_cast<cudaStream_t>(stream);
  check(cudaMemsetAsync(tickets.data(), 0, sizeof(unsigned long long), own));
  with_field(task.matrix.element, [&]<class T>(T) {
    check(cudaMemsetAsync(task.x, 0xff, task.columns * rows * sizeof(T), own));
    launch(
        one_block_each(stream, ceil_div(rows, kThreads) * task.columns, kThreads, sizeof(Board<T>)),
        substitute_rows<T>, task, tickets.data());
  });
}

}  // namespace sparse_ext::cuda
