// Sparse @ dense. Each sum belongs to one thread or group, so nothing is atomic.
#include "cuda/group.cuh"
#include "cuda/kernels.h"
#include "cuda/spmm/long_lines.cuh"
#include "cuda/tile/general.cuh"

namespace sparse_ext::cuda {
namespace {

template <class T>
struct alignas(16) StagedTerm {
  int64_t offset;
  Accumulator<T> value;
};

template <int kTerms, class T, int kCount>
__device__ void add_terms(const StagedTerm<T>* staged, const T* dense,
                          Accumulator<T> (&sums)[kCount], int count = kTerms) {
  StagedTerm<T> terms[kTerms];
  Bundle<T, kCount> bundles[kTerms];
  SPARSE_UNROLL
  for (int i = 0; i < kTerms; ++i) {
    terms[i] = staged[i];
    bundles[i] = i < count ? load_bundle<kCount>(dense + terms[i].offset) : Bundle<T, kCount>{};
  }
  SPARSE_UNROLL
  for (int n = 0; n < kTerms * kCount; ++n) {
    sums[n % kCount] +=
        terms[n / kCount].value * static_cast<Accumulator<T>>(bundles[n / kCount].at[n % kCount]);
  }
}

// A group takes a stretch of an output row, kCount columns for each lane. Its lanes stage a term
// each, and fetch the next while all of them go through those.
template <class T, int kCount>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    multiply_rows(const __grid_constant__ Product<T> p, const __grid_constant__ Pieces<T> pieces,
                  int group_size) {
  using Sum = Accumulator<T>;
  const Group group(group_size);
  StagedTerm<T>* staged = shared_memory<StagedTerm<T>>() + threadIdx.x - group.lane();
  const int column = group.lane() * kCount;
  for (int64_t i = group.index(); i < pieces.items(p); i += group.count()) {
    const Share<T> share(p, pieces, i, group.lane() == 0);
    if (!share.exists) {
      continue;
    }
    const Item<T> item(p, share.line, share.part);
    const T* dense = in_registers(item.dense + column * p.dense.column_stride);
    Sum sums[kCount] = {};
    int count = 0;
    for (int64_t first = 0; count > 0 || first < item.terms; first += group.size()) {
      const bool fetches = first + group.lane() < item.terms;
      const Term next = fetches ? item.term(first + group.lane()) : Term{};
      const T value = fetches ? item.values[next.value] : T{};
      if (column < item.columns) {
        int done = 0;
#pragma unroll 1
        for (; done + kInFlight <= count; done += kInFlight) {
          add_terms<kInFlight>(staged + done, dense, sums);
        }
        if (done < count) {
          add_terms<kInFlight - 1>(staged + done, dense, sums, count - done);
        }
      }
      group.sync();
      staged[group.lane()] = {item.dense_offset(next), static_cast<Sum>(value)};
      group.sync();
      count =
          static_cast<int>(larger<int64_t>(smaller<int64_t>(group.size(), item.terms - first), 0));
    }
    if (column < item.columns) {
      Bundle<T, kCount> bundle;
      SPARSE_UNROLL
      for (int k = 0; k < kCount; ++k) {
        bundle.at[k] = item.finished(sums[k]);
        if (share.partial != nullptr) {
          share.partial[column + k] = sums[k];
        }
      }
      if (share.partial == nullptr) {
        item.store(item.out + column * p.out.column_stride, column, bundle);
      }
    }
  }
}

// A lane's share of a row of single elements.
template <class Index, bool kIsReordered, class T>
__device__ Accumulator<T> add_own_entries(const Product<T>& p, const Item<T>& item,
                                          const Group& group) {
  using Sum = Accumulator<T>;
  using Unsigned = std::make_unsigned_t<Index>;
  const int64_t own = item.first_entry + group.lane();
  const auto* plain = in_registers(
      static_cast<const Unsigned*>(sizeof(Index) == 2 ? p.short_plain : p.pattern.plain.data) +
      own);
  const Index* order =
      kIsReordered ? in_registers(static_cast<const Index*>(p.order.data) + own) : nullptr;
  const T* stored = in_registers(item.values + (kIsReordered ? 0 : own));
  const T* dense = in_registers(item.dense);
  const int round = kInFlight * group.size();
  Sum sum{};
#pragma unroll 1
  for (int64_t left = item.terms - group.lane(); left > 0; left -= round) {
    const auto room = static_cast<int>(smaller<int64_t>(left, round));
    Unsigned indices[kInFlight];
    T values[kInFlight];
    T factors[kInFlight];
    Unsigned greatest = 0;
    SPARSE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int step = i * group.size();
      indices[i] = step < room ? plain[step] : 0;
      values[i] = step < room ? stored[kIsReordered ? order[step] : step] : T{};
      greatest = larger(greatest, indices[i]);
    }
    p.pattern.checked(static_cast<Index>(greatest));
    SPARSE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      factors[i] = i * group.size() < room ? dense[indices[i] * p.dense.row_stride] : T{};
    }
    SPARSE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      sum += static_cast<Sum>(values[i]) * static_cast<Sum>(factors[i]);
    }
    plain += round;
    order += kIsReordered ? round : 0;
    stored += kIsReordered ? 0 : round;
  }
  return sum;
}

