// The values of sparse x sparse, at a given pattern. A group of lanes takes a line of the result,
// and a warp a piece of a long one.
//
// They go through the line of x in order. Where that is long, thread blocks take its pieces
// instead, and add up by ExactSums. If the task transposes, a result walks the shorter of its two
// lines, so that is needed only where both are long.
#include "core/portable/sparse_product.h"

#include "core/numbers.h"
#include "cuda/cuts.cuh"
#include "cuda/group.cuh"
#include "cuda/kernels.h"
#include "cuda/scratch.h"
#include "cuda/structure/exact_sums.cuh"

namespace sparse_ext::cuda {
namespace {

struct LongLines {
  Cuts of_x;
  Cuts of_y;  // None unless the task transposes.
  Cuts of_out;
};

template <class T, bool kIsSingle>
__global__ void multiply_sparse_lines(const __grid_constant__ SparseProductTask task,
                                      LongLines cuts, int lanes, bool takes_pieces) {
  const Group group(lanes);
  const int64_t count = takes_pieces ? cuts.of_out.slots() : task.x.all_lines();
  for (int64_t i = group.index(); i < count; i += group.count()) {
    const Piece piece = takes_pieces ? cuts.of_out.piece(task.out, i)
                                     : Piece{.line = i, .entries = task.out.checked_line(i)};
    const Range xs = task.x.checked_line(piece.line);
    const bool is_long = cuts.of_x.is_cut(xs);
    if (piece.exists() && !cuts.of_out.is_cut(piece.entries) && (task.transposes || !is_long)) {
      portable::multiply_sparse_line<T, kIsSingle>(
          task, xs, piece.entries, group,
          portable::SearchedLine{task.transposes ? task.x : task.out,
                                 task.transposes ? xs : piece.entries},
          is_long ? cuts.of_y.length() : INT64_MAX);
    }
  }
}

// One pass over a piece of a long line of x.
template <class T>
class LongLine {
 public:
  static constexpr int64_t kReals = kIsComplex<T> ? 2 : 1;
  static constexpr int64_t kWords = kReals * ExactSums<Real<T>>::kWords;

  __device__ LongLine(const SparseProductTask& task, const Piece& piece, unsigned long long* words,
                      SumPass pass)
      : task_(task),
        piece_(piece),
        outs_(task.out.checked_line(piece.line)),
        sums_(task.out_values, words, task.x.checked_line(piece.line).size()),
        pass_(pass) {}

  // A group takes an entry of x. In the first and the last pass, each piece has an equal share of
  // the line's results.
  __device__ void add_lines_of_y(int lanes) const {
    if (!has_terms()) {
      return visit(outs_, piece_.number * kThreads + threadIdx.x, piece_.count * kThreads);
    }
    const Group group(lanes);
    const bool shares_columns = task_.columns > 1;
    for (int64_t entry = piece_.entries.begin + threadIdx.x / lanes; entry < piece_.entries.end;
         entry += kThreads / lanes) {
      const Range ys = task_.y.checked_line(task_.x.checked_plain(entry));
      portable::for_each_shared(task_.out, outs_, portable::SearchedLine{task_.out, outs_}, task_.y,
                                ys, shares_columns ? 0 : group.lane(), shares_columns ? 1 : lanes,
                                [&](int64_t out_entry, int64_t y_entry) {
                                  for_each_element(shares_columns ? group.lane() : 0, lanes,
                                                   [&](int64_t row, int64_t column) {
                                                     add(out_entry, row, column,
                                                         term(entry, y_entry, row, column));
                                                   });
                                });
    }
  }

  // The threads look for the long lines of y at which there is a result, and a warp takes each.
  __device__ void add_dots(const Cuts& of_y) const {
    const Group warp(kWarp);
    for (int64_t slot = threadIdx.x; slot - warp.lane() < of_y.slots(); slot += kThreads) {
      const Piece other = slot < of_y.slots() ? of_y.piece(task_.y, slot) : Piece{};
      const int64_t own = other.is_first() ? task_.out.find(outs_, other.line) : -1;
      for (unsigned lanes = __ballot_sync(~0U, own >= 0 ? 1 : 0); lanes != 0; lanes &= lanes - 1) {
        const int64_t entry = warp.from_lane(own, __ffs(static_cast<int>(lanes)) - 1);
        if (has_terms()) {
          add_dot(entry);
        } else if (piece_.number == 0) {
          visit({entry, entry + 1}, warp.lane(), kWarp);
        }
      }
    }
  }

 private:
  __device__ bool has_terms() const {
    return pass_ == SumPass::FindLargest || pass_ == SumPass::Add;
  }

  __device__ void visit(Range entries, int64_t first, int64_t step) const {
    const int64_t each = task_.rows * task_.columns * kReals;
    for (int64_t place = entries.begin * each + first; place < entries.end * each; place += step) {
      pass_ == SumPass::Clear ? sums_.clear(place) : sums_.finish(place);
    }
  }

