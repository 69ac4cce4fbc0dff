// Chooses the kernel of sparse @ dense. The choice rests on the sizes, the CPU and whether
// the indices are packed, and never on threads or on what was kept: it decides the result's bits.
#include <cmath>

#include "cpu/kernels.h"
#include "cpu/runtime/parallel.h"
#include "cpu/simd/routines.h"

namespace sparse_ext::cpu {
namespace {

enum Method { kExperts, kBitmap, kBlockDots, kStrips, kLines };

// What the choice looks at.
struct Sizes {
  explicit Sizes(const SpmmTask& task)
      : lanes(task.element == Element::Double ? simd::arithmetic<double>().lanes
                                              : simd::arithmetic<float>().lanes),
        vectors(static_cast<double>(ceil_div(task.columns, lanes))),
        per_line(static_cast<double>(task.pattern.nse) /
                 static_cast<double>(task.pattern.all_lines())),
        is_summed_in_float(task.element <= Element::BFloat16 && task.element != Element::Double),
        has_plain_values(task.order.data == nullptr && task.element <= Element::BFloat16) {}

  // With each line rounded up to a multiple of so many entries.
  double density(const SpmmTask& task, int64_t multiple) const {
    return per_line / static_cast<double>(round_up(task.pattern.width, multiple));
  }

