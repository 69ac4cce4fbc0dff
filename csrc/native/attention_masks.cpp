// BSR masks in which each query sees one range of keys. They are in whole blocks, and cost what
// their blocks and their queries cost.
#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>

#include "common/value_rows.h"
#include "core/portability.h"
#include "native/front.h"
#include "ops/device.h"
#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

constexpr int64_t kLongestSequence = int64_t{1} << 40;

SymFormat mask_format(IntArrayRef batch, int64_t queries, int64_t keys, IntArrayRef blocksize) {
  SymFormat format = requested_format({0, 0}, {Layout::SparseBsr, blocksize}, nullptr);
  format.shape = symbolic(
      joined(batch, {round_up(queries, format.block_rows), round_up(keys, format.block_columns)}));
  return format.check();
}

// Query i sees the keys from firsts[..., i] up to ends[..., i], which lie within the keys. Of those
// it sees only the ones that are `present`, if that is defined. The host waits unless it is told
// `nse`.
RaggedResult mask_of_ranges(const SymFormat& format, const Tensor& given_firsts,
                            const Tensor& given_ends, const Tensor& present,
                            OptionalInt known_nse) {
  const int64_t height = format.block_rows;
  const int64_t width = format.block_columns;
  const int64_t lines = concrete(format.lines());
  const int64_t columns = concrete(format.columns());
  const auto by_line = [&](const Tensor& bounds) {
    return at::constant_pad_nd(bounds, {0, lines * height - bounds.size(-1)})
        .reshape({concrete(format.matrices()) * lines, height});
  };
  const Tensor is_empty = by_line(given_ends - given_firsts) <= 0;
  const Tensor firsts = by_line(given_firsts).masked_fill(is_empty, columns);
  const Tensor ends = by_line(given_ends).masked_fill(is_empty, 0);
  const Tensor first_blocks = firsts.amin(1).div(width, "floor");
  const Tensor counts =
      ((ends.amax(1) + (width - 1)).div(width, "floor") - first_blocks).clamp_min(0);
  const Tensor offsets = at::constant_pad_nd(counts.cumsum(0), {1, 0});
  const int64_t nse = known_nse ? *known_nse : number_on_host<int64_t>(offsets[-1]);
  check_memory(nse, height * width + int64_t{sizeof(int64_t)}, offsets);
  const Tensor values = offsets.new_empty({nse, height, width}, at::kBool);
  const Tensor plain = offsets.new_empty({nse});

  const Tensor shifts = first_blocks - offsets.slice(0, 0, -1);
  const Tensor places = multiples_of(1, width, offsets).to(at::kInt);
  const auto is_within = [&](const Tensor& first, const Tensor& end) {
    return places.ge(first.to(at::kInt).unsqueeze(-1))
        .logical_and_(places.lt(end.to(at::kInt).unsqueeze(-1)));
  };
  // A block's row is one of few, which are copied from a table if there are enough rows for that.
  const int64_t bounds = width + 1;
  const Tensor each = multiples_of(1, bounds, offsets);
  const Tensor table = nse * height > 4 * bounds * bounds
                           ? is_within(each.repeat_interleave(bounds), each.repeat({bounds}))
                           : Tensor();
  const Tensor present_blocks =
      present.defined()
          ? at::constant_pad_nd(present, {0, columns - present.size(-1)}).reshape({-1, width})
          : Tensor();
  // In pieces, since the arrays on the way are several times the size of the flags.
  constexpr int64_t kPieces = 64;
  constexpr int64_t kFewFlags = 1 << 21;
  const int64_t piece = std::max(ceil_div(nse, kPieces), ceil_div(kFewFlags / height + 1, width));
  for (int64_t begin = 0; begin < nse; begin += piece) {
    const Tensor entries = multiples_of(1, std::min(piece, nse - begin), offsets).add_(begin);
    const Tensor line =
        at::searchsorted(offsets, entries, /*out_int32=*/false, /*right=*/true).sub_(1);
    const Tensor own_plain = entries + shifts.index_select(0, line);
    const Tensor corners = (own_plain * width).unsqueeze(1);
    const auto in_block = [&](const Tensor& keys) {
      return keys.index_select(0, line).sub_(corners).clamp_(0, width);
    };
    Tensor flags = table.defined()
                       ? call::take(table, in_block(ends).add_(in_block(firsts), bounds).flatten())
                             .view({-1, height, width})
                       : is_within(in_block(firsts), in_block(ends));
    if (present.defined()) {
      const Tensor block = line.div(lines, "floor").mul_(columns / width).add_(own_plain);
      flags.bitwise_and_(present_blocks.index_select(0, block).unsqueeze(1));
    }
    plain.slice(0, begin, begin + piece).copy_(own_plain);
    values.slice(0, begin, begin + piece).copy_(flags);
  }
  return to_python(Sparse{values, {offsets, plain}, format});
}

