// The long lines of sparse @ dense, whose pieces are added up apart.
#pragma once

#include "cuda/join.cuh"
#include "cuda/spmm/spmm.cuh"

namespace sparse_ext::cuda {

// A piece is what a worker would get if `workers` shared the product evenly, where each line is the
// work of `sharers`. It has at least `fewest_terms`.
inline BatchCuts cuts_for(const SpmmTask& task, double sharers, double workers,
                          int64_t fewest_terms) {
  const int64_t copies = task.matrix.count / task.pattern.matrices;
  // Each expert's pieces get room for all columns, so memory limits how finely many experts are
  // cut.
  constexpr int64_t kMostExperts = 8;
  const int64_t experts = task.experts ? smaller(task.pattern.matrices, kMostExperts) : 1;
  const double share = static_cast<double>(task.pattern.nse) * static_cast<double>(copies) *
                       sharers / (workers * static_cast<double>(experts));
  const auto fewest = static_cast<double>(ceil_div(fewest_terms, task.block_columns));
  return {Cuts(task.pattern.nse, task.longest_line, larger(share, fewest)), task.pattern,
          task.matrix};
}

template <class T>
struct Pieces {
  BatchCuts cuts;
  Divisor windows;  // Of the columns, if there are experts. A piece has sums for each.
  Divisor area;     // Of an item.
  Partials<Accumulator<T>> partials;

  SPARSE_HD int64_t items(const Product<T>& p) const {
    return cuts.slots() * windows.value() * p.parts.value() + p.items;
  }
};

// An item: part of a piece, whose sums go to `partial`, or of a line that is not cut.
template <class T>
struct Share {
  // One thread of those that share the item `leads`.
  __device__ Share(const Product<T>& p, const Pieces<T>& pieces, int64_t index, bool leads) {
    const Division at = p.parts.split(index);
    part = at.remainder;
    const int64_t of_pieces = pieces.cuts.slots() * pieces.windows.value();
    if (at.quotient >= of_pieces) {
      line = p.line_at(at.quotient - of_pieces);
      exists = !pieces.cuts.is_cut(line.entries);
      return;
    }
    const auto [slot, window] = pieces.windows.split(at.quotient);
    const Piece piece = pieces.cuts.piece(p.pattern, slot);
    const Division place = p.lines.split(piece.line);
    line = {piece.batch, place.remainder, piece.entries, p.experts ? place.quotient : 0, window};
    partial = pieces.partials.values + index * pieces.area.value();
    exists = piece.exists();
    if (leads && part == 0 && window == 0) {
      pieces.partials.note(slot, piece, piece.batch * p.pattern.lines + place.remainder);
    }
  }

  Line line;
  int64_t part;
  Accumulator<T>* partial = nullptr;  // By rows and columns of the item.
  bool exists;
};

template <class T>
struct StoreJoined {
  Product<T> p;
  Divisor windows;
  Divisor area;

  __device__ void operator()(int64_t head, int64_t index, Accumulator<T> sum) const {
    const Division place = p.lines.split(head);
    const Division within = area.split(index);
    const auto [window, part] = p.parts.split(within.quotient);
    const auto [row, column] = p.window.split(within.remainder);
    const int64_t expert = p.experts ? p.matrix(place.quotient) : 0;
    const Item<T> item(p, {place.quotient, place.remainder, {0, 0}, expert, window}, part);
    if (row < item.rows && item.owns(static_cast<int>(column))) {
      item.out[row * p.out.row_stride + column * p.out.column_stride] =
          item.finished(sum, static_cast<int>(row));
    }
  }
};

// Calls multiply(pieces), which launches a kernel over their items, and then adds up what was cut.
template <class T, class Multiply>
void multiply_in_pieces(Stream stream, const Product<T>& p, const BatchCuts& cuts,
                        const Multiply& multiply) {
  const Divisor windows(p.experts ? ceil_div(p.columns, p.item_columns) : 1);
  const Divisor area(int64_t{p.item_rows} * p.item_columns);
  const Joiner<Accumulator<T>> joiner(stream, cuts.slots(),
                                      windows.value() * p.parts.value() * area.value());
  multiply(Pieces<T>{cuts, windows, area, joiner.partials()});
  joiner.join(StoreJoined<T>{p, windows, area});
}

// For the kernels in which a thread block takes an item. The pieces do not depend on the tile.
inline BatchCuts cuts_for_tiles(const SpmmTask& task) {
  constexpr int64_t kShortLine = 8192;  // In terms. A second launch would cost more than it saves.
  constexpr int64_t kFewestTerms = 1024;
  if (task.pattern.width * task.block_columns <= kShortLine) {
    return {};
  }
  const int64_t warps = ceil_div(task.block_rows, 32) * ceil_div(task.columns, 64);
  return cuts_for(task, static_cast<double>(warps), 8 * kBusyBlocks, kFewestTerms);
}

}  // namespace sparse_ext::cuda
