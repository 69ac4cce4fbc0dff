// Some of a pattern's entries, some of its lines, or some places of each line.
#include "ops/components.h"
#include "ops/new_pattern.h"
#include "ops/values.h"

namespace sparse_ext {
namespace {

void take_rows(const Device& device, const Tensor& in, const Tensor& source, const Tensor& out) {
  if (out.numel() > 0) {
    device.run(device.kernels().values.merge,
               move_task(in, out, source, {}, out.numel() / source.numel()));
  }
}

}  // namespace

Tensor ops::find(TensorList indices, SymIntArrayRef code, const Tensor& given) {
  const Device device("indexing", first_index(indices));
  Pattern pattern(device, indices, Format::decode(code).with_coalesced(true));
  pattern.validate();
  const Tensor positions = int64_vector(device, "positions", given);
  Tensor entries = device.empty(positions.sizes());
  device.run(device.kernels().entries.find, pattern.compressed(),
             positions.const_data_ptr<int64_t>(), positions.numel(),
             entries.mutable_data_ptr<int64_t>());
  return entries;
}

ops::Selected ops::filter(TensorList indices, SymIntArrayRef code, const Tensor& keep,
                          std::optional<SymInt> nse) {
  const Device device("filter", first_index(indices));
  const Format format = Format::decode(code);
  Pattern pattern(device, indices, format);
  device.check("keep", keep);
  SPARSE_CHECK(keep.scalar_type() == at::kBool && keep.dim() == 1 && keep.size(0) == pattern.nse(),
               "expected keep to be bool with shape [", pattern.nse(), "], got ",
               keep.scalar_type(), " with shape ", keep.sizes());
  SPARSE_CHECK(!nse || (*nse >= 0 && *nse <= pattern.nse()), "expected nse from 0 to ",
               pattern.nse(), ", got ", *nse);
  pattern.validate();
  const EntryKernels& kernels = device.kernels().entries;
  const Tensor flags = keep.contiguous();
  const Tensor kept_before =
      device.zeros({ceil_div(pattern.nse(), device.kernels().keys.chunk) + 1});
  const FilterTask task{flags.const_data_ptr<bool>(), pattern.nse(),
                        kept_before.mutable_data_ptr<int64_t>()};
  device.run(kernels.count_kept, task);
  device.inclusive_scan(kept_before);

  NewPattern out(device, format, format.is_coo() ? at::kLong : indices[0].scalar_type());
  Tensor largest = on_host(-1);
  if (format.is_coo()) {
    device.run(device.kernels().patterns.check_coordinates, pattern.coordinates(),
               format.coalesced);
    out.allocate(nse ? concrete(*nse) : read_last(device, kept_before));
  } else {
    const Tensor starts = out.starts();
    device.run(kernels.starts_of_kept, task, pattern.compressed(),
               starts.mutable_data_ptr<int64_t>());
    largest = out.allocate_from(starts, nse);
  }
  const Tensor source = device.empty({out.plain.size(-1)});
  device.run(kernels.list_kept, task, source.numel(), source.mutable_data_ptr<int64_t>());
  if (!format.is_coo()) {
    take_rows(device, pattern.tensors()[1], source, out.plain);
  }
  for (int64_t array = 0, dim = 0; format.is_coo() && array < std::ssize(indices); ++array) {
    const Tensor rows = indices[array].dim() == 1 ? indices[array].unsqueeze(0) : indices[array];
    for (int64_t row = 0; row < rows.size(0); ++row) {
      take_rows(device, contiguous(rows[row].to(at::kLong)), source, out.plain[dim++]);
    }
  }
  return {out.compressed, out.plain, source, largest};
}

ops::Selected ops::select_lines(TensorList indices, SymIntArrayRef code, const Tensor& given_lines,
                                SymIntArrayRef new_code, const OptionalTensor& values,
                                std::optional<SymInt> nse, ScalarType index_dtype) {
  const Device device("indexing", first_index(indices));
  const Format format = Format::decode(code);
  const Format to = Format::decode(new_code);
  Pattern pattern(device, indices, format);
  const Tensor lines = int64_vector(device, "lines", given_lines);
  SPARSE_CHECK(!to.is_coo() && !format.is_coo() && to.width() == format.width() &&
                   lines.size(0) == to.offset_count() - 1,
               "expected compressed formats of one width, and a number for each new line, got ",
               code, ", ", new_code, " and ", lines.size(0));
  const bool has_values = values && values->defined();
  if (has_values) {
    pattern.check_values(*values);
  }
  NewPattern out(device, to, index_dtype);
  LineSelection task{pattern.compressed(), lines.const_data_ptr<int64_t>(), out.view()};
  const Tensor starts = out.starts();
  device.run(device.kernels().entries.count_selected, task, starts.mutable_data_ptr<int64_t>());
  device.inclusive_scan(starts);
  const Tensor largest = out.allocate_from(starts, nse);
  task.out = out.view();

  const auto copy_selected = device.kernels().optional.copy_selected;
  Tensor source;
  if (copy_selected == nullptr || !has_values) {
    source = device.empty({task.out.nse});
    device.run(device.kernels().entries.list_selected, task, source.mutable_data_ptr<int64_t>());
  }
  const auto copy = [&](const Tensor& in, const Tensor& copied) {
    if (copy_selected == nullptr || copied.numel() == 0) {
      return take_rows(device, in, source, copied);
    }
    device.run(copy_selected, task, bytes_of(in), mutable_bytes_of(copied),
               static_cast<int64_t>(copied.nbytes()) / task.out.nse);
  };
  if (pattern.tensors()[1].scalar_type() != index_dtype) {
    pattern.validate();
  }
  copy(pattern.tensors()[1].to(index_dtype), out.plain);
  if (pattern.pending_check() > Check::Bounds) {  // Only the lines that were taken.
    device.run(device.kernels().patterns.check_compressed, task.out, format.coalesced);
  }
  if (!has_values) {
    return {out.compressed, out.plain, source, largest};
  }
  const Tensor moved = device.empty(format.values_shape(task.out.nse), values->scalar_type());
  copy(contiguous(*values), moved);
  return {out.compressed, out.plain, moved, largest};
}

ops::Selected ops::select_places(TensorList indices, SymIntArrayRef code,
                                 const OptionalTensor& given_places, SymInt given_first,
                                 SymIntArrayRef new_code, const OptionalTensor& values,
                                 ScalarType index_dtype) {
  const Device device("indexing", first_index(indices));
  const auto kernel = device.kernels().optional.select_places;
  SPARSE_CHECK(kernel != nullptr, "expected tensors on the CPU; trace the program on this device");
  const Format format = Format::decode(code);
  const Format to = Format::decode(new_code);
  Pattern pattern(device, indices, format);
  const bool is_listed = given_places && given_places->defined();
  const Tensor places = is_listed ? int64_vector(device, "places", *given_places) : Tensor();
  const int64_t first = concrete(given_first);
  SPARSE_CHECK(
      !to.is_coo() && !format.is_coo() && to.offset_count() == format.offset_count() &&
          std::max(to.width(), format.width()) < UINT32_MAX &&
          (is_listed ? places.size(0) == to.width()
                     : first >= 0 && first <= format.width() - to.width()),
      "expected compressed formats with the same lines, and a place for each new one, got ", code,
      " and ", new_code);
  const bool has_values = values && values->defined();
  if (has_values) {
    pattern.check_values(*values);
  }
  pattern.validate();
  const Tensor in = has_values ? contiguous(*values) : Tensor();
  const bool carries_values = has_values && in.dim() == 1 && in.element_size() <= 8;
  NewPattern out(device, to, index_dtype);
  const Tensor starts = device.zeros({to.offset_count()});
  Tensor largest;
  Tensor moved;
  const auto allocate = [&] {
    device.inclusive_scan(starts);
    largest = out.allocate_from(starts);
    moved = device.empty(out.plain.sizes(), carries_values ? in.scalar_type() : at::kLong);
    return AssemblyTask::Arrays{index_array(out.plain), moved.mutable_data_ptr()};
  };
  if (pattern.nse() == 0 || to.width() == 0) {
    allocate();
  } else {
    device.run(kernel, PlaceSelection{
                           .in = pattern.compressed(),
                           .places = data_of<int64_t>(places),
                           .first = first,
                           .count = to.width(),
                           .values = carries_values ? bytes_of(in) : nullptr,
                           .value_bytes = carries_values ? static_cast<int>(in.element_size()) : 0,
                           .starts = starts.mutable_data_ptr<int64_t>(),
                           .allocate = allocate});
  }
  if (has_values && !carries_values) {
    const Tensor source = std::exchange(
        moved, device.empty(format.values_shape(out.plain.size(0)), in.scalar_type()));
    take_rows(device, in, source, moved);
  }
  return {out.compressed, out.plain, moved, largest};
}

}  // namespace sparse_ext
