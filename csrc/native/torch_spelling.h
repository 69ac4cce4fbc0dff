// torch's meaning of some operators, in terms of ours. The table in torch_table.cpp uses these.
#pragma once

#include "native/torch_syntax.h"

namespace sparse_ext::spelled {

// `function` of a torch tensor's entries, to whose result a stored zero makes no difference.
template <class Function, class... Arguments>
Tensor on(const Tensor& s, Function function, const Arguments&... arguments) {
  return on_operand(Operand("the input", s, Zeros::Harmless), function, arguments...);
}

// A function of Inputs, the strided operand if there is one, and whether that is the second.
template <class Function, class... Arguments>
Tensor on_mixed(at::TensorList operands, Function function, const Arguments&... arguments) {
  std::vector<Operand> inputs;
  std::optional<Tensor> strided;
  for (const Tensor& operand : operands) {
    if (is_sparse(operand)) {
      inputs.emplace_back("the operands", operand, Zeros::Harmless);
    } else {
      strided = operand;
    }
  }
  SPARSE_CHECK(operands.size() <= 2, "expected one or two operands, got ", operands.size());
  return with_doubts_of(inputs, on_entries(inputs, [&](Inputs entries) {
                          return to_torch(
                              function(entries, strided, is_sparse(operands[0]), arguments...),
                              inputs[0].stored());
                        }));
}

inline OptionalSizes as_sizes(const std::optional<DimVector>& dims) {
  return dims ? OptionalSizes(IntArrayRef(*dims)) : std::nullopt;
}

Tensor converted(const Tensor& x, Layout layout, const std::optional<DimVector>& blocksize,
                 OptionalInt dense_dim);
Tensor copied(const AtenCall& call);

// A result with fewer than two dimensions is COO.
Tensor reshaped(const Tensor& s, IntArrayRef shape);
Tensor flattened(const Tensor& s, int64_t first, int64_t last);
Tensor transposed(const Tensor& s, int64_t first, int64_t second);
Tensor squeezed(const Tensor& s, const std::optional<DimVector>& dims);
Tensor unsqueezed(const Tensor& s, int64_t dim);
Tensor sliced(const Tensor& s, int64_t dim, OptionalInt start, OptionalInt end, int64_t step);
Tensor selected(const Tensor& s, int64_t dim, int64_t index);
Tensor indexed(const Tensor& s, c10::ArrayRef<c10::IValue> indices);
std::vector<Tensor> split(const Tensor& s, IntArrayRef sizes, int64_t dim);
std::vector<Tensor> split_evenly(const Tensor& s, int64_t size, int64_t dim);
std::vector<Tensor> unbound(const Tensor& s, int64_t dim);
Tensor stacked(at::TensorList tensors, int64_t dim);
Tensor diagonal(const Tensor& s, int64_t offset, int64_t first, int64_t second);
Tensor triangle(const Tensor& s, int64_t diagonal, bool is_lower);

// beta * input + alpha * product. With beta 0 the input is not read.
Tensor accumulated(const Tensor& input, const Tensor& product, const at::Scalar& beta,
                   const at::Scalar& alpha);
// For operands of these ranks, which do not broadcast.
Tensor product(const Tensor& a, const Tensor& b, int64_t a_rank, int64_t b_rank);
Tensor linear(const AtenCall& call);
Tensor sampled_addmm(const AtenCall& call);
Tensor tensordot(const AtenCall& call);

Tensor added(const Tensor& a, const Tensor& b, const at::Scalar& alpha);
Tensor divided(const Tensor& a, const Tensor& b);
// The operator itself on the values, if it leaves the missing entries zero.
Tensor elementwise(const AtenCall& call);
Tensor where(const Tensor& condition, const Tensor& a, const Tensor& b);
Tensor replaced(const Tensor& s, const Tensor& condition, bool keeps_if, const Tensor& other);
bool are_close(const Tensor& a, const Tensor& b, double rtol, double atol, bool equal_nan);

// In the dtype that argument `place` names, if any.
Tensor in_dtype_at(const AtenCall& call, size_t place);
bool keeps_a_sparse_dim(const Tensor& s, const std::optional<DimVector>& dims);
// In the layout that torch's own sum gives, where it gives one.
Tensor sum(const Tensor& s, const std::optional<DimVector>& dims, bool keepdim);
std::tuple<Tensor, Tensor> extremes(const AtenCall& call, bool largest);

}  // namespace sparse_ext::spelled