template <bool kIsSingle, class T>
__device__ Accumulator<T> add_own_terms(const Product<T>& p, const Item<T>& item,
                                        const Group& group) {
  using Sum = Accumulator<T>;
  if constexpr (kIsSingle) {
    const auto with = [&](auto index) {
      return p.order.data != nullptr ? add_own_entries<decltype(index), true>(p, item, group)
                                     : add_own_entries<decltype(index), false>(p, item, group);
    };
    if (p.short_plain != nullptr) {
      return add_own_entries<uint16_t, false>(p, item, group);
    }
    return p.pattern.plain.wide ? with(int64_t{}) : with(int32_t{});
  } else {
    Sum sum{};
#pragma unroll 1
    for (int64_t term = group.lane(); term < item.terms; term += group.size()) {
      const DepthOffsets at = item(term);
      sum += static_cast<Sum>(item.values[at.a]) * static_cast<Sum>(item.dense[at.b]);
    }
    return sum;
  }
}

// For very few columns: a group takes one output element, and its lanes share the terms.
template <class T, bool kIsSingle>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    multiply_vectors(const __grid_constant__ Product<T> p, const __grid_constant__ Pieces<T> pieces,
                     int group_size) {
  const Group group(group_size);
  for (int64_t i = group.index(); i < pieces.items(p); i += group.count()) {
    const Share<T> share(p, pieces, i, group.lane() == 0);
    if (!share.exists) {
      continue;
    }
    const Item<T> item(p, share.line, share.part);
    const auto sum = group.sum(add_own_terms<kIsSingle>(p, item, group));
    if (group.lane() == 0 && share.partial != nullptr) {
      *share.partial = sum;
    } else if (group.lane() == 0 && item.owns(0)) {
      *item.out = item.finished(sum);
    }
  }
}

// The same by a bitmap. A warp takes one output element, and a lane one of every 32 places.
template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    multiply_marked(const __grid_constant__ Product<T> p) {
  using Sum = Accumulator<T>;
  const Group warp(kWarp);
  for (int64_t i = warp.index(); i < p.items; i += warp.count()) {
    const Division at = p.parts.split(i);
    const Line line = p.line_at(at.quotient);
    const Item<T> item(p, line, at.remainder);
    const int64_t words = p.has_matrix(line) && item.owns(0) ? words_of_a_line(p.pattern) : 0;
    const uint64_t* bits = p.bitmap + p.stacked_line(line) * words;
    Sum sum{};
    int64_t marked = 0;
#pragma unroll 1
    for (int64_t word = 0; word < words; word += kInFlight / 2) {
      T values[kInFlight];
      T factors[kInFlight];
      SPARSE_UNROLL
      for (int n = 0; n < kInFlight; ++n) {
        const auto half =
            static_cast<unsigned>(word + n / 2 < words ? bits[word + n / 2] >> n % 2 * kWarp : 0);
        const int64_t term = marked + warp.bits_before(half);
        const int64_t place = (2 * word + n) * kWarp + warp.lane();
        const bool is_stored = warp.has_bit(half) && term < item.terms && place < p.pattern.width;
        values[n] = is_stored ? item.values[item.first_entry + term] : T{};
        factors[n] = is_stored ? item.dense[place * p.dense.row_stride] : T{};
        marked += __popc(half);
      }
      SPARSE_UNROLL
      for (int n = 0; n < kInFlight; ++n) {
        sum += static_cast<Sum>(values[n]) * static_cast<Sum>(factors[n]);
      }
    }
    sum = warp.sum(sum);
    if (warp.lane() == 0 && item.owns(0)) {
      check_marks(p.pattern, marked, item.terms, words > 0 ? bits[words - 1] : 0);
      *item.out = item.finished(sum);
    }
  }
}

constexpr int kTileRows = 16;
constexpr int kTileColumns = 64;

template <class T>
__global__ void multiply_general_tiles(const __grid_constant__ Product<T> p,
                                       const __grid_constant__ Pieces<T> pieces) {
  for (int64_t i = blockIdx.x; i < pieces.items(p); i += gridDim.x) {
    const Share<T> share(p, pieces, i, threadIdx.x == 0);
    if (!share.exists) {
      continue;
    }
    const Item<T> item(p, share.line, share.part);
    GeneralTile<T, kTileRows, kTileColumns>::multiply(
        {item.values, p.values.row_stride, item.rows},
        {item.dense, p.dense.column_stride, item.columns}, item.terms, item, p.out.row_stride == 1,
        [&](int row, int column, Accumulator<T> sum) {
          if (share.partial != nullptr) {
            share.partial[row * kTileColumns + column] = sum;
          } else if (item.owns(column)) {
            item.out[row * p.out.row_stride + column * p.out.column_stride] =
                item.finished(sum, row);
          }
        });
  }
}

