// The steps of attention. Scores are (keys, queries), so a vector runs along the queries, a softmax
// needs no sum across lanes, and keys and values are read as they lie. With one query, vectors run
// along the other side.
#pragma once

#include "cpu/simd/multiply.h"
#include "cpu/simd/rows.h"

namespace sparse_ext::cpu::simd {
namespace {

template <class T, int kVectors, class Lanes>
struct DenseTiles {
  const DenseProduct<T>& p;
  int64_t column;
  Lanes lanes;

  template <int kRows>
  __attribute__((noinline)) void strip(int64_t row) const {
    Sums<T, kRows, kVectors> sums;
    T* out = p.out + row * p.out_stride + column;
    if (p.adds) {
      sums.load(out, p.out_stride, lanes);
    }
    const T* a = p.a.data + row * p.a.row_stride;
    const T* b = p.b + column;
    const int64_t row_stride = p.a.row_stride;
    const int64_t column_stride = p.a.column_stride;
    const int64_t b_stride = p.b_stride;
    for (int64_t left = p.depth; left > 0; --left, a += column_stride, b += b_stride) {
      sums.add(a, row_stride, b, lanes);
    }
    sums.store(out, p.out_stride, lanes);
  }
};

template <class T, bool kHasOneRow>
struct DenseColumns {
  const DenseProduct<T>& p;

  template <int kVectors, class Lanes>
  void operator()(int64_t column, Lanes lanes) const {
    const DenseTiles<T, kVectors, Lanes> tiles{p, column, lanes};
    if constexpr (kHasOneRow) {
      tiles.template strip<1>(0);
    } else {
      for_each_strip(p.rows, tiles);
    }
  }
};

template <class T>
void multiply_by_dots(const DenseProduct<T>& p) {
  constexpr int kRows = 4;
  for (int64_t first = 0; first < p.rows; first += kRows) {
    Vec<T> sums[kRows] = {};
    const auto add = [&](int64_t k, auto lanes) __attribute__((always_inline)) {
      const Vec<T> factor = lanes.load(p.b + k);
      SPARSE_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const T* row = p.a.data + smaller(first + i, p.rows - 1) * p.a.row_stride;
        sums[i] = multiply_add(factor, lanes.load(row + k), sums[i]);
      }
    };
    int64_t k = 0;
    for (; k + kLanes<T> <= p.depth; k += kLanes<T>) {
      add(k, AllLanes<T>{});
    }
    if (k < p.depth) {
      add(k, FirstLanes<T>(p.depth - k));
    }
    SPARSE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      p.out[smaller(first + i, p.rows - 1)] = sum_of_lanes<T>(sums[i]);
    }
  }
}

template <class T>
void multiply_dense(const DenseProduct<T>& p) {
  const bool has_one_column = p.columns == 1 && p.b_stride == 1 && p.out_stride == 1;
  if (has_one_column && p.a.column_stride == 1 && !p.adds) {
    multiply_by_dots(p);
  } else if (has_one_column && p.a.row_stride == 1) {
    const DenseProduct<T> flipped{{p.b, 0, 1}, p.a.data, p.a.column_stride, p.out, 0,
                                  1,           p.rows,   p.depth,           p.adds};
    cover_columns<T, kWideVectors>(0, p.rows, DenseColumns<T, true>{flipped});
  } else {
    cover_columns<T, kTileVectors>(0, p.columns, DenseColumns<T, false>{p});
  }
}

