// Attention on tensor cores: the choice of a tile, and its launches.
#include <numeric>

#include "cuda/attention/pieces.cuh"
#include "cuda/scratch.h"

namespace sparse_ext::cuda {
namespace {

using Result = AttentionResult;

constexpr int kMostWarps = 4;

// The blocks that the causal rule hides whole are left out.
[[maybe_unused]] __device__ Range visible_entries(const AttentionTask& task,
                                                  const AttentionPlan& plan, bool by_keys, int line,
                                                  Range entries) {
  const auto first_from = [&](int row) {
    return first_at_least(plan.pattern.plain, entries.begin, entries.end,
                          row / plan.streamed_block);
  };
  if (task.is_causal && by_keys) {
    entries.begin = first_from(line * plan.held_block);
  } else if (task.is_causal) {
    entries.end = first_from((line + 1) * plan.held_block + plan.streamed_block - 1);
  }
  return entries;
}

// The pieces of long lines come first, and then the lines that a causal mask makes longest.
template <class Shape>
__global__ void __launch_bounds__(kMostWarps* kWarp, Shape::kResident)
    attend_tiles(const __grid_constant__ AttentionTask task,
                 const __grid_constant__ AttentionGradients gradients,
                 const __grid_constant__ AttentionPlan plan) {
  if constexpr (kHasTileInstructions) {
    for (int64_t i = blockIdx.x; i < plan.blocks; i += gridDim.x) {
      const Division part = plan.columns.split(i);
      const auto [slot, tile] = plan.tiles.split(part.quotient);
      const bool is_piece = slot < plan.cuts.slots();
      const Piece piece = is_piece ? plan.cuts.piece(plan.pattern, slot) : Piece{};
      const auto [owner, place] = plan.lines.split(is_piece ? 0 : slot - plan.cuts.slots());
      const auto line = static_cast<int>(is_piece         ? plan.cuts.within_matrix(piece)
                                         : Shape::kByKeys ? place
                                                          : plan.pattern.lines - 1 - place);
      const int64_t first = is_piece ? piece.batch : owner * plan.run;
      const auto entries_of = [&](int64_t item) {
        return plan.pattern.checked_line(task.matrix(item) * plan.pattern.lines + line);
      };
      if (is_piece && threadIdx.x == 0 && tile == 0 && part.remainder == 0) {
        plan.partials.note(slot, piece, first * plan.pattern.lines + line);
      }
      if (is_piece ? !piece.exists() : plan.cuts.is_cut(entries_of(first))) {
        continue;
      }
      Attender<Shape> attender(task, gradients, plan, line, static_cast<int>(tile),
                               static_cast<int>(part.remainder));
      const bool of_bias =
          Shape::kResult == Result::QueryGradient && gradients.bias.data != nullptr;
      const int64_t turns = Shape::kByKeys || of_bias ? plan.run : 1;
#pragma unroll 1
      for (int64_t turn = 0; turn < turns; ++turn) {
        const int64_t item = of_bias ? gradients.by_bias(first + turn) : first + turn;
        if (turn == 0 || of_bias) {
          attender.hold(item);
        }
        attender.add(item, visible_entries(task, plan, Shape::kByKeys, line,
                                           is_piece ? piece.entries : entries_of(item)));
      }
      if (is_piece) {
        attender.store_piece(partials_of<Shape>(plan, slot, part.remainder));
      } else if (!of_bias) {
        attender.store(first, owner);
      }
    }
  }
}

// All but what depends on the tile.
AttentionPlan plan_for(Result result, const AttentionTask& task,
                       const AttentionGradients& gradients) {
  const bool by_keys = is_by_keys(result);
  const auto side = [&](bool is_held, int64_t of_queries, int64_t of_keys) {
    return static_cast<int>(is_held == by_keys ? of_keys : of_queries);
  };
  AttentionPlan plan{by_keys ? gradients.transposed : task.pattern,
                     gradients.order,
                     side(true, task.queries, task.keys),
                     side(false, task.queries, task.keys),
                     side(true, task.block_rows, task.block_columns),
                     side(false, task.block_rows, task.block_columns)};
  constexpr int64_t kMostTogether = 64;
  const bool is_alone = by_keys || result == Result::BiasGradient;
  const int64_t together =
      task.group > kMostTogether ? std::gcd(task.group, kMostTogether) : task.group;
  plan.together = is_alone ? 1 : static_cast<int>(together);
  const int member_rows = smaller(plan.held_block, plan.held);
  plan.member_rows = Divisor(member_rows);
  plan.line_rows = member_rows * plan.together;
  plan.slices_per_block = Divisor(plan.streamed_block / kFragment);
  plan.marked_rows = static_cast<int>(
      round_up(member_rows % kFragment == 0 ? member_rows : plan.line_rows, kFragment));
  plan.run = by_keys ? task.members : is_alone ? gradients.bias_members : plan.together;
  plan.lines = Divisor(plan.pattern.lines);
  return plan;
}

template <class Shape>
void launch_tiles(Stream stream, const AttentionTask& task, const AttentionGradients& gradients,
                  AttentionPlan plan) {
  const int64_t wanted = ceil_div(plan.line_rows, Shape::kHeld * kFragment);
  const int64_t room = (most_shared_bytes() - Shape::kBytesBeforeWarps) / Shape::kWarpBytes;
  const int64_t tiles = ceil_div(wanted, smaller<int64_t>(room, kMostWarps));
  const auto warps = static_cast<int>(ceil_div(wanted, tiles));
  const int64_t width = Shape::kIsForward                ? task.value_depth
                        : Shape::kByKeys                 ? larger(task.depth, task.value_depth)
                        : gradients.bias.data != nullptr ? 1
                                                         : task.depth;
  plan.tiles = Divisor(tiles);
  plan.columns = Divisor(ceil_div(width, Shape::kColumns));
  plan.cuts = gradients.bias.data == nullptr ? cuts_for(task, plan) : BatchCuts();
  const int64_t pieces = plan.cuts.slots() * plan.columns.value();
  plan.blocks =
      (pieces + task.matrix.count / plan.run * plan.pattern.lines * plan.columns.value()) * tiles;
  const Scratch<uint16_t> marks(
      stream, plan.pattern.nse * plan.slices_per_block.value() * plan.marked_rows);
  const Joiner<float> joiner(stream, plan.cuts.slots(),
                             plan.columns.value() * plan.line_rows * Shape::kPartialFloats);
  plan.marks = marks.data();
  plan.partials = joiner.partials();
  write_marks(stream, task, plan, Shape::kByKeys);
  launch({stream, plan.blocks, warps * kWarp,
          static_cast<size_t>(Shape::kBytesBeforeWarps + warps * Shape::kWarpBytes)},
         attend_tiles<Shape>, task, gradients, plan);
  if constexpr (Shape::kIsForward) {
    using Joined = AttentionTile<typename Shape::Element, Shape::kColumns, Result::Output>;
    const Divisor row_runs(smaller(plan.line_rows, 8));
    launch({stream, pieces * row_runs.value(), kThreads, kThreads * sizeof(Bundle<float, 4>)},
           join_attention<Joined>, task, plan, row_runs);
  } else {
    joiner.join(StoreGradient<typename Shape::Element>{task, plan, gradients.k, gradients.v,
                                                       Shape::kByKeys, Shape::kColumns});
  }
}

template <class T, int kWidth>
void attend(Stream stream, Result result, const AttentionTask& task,
            const AttentionGradients& gradients, const AttentionPlan& plan) {
  const auto in = [&](auto shape) { launch_tiles<decltype(shape)>(stream, task, gradients, plan); };
  if (is_by_keys(result)) {
    return in(AttentionTile<T, kWidth, Result::KeyGradient>{});
  }
  if (result != Result::Output) {
    return in(AttentionTile<T, kWidth, Result::QueryGradient>{});
  }
  // A warp with twice the rows reads each key half as often. The bits are the same.
  if constexpr (kIsHalf<T> && kWidth <= 128) {
    if (task.bias.data == nullptr && task.dropout.seed == nullptr && task.softcap == 0 &&
        plan.marked_rows % (2 * kFragment) == 0 && plan.line_rows >= kMostWarps * 2 * kFragment) {
      return in(AttentionTile<T, kWidth, Result::Output, 2>{});
    }
  }
  in(AttentionTile<T, kWidth, Result::Output>{});
}

}  // namespace

bool suits_tiles(const AttentionTask& task, const AttentionGradients& gradients) {
  constexpr int64_t kLongest = 1 << 29;
  constexpr int64_t kLargestBlock = 1 << 12;
  constexpr int64_t kWidest = 256;
  constexpr double kLargestCap = 64;  // A capped score is off by some roundings of the cap.
  const auto has_vectors = [&](const Matrices& operand, int64_t width) {
    return operand.data == nullptr ||
           (task.element == Element::Float ? has_vector_rows<float>(operand, width)
                                           : has_vector_rows<c10::Half>(operand, width));
  };
  return larger(task.depth, task.value_depth) <= kWidest &&
         (task.softcap == 0 || (task.bias.data == nullptr && task.softcap <= kLargestCap)) &&
         larger(task.queries, task.keys) < kLongest &&
         larger(task.bias.row_stride, task.bias.column_stride) < kLongest &&
         larger(task.block_rows, task.block_columns) <= kLargestBlock &&
         has_vectors(task.q, task.depth) && has_vectors(task.k, task.depth) &&
         has_vectors(task.v, task.value_depth) && has_vectors(gradients.grad, task.value_depth) &&
         fits_pipelined_tiles(task.element, task.block_rows, task.block_columns);
}

void attend_in_tiles(Stream stream, Result result, const AttentionTask& task,
                     const AttentionGradients& given, unsigned* has_nan) {
  AttentionGradients gradients = given;
  gradients.bias.data = result == Result::BiasGradient ? given.bias.data : nullptr;
  AttentionPlan plan = plan_for(result, task, gradients);
  plan.has_nan = has_nan;
  with_tile_arithmetic(task.element, /*allows_tf32=*/true, [&](auto stored, auto) {
    using T = decltype(stored);
    const int64_t width = larger(task.depth, task.value_depth);
    (width <= 64    ? attend<T, 64>
     : width <= 128 ? attend<T, 128>
                    : attend<T, 256>)(stream, result, task, gradients, plan);
  });
}

}  // namespace sparse_ext::cuda
