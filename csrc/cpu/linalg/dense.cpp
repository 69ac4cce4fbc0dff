#include "cpu/linalg/dense.h"

#include <algorithm>
#include <cstring>

#include "cpu/simd/routines.h"

// torch links a BLAS with the Fortran names, and 32-bit sizes, in each of its builds for Linux.
#define SPARSE_DECLARE_GEMM(name, T)                                                              \
  extern "C" SPARSE_API void name(const char*, const char*, const int*, const int*, const int*,   \
                                  const T*, const T*, const int*, const T*, const int*, const T*, \
                                  std::add_pointer_t<T>, const int*);
SPARSE_DECLARE_GEMM(sgemm_, float)
SPARSE_DECLARE_GEMM(dgemm_, double)
SPARSE_DECLARE_GEMM(cgemm_, sparse_ext::Complex<float>)
SPARSE_DECLARE_GEMM(zgemm_, sparse_ext::Complex<double>)

namespace sparse_ext::cpu::linalg {
namespace {

constexpr double kCostOfATerm = 0.06;  // In nanoseconds.
constexpr int64_t kTileRows = 1536;
constexpr int64_t kTileColumns = 192;
constexpr int64_t kDivisionRows = 192;

template <class T>
void subtract_by_blas(Block<T> out, Block<T> a, Right<T> b, bool overwrites) {
  const auto gemm = std::get<std::is_same_v<Real<T>, double> + 2 * kIsComplex<T>>(
      std::tuple(&sgemm_, &dgemm_, &cgemm_, &zgemm_));
  const bool is_transposed = b.column_stride == 1 && (b.row_stride != 1 || b.conjugates);
  const auto rows = static_cast<int>(out.rows);
  const auto columns = static_cast<int>(out.columns);
  const auto depth = static_cast<int>(a.columns);
  const auto a_stride = static_cast<int>(a.stride);
  const auto b_stride = static_cast<int>(is_transposed ? b.row_stride : b.column_stride);
  const auto out_stride = static_cast<int>(out.stride);
  const T alpha = number_cast<T>(-1);
  const T beta = number_cast<T>(overwrites ? 0 : 1);
  const char* order = !is_transposed ? "N" : kIsComplex<T> && b.conjugates ? "C" : "T";
  gemm("N", order, &rows, &columns, &depth, &alpha, a.data, &a_stride, b.data, &b_stride, &beta,
       out.data, &out_stride);
}

// BLAS first copies both operands, which only large ones repay. Our complex loops have no vectors.
template <class T>
bool is_for_blas(int64_t rows, int64_t columns, int64_t depth) {
  const int64_t shortest = smaller(smaller(rows, columns), depth);
  return kIsComplex<T> ? shortest >= 2 && rows * columns * depth >= 512
                       : shortest >= 48 && cost_of(rows * columns, depth) >= 1 << 20;
}

template <class T>
void subtract_tile(Block<T> out, Block<T> a, Right<T> b, Update update) {
  constexpr int64_t kDepthInCache = 64;
  constexpr int64_t kSmallTriangle = kIsComplex<T> ? 16 : 96;
  const bool is_large = is_for_blas<T>(out.rows, out.columns, a.columns);
  if (is_large && !update.is_lower) {
    return subtract_by_blas(out, a, b, update.overwrites);
  }
  if (is_large && out.rows > kSmallTriangle) {
    const int64_t split = out.rows > out.columns ? out.columns : out.columns / 2;
    subtract_tile(out.row_range(0, split).column_range(0, split), a.row_range(0, split), b, update);
    subtract_tile(out.below(split).column_range(0, split), a.below(split), b, {update.overwrites});
    if (split < out.columns) {
      subtract_tile(out.below(split).column_range(split, out.columns), a.below(split),
                    b.from(0, split), update);
    }
    return;
  }
  int64_t k = 0;
  do {
    const int64_t depth = a.columns - k < 3 * kDepthInCache / 2 ? a.columns - k : kDepthInCache;
    simd::front_loops<T>().subtract_product(
        {out.data, out.stride, a.column(k), a.stride,
         simd::Tile<const T>{b.from(k, 0).data, b.row_stride, b.column_stride}, b.conjugates,
         out.rows, out.columns, depth, update.overwrites && k == 0, update.is_lower});
    k += depth;
  } while (k < a.columns);
}

template <class T>
void divide_narrow(Block<T> x, Right<T> triangle, Triangle kind) {
  // From the last column back, a lower triangle is an upper one.
  const bool is_reversed = kind == Triangle::Lower;
  const auto place = [&](int64_t i) { return is_reversed ? x.columns - 1 - i : i; };
  T upper[simd::kNarrowTriangle][simd::kNarrowTriangle] = {};
  for (int64_t i = 0; i < x.columns; ++i) {
    upper[i][i] = number_cast<T>(1) / triangle(place(i), place(i));
    for (int64_t j = i + 1; j < x.columns; ++j) {
      upper[i][j] = triangle(place(i), place(j));
    }
  }
  simd::front_loops<T>().divide_columns(x.column(place(0)), is_reversed ? -x.stride : x.stride,
                                        x.rows, x.columns, upper[0]);
}

template <class T>
void divide_by_halves(Block<T> x, Right<T> triangle, Triangle kind) {
  if (x.columns <= simd::kNarrowTriangle) {
    return divide_narrow(x, triangle, kind);
  }
  const int64_t half = round_up(x.columns / 2, simd::kNarrowTriangle);
  Range first{0, half};
  Range second{half, x.columns};
  if (kind == Triangle::Lower) {
    std::swap(first, second);
  }
  const Block<T> solved = x.column_range(first.begin, first.end);
  const Block<T> rest = x.column_range(second.begin, second.end);
  divide_by_halves(solved, triangle.from(first.begin, first.begin), kind);
  Dense<T>::subtract_product(rest, solved, triangle.from(first.begin, second.begin));
  divide_by_halves(rest, triangle.from(second.begin, second.begin), kind);
}

}  // namespace

template <class T>
void Dense<T>::subtract_product(Block<T> out, Block<T> a, Right<T> b, Update update) {
  const double cost = cost_of(out.rows * out.columns, a.columns, kCostOfATerm);
  if (out.rows <= kTileColumns && out.columns <= kTileColumns) {
    return subtract_tile(out, a, b, update);
  }
  // Even a narrow result has several tiles.
  const int64_t across = ceil_div(out.columns, kTileColumns);
  const int64_t height = smaller(kTileRows, kTileColumns * larger<int64_t>(1, across));
  const int64_t down = ceil_div(out.rows, height);
  parallel_tasks(across * down, cost, [&](int64_t tile) {
    const int64_t column = tile / down * kTileColumns;
    const int64_t row = tile % down * height + (update.is_lower ? column : 0);
    if (row < out.rows) {
      const int64_t end = smaller(row + height, out.rows);
      subtract_tile(
          out.row_range(row, end).column_range(column, smaller(column + kTileColumns, out.columns)),
          a.row_range(row, end), b.from(0, column),
          {update.overwrites, update.is_lower && row == column});
    }
  });
}

template <class T>
void Dense<T>::divide(Block<T> x, Right<T> triangle, Triangle kind) {
  if (x.rows > 0 && x.columns > 0) {
    in_pieces(x.rows, kDivisionRows, cost_of(x.rows * x.columns, x.columns, kCostOfATerm),
              [&](int64_t begin, int64_t end) {
                divide_by_halves(x.row_range(begin, end), triangle, kind);
              });
  }
}

template <class T>
void Dense<T>::transpose(Block<T> from, Block<T> to, bool conjugates) {
  constexpr int64_t kStrip = 16;
  in_pieces(from.rows, kStrip, cost_of(from.rows, from.columns), [&](int64_t begin, int64_t end) {
    for (int64_t first = 0; first < from.columns; first += kStrip) {
      const int64_t last = smaller(first + kStrip, from.columns);
      for (int64_t i = begin; i < end; ++i) {
        for (int64_t j = first; j < last; ++j) {
          to(j, i) = conjugates ? conjugate(from(i, j)) : from(i, j);
        }
      }
    }
  });
}

template <class T>
void Dense<T>::zero(Block<T> block) {
  in_pieces(block.columns, kTileColumns, cost_of(block.rows, block.columns, 0.3),
            [&](int64_t begin, int64_t end) {
              const int64_t together = block.stride == block.rows ? end - begin : 1;
              for (int64_t j = begin; j < end; j += together) {
                std::fill_n(block.column(j), together * block.rows, T{});
              }
            });
}

#define SPARSE_INSTANTIATE(T) template struct Dense<T>;
SPARSE_FIELDS(SPARSE_INSTANTIATE)
#undef SPARSE_INSTANTIATE

}  // namespace sparse_ext::cpu::linalg
