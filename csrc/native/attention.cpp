// attention, with scaled_dot_product_attention's rules for heads and batches.
#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/randint.h>

#include "native/composed_attention.h"
#include "native/front.h"
#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

void check_attention_operands(at::TensorList operands, const Sparse& mask) {
  constexpr std::array kNames{"q", "k", "v", "bias"};
  const ScalarType dtype = operands[0].scalar_type();
  for (size_t i = 0; i < operands.size(); ++i) {
    const ScalarType own = operands[i].scalar_type();
    SPARSE_CHECK(
        (own == dtype || (i == 3 && own == widened(dtype))) &&
            (own == at::kFloat || own == at::kDouble || own == at::kHalf || own == at::kBFloat16),
        "expected ", kNames[i], " of float16, bfloat16, float32 or float64, like q, got ", own);
  }
  const Tensor& q = operands[0];
  const Tensor& k = operands[1];
  const Tensor& v = operands[2];
  SPARSE_CHECK(q.dim() >= 2 && k.dim() >= 2 && v.dim() >= 2 && k.sym_size(-1) == q.sym_size(-1) &&
                   v.sym_size(-2) == k.sym_size(-2),
               "expected q, k and v of shapes (..., L, E), (..., S, E) and (..., S, Ev), got ",
               q.sym_sizes(), ", ", k.sym_sizes(), " and ", v.sym_sizes());
  const SymFormat& format = mask.format;
  // A ragged mask comes in whole blocks. Python has compared its true shape, if it knows one.
  const auto covers = [](const SymInt& side, int64_t block, const SymInt& length) {
    return side >= length && side - block < length;
  };
  SPARSE_CHECK(covers(format.rows(), format.block_rows, q.sym_size(-2)) &&
                   covers(format.columns(), format.block_columns, k.sym_size(-2)),
               "expected a mask whose matrices are (", q.sym_size(-2), ", ", k.sym_size(-2),
               "), got shape ", format.sizes());
}

Sparse mask_by_rows(const Sparse& mask) {
  SPARSE_CHECK(mask.values.scalar_type() == at::kBool && mask.format.dim() >= 2,
               "expected mask to be bool with at least 2 dimensions, got ",
               mask.values.scalar_type(), " with shape ", mask.format.sizes());
  const Sparse matrices = as_matrices(mask, false);
  return matrices.format.is_column_major()
             ? converted(matrices, {compressed_layout(matrices.format.is_blocked(), false)})
             : matrices;
}

// Gives all one rank. If keys have fewer heads than queries, the heads become two dimensions.
bool align_heads(std::vector<Tensor>& operands, SymFormat& mask) {
  const std::vector<Tensor> given = operands;
  const SymDimVector mask_shape = mask.shape;
  int64_t rank = mask.dim();
  for (const Tensor& operand : operands) {
    rank = std::max(rank, operand.dim());
  }
  mask.shape = with_rank(mask.shape, rank);
  for (Tensor& operand : operands) {
    while (operand.dim() < rank) {
      operand = operand.unsqueeze(0);
    }
  }
  const auto heads_of = [&](size_t i) { return rank > 2 ? operands[i].sym_size(-3) : 1; };
  const SymInt heads = heads_of(0);
  const SymInt shared = heads_of(1) == 1 ? heads_of(2) : heads_of(1);
  const bool is_grouped = shared > 1 && heads > shared && heads % shared == 0;
  const auto split = [&](const SymInt& size, bool is_of_keys) {
    return size == heads && !is_of_keys ? SymDimVector{shared, heads / shared}
           : is_of_keys                 ? SymDimVector{size, 1}
                                        : SymDimVector{size == 1 ? 1 : -1, size};
  };
  std::optional<SymDimVector> batch = SymDimVector();
  for (size_t i = 0; i <= operands.size(); ++i) {
    SymDimVector shape(i < operands.size() ? operands[i].sym_sizes() : mask.sizes());
    if (is_grouped) {
      const SymDimVector two = split(shape[rank - 3], i == 1 || i == 2);
      shape[rank - 3] = two[1];
      shape.insert(shape.begin() + rank - 3, two[0]);
    }
    batch = broadcast(*batch, batch_of(shape));
    SPARSE_CHECK(
        batch.has_value(),
        "expected q, k, v, mask, bias and sinks whose leading dimensions broadcast, with a "
        "multiple of the keys' heads in q, got shapes ",
        given[0].sym_sizes(), ", ", given[1].sym_sizes(), ", ", given[2].sym_sizes(), ", ",
        SymIntArrayRef(mask_shape), given.size() > 3 ? c10::str(", ", given[3].sym_sizes()) : "");
    if (is_grouped && i < operands.size()) {
      operands[i] = operands[i].unflatten_symint(-3, SymIntArrayRef(shape).slice(rank - 3, 2));
    } else if (is_grouped) {
      mask.shape = shape;
    }
  }
  return is_grouped;
}