  template <class F>
  __device__ void for_each_element(int first_column, int step, const F& f) const {
    for (int64_t row = 0; row < task_.rows; ++row) {
      for (int64_t column = first_column; column < task_.columns; column += step) {
        f(row, column);
      }
    }
  }

  // An element of the product of two blocks.
  __device__ T term(int64_t x_entry, int64_t y_entry, int64_t row, int64_t column) const {
    const T* x = static_cast<const T*>(task_.x_values) + (x_entry * task_.rows + row) * task_.depth;
    const T* y = static_cast<const T*>(task_.y_values) + y_entry * task_.depth * task_.columns;
    T sum{};
#pragma unroll 1
    for (int64_t k = 0; k < task_.depth; ++k) {
      sum += x[k] * y[k * task_.columns + column];
    }
    return sum;
  }

  __device__ void add(int64_t entry, int64_t row, int64_t column, T value) const {
    const int64_t place = (entry * task_.rows + row) * task_.columns + column;
    if constexpr (kIsComplex<T>) {
      sums_.add(pass_, 2 * place, value.re);
      sums_.add(pass_, 2 * place + 1, value.im);
    } else {
      sums_.add(pass_, place, value);
    }
  }

  __device__ void add_dot(int64_t entry) const {
    const Group warp(kWarp);
    const Range ys = task_.y.checked_line(task_.out.checked_plain(entry));
    for_each_element(0, 1, [&](int64_t row, int64_t column) {
      T sum{};
      for (int64_t own = piece_.entries.begin + warp.lane(); own < piece_.entries.end;
           own += kWarp) {
        if (const int64_t found = task_.y.find(ys, task_.x.plain[own]); found >= 0) {
          sum += term(own, found, row, column);
        }
      }
      sum = warp.sum(sum);
      if (warp.lane() == 0) {
        add(entry, row, column, sum);
      }
    });
  }

  const SparseProductTask& task_;
  Piece piece_;
  Range outs_;
  ExactSums<Real<T>> sums_;
  SumPass pass_;
};

template <class T>
__global__ void add_long_lines(const __grid_constant__ SparseProductTask task, LongLines cuts,
                               int lanes, unsigned long long* words, SumPass pass) {
  for (int64_t slot = blockIdx.x; slot < cuts.of_x.slots(); slot += gridDim.x) {
    if (const Piece piece = cuts.of_x.piece(task.x, slot); piece.exists()) {
      const LongLine<T> line(task, piece, words, pass);
      task.transposes ? line.add_dots(cuts.of_y) : line.add_lines_of_y(lanes);
    }
  }
}

int64_t mean_line(const Compressed& pattern) {
  return ceil_div(pattern.nse, larger<int64_t>(pattern.all_lines(), 1));
}

Cuts cuts_of(const Compressed& pattern, double fewest_entries) {
  constexpr double kBusyWarps = 16 * kBusyBlocks;
  return {pattern.nse, pattern.width,
          larger(static_cast<double>(pattern.nse) / kBusyWarps, fewest_entries)};
}

template <class T>
void multiply(Stream stream, const SparseProductTask& task) {
  const bool is_single = task.rows * task.depth * task.columns == 1;
  const int lanes =
      group_size_for(!is_single        ? task.columns
                     : task.transposes ? mean_line(task.out)
                                       : smaller(mean_line(task.y), mean_line(task.out)));
  const LongLines cuts{cuts_of(task.x, 256), task.transposes ? cuts_of(task.y, 256) : Cuts(),
                       cuts_of(task.out, 512)};
  const auto by_lines =
      is_single ? multiply_sparse_lines<T, true> : multiply_sparse_lines<T, false>;
  launch(one_group_each(stream, task.x.all_lines(), lanes), by_lines, task, cuts, lanes, false);
  launch(one_group_each(stream, cuts.of_out.slots(), kWarp), by_lines, task, cuts, kWarp, true);
  if (cuts.of_x.slots() == 0 || (task.transposes && cuts.of_y.slots() == 0)) {
    return;
  }
  constexpr int64_t kWords = LongLine<T>::kWords;
  const Scratch<unsigned long long> words(stream, task.out.nse * task.rows * task.columns * kWords);
  for (const SumPass pass : {SumPass::Clear, SumPass::FindLargest, SumPass::Add, SumPass::Finish}) {
    if (kWords > 0 || pass == SumPass::Add) {
      launch({stream, cuts.of_x.slots()}, add_long_lines<T>, task, cuts, lanes, words.data(), pass);
    }
  }
}

}  // namespace

void multiply_sparse(Stream stream, const SparseProductTask& task) {
  with_wide_number(task.element, [&](auto number) { multiply<decltype(number)>(stream, task); });
}

}  // namespace sparse_ext::cuda