// The sizes give the NSE, so the host does not wait.
RaggedResult window_mask(int64_t queries, int64_t keys, int64_t before, int64_t after,
                         IntArrayRef blocksize, c10::Device device) {
  const OperatorName scope("window_mask");
  SPARSE_CHECK(
      std::min({queries, keys, before, after}) >= 0 && std::max(queries, keys) < kLongestSequence,
      "expected lengths, before and after that are not negative, got ", queries, ", ", keys, ", ",
      before, " and ", after);
  const SymFormat format = mask_format({}, queries, keys, blocksize);
  const int64_t height = format.block_rows;
  const int64_t width = format.block_columns;
  // A key minus its query.
  const int64_t least = keys - queries - std::min(before, 2 * kLongestSequence);
  const int64_t most = keys - queries + std::min(after, 2 * kLongestSequence);
  int64_t nse = 0;
  for (int64_t top = 0; top < queries; top += height) {
    const int64_t end = std::clamp<int64_t>(std::min(top + height, queries) + most, 0, keys);
    nse += ceil_div(end, width) - std::max<int64_t>(top + least, 0) / width;
  }
  const Tensor like = at::empty({0}, at::TensorOptions(device).dtype(at::kLong));
  check_memory(nse, height * width + int64_t{sizeof(int64_t)}, like);
  const Tensor rows = multiples_of(1, queries, like);
  return mask_of_ranges(format, (rows + least).clamp_(0, keys), (rows + (most + 1)).clamp_(0, keys),
                        {}, nse);
}

RaggedResult document_mask(const Tensor& given, OptionalInt before, OptionalInt after,
                           OptionalInt q_len, IntArrayRef blocksize) {
  const OperatorName scope("document_mask");
  check_strided("ids", given);
  SPARSE_CHECK(given.dim() > 0 && c10::isIntegralType(given.scalar_type(), /*includeBool=*/false),
               "expected ids to be integers of shape (..., L), got ", given.scalar_type(),
               " of shape ", given.sizes());
  const int64_t keys = given.size(-1);
  const int64_t queries = q_len.value_or(keys);
  SPARSE_CHECK(std::min({before.value_or(0), after.value_or(0), queries}) >= 0 && queries <= keys,
               "expected before and after that are not negative, and q_len from 0 to ", keys,
               ", got ", before.value_or(0), ", ", after.value_or(0), " and ", queries);
  const int64_t back = std::min(before.value_or(keys), keys);
  const int64_t ahead = std::min(after.value_or(keys), keys);
  // No query reaches the ids before these.
  const int64_t start = std::max<int64_t>(keys - queries - back, 0);
  const Tensor ids = given.slice(-1, start).to(at::kLong).unsqueeze(-2);
  const Tensor runs = ids.ne(ids.roll(1, -1)).cumsum(-1).contiguous();
  const Tensor own = runs.slice(-1, keys - queries - start).contiguous();
  const Tensor places = multiples_of(1, queries, ids).add_(keys - queries);
  const Tensor firsts = at::searchsorted(runs, own).add_(start).clamp_min_(places - back);
  const Tensor ends = at::searchsorted(runs, own, /*out_int32=*/false, /*right=*/true)
                          .add_(start)
                          .clamp_max_(places + (ahead + 1))
                          .masked_fill_(ids.slice(-1, keys - queries - start) < 0, 0);
  return mask_of_ranges(mask_format(ids.sizes().slice(0, ids.dim() - 1), queries, keys, blocksize),
                        firsts, ends, {}, std::nullopt);
}

// For the transformers back end. `firsts` and `ends` are (*batch, queries), and `present` is
// (*batch, keys).
RaggedResult range_mask(const Tensor& given_firsts, const Tensor& given_ends,
                        const std::optional<Tensor>& present, int64_t keys, IntArrayRef blocksize) {
  const OperatorName scope("attention");
  check_strided("firsts", given_firsts);
  check_strided("ends", given_ends, given_firsts);
  SPARSE_CHECK(given_firsts.dim() > 0 && given_firsts.sizes() == given_ends.sizes() &&
                   given_firsts.dtype() == at::kLong && given_ends.dtype() == at::kLong &&
                   keys >= 0 && keys < kLongestSequence,
               "expected int64 ranges of one shape, got ", given_firsts.sizes(), " and ",
               given_ends.sizes());
  const IntArrayRef batch = given_firsts.sizes().slice(0, given_firsts.dim() - 1);
  Tensor firsts = given_firsts.clamp(0, keys);
  Tensor ends = given_ends.clamp(0, keys);
  if (present) {  // Each range shrinks to its first and last key that is present.
    check_strided("present", *present, firsts);
    SPARSE_CHECK(
        present->dtype() == at::kBool && present->sizes() == IntArrayRef(joined(batch, {keys})),
        "expected a bool for each of ", keys, " keys, got shape ", present->sizes());
    const Tensor counts = at::constant_pad_nd(present->cumsum(-1), {1, 0}).contiguous();
    firsts = at::searchsorted(counts, counts.gather(-1, firsts).contiguous(), /*out_int32=*/false,
                              /*right=*/true)
                 .sub_(1);
    ends = at::searchsorted(counts, counts.gather(-1, ends).contiguous());
  }
  return mask_of_ranges(mask_format(batch, firsts.size(-1), keys, blocksize), firsts, ends,
                        present.value_or(Tensor()), std::nullopt);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define(
      m,
      "_ragged.window_mask(int q_len, int kv_len, int before, int after, int[2] blocksize, Device "
      "device) -> " SPARSE_RAGGED_RESULT,
      window_mask, {at::Tag::pt2_compliant_tag});
  define(m,
         "_ragged.document_mask(Tensor ids, int? before, int? after, int? q_len, int[2] blocksize) "
         "-> " SPARSE_RAGGED_RESULT,
         document_mask);
  define(
      m,
      "_ragged.range_mask(Tensor firsts, Tensor ends, Tensor? present, int keys, int[2] blocksize) "
      "-> " SPARSE_RAGGED_RESULT,
      range_mask);
}

}  // namespace sparse_ext
