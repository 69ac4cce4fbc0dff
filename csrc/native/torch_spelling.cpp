#include "native/torch_spelling.h"

#include <ATen/ops/zeros.h>

#include "native/entries.h"
#include "ops/device.h"
#include "ops/dispatch.h"
#include "ops/operands.h"

namespace sparse_ext::spelled {
namespace {

int64_t dim_of(const Tensor& s, int64_t dim) {
  return wrapped_dim("dim", dim, s.dim());
}

// One dimension's part, or with `index` its places.
Sparse part_of(const Sparse& input, int64_t dim, SymIntArrayRef slice,
               const std::optional<Tensor>& index = {}) {
  SymDimVector slices;
  for (const SymInt& size : input.format.shape) {
    slices.append({0, 1, size});
  }
  std::ranges::copy(slice, slices.begin() + 3 * dim);
  return subscripted(coalesced(input), slices, dim, index);
}

// With `sizes` in place of one dimension. Without a matrix dimension the result is COO, and without
// any sparse one strided.
Array with_dim_replaced(const Sparse& input, int64_t dim, SymIntArrayRef sizes) {
  const SymFormat& from = input.format;
  const SymDimVector shape =
      joined(joined(from.sizes().slice(0, dim), sizes), from.sizes().slice(dim + 1));
  const int64_t dense_dim = from.dense_dim + (dim >= from.sparse_dim() ? std::ssize(sizes) - 1 : 0);
  if (std::ssize(shape) == dense_dim) {
    return to_strided(input).reshape_symint(shape);
  }
  const bool loses_the_matrix =
      sizes.empty() && dim >= from.sparse_dim() - 2 && dim < from.sparse_dim();
  return sparse_ext::reshaped(input, shape, loses_the_matrix ? Layout::Sparse : from.layout,
                              std::nullopt, dense_dim);
}

// The host does not wait.
void require_zeros(const Tensor& at_missing_entries) {
  internals::assert_on_device(
      at_missing_entries.eq(0).all(),
      c10::str("sparse_ext::", OperatorName::current(),
               ": expected arguments that keep the missing entries zero; use to_dense() first"));
}

}  // namespace

Tensor converted(const Tensor& x, Layout layout, const std::optional<DimVector>& blocksize,
                 OptionalInt dense_dim) {
  SPARSE_CHECK(blocksize.has_value() == is_blocked(layout) &&
                   (is_compressed(layout) || layout == Layout::Sparse),
               "expected a sparse layout, and a blocksize just for BSR and BSC, got ", layout);
  return layout == Layout::Sparse      ? to_sparse_coo(x, dense_dim)
         : layout == Layout::SparseCsr ? to_sparse_csr(x, dense_dim)
         : layout == Layout::SparseCsc ? to_sparse_csc(x, dense_dim)
         : layout == Layout::SparseBsr ? to_sparse_bsr(x, *blocksize, dense_dim)
                                       : to_sparse_bsc(x, *blocksize, dense_dim);
}

Tensor copied(const AtenCall& call) {
  enum { kDtype = 1, kLayout, kDevice };
  const Tensor& s = call.self();
  SPARSE_CHECK(!call.has(kLayout) || call[kLayout].toLayout() == s.layout(),
               "expected the input's layout");
  const c10::Device device = call.has(kDevice) ? call[kDevice].toDevice() : s.device();
  const ScalarType dtype = call.has(kDtype) ? call[kDtype].toScalarType() : s.scalar_type();
  const auto copy = [&](Sparse input) {
    input.values = input.values.to(device, dtype, false, /*copy=*/true);
    for (Tensor& index : input.indices) {
      index = index.to(device);
    }
    return input;
  };
  const Operand input("the input", s, Zeros::Harmless);
  return device == s.device() ? on_pattern_of(input, 0, copy) : on_operand(input, copy);
}

Tensor reshaped(const Tensor& s, IntArrayRef shape) {
  return sparse_ext::reshape(s, shape, shape.size() < 2 ? Layout::Sparse : s.layout());
}

Tensor flattened(const Tensor& s, int64_t first, int64_t last) {
  const IntArrayRef shape = s.sizes();
  const int64_t begin = dim_of(s, first);
  const int64_t end = dim_of(s, last) + 1;
  SPARSE_CHECK(begin < end, "expected start_dim up to end_dim, got ", first, " and ", last);
  return reshaped(s, joined(joined(shape.slice(0, begin),
                                   {sparse_ext::product(shape.slice(begin, end - begin))}),
                            shape.slice(end)));
}

Tensor transposed(const Tensor& s, int64_t first, int64_t second) {
  DimVector dims = identity_order(s.dim());
  std::swap(dims[dim_of(s, first)], dims[dim_of(s, second)]);
  return sparse_ext::permute(s, dims);
}

Tensor squeezed(const Tensor& s, const std::optional<DimVector>& dims) {
  DimVector shape(s.sizes());
  for (const int64_t dim : dims.value_or(identity_order(s.dim()))) {
    shape[dim_of(s, dim)] = s.size(dim) == 1 ? -1 : s.size(dim);
  }
  shape.erase(std::remove(shape.begin(), shape.end(), -1), shape.end());
  return reshaped(s, shape);
}

Tensor unsqueezed(const Tensor& s, int64_t given) {
  const int64_t dim = wrapped_dim("dim", given, s.dim() + 1);
  DimVector shape(s.sizes());
  shape.insert(shape.begin() + dim, 1);
  return sparse_ext::reshape(s, shape, std::nullopt, std::nullopt,
                             s.dense_dim() + (dim > s.dim() - s.dense_dim() ? 1 : 0));
}

Tensor sliced(const Tensor& s, int64_t dim, OptionalInt start, OptionalInt end, int64_t step) {
  SPARSE_CHECK(step > 0, "expected a positive step, got ", step);
  const int64_t size = s.size(dim_of(s, dim));
  const auto within = [&](int64_t place) {
    return std::clamp<int64_t>(place < 0 ? place + size : place, 0, size);
  };
  const int64_t first = within(start.value_or(0));
  const int64_t span = within(end.value_or(size)) - first;
  const int64_t count = span > 0 ? (span - 1) / step + 1 : 0;
  const SymDimVector slice{count > 0 ? first : 0, count > 1 ? step : 1, count};
  return on(s, [&](const Sparse& input) { return part_of(input, dim_of(s, dim), slice); });
}

Tensor selected(const Tensor& s, int64_t given_dim, int64_t index) {
  const int64_t dim = dim_of(s, given_dim);
  const int64_t size = s.size(dim);
  TORCH_CHECK_INDEX(index >= -size && index < size,
                    "sparse_ext::select: expected an index within size ", size, ", got ", index);
  return on(s, [&](const Sparse& input) {
    return with_dim_replaced(part_of(input, dim, {index < 0 ? index + size : index, 1, 1}), dim,
                             {});
  });
}

Tensor indexed(const Tensor& s, c10::ArrayRef<c10::IValue> given) {
  const auto is_given = [](const c10::IValue& index) {
    return index.isTensor() && index.toTensor().defined();
  };
  const int64_t dim = std::ranges::find_if(given, is_given) - given.begin();
  std::vector<Tensor> indices;
  internals::for_each_tensor(given, [&](const Tensor& index) { indices.push_back(index); });
  SPARSE_CHECK(!indices.empty() && dim < s.dim() &&
                   std::ranges::all_of(given.slice(dim, indices.size()), is_given),
               "expected index tensors that are next to each other");
  check_strided("index", indices[0]);
  const bool is_mask = indices[0].dtype() == at::kBool;
  if (indices.size() > 1) {
    return on(s, [&](const Sparse& input) { return looked_up(input, dim, indices); });
  }
  const Tensor& index = indices[0];
  if (is_mask && index.dim() > 1) {  // Its dimensions become one.
    const IntArrayRef shape = s.sizes();
    TORCH_CHECK_INDEX(
        dim + index.dim() <= s.dim() && shape.slice(dim, index.dim()) == index.sizes(),
        "sparse_ext::index: expected a mask that fits shape ", shape, ", got ", index.sizes());
    const DimVector merged =
        joined(joined(shape.slice(0, dim), {index.numel()}), shape.slice(dim + index.dim()));
    std::vector<c10::IValue> flat(dim + 1);
    flat.back() = index.flatten();
    return indexed(sparse_ext::reshape(s, merged, Layout::Sparse), flat);
  }
  return on(s, [&](const Sparse& input) {
    const Sparse part = part_of(input, dim, {}, index.flatten());
    return index.dim() == 1 ? Array(part) : with_dim_replaced(part, dim, index.sym_sizes());
  });
}

std::vector<Tensor> split(const Tensor& s, IntArrayRef sizes, int64_t dim) {
  std::vector<Tensor> parts;
  int64_t start = 0;
  for (const int64_t size : sizes) {
    SPARSE_CHECK(size >= 0 && size <= s.size(dim) - start, "expected sizes that add up to ",
                 s.size(dim), ", got ", sizes);
    parts.push_back(sliced(s, dim, start, start + size, 1));
    start += size;
  }
  SPARSE_CHECK(start == s.size(dim), "expected sizes that add up to ", s.size(dim), ", got ",
               sizes);
  return parts;
}

std::vector<Tensor> split_evenly(const Tensor& s, int64_t size, int64_t dim) {
  const int64_t whole = s.size(dim_of(s, dim));
  SPARSE_CHECK(size > 0 || (size == 0 && whole == 0), "expected a positive size, got ", size);
  DimVector sizes(whole == 0 ? 0 : whole / size, size);
  sizes.append(whole == 0 || whole % size != 0 ? 1 : 0, whole == 0 ? 0 : whole % size);
  return spelled::split(s, sizes, dim);
}

std::vector<Tensor> unbound(const Tensor& s, int64_t dim) {
  std::vector<Tensor> parts;
  for (int64_t index = 0; index < s.size(dim_of(s, dim)); ++index) {
    parts.push_back(selected(s, dim, index));
  }
  return parts;
}

Tensor stacked(at::TensorList tensors, int64_t dim) {
  std::vector<Tensor> parts;
  for (const Tensor& tensor : tensors) {
    SPARSE_CHECK(is_sparse(tensor) && tensor.sizes() == tensors[0].sizes(),
                 "expected sparse tensors of one shape, got ", tensors[0].sizes(), " and a ",
                 tensor.layout(), " one of ", tensor.sizes());
    parts.push_back(unsqueezed(tensor, dim));
  }
  return sparse_ext::cat(parts, dim);
}

Tensor diagonal(const Tensor& s, int64_t offset, int64_t first, int64_t second) {
  const std::array pair{dim_of(s, first), dim_of(s, second)};
  DimVector dims = identity_order(s.dim());
  std::stable_partition(dims.begin(), dims.end(),
                        [&](int64_t dim) { return dim != pair[0] && dim != pair[1]; });
  SPARSE_CHECK(pair[0] != pair[1], "expected two dimensions, got ", first, " and ", second);
  std::ranges::copy(pair, dims.end() - 2);
  return on(s, [&](const Sparse& input) {
    const bool is_as_stored = std::ranges::is_sorted(dims) && input.format.dense_dim == 0;
    return diagonal_of(is_as_stored ? input : permuted(as_elements(input, Layout::Sparse), dims),
                       offset);
  });
}

Tensor triangle(const Tensor& s, int64_t diagonal, bool is_lower) {
  return on(s, [&](const Sparse& input) {
    return triangle_of(input.format.dense_dim == 0 ? input : as_elements(input), diagonal,
                       is_lower);
  });
}

Tensor accumulated(const Tensor& input, const Tensor& product, const at::Scalar& beta,
                   const at::Scalar& alpha) {
  const auto shape = broadcast(input.sym_sizes(), product.sym_sizes());
  SPARSE_CHECK(
      input.dtype() == product.dtype() && shape && SymIntArrayRef(*shape) == product.sym_sizes(),
      "expected an input of ", product.scalar_type(), " that broadcasts to ", product.sizes(),
      ", got ", input.scalar_type(), " and ", input.sizes());
  const auto times = [](const Tensor& x, const at::Scalar& factor) {
    return factor.toComplexDouble() == 1.0 ? x
           : is_sparse(x)                  ? sparse_ext::mul(x, factor)
                                           : x.mul(factor).to(x.scalar_type());
  };
  const Tensor scaled = times(product, alpha);
  if (beta.toComplexDouble() == 0.0) {
    return scaled;
  }
  return is_sparse(input) || is_sparse(scaled) ? sparse_ext::add(times(input, beta), scaled)
                                               : scaled.add(times(input, beta));
}

Tensor product(const Tensor& a, const Tensor& b, int64_t a_rank, int64_t b_rank) {
  SPARSE_CHECK(a.dim() == a_rank && b.dim() == b_rank && (a_rank < 3 || a.size(0) == b.size(0)),
               "expected operands with ", a_rank, " and ", b_rank,
               " dimensions and no broadcasting, got shapes ", a.sizes(), " and ", b.sizes());
  if (a.layout() == Layout::SparseCsc && a_rank == 2 && is_sparse(b)) {  // As torch's own gives.
    return to_sparse_csr(sparse_ext::matmul(a, b));
  }
  return is_sparse(a) || is_sparse(b) ? sparse_ext::matmul(a, b) : a.matmul(b);
}

Tensor linear(const AtenCall& call) {
  const Tensor& weight = call.tensor(1);
  const Tensor out = sparse_ext::matmul(call.self(), weight.dim() == 2 ? weight.t() : weight);
  return call.has(2) && call.tensor(2).defined() ? accumulated(call.tensor(2), out, 1, 1) : out;
}

Tensor sampled_addmm(const AtenCall& call) {
  const Tensor& s = call.self();
  SPARSE_CHECK(s.dtype() == call.tensor(1).dtype(), "expected operands of one dtype, got ",
               s.scalar_type(), " and ", call.tensor(1).scalar_type());
  const Tensor sampled = masked_matmul(call.tensor(1), call.tensor(2), s, call.scalar(4));
  return call.scalar(3).toComplexDouble() == 0.0 ? sampled
                                                 : sparse_ext::add(sampled, s, call.scalar(3));
}

Tensor tensordot(const AtenCall& call) {
  const std::string equation = equation_of_tensordot(call.self().dim(), call.tensor(1).dim(),
                                                     *call.integers(2), *call.integers(3));
  return on_mixed({call.self(), call.tensor(1)}, einstein_sum, equation);
}

Tensor added(const Tensor& a, const Tensor& b, const at::Scalar& alpha) {
  if (internals::is_number(a) || internals::is_number(b)) {
    const bool is_first = internals::is_number(a);
    require_zeros(is_first ? a : b);
    return sparse_ext::mul(is_first ? b : a, is_first ? alpha : at::Scalar(1));
  }
  return sparse_ext::add(a, b, alpha);
}

Tensor divided(const Tensor& a, const Tensor& b) {
  SPARSE_CHECK(!is_sparse(b), "expected a strided divisor, since a missing entry is zero");
  return on_pattern_of(Operand("the input", a, Zeros::Harmless), 0, watching({a}, scaled), b, true);
}

Tensor elementwise(const AtenCall& call) {
  const bool is_binary = call.size() > 1 && call[1].isTensor();
  const auto run = [&](const Tensor& first, const Tensor& second) {
    std::vector<c10::IValue> arguments{first};
    for (size_t i = 1; i < call.size(); ++i) {
      arguments.push_back(i == 1 && is_binary ? c10::IValue(second) : call[i]);
    }
    return call.run_with(std::move(arguments));
  };
  const auto zero = [](const Tensor& like, c10::Device device) {
    return at::zeros({1}, at::dtype(like.dtype()).device(device));
  };
  const Tensor& a = call.self();
  const Tensor b = is_binary ? call.tensor(1) : Tensor();
  if (is_binary && is_sparse(a) && is_sparse(b)) {
    require_zeros(run(zero(a, at::kCPU), zero(b, at::kCPU)));
    return on_torch_tensors("", "the operands", {a, b}, [&](Inputs inputs) {
      const Sparse both = both_values(inputs, /*intersects=*/false);
      const Tensor values = run(both.values.select(-1, 0), both.values.select(-1, 1));
      const SymIntArrayRef shape = both.format.sizes();
      SymFormat format = both.format.with_shape(shape.slice(0, shape.size() - 1));
      --format.dense_dim;
      return Sparse{values, both.indices, format, both.largest};
    });
  }
  const bool is_first = is_sparse(a);
  const Tensor& x = is_first ? b : a;
  const auto in_order = [&](const Tensor& own, const Tensor& other) {
    return is_first ? run(own, other) : run(other, own);
  };
  const Tensor& s = is_first ? a : b;
  require_zeros(in_order(zero(s, is_binary ? x.device() : at::kCPU),
                         is_binary ? without_repeats(x, x.dim()) : x));
  return on_pattern_of(
      Operand("the input", s, Zeros::Harmless), 0, watching({s}, [&](const Sparse& given) {
        const auto [input, other] =
            is_binary && x.dim() > 0 ? beside(coalesced(given), x) : std::pair(coalesced(given), x);
        input.check_contents();
        return input.with_broadcast_values(in_order(input.values, other));
      }));
}

Tensor replaced(const Tensor& s, const Tensor& condition, bool keeps_if, const Tensor& other) {
  SPARSE_CHECK(is_sparse(s), "expected the sparse tensor to be the one whose entries are kept");
  return on_mixed({s, condition}, [&](Inputs inputs, const std::optional<Tensor>& strided, bool) {
    return Array(replaced_unless(inputs, strided, keeps_if, other));
  });
}

Tensor where(const Tensor& condition, const Tensor& a, const Tensor& b) {
  const bool keeps_if = is_sparse(a);
  const Tensor& other = keeps_if ? b : a;
  SPARSE_CHECK(!is_sparse(other) && other.dim() == 0,
               "expected a sparse tensor and the number 0 to choose between");
  require_zeros(other);
  return replaced(keeps_if ? a : b, condition, keeps_if, other);
}

bool are_close(const Tensor& a, const Tensor& b, double rtol, double atol, bool equal_nan) {
  return number_on_host<bool>(on_mixed({a, b}, are_all_close, rtol, atol, equal_nan));
}

Tensor in_dtype_at(const AtenCall& call, size_t place) {
  return call.has(place) ? call.self().to(call[place].toScalarType()) : call.self();
}

bool keeps_a_sparse_dim(const Tensor& s, const std::optional<DimVector>& dims) {
  const int64_t sparse_dim = s.dim() - s.dense_dim();
  const auto is_sparse_dim = [&](int64_t dim) {
    return (dim < 0 ? dim + s.dim() : dim) < sparse_dim;
  };
  return dims && !dims->empty() && std::ranges::count_if(*dims, is_sparse_dim) < sparse_dim;
}

Tensor sum(const Tensor& s, const std::optional<DimVector>& dims, bool keepdim) {
  if (s.layout() == Layout::SparseCsr && s.dim() == 2 && keepdim) {
    return to_sparse_csr(sparse_ext::sum(s, as_sizes(dims), true, false, Layout::Sparse));
  }
  const bool stays_coo = s.is_sparse() && keeps_a_sparse_dim(s, dims);
  return sparse_ext::sum(s, as_sizes(dims), keepdim, false,
                         stays_coo ? std::optional(Layout::Sparse) : std::nullopt);
}

std::tuple<Tensor, Tensor> extremes(const AtenCall& call, bool largest) {
  const Operand input("the input", call.self(), Zeros::Harmless);
  return on_entries(input, [&](Inputs entries) {
    return extremes_with_places(entries[0], call.optional_integer(1), call.flag(2), largest);
  });
}

}  // namespace sparse_ext::spelled
