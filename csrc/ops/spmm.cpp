#include "ops/spmm.h"

#include <ATen/record_function.h>

namespace sparse_ext {
namespace {

// Gives the task the packed indices if the device's plan reads those, and else unpacks them.
SpmmPlan plan_for_packed(const Device& device, Pattern& pattern, SpmmTask& task) {
  const auto plan_spmm = device.kernels().compute.plan_spmm;
  task.is_packed = true;
  task.short_plain = pattern.short_plain();
  task.bitmap = pattern.bitmap();
  if (const SpmmPlan plan = plan_spmm(task); plan.reads_packed) {
    task.pattern.plain.data = nullptr;
    task.check = std::min(task.check, Check::Bounds);
    return plan;
  }
  pattern.unpack();
  task.is_packed = false;
  task.short_plain = nullptr;
  task.bitmap = nullptr;
  task.pattern = pattern.compressed();
  return plan_spmm(task);
}

}  // namespace

void run_spmm(const Device& device, Pattern& pattern, ProductCache* cache, SpmmTask& task,
              bool may_stay_packed) {
  const ComputeKernels& kernels = device.kernels().compute;
  const SpmmPlan plan =
      may_stay_packed ? plan_for_packed(device, pattern, task) : kernels.plan_spmm(task);
  if (cache != nullptr && plan.may_cut_lines) {
    task.longest_line = cache->longest_line(device, task);
  }
  Tensor short_plain;
  Tensor bitmap;
  // Nothing is kept for packed indices, whose purpose is to be small.
  if (cache != nullptr && !pattern.is_packed() && task.check != Check::All &&
      task.pattern.plain.data == pattern.compressed().plain.data) {
    short_plain = plan.reads_short_plain ? cache->short_plain(device, task.pattern) : Tensor();
    bitmap = plan.reads_bitmap ? cache->bitmap(device, task.pattern) : Tensor();
    task.short_plain = data_of<uint16_t>(short_plain);
    task.bitmap = data_of<uint64_t>(bitmap);
  }
  RECORD_FUNCTION(plan.name, c10::ArrayRef<const c10::IValue>{});
  device.run(kernels.spmm, task, plan);
}

Tensor multiply_rows_directly(const Tensor& values, at::TensorList indices, const Format& format,
                              const Tensor& x, const Tensor& bias) {
  const auto is_usual = [&](const Tensor& tensor) {
    return tensor.dtype() == values.dtype() && tensor.is_contiguous() &&
           address_of(tensor.const_data_ptr()) % tensor.element_size() == 0;
  };
  const Device device("matmul", values);
  const Element element = element_of(values.scalar_type());
  const int64_t rows = format.rows();
  const int64_t depth = format.columns();
  if (device.is_asynchronous() || element > Element::BFloat16 || !is_usual(values) ||
      !is_usual(x) || x.numel() == 0 || x.dim() == 0 || x.size(-1) != depth ||
      values.size(0) < format.width() ||
      (bias.defined() && !(is_usual(bias) && bias.sizes() == IntArrayRef(rows)))) {
    return {};
  }
  Pattern pattern(device, indices, format, values.size(0));
  pattern.check_values(values);
  const int64_t columns = x.numel() / depth;
  if (columns > 1 || pattern.is_packed()) {
    pattern.validate();
  }
  DimVector shape(x.sizes());
  shape.back() = rows;
  Tensor out = device.empty(shape, values.scalar_type());
  SpmmTask task{.element = element,
                .pattern = pattern.compressed(),
                .check = pattern.pending_check(),
                .longest_line = format.width(),
                .block_rows = format.block_rows,
                .block_columns = format.block_columns,
                .values = {data_of<void>(values), {}, format.block_columns, 1},
                .dense = {data_of<void>(x), {}, 1, columns > 1 ? depth : 1},
                .out = {out.mutable_data_ptr(), {}, 1, columns > 1 ? rows : 1},
                .columns = columns,
                .scale = {1, 0, 1},
                .bias = data_of<void>(bias)};
  run_spmm(device, pattern, pattern.owner().cache().get(), task, pattern.is_packed());
  if (task.check == Check::All) {
    pattern.note_valid();
  }
  return out;
}

}  // namespace sparse_ext