// The second result is undefined unless kWithLse.
template <bool kWithLse>
std::tuple<Tensor, Tensor> attend(const Sparse& given_mask, const Tensor& q, const Tensor& k,
                                  const Tensor& v, std::optional<double> scale,
                                  const std::optional<Tensor>& bias, bool is_causal,
                                  double dropout_p, std::optional<double> softcap,
                                  const std::optional<Tensor>& sinks) {
  Sparse mask = mask_by_rows(given_mask);
  std::vector<Tensor> operands{q, k, v};
  if (bias) {
    operands.push_back(*bias);
  }
  const c10::DeviceType device = mask.values.is_cuda() ? at::kCUDA : at::kCPU;
  for (size_t i = 0; i < operands.size(); ++i) {
    check_strided(std::array{"q", "k", "v", "bias"}[i], operands[i], mask.values);
    if (i < 3 && internals::is_autocast_on(device)) {
      operands[i] = internals::autocast_lowered(operands[i], device);
    }
  }
  const internals::WithoutAutocast without_autocast;
  check_attention_operands(operands, mask);
  SPARSE_CHECK(dropout_p >= 0 && dropout_p <= 1, "expected dropout_p from 0 to 1, got ", dropout_p);
  SPARSE_CHECK(!softcap || (*softcap >= 1e-30 && *softcap <= 1e30),
               "expected a softcap that is positive and finite, got ", *softcap);
  if (sinks) {
    check_strided("sinks", *sinks, mask.values);
    const SymIntArrayRef heads = batch_of(q.sym_sizes());
    SPARSE_CHECK(
        sinks->is_floating_point() && broadcast(sinks->sym_sizes(), heads) == SymDimVector(heads),
        "expected floating-point sinks with one for each head of q, which has shape ",
        q.sym_sizes(), ", got ", sinks->scalar_type(), " of shape ", sinks->sym_sizes());
    operands.push_back(sinks->to(widened(operands[0].scalar_type())).unsqueeze(-1).unsqueeze(-1));
  }
  // The kernels do nothing for values of no width.
  const bool lacks_values = kWithLse && v.sym_size(-1) == 0;
  operands[2] = lacks_values ? at::constant_pad_nd(operands[2], {0, 1}) : operands[2];
  const bool is_grouped = align_heads(operands, mask.format);
  const SymDimVector pairs{q.sym_size(-2), k.sym_size(-2)};
  SPARSE_CHECK(
      !bias || broadcast(operands[3].sym_sizes().slice(mask.format.batch_dim()), pairs) == pairs,
      "expected a bias that broadcasts to (..., ", pairs[0], ", ", pairs[1], "), got shape ",
      bias->sym_sizes());

  const auto depth =
      static_cast<double>(scale ? 1 : std::max<int64_t>(concrete(q.sym_size(-1)), 1));
  AttentionOptions options{scale.value_or(1 / std::sqrt(depth)), is_causal, dropout_p};
  if (dropout_p > 0) {
    options.seed = at::randint(INT64_MAX, {1}, mask.values.options().dtype(at::kLong));
  }
  const bool is_transformed =
      std::any_of(operands.begin(), operands.end(), internals::is_transformed) ||
      internals::is_transformed(mask.values);
  options.softcap = softcap.value_or(0);
  if (sinks) {
    options.sinks = operands.back().squeeze(-1).squeeze(-1);
    operands.pop_back();
  }
  auto [out, log_sums] =
      is_transformed ? composed_attention(operands, mask, options, kWithLse)
                     : call::attention(operands, mask.values, mask.indices, mask.format.encode(),
                                       options.scale, is_causal, dropout_p, options.seed,
                                       options.softcap, options.sinks);
  out = lacks_values ? out.narrow(-1, 0, 0) : out;
  log_sums = kWithLse ? log_sums.masked_fill(log_sums.isposinf(), -INFINITY) : Tensor();
  return {is_grouped ? out.flatten(-4, -3) : out,
          is_grouped && kWithLse ? log_sums.flatten(-3, -2) : log_sums};
}

