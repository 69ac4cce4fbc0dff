// Fused attention. The batch is put in an order in which items that share keys are neighbours.
#include <ATen/ops/mul.h>

#include "ops/components.h"
#include "ops/dispatch.h"
#include "ops/products.h"
#include "ops/regroup.h"

namespace sparse_ext {
namespace {

Dropout dropout_of(const Device& device, const ops::OptionalTensor& seed, double probability) {
  SPARSE_CHECK(probability >= 0 && probability <= 1, "expected dropout_p from 0 to 1, got ",
               probability);
  if (!seed || !seed->defined()) {
    return {};
  }
  device.check("seed", *seed);
  SPARSE_CHECK(seed->dtype() == at::kLong && seed->numel() == 1 && aligned(*seed).is_same(*seed),
               "expected a seed of one int64, got ", seed->scalar_type(), " of shape ",
               seed->sizes());
  return {seed->const_data_ptr<int64_t>(), static_cast<uint64_t>(probability * 0x1p32),
          probability == 1 ? 0 : 1 / (1 - probability)};
}

Tensor row_dots(const Device& device, const Tensor& wide, const Tensor& other) {
  Tensor terms = device.empty(wide.sizes(), wide.scalar_type());
  return at::mul_out(terms, wide.detach(), other.detach()).sum(-1).contiguous();
}

class AttentionCall {
 public:
  // `operands` are q, k, v and perhaps the bias.
  AttentionCall(const Device& device, at::TensorList operands, const Tensor& keep,
                at::TensorList indices, SymIntArrayRef code)
      : format(matrix_format(code)), pattern(device, indices, format) {
    SPARSE_CHECK(!format.is_column_major() && (operands.size() == 3 || operands.size() == 4),
                 "expected a mask by rows, and q, k, v and perhaps a bias");
    batch = DimVector(format.batch_shape());
    for (const Tensor& operand : operands) {
      device.check("each operand", operand);
      SPARSE_CHECK(operand.dim() == format.dim(), "expected operands with ", format.dim(),
                   " dimensions, got shape ", operand.sizes());
      for (size_t dim = 0; dim < batch.size(); ++dim) {
        batch[dim] = batch[dim] == 1 ? operand.size(dim) : batch[dim];
      }
      arrays_.push_back(aligned(operand));
    }
    check_sizes();
    pattern.check_values(keep);
    SPARSE_CHECK(keep.dtype() == at::kBool, "expected a bool mask, got ", keep.scalar_type());
    pattern.validate();
    const Tensor& q = arrays_[0];
    task = {.element = element_of(q.scalar_type()),
            .pattern = pattern.compressed(),
            .block_rows = format.block_rows,
            .block_columns = format.block_columns,
            .keep = data_of<uint8_t>(keep),
            .queries = q.size(-2),
            .keys = arrays_[1].size(-2),
            .depth = q.size(-1),
            .value_depth = arrays_[2].size(-1)};
    std::copy(keep.strides().begin(), keep.strides().end(), task.keep_strides);
    checked_shape(joined(batch, {task.queries, task.keys}));
    has_work =
        product(batch) * task.queries * task.keys > 0 && task.value_depth > 0 && pattern.nse() > 0;
    if (has_work) {
      address();
    }
  }

  ScalarType wide_dtype() const { return c10::promoteTypes(arrays_[0].scalar_type(), at::kFloat); }
  bool shares_keys(int64_t dim) const {
    return arrays_[1].size(dim) == 1 && arrays_[2].size(dim) == 1;
  }

  // With stride 0 wherever it broadcasts.
  Matrices matrices(const Tensor& operand) const {
    const auto stride = [&](int64_t dim) {
      return operand.size(dim) == 1 ? 0 : operand.stride(dim);
    };
    return {data_of<void>(operand), map(stride), stride(-2), stride(-1)};
  }

  // The items, with those that share a matrix of `operand` together. Returns how many do.
  int64_t order_by(const Tensor& operand, IndexMap& items) const {
    Axes axes;
    int64_t sharing = 1;
    for (const bool is_shared : {false, true}) {
      int64_t stride = product(batch);
      for (const int64_t dim : order_) {
        stride /= batch[dim];
        if ((operand.size(dim) == 1) == is_shared) {
          axes.add(batch[dim], stride);
          sharing *= is_shared ? batch[dim] : 1;
        }
      }
    }
    items = axes.map();
    return sharing;
  }

  const Format format;
  Pattern pattern;
  DimVector batch;
  AttentionTask task;
  bool has_work;

