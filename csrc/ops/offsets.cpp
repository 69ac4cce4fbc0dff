// Operators on patterns alone: checks, padding, packing, and torch's batched offsets.
#include "ops/components.h"
#include "ops/new_pattern.h"

namespace sparse_ext::ops {
namespace {

DimVector batched_shape(const Format& format) {
  SPARSE_CHECK(!format.is_coo(), "expected a compressed layout, got ", format.layout);
  return joined(format.batch_shape(), {std::min(format.lines(), INT64_MAX - 1) + 1});
}

Compressed equal_shares(const Tensor& stacked, const Format& format, int64_t nse) {
  check_padded_nse(format, nse);
  const int64_t total = format.matrices() * nse;
  check_range_of(stacked.scalar_type(), 0, total);
  return {index_array(stacked), {}, format.matrices(), format.lines(), format.width(), total};
}

void check_offsets(const Tensor& offsets, IntArrayRef expected) {
  check_index_dtype("compressed_indices", offsets.scalar_type());
  SPARSE_CHECK(offsets.sizes() == expected, "expected compressed_indices of shape ", expected,
               ", got ", offsets.sizes());
}

}  // namespace

void check_pattern(TensorList indices, SymIntArrayRef code) {
  const Device device("RaggedSparse", first_index(indices));
  const Format format = Format::decode(code);
  Pattern pattern(device, indices, format);
  pattern.validate();
  if (format.is_coo()) {
    device.run(device.kernels().patterns.check_coordinates, pattern.coordinates(),
               format.coalesced);
  }
}

bool is_confirmed_sorted(TensorList indices, SymIntArrayRef code) {
  const Device device("conversion", first_index(indices));
  const Pattern pattern(device, indices, Format::decode(code));
  return device.confirms(device.kernels().patterns.check_compressed, pattern.compressed(),
                         /*sorted=*/true);
}

std::tuple<Tensor, Tensor, Tensor> pad(TensorList indices, SymIntArrayRef code,
                                       std::optional<int64_t> nse, ScalarType index_dtype) {
  const Device device("conversion", first_index(indices));
  const Format format = Format::decode(code).with_coalesced(true);
  Pattern pattern(device, indices, format);
  pattern.validate_now();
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

Tensor stack_offsets(const Tensor& batched, SymIntArrayRef code, int64_t nse) {
  const Device device("conversion", batched);
  const Format format = Format::decode(code);
  check_offsets(batched, batched_shape(format));
  const Tensor input = contiguous(batched);
  Tensor stacked = device.zeros({format.offset_count()}, batched.scalar_type());
  device.run(device.kernels().patterns.stack_offsets, index_array(input),
             equal_shares(stacked, format, nse));
  return stacked;
}

Tensor split_offsets(const Tensor& stacked, SymIntArrayRef code, int64_t nse) {
  const Device device("conversion", stacked);
  const Format format = Format::decode(code);
  const DimVector shape = batched_shape(format);
  check_offsets(stacked, {format.offset_count()});
  const Tensor input = contiguous(stacked);
  Tensor batched = device.empty(shape, stacked.scalar_type());
  device.run(device.kernels().patterns.split_offsets, equal_shares(input, format, nse),
             index_array(batched));
  return batched;
}

Tensor pack(TensorList indices, SymIntArrayRef code, bool as_bitmap) {
  const Device device("SparseLinear", first_index(indices));
  Pattern pattern(device, indices, Format::decode(code).with_coalesced(true));
  const Compressed& in = pattern.compressed();
  SPARSE_CHECK(as_bitmap || in.width <= UINT16_MAX + 1, "expected at most 65536 places in a line ",
               "for short indices, got ", in.width);
  pattern.validate_now();
  Tensor packed = device.empty(packed_shape(in, as_bitmap), at::kByte);
  const PackingKernels& kernels = device.kernels().packing;
  if (as_bitmap) {
    device.run(kernels.write_bitmap, in, data_of<uint64_t>(packed));
  } else {
    device.run(kernels.shorten_plain, in, data_of<uint16_t>(packed));
  }
  return packed;
}

Tensor unpack(TensorList indices, SymIntArrayRef code, SymInt nse) {
  const Device device("SparseLinear", first_index(indices));
  const Format format = Format::decode(code).with_coalesced(true);
  SPARSE_CHECK(has_packed_plain(indices) && indices.size() == 2 && !format.is_coo(),
               "expected compressed_indices and packed plain_indices");
  Pattern pattern(device, indices, format, concrete(nse));
  pattern.validate();
  pattern.unpack();
  return pattern.tensors()[1];
}

Tensor read_offsets(const Tensor& compressed, SymInt first, SymInt last,
                    std::optional<SymInt> step) {
  const Device device("RaggedSparse[]", compressed);
  check_index_dtype("compressed_indices", compressed.scalar_type());
  SPARSE_CHECK(compressed.dim() == 1 && 0 <= first && first <= last && last < compressed.size(0) &&
                   step.value_or(1) > 0,
               "expected rising positions in compressed_indices of shape ", compressed.sizes(),
               ", got ", first, " and ", last);
  const int64_t stride = concrete(step ? step->min(last - first + 1) : last - first);
  const int64_t count = step ? concrete(last - first) / stride + 1 : 2;
  return device.read_on_host(compressed.narrow(0, concrete(first), 1)
                                 .as_strided({count}, {stride * compressed.stride(0)})
                                 .clone(at::MemoryFormat::Contiguous));
}

}  // namespace sparse_ext::ops
