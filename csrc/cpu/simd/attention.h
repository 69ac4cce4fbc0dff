// The steps of attention. Scores are (keys, queries), so a vector runs along the queries, a softmax
// needs no sum across lanes, and keys and values are read as they lie. With few queries, vectors
// run along the other side.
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
      for_each_strip<T>(p.rows, tiles);
    }
  }
};

template <class T>
void multiply_dense(const DenseProduct<T>& p) {
  if (p.rows == 1) {
    cover_columns<T, kWideVectors>(0, p.columns, DenseColumns<T, true>{p});
  } else {
    cover_columns<T, kTileVectors>(0, p.columns, DenseColumns<T, false>{p});
  }
}

// Of four keys from `first` on, where the last key stands in for those beyond it.
template <int kQueries, class T>
SPARSE_HD void multiply_four_rows(const RowDots<T>& p, int64_t first, int64_t query) {
  const int64_t count = smaller<int64_t>(p.key_count - first, 4);
  const T* rows[4];
  SPARSE_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = p.keys.data + (first + smaller<int64_t>(i, count - 1)) * p.keys.row_stride;
  }
  Sums<T, kQueries, 4> sums;
  sums.add_dots(p.queries + query * p.depth, p.depth, rows, p.depth);
  SPARSE_UNROLL
  for (int n = 0; n < kQueries; ++n) {
    T* out = p.out + (query + n) * p.key_count + first;
    if constexpr (std::is_same_v<T, float>) {
      const Short<float> four = sums_of_four(sums.at[n]);
      SPARSE_UNROLL
      for (int i = 0; i < 4; ++i) {
        out[smaller<int64_t>(i, count - 1)] = four[i];
      }
    } else {
      SPARSE_UNROLL
      for (int i = 0; i < 4; ++i) {
        out[smaller<int64_t>(i, count - 1)] = sum_of_lanes<T>(sums.at[n][i]);
      }
    }
  }
}

template <class T>
void multiply_rows(const RowDots<T>& dots) {
  constexpr int64_t kKeysAhead = 16;
  const RowDots<T> p = dots;
  const auto ask_for = [](Tile<const T> rows, int64_t row, int64_t width) {
    for (size_t byte = 0; byte < width * sizeof(T); byte += 64) {
      prefetch(rows.data, row * rows.row_stride * sizeof(T) + byte);
    }
  };
  for (int64_t first = 0; first < p.key_count; first += 4) {
    for (int64_t key = first; key < smaller(first + 4, p.key_count); ++key) {
      ask_for(p.keys, key + kKeysAhead, p.depth);
      ask_for(p.upcoming, key, p.upcoming_width);
    }
    int64_t query = 0;
    for (; query + 2 <= p.query_count; query += 2) {
      multiply_four_rows<2>(p, first, query);
    }
    if (query < p.query_count) {
      multiply_four_rows<1>(p, first, query);
    }
  }
}

template <class T>
void hide_scores(Tile<T> scores, int64_t keys, int64_t queries, const uint32_t* visible) {
  const auto hide = [=](int64_t query_stride) __attribute__((always_inline)) {
    for (int64_t key = 0; key < keys; ++key) {
      T* __restrict own = scores.data + key * scores.row_stride;
      const uint32_t bit = 1U << key;
      for (int64_t query = 0; query < queries; ++query) {
        const T score = own[query * query_stride];
        own[query * query_stride] = (visible[query] & bit) != 0 ? score : -kInfinity<T>;
      }
    }
  };
  scores.column_stride == 1 ? hide(1) : hide(scores.column_stride);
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
    for (size_t i = 1; i < sizeof(kSeries) / sizeof(float); ++i) {
      series = multiply_add(series, rest, splat(kSeries[i]));
    }
    return series * (Vec<T>)((Vec<uint32_t>)rounded << 23);
  } else {
    return exponential<T>(x);
  }
}

