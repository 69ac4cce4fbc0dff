// Sparse x sparse, and products whose rows take an extreme. Each pattern is one CSR matrix.
#include "ops/components.h"
#include "ops/new_pattern.h"
#include "ops/regroup.h"

namespace sparse_ext {
namespace {

// The contiguous arrays of an ExtremeTask. Two of them give the dtype and the number of columns.
class ExtremeArrays {
 public:
  enum Role { kValues, kDense, kRows };

  ExtremeArrays(const Device& device, const Pattern& pattern, std::array<Tensor, 3> given)
      : arrays_(std::move(given)) {
    const Compressed& lines = pattern.compressed();
    const Tensor like = arrays_[arrays_[kDense].defined() ? kDense : kRows];
    SPARSE_CHECK(like.dim() == 2, "expected a strided matrix, got shape ", like.sizes());
    const int64_t columns = like.size(1);
    const std::array<DimVector, 3> shapes{
        {{lines.nse}, {lines.width, columns}, {lines.all_lines(), columns}}};
    for (const Role role : {kValues, kDense, kRows}) {
      Tensor& array = arrays_[role];
      if (!array.defined()) {
        result = array = device.empty(shapes[role], like.scalar_type());
        missing = role;
      }
      device.check("each operand", array);
      SPARSE_CHECK(array.sizes() == IntArrayRef(shapes[role]) && array.dtype() == like.dtype(),
                   "expected an operand of ", like.scalar_type(), " and shape ",
                   IntArrayRef(shapes[role]), ", got ", array.scalar_type(), " and ",
                   array.sizes());
      array = contiguous(array);
    }
    task = {.element = element_of(like.scalar_type()),
            .pattern = lines,
            .columns = columns,
            .words = ceil_div(columns, kWinnersPerWord),
            .values = data_of<void>(arrays_[kValues]),
            .dense = data_of<void>(arrays_[kDense]),
            .rows = data_of<void>(arrays_[kRows])};
  }

  bool has_terms() const { return task.pattern.nse > 0 && task.columns > 0; }

  ExtremeTask task;
  Tensor result;
  Role missing = kRows;