// e^x for x <= 0 or NaN. For floats it is within three units in the last place, which saves two
// fifths of exponential's work.
template <class T>
SPARSE_HD Vec<T> weight_of(Vec<T> x) {
  if constexpr (std::is_same_v<T, float>) {
    constexpr float kSeries[] = {0.00132647273F, 0.00967151277F, 0.0555073374F,
                                 0.240222421F,   0.693146978F,   1};  // Of 2^x near 0.
    constexpr float kRounder = 0x1.8p23F + 127;
    const Vec<T> log2_e = splat(1.44269504F);
    const Vec<T> vanishing = splat(-88.0F);  // Its power of two has all bits 0.
    x = vanishing > x ? vanishing : x;
    const Vec<T> rounded = multiply_add(x, log2_e, splat(kRounder));
    const Vec<T> rest = multiply_add(x, log2_e, kRounder - rounded);
    Vec<T> series = splat(kSeries[0]);
    SPARSE_UNROLL
    for (size_t i = 1; i < std::size(kSeries); ++i) {
      series = multiply_add(series, rest, splat(kSeries[i]));
    }
    return series * (Vec<T>)((Vec<uint32_t>)rounded << 23);
  } else {
    return exponential<T>(x);
  }
}

// Calls f(load, store, spread, for_each) for each vector of queries: the first two are for a
// query's own numbers, `spread` combines what lanes hold of one query, and for_each(g) calls
// g(offset, lanes) over its scores.
template <class T, class F>
SPARSE_HD void for_each_query_vector(const ScoreTile<T>& tile, const F& f) {
  if (tile.queries == 1) {
    f([](const T* own) { return splat(*own); }, [](T* own, Vec<T> v) { *own = v[0]; },
      [](Vec<T> v, auto combine) { return across_lanes<T>(v, combine); },
      [&](const auto& g) {
        for (int64_t key = 0; key < tile.keys; key += kLanes<T>) {
          g(key, FirstLanes<T>(smaller<int64_t>(tile.keys - key, kLanes<T>)));
        }
      });
    return;
  }
  for (int64_t query = 0; query < tile.queries; query += kLanes<T>) {
    f([=](const T* own) { return load(own + query); },
      [=](T* own, Vec<T> v) { store(own + query, v); }, [](Vec<T> v, auto) { return v; },
      [&, end = tile.keys * tile.queries, step = tile.queries](const auto& g) {
#pragma GCC unroll 4
        for (int64_t offset = query; offset < end; offset += step) {
          g(offset, AllLanes<T>{});
        }
      });
  }
}

template <class T>
void advance_softmax(const ScoreTile<T>& tile, T* largest, T* sums, T* results, int64_t width) {
  T* scores = tile.scores;
  const Vec<T> none = splat(-kInfinity<T>);
  for_each_query_vector(tile, [&](auto load_own, auto store_own, auto spread, auto for_each) {
    const Vec<T> before = load_own(largest);
    Vec<T> most = before;
    for_each([&](int64_t i, auto lanes) { most = Max{}(most, lanes.load(scores + i, none)); });
    most = spread(most, Max{});
    store_own(largest, most);
    const Vec<T> shift = most == none ? Vec<T>{} : most;
    Vec<T> sum{};
    for_each([&](int64_t i, auto lanes) {
      const Vec<T> power = weight_of<T>(lanes.load(scores + i, none) - shift);
      lanes.store(scores + i, power);
      sum += power;
    });
    const Vec<T> fading = weight_of<T>(before - shift);
    store_own(sums, multiply_add(load_own(sums), fading, spread(sum, Add{})));
    if (sum_of_lanes<T>(most != before ? splat<T>(1) : Vec<T>{}) > 0) {
      for (int64_t i = 0; i < width; ++i) {
        store_own(results + i * tile.queries, load_own(results + i * tile.queries) * fading);
      }
    }
  });
}

template <class T>
void differentiate_softmax(const ScoreTile<T>& tile, const T* log_sums, const T* deltas, T* grads) {
  T* scores = tile.scores;
  for_each_query_vector(tile, [&](auto load_own, auto, auto, auto for_each) {
    const Vec<T> shift = load_own(log_sums);
    const Vec<T> delta = load_own(deltas);
    for_each([&](int64_t i, auto lanes) {
      const Vec<T> power = weight_of<T>(lanes.load(scores + i, splat(-kInfinity<T>)) - shift);
      lanes.store(scores + i, power);
      lanes.store(grads + i, power * (lanes.load(grads + i) - delta));
    });
  });
}

}  // namespace
}  // namespace sparse_ext::cpu::simd