// Most tiles have only small scores, and then need no exponential and no division.
template <class T>
void cap_scores(T* scores, int64_t count, T cap, T* slopes) {
  Vec<T> largest{};
  for_each_vector_of<T>(count, [&](int64_t i, auto lanes) {
    const Vec<T> score = lanes.load(scores + i);
    largest = Max{}(largest, score * score);
  });
  const T reciprocal = 1 / cap;
  const auto cap_each = [&](auto are_small) {
    for_each_vector_of<T>(count, [&](int64_t i, auto lanes) {
      constexpr T kSeries[] = SPARSE_TANH_SERIES;
      const Vec<T> x = lanes.load(scores + i) * reciprocal;
      const Vec<T> square = x * x;
      Vec<T> ratio = splat(kSeries[0]);
      SPARSE_UNROLL
      for (size_t term = 1; term < sizeof(kSeries) / sizeof(T); ++term) {
        ratio = multiply_add(ratio, square, splat(kSeries[term]));
      }
      Vec<T> tanh = x * ratio;
      if constexpr (!are_small) {
        const Vec<T> size = 2 / (1 + exponential<T>(-2 * (x < 0 ? -x : x))) - 1;
        tanh = square < kSmallTanh<T> * kSmallTanh<T> ? tanh : x < 0 ? -size : size;
      }
      lanes.store(scores + i, tanh * cap);
      if (slopes != nullptr) {
        lanes.store(slopes + i, multiply_add(-tanh, tanh, splat<T>(1)));
      }
    });
  };
  // The margin leaves the choice to each lane wherever rounding could change it.
  const T limit = static_cast<T>(0.99) * kSmallTanh<T> * cap;
  across_lanes<T>(largest, Max{})[0] < limit* limit ? cap_each(std::true_type{})
                                                    : cap_each(std::false_type{});
}

// Calls f(load, store, spread, for_each) for each vector of queries, or each query: the first two
// are for a query's own numbers, `spread` combines what lanes hold of one query, and
// for_each(count, g) calls g(offset, lanes) over an array with `count` numbers for each query.
template <class T, class F>
SPARSE_HD void for_each_query_vector(const ScoreTile<T>& tile, const F& f) {
  for (int64_t query = 0; tile.is_by_queries && query < tile.queries; ++query) {
    f([=](const T* own) { return splat(own[query]); }, [=](T* own, Vec<T> v) { own[query] = v[0]; },
      [](Vec<T> v, auto combine) { return across_lanes<T>(v, combine); },
      [=](int64_t count, const auto& g) {
        int64_t i = 0;
        for (; i + kLanes<T> <= count; i += kLanes<T>) {
          g(query * count + i, AllLanes<T>{});
        }
        if (i < count) {
          g(query * count + i, FirstLanes<T>(count - i));
        }
      });
  }
  for (int64_t query = 0; !tile.is_by_queries && query < tile.queries; query += kLanes<T>) {
    f([=](const T* own) { return load(own + query); },
      [=](T* own, Vec<T> v) { store(own + query, v); }, [](Vec<T> v, auto) { return v; },
      [query, step = tile.queries](int64_t count, const auto& g) {
        const int64_t end = count * step;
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
    for_each(tile.keys,
             [&](int64_t i, auto lanes) { most = Max{}(most, lanes.load(scores + i, none)); });
    most = spread(most, Max{});
    store_own(largest, most);
    const Vec<T> shift = most == none ? Vec<T>{} : most;
    Vec<T> sum{};
    for_each(tile.keys, [&](int64_t i, auto lanes) {
      const Vec<T> power = weight_of<T>(lanes.load(scores + i, none) - shift);
      lanes.store(scores + i, power);
      sum += power;
    });
    const Vec<T> fading = weight_of<T>(before - shift);
    store_own(sums, multiply_add(load_own(sums), fading, spread(sum, Add{})));
    if (sum_of_lanes<T>(most != before ? splat<T>(1) : Vec<T>{}) > 0) {
      for_each(width, [&](int64_t i, auto lanes) {
        lanes.store(results + i, lanes.load(results + i) * fading);
      });
    }
  });
}

template <class T>
void differentiate_softmax(const ScoreTile<T>& tile, const T* log_sums, const T* deltas, T* grads) {
  T* scores = tile.scores;
  for_each_query_vector(tile, [&](auto load_own, auto, auto, auto for_each) {
    const Vec<T> shift = load_own(log_sums);
    const Vec<T> delta = load_own(deltas);
    for_each(tile.keys, [&](int64_t i, auto lanes) {
      const Vec<T> power = weight_of<T>(lanes.load(scores + i, splat(-kInfinity<T>)) - shift);
      lanes.store(scores + i, power);
      lanes.store(grads + i, power * (lanes.load(grads + i) - delta));
    });
  });
}

}  // namespace
}  // namespace sparse_ext::cpu::simd