constexpr int64_t kFewColumns = 3;

bool goes_by_lanes(const SpmmTask& task) {
  return columns_each(task) <= kFewColumns || !uses_tiles(task.block_rows, task.block_columns);
}

BatchCuts cuts_for_groups(const SpmmTask& task, int group_size, int columns) {
  constexpr double kBusyThreads = 1 << 18;
  constexpr int64_t kFewestTerms = 256;
  // A compact layer is one launch unless a row could have over a fiftieth of the entries.
  if (task.is_packed && task.pattern.width <= task.pattern.nse / 50) {
    return {};
  }
  const int64_t lanes = task.block_rows * ceil_div(task.columns, columns) * group_size;
  return cuts_for(task, static_cast<double>(lanes), kBusyThreads, kFewestTerms);
}

// Calls f(kernel, group size, columns of an item) with the kernel that suits the task.
template <class T, class F>
void with_group_kernel(const SpmmTask& task, const F& f) {
  if (columns_each(task) <= kFewColumns) {
    const int64_t terms = task.pattern.nse * task.block_columns / task.pattern.all_lines();
    const bool is_single = task.block_rows == 1 && task.block_columns == 1;
    return f(is_single ? multiply_vectors<T, kIsTuned<T>> : multiply_vectors<T, false>,
             group_size_for(is_single ? ceil_div(terms, kInFlight) : terms), 1);
  }
  constexpr int kVector = kIsTuned<T> ? kPerVector<T> : 1;
  const bool has_vectors =
      has_vector_rows<T>(task.dense, task.columns) && has_vector_rows<T>(task.out, task.columns);
  const int count = has_vectors ? kVector : 1;
  const int group_size = larger(group_size_for(task.columns / count), kInFlight);
  f(has_vectors ? multiply_rows<T, kVector> : multiply_rows<T, 1>, group_size, group_size * count);
}

template <class T>
void multiply(Stream stream, const SpmmTask& task) {
  if constexpr (kIsTuned<T>) {
    if (task.bitmap != nullptr) {
      const Product<T> p(task, 1, 1);
      return launch(one_group_each(stream, p.items, kWarp), multiply_marked<T>, p);
    }
  }
  if (!goes_by_lanes(task)) {
    const Product<T> p(task, kTileRows, kTileColumns);
    return multiply_in_pieces(stream, p, cuts_for_tiles(task), [&](const Pieces<T>& pieces) {
      launch(GeneralTile<T, kTileRows, kTileColumns>::one_each(stream, pieces.items(p)),
             multiply_general_tiles<T>, p, pieces);
    });
  }
  with_group_kernel<T>(task, [&](auto kernel, int group_size, int columns) {
    const Product<T> p(task, 1, columns);
    const BatchCuts cuts = cuts_for_groups(task, group_size, columns);
    multiply_in_pieces(stream, p, cuts, [&](const Pieces<T>& pieces) {
      launch(one_group_each(stream, pieces.items(p), group_size, sizeof(StagedTerm<T>)), kernel, p,
             pieces, group_size);
    });
  });
}

}  // namespace

SpmmPlan plan_spmm(const SpmmTask& task) {
  constexpr int64_t kBoundByIndices = 16;  // Columns up to which the indices are much of the bytes.
  SpmmPlan plan{
      .name = goes_by_lanes(task) ? "sparse_ext::product by lines" : "sparse_ext::product in tiles",
      .reads_short_plain = task.columns <= kBoundByIndices && fits_short_plain(task)};
  plan.reads_packed = fits_short_plain(task) && task.element <= Element::BFloat16 &&
                      (task.bitmap == nullptr ||
                       (columns_each(task) <= kFewColumns && !has_few_long_lines(task.pattern)));
  if (!goes_by_lanes(task)) {
    plan.may_cut_lines = cuts_for_tiles(task).slots() > 0;
  } else if (task.bitmap == nullptr) {
    with_number(task.element, [&](auto stored) {
      with_group_kernel<decltype(stored)>(task, [&](auto, int group_size, int columns) {
        plan.may_cut_lines = cuts_for_groups(task, group_size, columns).slots() > 0;
      });
    });
  }
  return plan;
}

void spmm(Stream stream, const SpmmTask& task, const SpmmPlan&) {
  if (task.check == Check::All) {  // The kernels check only bounds.
    kernels().patterns.check_compressed(stream, task.pattern, /*sorted=*/true);
  }
  if (goes_by_lanes(task) ||
      !fits_pipelined_tiles(task.element, task.block_rows, task.block_columns) ||
      !multiply_in_pipelined_tiles(stream, task)) {
    with_number(task.element, [&](auto stored) { multiply<decltype(stored)>(stream, task); });
  }
}

}  // namespace sparse_ext::cuda