 private:
  void check_sizes() const {
    const Tensor& q = arrays_[0];
    const Tensor& k = arrays_[1];
    const Tensor& v = arrays_[2];
    SPARSE_CHECK(
        element_of(q.scalar_type()) <= Element::BFloat16 && k.dtype() == q.dtype() &&
            v.dtype() == q.dtype() &&
            (arrays_.back().dtype() == q.dtype() || arrays_.back().dtype() == wide_dtype()),
        "expected operands of one floating-point dtype, got ", q.scalar_type(), ", ",
        k.scalar_type(), " and ", arrays_.back().scalar_type());
    const auto fits = [&](const Tensor& operand) { return broadcasts_to(operand, batch); };
    SPARSE_CHECK(std::all_of(arrays_.begin(), arrays_.end(), fits) && k.size(-1) == q.size(-1) &&
                     v.size(-2) == k.size(-2) &&
                     format.lines() == ceil_div(q.size(-2), format.block_rows) &&
                     format.width() == ceil_div(k.size(-2), format.block_columns) &&
                     (arrays_.size() == 3 ||
                      broadcasts_to(arrays_[3], joined(batch, {q.size(-2), k.size(-2)}))),
                 "expected operands that fit a mask of shape ", format.sizes(), ", got ", q.sizes(),
                 ", ", k.sizes(), " and ", arrays_.back().sizes());
  }

  template <class Stride>
  IndexMap map(const Stride& stride) const {
    Axes axes;
    for (const int64_t dim : order_) {
      axes.add(batch[dim], stride(dim));
    }
    return axes.map();
  }

  IndexMap numbers_in(IntArrayRef sizes) const {
    return map([&](int64_t dim) { return sizes[dim] == 1 ? 0 : product(sizes.slice(dim + 1)); });
  }

  void address() {
    const auto sharing = [&](int64_t dim) {
      return !shares_keys(dim) ? 0 : format.shape[dim] != 1 ? 1 : 2;
    };
    order_ = identity_order(std::ssize(batch));
    std::stable_sort(order_.begin(), order_.end(),
                     [&](int64_t a, int64_t b) { return sharing(a) < sharing(b); });
    for (const int64_t dim : order_) {
      task.members *= sharing(dim) > 0 ? batch[dim] : 1;
      task.group *= sharing(dim) > 1 ? batch[dim] : 1;
    }
    task.matrix = numbers_in(format.batch_shape());
    task.number = numbers_in(batch);
    task.q = matrices(arrays_[0]);
    task.k = matrices(arrays_[1]);
    task.v = matrices(arrays_[2]);
    if (arrays_.size() > 3) {
      task.bias = matrices(arrays_[3]);
      task.bias_is_wide = arrays_[3].dtype() == wide_dtype();
    }
  }