  int64_t lanes;
  double vectors;  // In a row of the result.
  double per_line;
  bool is_summed_in_float;
  bool has_plain_values;  // Real, and in the entries' order.
};

// These costs are in cycles for each cell of the matrix, stored or not.

double cost_by_lines(const SpmmTask& task, const Sizes& sizes) {
  constexpr double kEntryOfOneColumn = 1.15;
  constexpr double kEntry = 1.2;     // Beside one cycle for each vector.
  constexpr double kListing = 0.13;  // Of a packed bitmap as indices.
  const double entry = task.columns == 1 ? kEntryOfOneColumn : kEntry + sizes.vectors;
  return entry * sizes.density(task, 64) + (task.is_packed ? kListing : 0);
}

double cost_by_bitmap(const SpmmTask& task, const Sizes& sizes) {
  constexpr double kSpreading = 1.6;  // Of a vector of cells, in each pass.
  // With AVX-512, four rows share the loads of a column.
  const double column = sizes.lanes == 16 ? 0.55 : 0.8;
  const auto passes = static_cast<double>(ceil_div(task.columns, simd::routines().bitmap_vectors));
  return (kSpreading * passes + column * static_cast<double>(task.columns)) /
         static_cast<double>(sizes.lanes);
}

bool suits_bitmap(const SpmmTask& task, const Sizes& sizes) {
  return sizes.has_plain_values && sizes.is_summed_in_float &&
         simd::arithmetic<float>().multiply_bitmap != nullptr &&
         task.block_rows * task.block_columns == 1 && (!task.is_packed || task.bitmap != nullptr) &&
         cost_by_bitmap(task, sizes) < cost_by_lines(task, sizes);
}

// A register holds part of one row of a block, or several whole rows.
bool suits_block_dots(const SpmmTask& task, const Sizes& sizes) {
  const int64_t lanes = sizes.lanes;
  const int64_t width = task.block_columns;
  const bool is_row_major = (width == 1 || task.values.column_stride == 1) &&
                            (task.block_rows == 1 || task.values.row_stride == width);
  const bool reads_most_of_the_vectors =
      2 * task.pattern.nse >= task.pattern.matrices * task.pattern.width;
  // Dots cost in proportion to the columns, and tiles to the registers that those start. Only
  // blocks of several registers are still ahead beyond one.
  const int64_t registers = ceil_div(task.columns, lanes);
  const bool is_large = task.block_rows > 2 && task.block_rows * width >= 4 * lanes;
  const bool tiles_would_idle =
      4 * task.columns <= 3 * registers * lanes && registers <= (is_large ? 2 : 1);
  return sizes.has_plain_values && is_row_major && reads_most_of_the_vectors &&
         task.block_rows * width % lanes == 0 && (width % lanes == 0 || lanes % width == 0) &&
         tiles_would_idle;
}

bool strips_read_a_bitmap(const SpmmTask& task, const Sizes& sizes) {
  constexpr double kLeastForABitmap = 1.0 / 16;  // It then takes at most 2 bytes an entry.
  return sizes.has_plain_values && task.block_columns == 1 &&
         sizes.density(task, 64) >= kLeastForABitmap;
}

// Preparing a run costs by its cells, and each vector of columns then saves by its entries. The
// unit is a vector's saving on a full matrix.
double cost_of_preparing(const SpmmTask& task, const Sizes& sizes) {
  if (sizes.lanes == 16) {
    const bool is_listed = task.is_packed && task.bitmap == nullptr;
    return strips_read_a_bitmap(task, sizes) && !is_listed ? 0.5 : 3.5;
  }
  // These have no bitmap. Blocks also have less to gain, since their own loop reads few indices.
  constexpr double kTransposed = 1.3;
  const double placing = task.block_columns > 4       ? 28
                         : task.block_columns > 1     ? 10
                         : task.order.data != nullptr ? kTransposed
                                                      : 0;
  return (sizes.lanes == 8 ? 2.6 : 50) + placing;
}

bool suits_strips(const SpmmTask& task, const Sizes& sizes) {
  constexpr double kNoSaving = 0.07;  // The density at which a run has too few entries.
  constexpr int64_t kFewestLines = 24;
  constexpr double kFewestVectors = 4;
  if (!sizes.is_summed_in_float || task.block_rows > 1 || !task.has_sorted_lines ||
      task.check == Check::All || task.pattern.lines < kFewestLines ||
      sizes.vectors < kFewestVectors) {
    return false;
  }
  const int64_t run = simd::routines()
                          .strip_shape(static_cast<int64_t>(sizes.vectors), first_cache_bytes())
                          .run_columns;
  return run % task.block_columns == 0 &&
         sizes.vectors * (sizes.density(task, run / task.block_columns) - kNoSaving) >=
             cost_of_preparing(task, sizes);
}

}  // namespace

SpmmPlan plan_spmm(const SpmmTask& task) {
  const Sizes sizes(task);
  const bool is_short = fits_short_plain(task);
  const auto by_index = [&](Method method, const char* name) {
    return SpmmPlan{
        .method = method, .name = name, .reads_short_plain = is_short, .reads_packed = is_short};
  };
  const auto by_bitmap = [&](Method method, const char* name) {
    return SpmmPlan{.method = method, .name = name, .reads_bitmap = true, .reads_packed = is_short};
  };
  if (task.experts) {  // Each has a plan of its own.
    return by_index(kExperts, "sparse_ext::product of experts");
  }
  if (suits_strips(task, sizes)) {
    constexpr const char* kName = "sparse_ext::product in strips";
    return strips_read_a_bitmap(task, sizes) ? by_bitmap(kStrips, kName) : by_index(kStrips, kName);
  }
  if (suits_bitmap(task, sizes)) {
    return by_bitmap(kBitmap, "sparse_ext::product by a bitmap");
  }
  return suits_block_dots(task, sizes) ? by_index(kBlockDots, "sparse_ext::product by dots")
                                       : by_index(kLines, "sparse_ext::product by lines");
}

int64_t scattered_run(const Compressed& pattern, int64_t row_bytes) {
  constexpr int64_t kHalfTheL2Cache = 192 * 1024;
  constexpr int64_t kFewestOfALine = 16;
  const int64_t each = larger<int64_t>(pattern.nse / pattern.all_lines(), 1);
  return larger(kHalfTheL2Cache / row_bytes, pattern.width / each * kFewestOfALine);
}

bool needs_no_transpose(const SpmmTask& task) {
  constexpr int64_t kEntriesBeyondTheCaches = 1 << 21;  // A transpose reads values at random.
  constexpr int64_t kMostPanels = 4;                    // Each reads the matrix again.
  constexpr int64_t kLongestRunBytes = 1 << 20;
  const Sizes sizes(task);
  const int64_t vectors = ceil_div(task.columns, sizes.lanes);
  const int64_t row_bytes = smaller<int64_t>(vectors, simd::kWideVectors) * sizes.lanes *
                            (sizes.is_summed_in_float ? 4 : 8);
  return task.columns == 1 ||
         (task.pattern.nse / task.pattern.matrices >= kEntriesBeyondTheCaches &&
          vectors <= kMostPanels * simd::kWideVectors &&
          smaller(scattered_run(task.pattern, row_bytes), task.pattern.width) <=
              kLongestRunBytes / row_bytes);
}

void spmm(Stream, const SpmmTask& task, const SpmmPlan& plan) {
  switch (plan.method) {
    case kExperts:
      return multiply_experts(task);
    case kStrips:
      return multiply_in_strips(task);
    case kBlockDots:
      return multiply_by_block_dots(task);
    case kBitmap:
      if (multiply_by_bitmap(task)) {
        return;
      }
      [[fallthrough]];
    default:
      return multiply_by_lines(task);
  }
}

}  // namespace sparse_ext::cpu
