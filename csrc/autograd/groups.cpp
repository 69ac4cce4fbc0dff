// Taking rows, and summing them in groups, which are each other's adjoints.
#include "autograd/rules.h"

namespace sparse_ext {
namespace {

// `run` is a linear operator on rows, and so its own jvp. `vjp` finds the number of rows saved.
template <class Run>
Tensor on_rows(const Tensor& values, const char* name, decltype(Backward::vjp) vjp, Tensors indices,
               const Run& run) {
  const Tensor out = below_autograd(run, values);
  differentiate(
      out, values,
      [&] {
        return Backward{name, vjp, indices, {}, {values.sym_size(0)}};
      },
      [&](TensorList, TensorList tangents) { return run(tangents[0]); });
  return out;
}

template <class Run>
Tensor mapped_on_rows(const Tensor& values, TensorList indices, const Run& run) {
  const Mapping mapping(values, indices);
  return mapping ? mapping.wrap(run(mapping.last(values)), -1) : run(values);
}

template <bool kMaps>
Tensor take(const Tensor& values, const Tensor& index) {
  const auto run = [&](const Tensor& rows) { return call::take(rows, index); };
  const auto vjp = [](const Tensor& grad, const Saved& saved) -> Gradients {
    return {call::add_at(grad, saved.tensors[0], saved.constants[0].toSymInt())};
  };
  return kMaps ? mapped_on_rows(values, index, run)
               : on_rows(values, "TakeRowsBackward", vjp, {index}, run);
}

template <bool kMaps>
Tensor add_at(const Tensor& values, const Tensor& index, SymInt size) {
  const auto run = [&](const Tensor& rows) { return call::add_at(rows, index, size); };
  const auto vjp = [](const Tensor& grad, const Saved& saved) -> Gradients {
    return {call::take(grad, saved.tensors[0])};
  };
  return kMaps ? mapped_on_rows(values, index, run)
               : on_rows(values, "AddAtBackward", vjp, {index}, run);
}

template <bool kMaps>
Tensor sum_lines(const Tensor& values, const Tensor& compressed, const OptionalTensor& order) {
  const auto run = [&](const Tensor& rows) { return call::sum_lines(rows, compressed, order); };
  const auto vjp = [](const Tensor& grad, const Saved& saved) -> Gradients {
    const SymInt count = saved.constants[0].toSymInt();
    const Tensor lines = line_of_each(saved.tensors[0], count);
    const Tensor& source = saved.tensors[1];
    return {source.defined() ? call::spread_values(grad, source.to(at::kLong), lines, count)
                             : call::take(grad, lines)};
  };
  const Tensors indices{compressed, order.value_or(Tensor())};
  return kMaps ? mapped_on_rows(values, indices, run)
               : on_rows(values, "SumLinesBackward", vjp, indices, run);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define_rules(m, "_take", take<false>, take<true>);
  define_rules(m, "_add_at", add_at<false>, add_at<true>);
  define_rules(m, "_sum_lines", sum_lines<false>, sum_lines<true>);
  define_as_constant(
      m, {"_positions", "_checked_index", "_find", "_filter", "_select_lines", "_select_places",
          "_top", "_combine", "_join", "_product_pattern", "_pack", "_unpack"});
}

}  // namespace sparse_ext
