// stack: a ragged batch of torch's sparse tensors and ragged ones, in any layouts.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include "native/front.h"

namespace sparse_ext {
namespace {

using Inputs = c10::ArrayRef<Sparse>;

bool has_narrow_indices(const Sparse& input) {
  return input.indices[0].scalar_type() == at::kInt;
}

// Each input gets the format `item`, and their arrays are laid end to end.
Sparse one_by_one(Inputs inputs, const SymFormat& item, const SymFormat& batch) {
  std::vector<Sparse> parts;
  SymInt total = 0;
  for (const Sparse& input : inputs) {
    parts.push_back(rearranged(input, item));
    total += parts.back().nse();
  }
  const bool is_narrow = std::all_of(parts.begin(), parts.end(), has_narrow_indices);
  const ScalarType dtype = is_narrow && fits_int32(0, total) ? at::kInt : at::kLong;
  std::vector<Tensor> values;
  std::vector<Tensor> offsets{parts[0].indices[0].new_zeros({1}, dtype)};
  std::vector<Tensor> plain;
  SymInt before = 0;
  for (const Sparse& part : parts) {
    values.push_back(part.values);
    offsets.push_back(part.indices[0].slice(0, 1).to(dtype) + at::Scalar(before));
    plain.push_back(part.indices[1].to(dtype));
    before += part.nse();
  }
  return {at::cat(values), {at::cat(offsets), at::cat(plain)}, batch};
}

// All inputs become one list of triplets, so that the host waits for their entries once.
Sparse all_at_once(Inputs inputs, const SymFormat& item, const SymFormat& batch) {
  SymInt unit = contiguous_unit(item);
  for (const Sparse& input : inputs) {
    unit = gcd(unit, contiguous_unit(input.format));
  }
  const SymFormat flat = flat_format(item, unit).with_coalesced(false);
  std::vector<Tensor> values;
  std::vector<Tensor> positions;
  for (const Sparse& input : inputs) {
    const Sparse part = rearranged(input, flat);
    positions.push_back(part.indices[0] + at::Scalar(flat.shape[0] * std::ssize(values)));
    values.push_back(part.values);
  }
  const Sparse triplets{
      at::cat(values), {at::cat(positions, 1)}, flat_format(batch, unit).with_coalesced(false)};
  const bool is_narrow = std::all_of(inputs.begin(), inputs.end(), has_narrow_indices) &&
                         fits_int32(batch.width(), triplets.nse());
  return rearranged(triplets, batch, {}, is_narrow ? at::kInt : at::kLong);
}

// The inputs have one shape. The first gives the layout and the block size, and vectors become
// rows.
Sparse stacked(Inputs inputs) {
  const Sparse& first = inputs[0];
  const bool are_vectors = first.format.dim() == 1;
  const Layout layout = first.format.is_coo() ? Layout::SparseCsr : first.format.layout;
  const SymFormat item =
      requested_format(with_rank(first.format.shape, are_vectors ? 2 : 0), {layout}, &first.format);
  SymFormat batch = item;
  batch.shape = joined({std::ssize(inputs)}, first.format.shape);
  int64_t counts = 0;
  for (const Sparse& input : inputs) {
    SPARSE_CHECK(input.values.dtype() == first.values.dtype() &&
                     input.values.device() == first.values.device(),
                 "expected matrices of one dtype and device, got ", first.values.dtype(), " on ",
                 first.values.device(), " and ", input.values.dtype(), " on ",
                 input.values.device());
    counts += has_to_count(input.format, item) ? 1 : 0;
  }
  return (counts > 1 ? all_at_once : one_by_one)(inputs, item, batch.check());
}

// `layouts` has a number for each input. It is 0 for a torch tensor, which is the next of `arrays`.
// Otherwise it is the code of the layout of the next three, a RaggedSparse of this `shape`.
RaggedResult stack(at::TensorList arrays, IntArrayRef layouts, SymIntArrayRef shape) {
  const OperatorName scope("stack");
  SPARSE_CHECK(!layouts.empty(), "expected at least one matrix, got none");
  std::vector<Sparse> inputs;
  for (const int64_t code : layouts) {
    const size_t count = code == 0 ? 1 : 3;
    SPARSE_CHECK(arrays.size() >= count, "expected arrays for ", layouts.size(), " matrices");
    inputs.push_back(code == 0 ? unpacked("matrices", arrays[0], Order::Any)
                               : ragged(arrays[0], arrays[1], arrays[2], shape,
                                        SymFormat::decode({code, 1, 1, 1, 0, 0, 0}).layout));
    arrays = arrays.slice(count);
  }
  return to_python(stacked(inputs));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define(m,
         "_ragged.stack(Tensor[] arrays, int[] layouts, SymInt[] shape) -> " SPARSE_RAGGED_RESULT,
         stack, {at::Tag::pt2_compliant_tag});
}

}  // namespace sparse_ext
