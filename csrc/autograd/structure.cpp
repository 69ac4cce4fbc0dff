// Gradients of the operators that move values. Each is linear, and its gradient is its adjoint.
#include <torch/library.h>

#include "autograd/support.h"

namespace sparse_ext {
namespace {

using ops::OptionalTensor;

struct Compress : Function<Compress> {
  struct Options {
    IntArrayRef format;
    bool padded;
    std::optional<int64_t> nse;
    at::ScalarType index_dtype;
  };

  static variable_list compute(const Tensor& dense, const Options& o) {
    const Below below;
    auto [values, compressed, plain, is_stored] =
        call::compress(dense, o.format, o.padded, o.nse, o.index_dtype);
    return {values, compressed, plain, is_stored};
  }

  static variable_list forward(AutogradContext* ctx, const Tensor& dense, const Options& o) {
    variable_list out = compute(dense, o);
    save(ctx, {o.padded ? out[3] : Tensor()}, {{out[1], out[2]}, o.format});
    ctx->set_materialize_grads(false);
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    if (!grads[0].defined()) {
      return {{}, {}};
    }
    const Saved saved(ctx);
    const Tensor grad = saved[0].defined() ? kept(grads[0], saved[0]) : grads[0];
    return {call::scatter_dense(grad, saved.indices(), saved.code), {}};
  }
};

struct ScatterDense : Function<ScatterDense> {
  static Tensor compute(const Tensor& values, const PatternArgument& pattern) {
    const Below below;
    return call::scatter_dense(values, pattern.indices, pattern.format);
  }

  static Tensor forward(AutogradContext* ctx, const Tensor& values,
                        const PatternArgument& pattern) {
    save(ctx, {}, pattern);
    return compute(values, pattern);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const Saved saved(ctx);
    const Tensor grad = grads[0].layout() == at::kStrided ? grads[0] : grads[0].to_dense();
    return {call::gather_dense(grad, saved.indices(), saved.code), {}};
  }
};

struct GatherDense : Function<GatherDense> {
  static Tensor compute(const Tensor& dense, const PatternArgument& pattern) {
    const Below below;
    return call::gather_dense(dense, pattern.indices, pattern.format);
  }

  static Tensor forward(AutogradContext* ctx, const Tensor& dense, const PatternArgument& pattern) {
    save(ctx, {}, pattern);
    return compute(dense, pattern);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const Saved saved(ctx);
    Format format = saved.format();
    if (format.numel() == 0) {
      return {grads[0].reshape(format.shape), {}};
    }
    if (format.coalesced) {
      return {call::scatter_dense(grads[0], saved.indices(), saved.code), {}};
    }
    format.coalesced = true;
    const auto merged =
        call::rearrange(grads[0], saved.indices(), saved.code, format.encode(), {},
                        format.entry_size(), /*merge=*/true, /*with_maps=*/false, at::kLong);
    return {call::scatter_dense(std::get<0>(merged), {std::get<2>(merged)}, format.encode()), {}};
  }
};

struct Rearrange : Function<Rearrange> {
  struct Options {
    PatternArgument pattern;
    IntArrayRef new_format;
    IntArrayRef dims;
    int64_t unit;
    bool merge;
    bool with_maps;
    at::ScalarType index_dtype;
  };

  static variable_list compute(const Tensor& values, const Options& o) {
    const Below below;
    auto [moved, compressed, plain, source, target, largest] =
        call::rearrange(values, o.pattern.indices, o.pattern.format, o.new_format, o.dims, o.unit,
                        o.merge, o.with_maps, o.index_dtype);
    return {moved, compressed, plain, source, target, largest};
  }

