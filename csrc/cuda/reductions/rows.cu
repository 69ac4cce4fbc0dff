// Softmax and its relatives. A group takes a row, in rounds that fill its registers. The last round
// stays there until it is written, so a short row is read once.
#include <cmath>

#include "cuda/block.cuh"
#include "cuda/group.cuh"
#include "cuda/kernels.h"
#include "cuda/reductions/huge_rows.cuh"

namespace sparse_ext::cuda {
namespace {

template <int kCount>
constexpr int kHeldBundles = kCount == 1 ? 8 : 4;

// The task, counted in bundles of values.
struct Rows : RowTask {
  Divisor per_outer;
  Divisor per_reduced;
  Divisor per_inner;
  int64_t count;
  int group_size;
  int64_t longest_for_group;
  Cuts cuts;  // The rows that these cut are left to other kernels.

  Rows(const RowTask& task, int bundle, int held) : RowTask(task), cuts(cuts_for(task)) {
    constexpr int64_t kMostRounds = 16;
    reduced /= bundle;
    per_outer = Divisor(outer);
    per_reduced = Divisor(reduced);
    per_inner = Divisor(inner);
    count = pattern.all_lines() * outer * inner;
    // Where rows interleave, neighbouring threads on neighbouring rows read neighbouring values.
    // Otherwise a row of the mean length takes up to half of the registers.
    const bool interleave = inner >= kWarp;
    group_size =
        interleave ? 1 : group_size_for(pattern.nse * reduced / pattern.all_lines() * 2 / held);
    longest_for_group = interleave ? INT64_MAX : kMostRounds * held * group_size;
  }
};

struct Row {
  __device__ Row(const Rows& rows, int64_t row) {
    const Division inner = rows.per_inner.split(row);
    const Division outer = rows.per_outer.split(inner.quotient);
    const int64_t first = rows.pattern.offsets[outer.quotient];
    const Range entries{first, rows.pattern.offsets[outer.quotient + 1]};
    length = rows.cuts.is_cut(entries) ? 0 : entries.size() * rows.reduced;
    start = (first * rows.outer + outer.remainder) * rows.reduced * rows.inner + inner.remainder;
  }

  int64_t start;
  int64_t length;
};

// A lane's share of one round.
template <class T, int kCount>
class Round {
  static constexpr int kBundles = kHeldBundles<kCount>;

 public:
  using Sum = Accumulator<T>;
  static constexpr int kValues = kBundles * kCount;

  static __device__ int length(int lanes) { return kBundles * lanes; }

  // `first` is this lane's first bundle of the row.
  __device__ Round(const Rows& rows, const Row& row, int64_t first, int lanes)
      : lanes_(lanes),
        room_(static_cast<int>(smaller<int64_t>(row.length - first, length(lanes)))) {
    SPARSE_UNROLL
    for (int n = 0; n < kBundles; ++n) {
      places_[n] = row.start + first * rows.inner + n * (lanes * rows.inner);
    }
    if (rows.outer > 1) {  // Other rows lie between the entries.
      const int64_t gap = (rows.outer - 1) * rows.reduced * rows.inner;
      SPARSE_UNROLL
      for (int n = 0; n < kBundles; ++n) {
        places_[n] += rows.per_reduced.divide(first + n * lanes) * gap;
      }
    }
  }

  // Gives `absent` past the row's end, and everywhere if `from` is null.
  __device__ void load(Sum (&values)[kValues], const void* from, Sum absent) const {
    Bundle<T, kCount> bundles[kBundles];
    SPARSE_UNROLL
    for (int i = 0; i < kValues; ++i) {
      bundles[i / kCount].at[i % kCount] = static_cast<T>(absent);
    }
    SPARSE_UNROLL
    for (int n = 0; n < kBundles; ++n) {
      if (from != nullptr && n * lanes_ < room_) {
        bundles[n] = load_bundle<kCount>(static_cast<const T*>(from) + places_[n] * kCount);
      }
    }
    SPARSE_UNROLL
    for (int i = 0; i < kValues; ++i) {
      values[i] = static_cast<Sum>(bundles[i / kCount].at[i % kCount]);
    }
  }

  // Stores value(i) for each i.
  template <class Value>
  __device__ void store(void* to, const Value& value) const {
    SPARSE_UNROLL
    for (int n = 0; n < kBundles; ++n) {
      Bundle<T, kCount> bundle;
      SPARSE_UNROLL
      for (int k = 0; k < kCount; ++k) {
        bundle.at[k] = static_cast<T>(value(n * kCount + k));
      }
      if (n * lanes_ < room_) {
        store_bundle(static_cast<T*>(to) + places_[n] * kCount, bundle);
      }
    }
  }

