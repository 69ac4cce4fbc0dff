// Moves rows of values by maps.
#include "ops/values.h"

#include "ops/components.h"
#include "ops/pattern.h"

namespace sparse_ext {
namespace {

// Checked arguments of merge_values and spread_values.
struct Move {
  Move(const Device& device, const Tensor& values, const ops::OptionalTensor& source_map,
       const ops::OptionalTensor& target_map, int64_t size)
      : source(checked_map(device, "source", source_map)),
        target(checked_map(device, "target", target_map)) {
    SPARSE_CHECK(values.dim() > 0, "expected values with at least one dimension");
    SPARSE_CHECK(size >= 0, "expected a size that is not negative, got ", size);
    SPARSE_CHECK(source.defined() || target.defined(),
                 "expected a source or a target, got neither");
    SPARSE_CHECK(!source.defined() || !target.defined() || source.numel() == target.numel(),
                 "expected source and target of one length, got ", source.numel(), " and ",
                 target.numel());
    in = contiguous(values);
    out = device.empty(joined({size}, values.sizes().slice(1)), values.scalar_type());
  }

  static Tensor checked_map(const Device& device, const char* argument,
                            const ops::OptionalTensor& map) {
    return map && map->defined() ? int64_vector(device, argument, *map) : Tensor();
  }

  int64_t row_size() const { return product(in.sizes().slice(1)); }

  Tensor source;
  Tensor target;
  Tensor in;
  Tensor out;
};

}  // namespace

MoveTask move_task(const Tensor& in, const Tensor& out, const Tensor& source, const Tensor& target,
                   int64_t row_size) {
  MoveTask task{.in = bytes_of(in),
                .out = mutable_bytes_of(out),
                .source = data_of<int64_t>(source),
                .target = data_of<int64_t>(target),
                .count = (source.defined() ? source : target).numel(),
                .sources = in.numel() / row_size,
                .targets = out.numel() / row_size,
                .row_bytes = row_size * in.element_size(),
                .element = element_of(in.scalar_type())};
  task.leaves_gaps = target.defined() || task.count != task.targets;
  return task;
}

Tensor ops::merge_values(const Tensor& values, const OptionalTensor& source,
                         const OptionalTensor& target, c10::SymInt size) {
  const Device device("conversion", values);
  const Move move(device, values, source, target, concrete(size));
  if (move.row_size() > 0) {
    device.run(device.kernels().values.merge,
               move_task(move.in, move.out, move.source, move.target, move.row_size()));
  }
  return move.out;
}

Tensor ops::spread_values(const Tensor& values, const OptionalTensor& source,
                          const OptionalTensor& target, c10::SymInt size) {
  const Device device("conversion", values);
  const Move move(device, values, source, target, concrete(size));
  if (move.row_size() > 0) {
    MoveTask task = move_task(move.in, move.out, move.source, move.target, move.row_size());
    std::swap(task.sources, task.targets);
    const Tensor owner = device.zeros({task.sources});
    device.run(device.kernels().values.spread, task, owner.mutable_data_ptr<int64_t>());
  }
  return move.out;
}

}  // namespace sparse_ext