  static variable_list forward(AutogradContext* ctx, const Tensor& values, const Options& o) {
    Options mapped = o;
    mapped.with_maps = true;
    variable_list out = compute(values, mapped);
    save(ctx, {out[3], o.merge ? out[4] : Tensor()}, {{}, o.pattern.format});
    ctx->saved_data["nse"] = values.sym_size(0);
    ctx->saved_data["unit"] = o.unit;
    ctx->saved_data["units"] = out[0].sym_numel() / o.unit;
    ctx->set_materialize_grads(false);
    if (!o.with_maps) {
      out[3] = out[3].new_empty({0});
      out[4] = out[4].new_empty({0});
    }
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    if (!grads[0].defined()) {
      return {{}, {}};
    }
    const Saved saved(ctx);
    const int64_t unit = ctx->saved_data["unit"].toInt();
    const Tensor units = as_rows(grads[0], ctx->saved_data["units"].toSymInt(), {unit});
    const Tensor spread =
        call::spread_values(units, saved[0], saved.optional(1), saved[0].sym_size(0));
    return {as_rows(spread, ctx->saved_data["nse"].toSymInt(), saved.format().entry_shape()), {}};
  }
};

struct Maps {
  const OptionalTensor& source;
  const OptionalTensor& target;
  c10::SymInt size;
};

template <bool kMerges>
struct MoveValues : Function<MoveValues<kMerges>> {
  static Tensor compute(const Tensor& values, const Maps& maps) {
    const Below below;
    return (kMerges ? call::merge_values : call::spread_values)(values, maps.source, maps.target,
                                                                maps.size);
  }

  static Tensor forward(AutogradContext* ctx, const Tensor& values, const Maps& maps) {
    Tensor out = compute(values, maps);
    save(ctx, {maps.source.value_or(Tensor()), maps.target.value_or(Tensor())});
    ctx->saved_data["size"] = values.sym_size(0);
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const Saved saved(ctx);
    const auto adjoint = kMerges ? call::spread_values : call::merge_values;
    return {
        adjoint(grads[0], saved.optional(0), saved.optional(1), ctx->saved_data["size"].toSymInt()),
        {}};
  }

  static Tensor run(const Tensor& values, const OptionalTensor& source,
                    const OptionalTensor& target, c10::SymInt size) {
    return apply_if<MoveValues>(is_tracked(values), values, Maps{source, target, std::move(size)});
  }
};

std::tuple<Tensor, Tensor, Tensor, Tensor> compress(const Tensor& dense, IntArrayRef format,
                                                    bool padded, std::optional<int64_t> nse,
                                                    at::ScalarType index_dtype) {
  const auto out = apply_if<Compress>(is_tracked(dense), dense,
                                      Compress::Options{format, padded, nse, index_dtype});
  return {out[0], out[1], out[2], out[3]};
}

template <class F>
Tensor with_pattern(const Tensor& input, at::TensorList indices, IntArrayRef format) {
  return apply_if<F>(is_tracked(input), input, PatternArgument{indices, format});
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> rearrange(
    const Tensor& values, at::TensorList indices, IntArrayRef format, IntArrayRef new_format,
    IntArrayRef dims, int64_t unit, bool merge, bool with_maps, at::ScalarType index_dtype) {
  const auto out = apply_if<Rearrange>(
      is_tracked(values), values,
      Rearrange::Options{{indices, format}, new_format, dims, unit, merge, with_maps, index_dtype});
  return {out[0], out[1], out[2], out[3], out[4], out[5]};
}

}  // namespace

TORCH_LIBRARY_IMPL(sparse_ext, Autograd, m) {
  m.impl("_compress", compress);
  m.impl("_scatter_dense", with_pattern<ScatterDense>);
  m.impl("_gather_dense", with_pattern<GatherDense>);
  m.impl("_rearrange", rearrange);
  m.impl("_merge_values", MoveValues<true>::run);
  m.impl("_spread_values", MoveValues<false>::run);
  for (const char* on_indices_alone : {"_check_pattern", "_reindex", "_pad", "_stack_offsets",
                                       "_split_offsets", "_read_offsets"}) {
    m.impl(on_indices_alone, torch::CppFunction::makeFallthrough());
  }
}

}  // namespace sparse_ext