 private:
  int64_t places_[kBundles];
  int lanes_;
  int room_;
};

// Calls read(round) on every round, then settle(), and then write(round) on every round, from the
// last. The others are read again for that.
template <class Held, class Team, class Read, class Settle, class Write>
__device__ void go_twice(const Rows& rows, const Row& row, const Team& team, const Read& read,
                         const Settle& settle, const Write& write) {
  const int step = Held::length(team.size());
  bool is_settled = false;
  for (int64_t first = 0; first >= 0; first += is_settled ? -step : step) {
    const Held round(rows, row, first + team.lane(), team.size());
    read(round);
    if (!is_settled && first + step >= row.length) {
      settle();
      is_settled = true;
    }
    if (is_settled) {
      write(round);
    }
  }
}

// Each lane keeps a running maximum, and the sum of exp(value - maximum). NaN is passed over by
// the maximum, and reaches the result through the sum.
template <class Held, class Team>
__device__ void softmax(const Rows& rows, const Row& row, const Team& team) {
  using Sum = typename Held::Sum;
  const auto finite = [](Sum most) { return most == -INFINITY ? 0 : most; };
  Sum values[Held::kValues];
  Sum most = -INFINITY;
  Sum sum = 0;
  Sum factor = 0;
  const auto read = [&](const Held& round) {
    round.load(values, rows.a, -INFINITY);
    const Sum before = most;
    SPARSE_UNROLL
    for (const Sum value : values) {
      most = std::fmax(most, value);
    }
    sum *= std::exp(before - finite(most));
    SPARSE_UNROLL
    for (Sum& value : values) {
      value = std::exp(value - finite(most));
      sum += value;
    }
  };
  const auto settle = [&] {
    const Sum greatest = team.reduce(most, [](Sum x, Sum y) { return larger(x, y); });
    const Sum weight = std::exp(most - finite(greatest));
    const Sum total = team.reduce(sum * weight, [](Sum x, Sum y) { return x + y; });
    factor = total == 0 ? 0 : weight / total;
  };
  go_twice<Held>(rows, row, team, read, settle, [&](const Held& round) {
    round.store(rows.out, [&](int i) { return values[i] * factor; });
  });
}

template <class Held, class Team>
__device__ void weighted_sum(const Rows& rows, const Row& row, const Team& team) {
  using Sum = typename Held::Sum;
  const bool is_weighted = rows.operation == RowOperation::SoftmaxBackward;
  Sum a[Held::kValues];
  Sum b[Held::kValues];
  Sum sum = 0;
  Sum total = 0;
  const auto read = [&](const Held& round) {
    round.load(a, rows.a, 0);
    round.load(b, rows.b, 1);
    SPARSE_UNROLL
    for (int i = 0; i < Held::kValues; ++i) {
      sum += a[i] * b[i];
    }
  };
  const auto settle = [&] { total = team.reduce(sum, [](Sum x, Sum y) { return x + y; }); };
  go_twice<Held>(rows, row, team, read, settle, [&](const Held& round) {
    round.store(rows.out, [&](int i) { return is_weighted ? b[i] * (a[i] - total) : total; });
  });
}

template <class T, int kCount, bool kIsSoftmax>
__global__ void reduce_held_rows(const __grid_constant__ Rows rows) {
  const auto reduce = [&](const Row& row, const auto& team) {
    if constexpr (kIsSoftmax) {
      softmax<Round<T, kCount>>(rows, row, team);
    } else {
      weighted_sum<Round<T, kCount>>(rows, row, team);
    }
  };
  const Group group(rows.group_size);
  const Block block;
  const int own = block.lane() / group.size();
  for (int64_t first = group.index() - own; first < rows.count; first += group.count()) {
    bool is_long = false;
    if (first + own < rows.count) {
      const Row row(rows, first + own);
      is_long = row.length > rows.longest_for_group;
      if (!is_long && row.length > 0) {
        reduce(row, group);
      }
    }
    block.help(is_long && group.lane() == 0,
               [&](int lane) { reduce(Row(rows, first + lane / group.size()), block); });
  }
}

template <class T, int kCount>
void launch_rows(Stream stream, const RowTask& task) {
  const Rows rows(task, kCount, kHeldBundles<kCount>);
  launch(Block::each(stream, ceil_div(rows.count, kThreads / rows.group_size)),
         task.operation == RowOperation::Softmax ? reduce_held_rows<T, kCount, true>
                                                 : reduce_held_rows<T, kCount, false>,
         rows);
}

}  // namespace

void reduce_rows(Stream stream, const RowTask& task) {
  with_real(task.element, [&](auto stored) {
    using T = decltype(stored);
    const bool has_vectors =
        task.inner == 1 && task.reduced % kPerVector<T> == 0 &&
        (address_of(task.a) | address_of(task.b) | address_of(task.out)) % 16 == 0;
    (has_vectors ? launch_rows<T, kPerVector<T>> : launch_rows<T, 1>)(stream, task);
    reduce_huge_rows<T>(stream, task);
  });
}

}  // namespace sparse_ext::cuda
