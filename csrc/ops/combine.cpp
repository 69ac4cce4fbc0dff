// One pattern out of several: the union or the intersection of two, or many end to end.
#include "ops/components.h"
#include "ops/new_pattern.h"

namespace sparse_ext {

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> ops::combine(TensorList a_indices,
                                                                TensorList b_indices,
                                                                SymIntArrayRef code,
                                                                bool intersects, TensorList values,
                                                                ScalarType index_dtype) {
  const Device device("add", first_index(a_indices));
  const Format format = Format::decode(code).with_coalesced(true);
  SPARSE_CHECK(!format.is_coo(), "expected a compressed layout, got ", format.layout);
  NewPattern out(device, format, index_dtype);
  Pattern a(device, a_indices, format);
  Pattern b(device, b_indices, format);
  const EntryKernels& kernels = device.kernels().entries;
  const bool goes_by_rank = kernels.mark_shared != nullptr;  // Which indices out of order upset.
  for (Pattern* each : {&a, &b}) {
    goes_by_rank ? each->validate_now() : each->validate();
    each->convert_to(index_dtype);
  }
  if (!values.empty()) {
    SPARSE_CHECK(!intersects && values.size() == 2 && values[0].dtype() == values[1].dtype(),
                 "expected no values, or those of both operands of a union in one dtype");
    a.check_values(values[0]);
    b.check_values(values[1]);
  }

  CombineTask task{a.compressed(), b.compressed(), intersects};
  const Tensor shared_before = goes_by_rank ? device.zeros({a.nse() + 1}) : Tensor();
  if (goes_by_rank) {
    task.shared_before = shared_before.mutable_data_ptr<int64_t>();
    device.run(kernels.mark_shared, task);
    device.inclusive_scan(shared_before);
  }
  const Tensor starts = out.starts();
  device.run(kernels.count_combined, task, starts.mutable_data_ptr<int64_t>());
  device.inclusive_scan(starts);
  const Tensor largest = out.allocate_from(starts);
  task.out = out.view();

  task.element = values.empty() ? Element::Opaque : element_of(values[0].scalar_type());
  if (!goes_by_rank && task.element <= Element::Double && format.entry_size() == 1 && a.nse() > 0 &&
      b.nse() > 0) {
    const std::array terms{contiguous(values[0]), contiguous(values[1])};
    const Tensor sums = device.empty(format.values_shape(task.out.nse), values[0].scalar_type());
    task.a_values = terms[0].const_data_ptr();
    task.b_values = terms[1].const_data_ptr();
    task.sums = sums.mutable_data_ptr();
    device.run(kernels.combine, task);
    return {out.compressed, out.plain, sums, device.empty({0}), largest};
  }
  const Tensor from_a = device.empty({task.out.nse});
  const Tensor from_b = device.empty({task.out.nse});
  task.from_a = from_a.mutable_data_ptr<int64_t>();
  task.from_b = from_b.mutable_data_ptr<int64_t>();
  device.run(kernels.combine, task);
  if (values.empty()) {
    return {out.compressed, out.plain, from_a, from_b, largest};
  }
  return {out.compressed, out.plain,
          ops::take(values[0], from_a).add_(ops::take(values[1], from_b)), device.empty({0}),
          largest};
}

std::tuple<Tensor, Tensor> ops::join(TensorList indices, SymIntArrayRef widths, bool is_diagonal,
                                     ScalarType index_dtype) {
  const Device device("cat", first_index(indices));
  SPARSE_CHECK(indices.size() == 2 * widths.size(), "expected two index tensors for each of ",
               widths.size(), " widths, got ", indices.size());
  std::vector<Pattern> parts;
  parts.reserve(widths.size());
  int64_t lines = 0;
  int64_t width = 0;
  int64_t nse = 0;
  for (const SymInt& each : widths) {
    const TensorList pair = indices.slice(2 * parts.size(), 2);
    parts.emplace_back(device, pair, one_matrix(pair, concrete(each))).validate();
    const Compressed& part = parts.back().compressed();
    lines += part.lines;
    nse += part.nse;
    SPARSE_CHECK(part.width <= INT64_MAX - width, "the result is too large to allocate");
    width = is_diagonal ? width + part.width : std::max(width, part.width);
  }
  const Format format{Layout::SparseCsr, {lines, width}};
  NewPattern out(device, format, index_dtype);
  out.allocate(nse);
  Division corner{0, 0};
  int64_t entry = 0;
  for (const Pattern& each : parts) {
    const Compressed& part = each.compressed();
    device.run(device.kernels().entries.append, part, corner, entry, out.view());
    corner = {corner.quotient + part.lines, is_diagonal ? corner.remainder + part.width : 0};
    entry += part.nse;
  }
  return {out.compressed, out.plain};
}

}  // namespace sparse_ext
