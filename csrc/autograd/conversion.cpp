// The operators that move values. Each is linear, so its jvp is itself and its vjp its adjoint.
// Under vmap, the mapped dimension is one more dense one.
#include "autograd/rules.h"

namespace sparse_ext {
namespace {

using Compressed = std::tuple<Tensor, Tensor, Tensor, Tensor>;
using RearrangedTuple = decltype(Rearranged{}.tuple());

// Fillers stand for no element.
Tensor without_fillers(const Tensor& values, const Tensor& is_stored) {
  return is_stored.defined() ? kept(values, is_stored) : values;
}

Compressed compress(const Tensor& dense, SymIntArrayRef code, bool padded,
                    std::optional<int64_t> nse, at::ScalarType index_dtype) {
  const Compressed out = below_autograd(call::compress, dense, code, padded, nse, index_dtype);
  const Tensors indices{std::get<1>(out), std::get<2>(out)};
  const Tensor is_stored = padded ? std::get<3>(out) : Tensor();
  const auto vjp = [](const Tensor& grad, const Saved& saved) -> Gradients {
    return {call::scatter_dense(without_fillers(grad, saved.tensors[0]), saved.indices,
                                format_of(saved).encode())};
  };
  differentiate(
      std::get<0>(out), dense,
      [&] {
        return Backward{"CompressBackward", vjp, {is_stored}, indices, {code}};
      },
      [&](TensorList, TensorList tangents) {
        return without_fillers(call::gather_dense(tangents[0], indices, code), is_stored);
      });
  return out;
}

Compressed mapped_compress(const Tensor& dense, SymIntArrayRef code, bool padded,
                           std::optional<int64_t> nse, at::ScalarType index_dtype) {
  const OperatorName scope("to_ragged");
  const Mapping mapping(dense, {});
  SPARSE_CHECK(
      !mapping,
      "vmap cannot map over a tensor whose nonzeros make the pattern, since all items share "
      "one; give to_ragged a mask that is not mapped");
  return call::compress(dense, code, padded, nse, index_dtype);
}

Gradients scatter_vjp(const Tensor& grad, const Saved& saved) {
  return {call::gather_dense(grad.layout() == at::kStrided ? grad : grad.to_dense(), saved.indices,
                             format_of(saved).encode())};
}

Gradients gather_vjp(const Tensor& grad, const Saved& saved) {
  const SymFormat format = format_of(saved);
  if (format.numel() == 0) {
    return {grad.reshape_symint(format.shape)};
  }
  if (format.coalesced) {
    return {call::scatter_dense(grad, saved.indices, format.encode())};
  }
  const SymRearrangement move{format, format.with_coalesced(true)};
  const Rearranged merged =
      rearrange(grad, saved.indices, move, {.unit = move.unit(), .merge = true});
  return {call::scatter_dense(merged.values,
                              indices_for(format.layout, merged.compressed, merged.plain),
                              move.to.encode())};
}

template <bool kGathers>
Tensor at_pattern(const Tensor& input, TensorList indices, SymIntArrayRef code) {
  const auto run = kGathers ? call::gather_dense : call::scatter_dense;
  const Tensor out = below_autograd(run, input, indices, code);
  const auto backward = [&] {
    return Backward{kGathers ? "GatherDenseBackward" : "ScatterDenseBackward",
                    kGathers ? gather_vjp : scatter_vjp,
                    {},
                    Tensors(indices),
                    {code}};
  };
  differentiate(out, input, backward,
                [&](TensorList, TensorList tangents) { return run(tangents[0], indices, code); });
  return out;
}

template <auto& kOperator>
Tensor mapped_at_pattern(const Tensor& input, TensorList indices, SymIntArrayRef code) {
  const Mapping mapping(input, indices);
  if (!mapping) {
    return kOperator(input, indices, code);
  }
  const SymFormat format = SymFormat::decode(code).with_dense_dim(mapping.size());
  return mapping.wrap(kOperator(mapping.last(input), indices, format.encode()), -1);
}

// `values` in rows of `unit` elements, moved by `run`, and with the shape `shape`.
Tensor moved(decltype(ops::merge_values)* run, const Tensor& values, const SymInt& rows,
             const SymInt& unit, const Tensor& source, const Tensor& target, const SymInt& new_rows,
             SymIntArrayRef shape) {
  return run(values.reshape_symint({rows, unit}), source, if_defined(target), new_rows)
      .reshape_symint(shape);
}

Gradients rearrange_vjp(const Tensor& grad, const Saved& saved) {
  enum { kShape, kUnit, kNewRows };
  const auto& [maps, no_indices, constants, needs] = saved;
  return {moved(call::spread_values, grad, constants[kNewRows].toSymInt(),
                constants[kUnit].toSymInt(), maps[0], maps[1], maps[0].sym_size(0),
                constants[kShape].toSymIntVector())};
}

RearrangedTuple differentiable_rearrange(const Tensor& values, TensorList indices,
                                         SymIntArrayRef from, SymIntArrayRef to, IntArrayRef dims,
                                         SymInt unit, bool merge, bool with_maps,
                                         at::ScalarType index_dtype) {
  const bool has_derivative = internals::has_derivative(values);
  auto out = std::make_from_tuple<Rearranged>(
      below_autograd(call::rearrange, values, indices, from, to, dims, unit, merge,
                     with_maps || has_derivative, index_dtype));
  if (!has_derivative) {
    return out.tuple();
  }
  const Tensor target = merge ? out.target : Tensor();
  const SymInt new_rows = out.values.sym_size(0) * (SymFormat::decode(to).entry_size() / unit);
  const auto backward = [&] {
    return Backward{"RearrangeBackward",
                    rearrange_vjp,
                    {out.source, target},
                    {},
                    {values.sym_sizes(), unit, new_rows}};
  };
  differentiate(out.values, values, backward, [&](TensorList, TensorList tangents) {
    return moved(call::merge_values, tangents[0], out.source.sym_size(0), unit, out.source, target,
                 new_rows, out.values.sym_sizes());
  });
  if (!with_maps) {
    out.source = out.source.new_empty({0});
    out.target = out.target.new_empty({0});
  }
  return out.tuple();
}

RearrangedTuple mapped_rearrange(const Tensor& values, TensorList indices, SymIntArrayRef from,
                                 SymIntArrayRef to, IntArrayRef dims, SymInt unit, bool merge,
                                 bool with_maps, at::ScalarType index_dtype) {
  const Mapping mapping(values, indices);
  if (!mapping) {
    return call::rearrange(values, indices, from, to, dims, unit, merge, with_maps, index_dtype);
  }
  const SymRearrangement move{SymFormat::decode(from).with_dense_dim(mapping.size()),
                              SymFormat::decode(to).with_dense_dim(mapping.size()),
                              dims.empty() ? DimVector() : joined(dims, {std::ssize(dims)})};
  Rearranged out = rearrange(mapping.last(values), indices, move,
                             {unit * mapping.size(), merge, with_maps, index_dtype});
  out.values = mapping.wrap(out.values, -1);
  return out.tuple();
}

template <bool kMerges>
Tensor move_values(const Tensor& values, const OptionalTensor& source, const OptionalTensor& target,
                   SymInt size) {
  const auto run = kMerges ? call::merge_values : call::spread_values;
  const Tensor out = below_autograd(run, values, source, target, size);
  const auto vjp = [](const Tensor& grad, const Saved& saved) -> Gradients {
    return {(kMerges ? call::spread_values : call::merge_values)(grad, if_defined(saved.tensors[0]),
                                                                 if_defined(saved.tensors[1]),
                                                                 saved.constants[0].toSymInt())};
  };
  const auto backward = [&] {
    return Backward{kMerges ? "MergeValuesBackward" : "SpreadValuesBackward",
                    vjp,
                    {source.value_or(Tensor()), target.value_or(Tensor())},
                    {},
                    {values.sym_size(0)}};
  };
  differentiate(out, values, backward, [&](TensorList, TensorList tangents) {
    return run(tangents[0], source, target, size);
  });
  return out;
}

template <auto& kOperator>
Tensor mapped_move(const Tensor& values, const OptionalTensor& source, const OptionalTensor& target,
                   SymInt size) {
  const Mapping mapping(values, {source.value_or(Tensor()), target.value_or(Tensor())});
  return mapping ? mapping.wrap(kOperator(mapping.last(values), source, target, size), -1)
                 : kOperator(values, source, target, size);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define_rules(m, "_compress", compress, mapped_compress);
  define_rules(m, "_scatter_dense", at_pattern<false>, mapped_at_pattern<call::scatter_dense>);
  define_rules(m, "_gather_dense", at_pattern<true>, mapped_at_pattern<call::gather_dense>);
  define_rules(m, "_rearrange", differentiable_rearrange, mapped_rearrange);
  define_rules(m, "_merge_values", move_values<true>, mapped_move<call::merge_values>);
  define_rules(m, "_spread_values", move_values<false>, mapped_move<call::spread_values>);
  define_as_constant(m, {"_check_pattern", "_reindex", "_pad", "_stack_offsets", "_split_offsets",
                         "_read_offsets"});
}

}  // namespace sparse_ext
