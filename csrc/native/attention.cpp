// attention, with scaled_dot_product_attention's rules for heads and batches, and window_mask.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randint.h>

#include "common/value_rows.h"
#include "core/portability.h"
#include "native/composed_attention.h"
#include "native/front.h"
#include "ops/device.h"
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
    SPARSE_CHECK(batch.has_value(),
                 "expected q, k, v, mask and bias whose leading dimensions broadcast, with a "
                 "multiple of the keys' heads in q, got shapes ",
                 given[0].sym_sizes(), ", ", given[1].sym_sizes(), ", ", given[2].sym_sizes(), ", ",
                 SymIntArrayRef(mask_shape),
                 given.size() > 3 ? c10::str(", ", given[3].sym_sizes()) : "");
    if (is_grouped && i < operands.size()) {
      operands[i] = operands[i].unflatten_symint(-3, SymIntArrayRef(shape).slice(rank - 3, 2));
    } else if (is_grouped) {
      mask.shape = shape;
    }
  }
  return is_grouped;
}

Tensor attended(const Sparse& given_mask, const Tensor& q, const Tensor& k, const Tensor& v,
                std::optional<double> scale, const std::optional<Tensor>& bias, bool is_causal,
                double dropout_p) {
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
  const Tensor out =
      is_transformed
          ? composed_attention(operands, mask, options)
          : std::get<0>(call::attention(operands, mask.values, mask.indices, mask.format.encode(),
                                        options.scale, is_causal, dropout_p, options.seed));
  return is_grouped ? out.flatten(-4, -3) : out;
}

// In whole blocks. The sizes give the NSE, so the host does not wait.
RaggedResult window_mask(int64_t queries, int64_t keys, int64_t before, int64_t after,
                         IntArrayRef blocksize, c10::Device device) {
  const OperatorName scope("window_mask");
  constexpr int64_t kLongest = int64_t{1} << 40;
  SPARSE_CHECK(std::min({queries, keys, before, after}) >= 0 && std::max(queries, keys) < kLongest,
               "expected lengths, before and after that are not negative, got ", queries, ", ",
               keys, ", ", before, " and ", after);
  SymFormat format = requested_format({0, 0}, {Layout::SparseBsr, blocksize}, nullptr);
  const int64_t height = format.block_rows;
  const int64_t width = format.block_columns;
  const int64_t lines = ceil_div(queries, height);
  format.shape = {lines * height, round_up(keys, width)};
  const int64_t least = keys - queries - std::min(before, 2 * kLongest);  // A key minus its query.
  const int64_t most = keys - queries + std::min(after, 2 * kLongest);

  const Tensor like = at::empty({0}, at::TensorOptions(device).dtype(at::kLong));
  format.check();
  const auto end_of = [&](int64_t last_row) {
    return std::clamp<int64_t>(last_row + most + 1, 0, keys);
  };
  int64_t nse = 0;
  for (int64_t top = 0; top < queries; top += height) {
    nse += ceil_div(end_of(std::min(top + height, queries) - 1), width) -
           std::max<int64_t>(top + least, 0) / width;
  }
  check_memory(nse, height * width + int64_t{sizeof(int64_t)}, like);
  const Tensor values = like.new_empty({nse, height, width}, at::kBool);
  const Tensor plain = like.new_empty({nse});

  const Tensor tops = multiples_of(height, lines, like);
  const Tensor firsts = (tops + least).clamp_min(0).div(width, "floor");
  const Tensor ends = (((tops + height).clamp_max(queries) + most).clamp(0, keys) + (width - 1))
                          .div(width, "floor");
  const Tensor offsets = at::cat({like.new_zeros({1}), (ends - firsts).cumsum(0)});
  const Tensor shifts = firsts - offsets.slice(0, 0, -1);
  const Tensor columns = multiples_of(1, width, like).to(at::kInt);
  // In pieces, since the arrays on the way are several times the size of the flags.
  constexpr int64_t kPieces = 64;
  constexpr int64_t kFewFlags = 1 << 21;
  const int64_t piece = std::max(ceil_div(nse, kPieces), ceil_div(kFewFlags / height + 1, width));
  for (int64_t begin = 0; begin < nse; begin += piece) {
    const Tensor entries = multiples_of(1, std::min(piece, nse - begin), like).add_(begin);
    const Tensor line =
        at::searchsorted(offsets, entries, /*out_int32=*/false, /*right=*/true).sub_(1);
    const Tensor own_plain = entries + call::take(shifts, line);
    const Tensor rows = (line * height).unsqueeze(1) + multiples_of(1, height, like);
    const Tensor corners = (own_plain * width).unsqueeze(1);
    const auto in_block = [&](const Tensor& key) {
      return (key - corners).clamp_(0, width).to(at::kInt).unsqueeze(2);
    };
    const Tensor row_ends = (rows + (most + 1)).clamp_max_(keys).masked_fill_(rows.ge(queries), 0);
    plain.slice(0, begin, begin + piece).copy_(own_plain);
    values.slice(0, begin, begin + piece)
        .copy_(columns.ge(in_block(rows + least)).logical_and_(columns.lt(in_block(row_ends))));
  }
  return to_python(Sparse{values, {offsets, plain}, format});
}

}  // namespace

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask,
                 std::optional<double> scale, const std::optional<Tensor>& bias, bool is_causal,
                 double dropout_p) {
  const OperatorName scope("attention");
  const Sparse stored = from_torch("mask", mask);  // Its padding is False, and so hides its keys.
  SPARSE_CHECK(stored.format.dim() < 2 || q.dim() < 2 || k.dim() < 2 ||
                   (mask.size(-2) == q.size(-2) && mask.size(-1) == k.size(-2)),
               "expected a mask whose matrices are (", q.size(-2), ", ", k.size(-2),
               "), got shape ", mask.sizes());
  return std::get<Tensor>(
      watching({mask}, attended)(stored, q, k, v, scale, bias, is_causal, dropout_p));
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define(m,
         "attention(Tensor q, Tensor k, Tensor v, Tensor mask, *, float? scale=None, Tensor? "
         "bias=None, bool is_causal=False, float dropout_p=0.0) -> Tensor",
         attention);
  define_ragged(m, "attention",
                "Tensor q, Tensor k, Tensor v, float? scale, Tensor? bias, bool is_causal, float "
                "dropout_p",
                attended, in_whole_blocks);
  define(
      m,
      "_ragged.window_mask(int q_len, int kv_len, int before, int after, int[2] blocksize, Device "
      "device) -> " SPARSE_RAGGED_RESULT,
      window_mask, {at::Tag::pt2_compliant_tag});
}

}  // namespace sparse_ext
