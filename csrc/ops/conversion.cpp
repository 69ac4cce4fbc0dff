// Between strided tensors and patterns.
#include "ops/components.h"
#include "ops/new_pattern.h"
#include "ops/values.h"

namespace sparse_ext {
namespace {

// The bits that make an element nonzero: all but the sign, where the dtype has a negative zero.
uint64_t nonzero_bits(ScalarType dtype) {
  switch (c10::toRealValueType(dtype)) {
    case at::kDouble:
      return 0x7fffffffffffffff;
    case at::kFloat:
      return 0x7fffffff7fffffff;
    case at::kHalf:
    case at::kBFloat16:
      return 0x7fff7fff7fff7fff;
    case at::kFloat8_e4m3fn:
    case at::kFloat8_e5m2:
      return 0x7f7f7f7f7f7f7f7f;
    case ScalarType::Float4_e2m1fn_x2:
      return 0x7777777777777777;
    default:
      return ~uint64_t{0};
  }
}

void check_dense(const Device& device, const Tensor& dense, const Format& format) {
  device.check("dense", dense);
  SPARSE_CHECK(dense.sizes() == IntArrayRef(format.shape), "expected a strided tensor of shape ",
               IntArrayRef(format.shape), ", got ", dense.sizes());
}

BlockGrid block_grid(const Tensor& dense, const Format& format) {
  const Addressing bytes(format, dense.strides(), dense.element_size());
  const Axes in_memory = bytes.inner.in_memory_order();
  const auto word_for = [&](const Axes& block) {
    Addressing walk = bytes;
    walk.inner = block;
    return widest_word(address_of(bytes_of(dense)) | walk.unit());
  };
  return {.data = bytes_of(dense),
          .matrices = format.matrices(),
          .lines = format.lines(),
          .width = format.width(),
          .matrix = bytes.batch.map(),
          .line_stride = bytes.line_stride,
          .plain_stride = bytes.plain_stride,
          .element_bytes = dense.element_size(),
          .nonzero_bits = nonzero_bits(dense.scalar_type()),
          .scan_runs = in_memory.in_units(in_memory.run()).map(),
          .scan_run_bytes = in_memory.run(),
          .scan_word_bytes = word_for(in_memory),
          .copy_runs = bytes.inner.in_units(bytes.inner.run()).map(),
          .copy_run_bytes = bytes.inner.run(),
          .copy_word_bytes = word_for(bytes.inner)};
}

// Calls kernel(placement, word bytes) for the words that `values` shares with `dense`.
template <class Kernel>
void with_words(const Pattern& pattern, const Format& format, const Tensor& values,
                const Tensor& dense, IntArrayRef strides, const Kernel& kernel) {
  if (values.numel() > 0) {
    const Addressing bytes(format, strides, dense.element_size());
    const int word =
        widest_word(address_of(bytes_of(dense)) | address_of(bytes_of(values)) | bytes.unit());
    kernel(pattern.placement(bytes, word), word);
  }
}

}  // namespace

Tensor gathered(const Device& device, const Pattern& pattern, const Format& format,
                const Tensor& dense, IntArrayRef strides) {
  Tensor values = device.empty(format.values_shape(pattern.nse()), dense.scalar_type());
  with_words(pattern, format, values, dense, strides, [&](const Placement& at, int word) {
    device.run(device.kernels().values.gather, at, word, bytes_of(dense), mutable_bytes_of(values));
  });
  return values;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> ops::compress(const Tensor& dense, SymIntArrayRef code,
                                                         bool padded, std::optional<int64_t> nse,
                                                         ScalarType index_dtype) {
  const Device device("conversion", dense);
  const Format format = Format::decode(code);
  check_dense(device, dense, format);
  SPARSE_CHECK(!format.is_coo(), "expected a compressed layout, got ", format.layout);
  SPARSE_CHECK(!nse || (padded && dense.numel() > 0), "nse needs a padded result with elements");
  check_padded_nse(format, nse.value_or(0));
  NewPattern out(device, format, index_dtype);
  if (dense.numel() == 0) {
    out.allocate(0);
    return {device.empty(format.values_shape(0), dense.scalar_type()), out.compressed.zero_(),
            out.plain, device.empty({0}, at::kBool)};
  }

  const Tensor input = aligned(dense);
  const ConversionKernels& kernels = device.kernels().conversion;
  const BlockGrid grid = block_grid(input, format);
  const MarkLayout layout = kernels.layout(grid);
  const int64_t per_matrix = grid.lines * layout.segments;
  const Tensor bits = device.empty({layout.words}, at::kUInt64);
  const Tensor starts = device.zeros({grid.matrices * per_matrix + 1});
  device.run(kernels.mark, grid, bits.mutable_data_ptr<uint64_t>(),
             starts.mutable_data_ptr<int64_t>() + 1);
  device.inclusive_scan(starts);

  int64_t total = 0;
  Sizes sizes{-1, nse.value_or(0)};
  if (padded) {
    sizes = nse ? sizes : measure(device, starts, grid.matrices, per_matrix);
    total = grid.matrices * sizes.largest;
  } else {
    total = read_last(device, starts);
  }
  out.allocate(total);
  const Tensor values = device.empty(format.values_shape(total), dense.scalar_type());
  const Tensor is_stored = device.empty({padded ? total : 0}, at::kBool);
  if (sizes.total >= 0) {
    internals::attachment_of(is_stored, [&] { return std::make_shared<StoredCount>(sizes.total); });
  }
  if (total == 0) {
    device.run(device.kernels().patterns.write_offsets, index_array(starts), layout.segments,
               padded, out.view());
  } else {
    device.run(
        kernels.fill, grid,
        FillTask{bits.const_data_ptr<uint64_t>(), starts.const_data_ptr<int64_t>(), out.view(),
                 mutable_bytes_of(values), padded ? is_stored.mutable_data_ptr<bool>() : nullptr});
  }
  return {values, out.compressed, out.plain, is_stored};
}

Tensor ops::scatter_dense(const Tensor& values, at::TensorList indices, SymIntArrayRef code) {
  const Device device("to_dense", values);
  const Format format = Format::decode(code).with_coalesced(true);
  Pattern pattern(device, indices, format);
  pattern.validate();
  pattern.check_values(values);
  if (format.is_coo()) {
    device.run(device.kernels().patterns.check_coordinates, pattern.coordinates(), /*sorted=*/true);
  }
  const Tensor input = contiguous(values);
  Tensor dense = device.zeros(format.shape, values.scalar_type());
  with_words(pattern, format, input, dense, dense.strides(), [&](const Placement& at, int word) {
    device.run(device.kernels().values.scatter, at, word, bytes_of(input), mutable_bytes_of(dense));
  });
  return dense;
}

Tensor ops::gather_dense(const Tensor& dense, at::TensorList indices, SymIntArrayRef code) {
  const Device device("conversion", dense);
  const Format format = Format::decode(code);
  check_dense(device, dense, format);
  Pattern pattern(device, indices, format);
  pattern.validate();
  return gathered(device, pattern, format, dense, dense.strides());
}

}  // namespace sparse_ext
