#include "ops/systems.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/products.h"

namespace sparse_ext {
namespace {

void let_python_handle_signals() {
  if (const auto handle = c10::Dispatcher::singleton().findSchema({"sparse_ext::_poll", ""})) {
    torch::jit::Stack nothing;
    handle->callBoxed(nothing);
  }
}

}  // namespace

SquareBatch::SquareBatch(const Device& own_device, const Tensor& given, at::TensorList indices,
                         SymIntArrayRef code, IntArrayRef entry)
    : device(own_device), format(matrix_format(code)), pattern(device, indices, format) {
  SPARSE_CHECK(format.layout == Layout::SparseCsr && format.rows() == format.columns(),
               "expected square CSR matrices, got ", format.layout, " of shape ", format.sizes());
  device.check("values", given);
  const DimVector shape = joined({pattern.nse()}, entry);
  SPARSE_CHECK(given.sizes() == IntArrayRef(shape), "expected values of shape ", IntArrayRef(shape),
               ", got ", given.sizes());
  const ScalarType real = c10::toRealValueType(given.scalar_type());
  SPARSE_CHECK(real == at::kFloat || real == at::kDouble,
               "expected A of float32, float64, complex64 or complex128, got ",
               given.scalar_type());
  pattern.validate_now();
  values = contiguous(given);
}

CsrMatrices SquareBatch::view() const {
  return {element_of(values.scalar_type()), pattern.compressed(), values.const_data_ptr()};
}

void SquareBatch::check_operand(const char* argument, const Tensor& operand, int64_t rows) const {
  device.check(argument, operand);
  const DimVector leading = joined(format.batch_shape(), {rows});
  SPARSE_CHECK(operand.dim() == format.dim() &&
                   operand.sizes().slice(0, leading.size()) == IntArrayRef(leading),
               "expected ", argument, " of shape (*", IntArrayRef(leading), ", columns), got ",
               operand.sizes());
  SPARSE_CHECK(operand.dtype() == values.dtype(), "expected ", argument, " of A's dtype, ",
               values.scalar_type(), ", got ", operand.scalar_type());
}

std::string SquareBatch::name_of(int64_t matrix) const {
  DimVector place(format.batch_shape());
  for (int64_t dim = format.batch_dim() - 1; dim >= 0; --dim) {
    place[dim] = matrix % format.shape[dim];
    matrix /= format.shape[dim];
  }
  return place.empty() ? "the matrix" : c10::str("matrix ", IntArrayRef(place), " of the batch");
}

std::vector<double> doubles_on_host(const Tensor& numbers) {
  const Tensor copy = Device("solve", numbers).read_on_host(numbers.contiguous());
  return {copy.const_data_ptr<double>(), copy.const_data_ptr<double>() + copy.numel()};
}

Interruption new_interruption() {
  return Interruption(let_python_handle_signals);
}

void require_regular(const Outcome& outcome, const std::string& matrix) {
  const auto [verdict, place, amount] = outcome;
  SPARSE_CHECK_LINALG(verdict != Outcome::Singular, matrix,
                      " is singular: the pivot for row or column ", place, " is ", amount,
                      amount == 0 ? "" : " of its scale, which is a rounded zero");
  SPARSE_CHECK_LINALG(verdict != Outcome::NearlySingular, matrix,
                      " is singular to the precision of its dtype: the pivot for row or column ",
                      place, " is ", amount, " of its scale");
  SPARSE_CHECK_LINALG(verdict != Outcome::NotFinite, matrix,
                      " or its factor has an infinity or a NaN, found at row ", place);
  SPARSE_CHECK_LINALG(verdict != Outcome::NotHermitian, matrix,
                      " is not Hermitian: an entry of row ", place, " differs from its mirror by ",
                      amount, "; use lu, or (A + A.mH) / 2");
  SPARSE_CHECK_LINALG(verdict != Outcome::NotDefinite, matrix,
                      " is not positive definite: the pivot for row ", place, " is ", amount,
                      "; use lu");
  SPARSE_CHECK_LINALG(verdict != Outcome::TooLarge, "the factor of ", matrix, " needs about ",
                      std::ceil(amount / 1e7) / 100,
                      " GB, which the memory cannot hold; use cg, or gmres");
  SPARSE_CHECK_LINALG(verdict == Outcome::Regular, "the solution for ", matrix,
                      " overflows or is not accurate: its relative residual stays at ", amount);
}

}  // namespace sparse_ext