  c10::SmallVector<Tensor, 4> arrays_;
  DimVector order_;
};

std::tuple<Tensor, Tensor> forward_pass(at::TensorList operands, const Tensor& keep,
                                        at::TensorList indices, SymIntArrayRef code, double scale,
                                        bool is_causal, double dropout_p,
                                        const ops::OptionalTensor& seed, double softcap,
                                        const ops::OptionalTensor& given_sinks) {
  const Device device("attention", keep);
  AttentionCall call(device, operands, keep, indices, code);
  AttentionTask& task = call.task;
  task.dropout = dropout_of(device, seed, dropout_p);
  const Tensor out =
      device.empty(checked_shape(joined(call.batch, {task.queries, task.value_depth})),
                   operands[0].scalar_type());
  const Tensor log_sums = device.empty(joined(call.batch, {task.queries}), call.wide_dtype());
  Tensor sinks;
  if (given_sinks && given_sinks->defined()) {
    device.check("sinks", *given_sinks);
    SPARSE_CHECK(
        given_sinks->dim() == std::ssize(call.batch) && broadcasts_to(*given_sinks, call.batch) &&
            given_sinks->scalar_type() == call.wide_dtype(),
        "expected sinks of ", call.wide_dtype(), " that broadcast to ", IntArrayRef(call.batch),
        ", got ", given_sinks->scalar_type(), " of shape ", given_sinks->sizes());
    sinks = contiguous(given_sinks->expand(call.batch));
  }
  if (!call.has_work) {
    device.fill_with_zeros(out);
    return {out, sinks.defined()
                     ? log_sums.copy_(sinks.masked_fill(sinks.isneginf(), INFINITY).unsqueeze(-1))
                     : log_sums.fill_(INFINITY)};
  }
  task.sinks = data_of<void>(sinks);
  task.softcap = softcap;
  task.scale = scale;
  task.is_causal = is_causal;
  task.out = out.mutable_data_ptr();
  task.log_sums = log_sums.mutable_data_ptr();
  device.run(device.kernels().attention.forward, task);
  return {out, log_sums};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> backward_pass(
    const Tensor& grad, const Tensor& out, const Tensor& log_sums, at::TensorList operands,
    const Tensor& keep, at::TensorList indices, SymIntArrayRef code, double scale, bool is_causal,
    double dropout_p, const ops::OptionalTensor& seed, int64_t wanted, double softcap,
    const ops::OptionalTensor& grad_of_log_sums) {
  const Device device("attention", keep);
  AttentionCall call(device, operands, keep, indices, code);
  AttentionTask& task = call.task;
  task.dropout = dropout_of(device, seed, dropout_p);
  const ScalarType dtype = operands[0].scalar_type();
  const DimVector rows = joined(call.batch, {task.queries});
  for (const Tensor& saved : {grad, out, log_sums}) {
    device.check("the results and their gradient", saved);
  }
  SPARSE_CHECK(
      out.sizes() == IntArrayRef(joined(rows, {task.value_depth})) && grad.sizes() == out.sizes() &&
          log_sums.sizes() == IntArrayRef(rows) && grad.dtype() == dtype && out.dtype() == dtype &&
          log_sums.dtype() == call.wide_dtype(),
      "expected the results of the forward pass and a gradient like the first, got shapes ",
      out.sizes(), ", ", log_sums.sizes(), " and ", grad.sizes());
  DimVector owners = call.batch;
  for (size_t dim = 0; dim < owners.size(); ++dim) {
    owners[dim] = call.shares_keys(static_cast<int64_t>(dim)) ? 1 : owners[dim];
  }
  // First, so that the gradients can have the memory of its terms.
  const Tensor given = contiguous(grad);
  const Tensor deltas = row_dots(device, given.to(call.wide_dtype()), out);
  if (grad_of_log_sums && grad_of_log_sums->defined()) {
    device.check("the results and their gradient", *grad_of_log_sums);
    SPARSE_CHECK(grad_of_log_sums->sizes() == log_sums.sizes() &&
                     grad_of_log_sums->dtype() == log_sums.dtype(),
                 "expected a gradient like the log sums, got shape ", grad_of_log_sums->sizes());
    deltas.sub_(grad_of_log_sums->detach().masked_fill(log_sums.isposinf(), 0));
  }
  const auto zeros_for = [&](size_t operand, IntArrayRef shape, ScalarType type) {
    return operand < operands.size() && (wanted >> operand & 1) != 0
               ? device.zeros(checked_shape(DimVector(shape)), type)
               : device.empty({0}, type);
  };
  const Tensor of_q = zeros_for(0, joined(rows, {task.depth}), dtype);
  const Tensor of_k = zeros_for(1, joined(owners, {task.keys, task.depth}), call.wide_dtype());
  const Tensor of_v =
      zeros_for(2, joined(owners, {task.keys, task.value_depth}), call.wide_dtype());
  const Tensor of_bias = zeros_for(3, operands.back().sizes(), call.wide_dtype());
  if (!call.has_work) {
    return {of_q, of_k, of_v, of_bias};
  }
  const auto place_of = [](const Tensor& t) {
    return t.numel() > 0 ? t.mutable_data_ptr() : nullptr;
  };
  const Tensor shifts = contiguous(log_sums);
  task.scale = scale;
  task.is_causal = is_causal;
  task.softcap = softcap;
  task.out = place_of(of_q);
  task.log_sums = data_of<void>(shifts);
  AttentionGradients gradients{call.matrices(given), deltas.const_data_ptr(), place_of(of_k),
                               place_of(of_v)};
  // What is added to a whole row gets its gradient from the rule, which knows the sinks.
  if (of_bias.numel() > 0 && of_bias.size(-1) > 1) {
    gradients.bias = call.matrices(of_bias);
    gradients.bias_members = call.order_by(of_bias, gradients.by_bias);
  }
  const AttentionKernels& kernels = device.kernels().attention;
  Regrouped by_columns;
  if (kernels.wants_transpose && of_k.numel() + of_v.numel() > 0) {
    const Format transposed = call.format.transposed();
    const Regrouping regrouping(transposed, transposed.batch_shape(), /*may_list_lines=*/false);
    by_columns = regrouping.apply(device, call.pattern);
    gradients.transposed = regrouping.view(by_columns);
    gradients.order = index_array(by_columns.order);
  }
  device.run(kernels.backward, task, gradients);
  return {of_q, of_k, of_v, of_bias};
}

// The CPU's kernels weigh the hidden keys of a block with 0, so a NaN or an infinity in one reaches
// the results. They then run again on the visible pairs alone. A GPU's kernels do that themselves.
bool may_have_seen_hidden_keys(at::TensorList results) {
  return std::any_of(results.begin(), results.end(), [](const Tensor& result) {
    return !is_asynchronous(result.device()) && std::isnan(number_on_host<double>(result.sum()));
  });
}

// A CSR mask of the operands' own lengths, with an entry for each pair that the given one shows.
struct VisiblePairs {
  VisiblePairs(at::TensorList operands, const Tensor& given, at::TensorList given_indices,
               SymIntArrayRef given_code, bool is_causal) {
    const Format blocks = Format::decode(given_code);
    const Format cells{Layout::SparseCsr, blocks.shape};
    const int64_t queries = operands[0].size(-2);
    const int64_t keys = operands[1].size(-2);
    const Rearranged all =
        rearrange(given, given_indices, Rearrangement{blocks, cells}, {.unit = 1}, ops::rearrange);
    const std::array pattern{all.compressed, all.plain};
    const SymDimVector by_query = joined(SymDimVector(cells.batch_dim(), 0), {1, 0});
    const Tensor query = ops::positions(pattern, cells.encode(), by_query);
    Tensor is_visible = all.values.logical_and(query.lt(queries)).logical_and_(all.plain.lt(keys));
    if (is_causal) {
      is_visible.logical_and_(all.plain.le(query));
    }
    const auto [offsets, plain, source, largest] =
        ops::filter(pattern, cells.encode(), is_visible, std::nullopt);
    const Tensor ends = offsets.slice(0, 1).view({-1, cells.rows()}).slice(1, 0, queries);
    indices = {at::cat({offsets.slice(0, 0, 1), ends.flatten()}), plain};
    keep = given.new_ones({1}).expand(plain.sizes());
    code = cells.with_shape(joined(cells.batch_shape(), {queries, keys})).encode();
  }

  Tensor keep;
  std::array<Tensor, 2> indices;
  FormatCode code;
};

}  // namespace

std::tuple<Tensor, Tensor> ops::attention(TensorList operands, const Tensor& keep,
                                          TensorList indices, SymIntArrayRef code, double scale,
                                          bool is_causal, double dropout_p,
                                          const OptionalTensor& seed, double softcap,
                                          const OptionalTensor& sinks) {
  auto results = forward_pass(operands, keep, indices, code, scale, is_causal, dropout_p, seed,
                              softcap, sinks);
  if (!may_have_seen_hidden_keys(std::get<0>(results))) {
    return results;
  }
  const VisiblePairs mask(operands, keep, indices, code, is_causal);
  return forward_pass(operands, mask.keep, mask.indices, mask.code, scale, false, dropout_p, seed,
                      softcap, sinks);
}

std::tuple<Tensor, Tensor, Tensor, Tensor> ops::attention_backward(
    const Tensor& grad, const Tensor& out, const Tensor& log_sums, TensorList operands,
    const Tensor& keep, TensorList indices, SymIntArrayRef code, double scale, bool is_causal,
    double dropout_p, const OptionalTensor& seed, int64_t wanted, double softcap,
    const OptionalTensor& grad_of_log_sums) {
  const auto [of_q, of_k, of_v, of_bias] =
      backward_pass(grad, out, log_sums, operands, keep, indices, code, scale, is_causal, dropout_p,
                    seed, wanted, softcap, grad_of_log_sums);
  if (keep.numel() == 0 || !may_have_seen_hidden_keys({of_q, of_k, of_v, of_bias})) {
    return {of_q, of_k, of_v, of_bias};
  }
  const VisiblePairs mask(operands, keep, indices, code, is_causal);
  return backward_pass(grad, out, log_sums, operands, mask.keep, mask.indices, mask.code, scale,
                       false, dropout_p, seed, wanted, softcap, grad_of_log_sums);
}

Tensor ops::dropout_keep(const Tensor& positions, double dropout_p, const Tensor& seed) {
  const Device device("attention", positions);
  SPARSE_CHECK(positions.dtype() == at::kLong, "expected int64 positions, got ",
               positions.scalar_type());
  const Tensor listed = contiguous(positions);
  Tensor keep = device.empty(positions.sizes(), at::kBool);
  device.run(device.kernels().attention.dropout, dropout_of(device, seed, dropout_p),
             listed.const_data_ptr<int64_t>(), listed.numel(), keep.mutable_data_ptr<bool>());
  return keep;
}

}  // namespace sparse_ext