Tensor attended(const Sparse& mask, const Tensor& q, const Tensor& k, const Tensor& v,
                std::optional<double> scale, const std::optional<Tensor>& bias, bool is_causal,
                double dropout_p, std::optional<double> softcap,
                const std::optional<Tensor>& sinks) {
  return std::get<0>(
      attend<false>(mask, q, k, v, scale, bias, is_causal, dropout_p, softcap, sinks));
}

template <bool kWithLse, class... Options>
std::tuple<Tensor, Tensor> attend_by_tensor(const Tensor& q, const Tensor& k, const Tensor& v,
                                            const Tensor& mask, const Options&... options) {
  const OperatorName scope("attention");
  const Sparse stored = from_torch("mask", mask);  // Its padding is False, and so hides its keys.
  SPARSE_CHECK(stored.format.dim() < 2 || q.dim() < 2 || k.dim() < 2 ||
                   (mask.size(-2) == q.size(-2) && mask.size(-1) == k.size(-2)),
               "expected a mask whose matrices are (", q.size(-2), ", ", k.size(-2),
               "), got shape ", mask.sizes());
  const auto results = attend<kWithLse>(stored, q, k, v, options...);
  watch_values(std::get<0>(results), mask);
  if (kWithLse) {
    watch_values(std::get<1>(results), mask);
  }
  return results;
}

}  // namespace

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask,
                 std::optional<double> scale, const std::optional<Tensor>& bias, bool is_causal,
                 double dropout_p, std::optional<double> softcap,
                 const std::optional<Tensor>& sinks) {
  return std::get<0>(
      attend_by_tensor<false>(q, k, v, mask, scale, bias, is_causal, dropout_p, softcap, sinks));
}

std::tuple<Tensor, Tensor> attention_with_lse(const Tensor& q, const Tensor& k, const Tensor& v,
                                              const Tensor& mask, std::optional<double> scale,
                                              const std::optional<Tensor>& bias, bool is_causal,
                                              double dropout_p, std::optional<double> softcap,
                                              const std::optional<Tensor>& sinks) {
  return attend_by_tensor<true>(q, k, v, mask, scale, bias, is_causal, dropout_p, softcap, sinks);
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  const std::string later = "float? softcap=None, Tensor? sinks=None";
  const std::string of_tensors =
      "(Tensor q, Tensor k, Tensor v, Tensor mask, *, float? scale=None, Tensor? bias=None, "
      "bool is_causal=False, float dropout_p=0.0, " +
      later;
  define(m, "attention" + of_tensors + ") -> Tensor", attention);
  define(m, "attention_with_lse" + of_tensors + ") -> (Tensor out, Tensor lse)",
         attention_with_lse);
  const std::string of_ragged =
      "Tensor q, Tensor k, Tensor v, float? scale, Tensor? bias, bool is_causal, float "
      "dropout_p, " +
      later;
  define_ragged(m, "attention", of_ragged, attended, in_whole_blocks);
  define_ragged(m, "attention_with_lse", of_ragged, attend<true>, in_whole_blocks);
}

}  // namespace sparse_ext
