// Operators on patterns alone: checks, padding, and torch's batched offsets.
#include <ATen/ops/stack.h>

#include "ops/components.h"
#include "ops/pattern.h"

namespace sparse_ext::ops {
namespace {

DimVector batched_shape(const Format& format) {
  SPARSE_CHECK(!format.is_coo(), "expected a compressed layout, got ", format.layout);
  return joined(format.batch_shape(), {std::min(format.lines(), INT64_MAX - 1) + 1});
}

Compressed equal_shares(const Tensor& stacked, const Format& format, int64_t nse) {
  check_padded_nse(format, nse);
  const int64_t total = format.matrices() * nse;
  SPARSE_CHECK(stacked.scalar_type() == at::kLong || total <= INT32_MAX,
               "int32 indices cannot count ", total, " entries; use int64");
  return {index_array(stacked), {}, format.matrices(), format.lines(), format.width(), total};
}

void check_offsets(const Tensor& offsets, IntArrayRef expected) {
  check_index_dtype("compressed_indices", offsets.scalar_type());
  SPARSE_CHECK(offsets.sizes() == expected, "expected compressed_indices of shape ", expected,
               ", got ", offsets.sizes());
}

}  // namespace

void check_pattern(TensorList indices, IntArrayRef code) {
  const Device device("_check_pattern", first_index(indices));
  const Format format = Format::decode(code);
  const Pattern pattern(device, indices, format);
  if (format.is_coo()) {
    device.run(device.kernels().patterns.check_coordinates, pattern.coordinates(),
               format.coalesced);
  }
}

std::tuple<Tensor, Tensor, Tensor> pad(TensorList indices, IntArrayRef code,
                                       std::optional<int64_t> nse, ScalarType index_dtype) {
  const Device device("_pad", first_index(indices));
  const Format format = Format::decode(code);
  const Pattern pattern(device, indices, format);
  const Compressed& in = pattern.compressed();
  const int64_t share =
      nse ? *nse : measure(device, contiguous(indices[0]), in.matrices, in.lines).largest;
  check_padded_nse(format, share);
  NewPattern out(device, format, index_dtype);
  out.allocate(share * in.matrices);
  const Tensor target = device.empty({in.nse});
  const PatternKernels& kernels = device.kernels().patterns;
  device.run(kernels.write_offsets, in.offsets, 1, /*padded=*/true, out.view());
  device.run(kernels.pad_plain, in, out.view(), target.mutable_data_ptr<int64_t>());
  return {out.compressed, out.plain, target};
}

Tensor stack_offsets(const Tensor& batched, IntArrayRef code, int64_t nse) {
  const Device device("_stack_offsets", batched);
  const Format format = Format::decode(code);
  check_offsets(batched, batched_shape(format));
  const Tensor input = contiguous(batched);
  Tensor stacked = device.zeros({format.offset_count()}, batched.scalar_type());
  device.run(device.kernels().patterns.stack_offsets, index_array(input),
             equal_shares(stacked, format, nse));
  return stacked;
}

Tensor split_offsets(const Tensor& stacked, IntArrayRef code, int64_t nse) {
  const Device device("_split_offsets", stacked);
  const Format format = Format::decode(code);
  const DimVector shape = batched_shape(format);
  check_offsets(stacked, {format.offset_count()});
  const Tensor input = contiguous(stacked);
  Tensor batched = device.empty(shape, stacked.scalar_type());
  device.run(device.kernels().patterns.split_offsets, equal_shares(input, format, nse),
             index_array(batched));
  return batched;
}

Tensor read_offsets(const Tensor& compressed, int64_t first, int64_t last) {
  const Device device("_read_offsets", compressed);
  check_index_dtype("compressed_indices", compressed.scalar_type());
  SPARSE_CHECK(compressed.dim() == 1 && 0 <= first && first <= last && last < compressed.size(0),
               "expected two rising positions in compressed_indices of shape ", compressed.sizes(),
               ", got ", first, " and ", last);
  return device.read_on_host(at::stack({compressed[first], compressed[last]}));
}

}  // namespace sparse_ext::ops