 private:
  std::array<Tensor, 3> arrays_;
};

// The product that runs against the layout, on a device that has no kernel for it.
void winners_by_transpose(const Device& device, Pattern& pattern, const Format& format,
                          ExtremeTask task) {
  const Format transposed = format.transposed();
  const Regrouping regrouping(transposed, {}, /*may_list_lines=*/false);
  const Regrouped regrouped = regrouping.apply(device, pattern);
  task.pattern = regrouping.view(regrouped);
  task.order = index_array(regrouped.order);
  std::swap(task.dense, task.rows);
  device.run(device.kernels().sparse_products.winners_to_rows, task);
}

}  // namespace

std::tuple<Tensor, Tensor, Tensor> ops::product_pattern(TensorList x_indices, TensorList y_indices,
                                                        SymIntArrayRef code, int64_t value_bytes,
                                                        ScalarType index_dtype) {
  const Device device("matmul", first_index(x_indices));
  const Format format = Format::decode(code);
  SPARSE_CHECK(!format.is_coo() && value_bytes >= 0 && value_bytes <= INT32_MAX,
               "expected a compressed layout and the bytes of a value, got ", format.layout,
               " and ", value_bytes);
  Pattern y(device, y_indices, one_matrix(y_indices, format.width()));
  Pattern x(device, x_indices,
            {Layout::SparseCsr, {format.offset_count() - 1, y.compressed().lines}});
  x.validate_now();
  y.validate_now();
  NewPattern out(device, format, index_dtype);
  const SparseProductKernels& kernels = device.kernels().sparse_products;
  SparseProductTask task{x.compressed(), y.compressed()};
  const auto most = static_cast<int64_t>(
      static_cast<double>(device.memory_bytes()) /
      (static_cast<double>(value_bytes) * static_cast<double>(format.entry_size()) +
       static_cast<double>(c10::elementSize(index_dtype))));
  const Tensor starts = out.starts();
  device.run(kernels.count, task, most, starts.mutable_data_ptr<int64_t>());
  device.inclusive_scan(starts);
  const Tensor largest = out.allocate_from(starts, std::nullopt, most);
  task.out = out.view();
  device.run(kernels.write_pattern, task);
  return {out.compressed, out.plain, largest};
}

Tensor ops::product_at(const Tensor& x, const Tensor& y, TensorList indices, SymInt given_width,
                       bool transposes) {
  const Device device("matmul", x);
  SPARSE_CHECK(indices.size() == 6, "expected the indices of three patterns, got ", indices.size(),
               " tensors");
  const int64_t width = concrete(given_width);
  Pattern right(device, indices.slice(2, 2), one_matrix(indices.slice(2, 2), width));
  const int64_t lines = right.compressed().lines;
  Pattern left(device, indices.slice(0, 2),
               one_matrix(indices.slice(0, 2), transposes ? width : lines));
  Pattern at(device, indices.slice(4, 2),
             {Layout::SparseCsr, {left.compressed().lines, transposes ? lines : width}});
  device.check("y", y);
  const Element element = element_of(x.scalar_type());
  SPARSE_CHECK(x.dim() == 3 && y.dim() == 3 && x.size(0) == left.nse() &&
                   y.size(0) == right.nse() && x.size(2) == y.size(1),
               "expected values of shapes (", left.nse(), ", m, k) and (", right.nse(),
               ", k, n), got ", x.sizes(), " and ", y.sizes());
  SPARSE_CHECK(x.dtype() == y.dtype() &&
                   (element <= Element::Double || element == Element::Int64 ||
                    element == Element::ComplexFloat || element == Element::ComplexDouble),
               "expected operands of one dtype that needs no widening, got ", x.scalar_type(),
               " and ", y.scalar_type());
  for (Pattern* each : {&left, &right, &at}) {
    each->validate();
  }
  const std::array factors{contiguous(x), contiguous(y)};
  Tensor out = device.zeros({at.nse(), x.size(1), y.size(2)}, x.scalar_type());
  if (out.numel() > 0 && x.numel() > 0 && y.numel() > 0) {
    device.run(
        device.kernels().sparse_products.multiply,
        SparseProductTask{left.compressed(), right.compressed(), at.compressed(), transposes,
                          element, x.size(1), x.size(2), y.size(2), factors[0].const_data_ptr(),
                          factors[1].const_data_ptr(), out.mutable_data_ptr()});
  }
  return out;
}

std::tuple<Tensor, Tensor, Tensor> ops::extremes(const Tensor& values, const Tensor& dense,
                                                 TensorList indices, bool smallest,
                                                 bool with_winners) {
  const Device device("matmul", values);
  SPARSE_CHECK(dense.dim() == 2, "expected a strided matrix, got shape ", dense.sizes());
  Pattern pattern(device, indices, one_matrix(indices, dense.size(0)));
  pattern.validate();
  ExtremeArrays arrays(device, pattern, {values, dense, {}});
  ExtremeTask& task = arrays.task;
  SPARSE_CHECK(task.element <= Element::Double || (dense.dtype() == at::kLong && !with_winners),
               "expected operands of float32, float64 or, with no gradient, int64, got ",
               dense.scalar_type());
  const Tensor winners = device.empty({with_winners ? pattern.nse() : 0, task.words}, at::kInt);
  const Tensor ties =
      device.empty({with_winners ? task.pattern.lines : 0, task.columns}, dense.scalar_type());
  task.winners = data_of<uint32_t>(winners);
  if (arrays.result.numel() > 0) {
    device.run(device.kernels().sparse_products.extremes, task, smallest,
               with_winners ? data_of<void>(ties) : nullptr);
  }
  return {arrays.result, winners, ties};
}

Tensor ops::at_winners(const OptionalTensor& values, const OptionalTensor& dense,
                       const OptionalTensor& rows, const Tensor& winners, TensorList indices,
                       SymInt width) {
  const Device device("matmul", winners);
  const std::array given{values.value_or(Tensor()), dense.value_or(Tensor()),
                         rows.value_or(Tensor())};
  SPARSE_CHECK(given[0].defined() + given[1].defined() + given[2].defined() == 2,
               "expected two of values, dense and rows");
  const Format format = one_matrix(indices, concrete(width));
  Pattern pattern(device, indices, format);
  pattern.validate();
  ExtremeArrays arrays(device, pattern, given);
  ExtremeTask& task = arrays.task;
  SPARSE_CHECK(task.element <= Element::Double && winners.dtype() == at::kInt &&
                   winners.sizes() == IntArrayRef({pattern.nse(), task.words}),
               "expected operands of float32 or float64, and int32 winners of shape [",
               pattern.nse(), ", ", task.words, "], got ", arrays.result.scalar_type(), ", and ",
               winners.scalar_type(), " of shape ", winners.sizes());
  const Tensor bits = contiguous(winners);
  task.winners = data_of<uint32_t>(bits);
  const SparseProductKernels& kernels = device.kernels().sparse_products;
  const auto kernel = std::array{kernels.winners_to_values, kernels.winners_to_dense,
                                 kernels.winners_to_rows}[arrays.missing];
  if (!arrays.has_terms()) {
    device.fill_with_zeros(arrays.result);
  } else if (kernel != nullptr) {
    device.run(kernel, task);
  } else {
    winners_by_transpose(device, pattern, format, task);
  }
  return arrays.result;
}

}  // namespace sparse_ext
