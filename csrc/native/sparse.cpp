#include "native/sparse.h"

#include "ops/device.h"
#include "ops/dispatch.h"

namespace sparse_ext {

const Sparse& Sparse::check() const {
  check_strided("values", values);
  const SymDimVector entry = format.entry_shape();
  SPARSE_CHECK(values.dim() > 0 && values.sym_sizes().slice(1) == SymIntArrayRef(entry),
               "expected values of shape (nse, *", SymIntArrayRef(entry), ") for shape ",
               format.sizes(), ", got ", values.sym_sizes());
  SPARSE_CHECK(!indices.empty(), "expected at least one index tensor, got none");
  for (const Tensor& index : indices) {
    check_strided("indices", index, values);
    SPARSE_CHECK(index.scalar_type() == at::kInt || index.scalar_type() == at::kLong,
                 "expected indices to be int32 or int64, got ", index.scalar_type());
  }
  internals::check_not_mapped(indices);
  const Tensor& last = indices.back();
  SPARSE_CHECK(last.dim() > 0 && nse().sym_eq(values.sym_size(0)).expect_true(__FILE__, __LINE__),
               "expected as many indices as values (", values.sym_size(0),
               "), got indices of shape ", last.sym_sizes());
  // Traced sizes are left to the component operators, since a guard would tie them together.
  if (!format.is_coo()) {
    SPARSE_CHECK(indices[0].dim() == 1 && last.dim() == 1,
                 "expected compressed_indices and plain_indices to be vectors, got shapes ",
                 indices[0].sym_sizes(), " and ", last.sym_sizes());
    const auto given = indices[0].sym_size(0).maybe_as_int();
    const auto expected = given ? format.offset_count().maybe_as_int() : std::nullopt;
    SPARSE_CHECK(!expected || given == expected, "expected compressed_indices of shape [",
                 *expected, "] for shape ", format.sizes(), ", got ", indices[0].sym_sizes());
  }
  SPARSE_CHECK(format.is_coo() || last.scalar_type() == at::kLong ||
                   format.width().maybe_as_int().value_or(0) <= int64_t{INT32_MAX} + 1,
               "expected int64 indices for shape ", format.sizes(), ", got int32");
  return *this;
}

Sparse Sparse::with_broadcast_values(const Tensor& other) const {
  const SymIntArrayRef dense = other.sym_sizes().slice(other.dim() - format.dense_dim);
  return {other, indices, format.with_dense_shape(dense), largest};
}

void Sparse::check_contents() const {
  call::check_pattern(indices, format.encode());
}

Sparse Sparse::transposed() const {
  return {format.is_blocked() ? values.transpose(1, 2) : values, indices, format.transposed(),
          largest};
}

int64_t wrapped_dim(const char* argument, int64_t dim, int64_t rank) {
  TORCH_CHECK_INDEX(dim >= -rank && dim < rank, "sparse_ext::", OperatorName::current(),
                    ": expected ", argument, " in the range [", -rank, ", ", rank - 1, "], got ",
                    dim);
  return dim < 0 ? dim + rank : dim;
}

void check_strided(const char* argument, const Tensor& tensor) {
  SPARSE_CHECK(tensor.defined(), "expected ", argument, " to be a tensor, got None");
  SPARSE_CHECK(tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
               "expected ", argument, " to be an ordinary strided tensor, got ", tensor.toString(),
               " with layout ", tensor.layout());
}

void check_strided(const char* argument, const Tensor& tensor, const Tensor& companion) {
  check_strided(argument, tensor);
  SPARSE_CHECK(tensor.device() == companion.device(), "expected ", argument, " on ",
               companion.device(), ", got it on ", tensor.device());
}

void check_count(Inputs inputs, size_t count) {
  SPARSE_CHECK(inputs.size() == count, "expected ", count, " sparse operands, got ", inputs.size());
}

void check_memory(const SymInt& items, int64_t bytes, const Tensor& like) {
  const auto count = items.maybe_as_int();
  if (count && !like.is_meta() && !internals::is_traced(like)) {
    const double needed = static_cast<double>(*count) * static_cast<double>(bytes);
    const size_t memory = Device("allocation", like).memory_bytes();
    SPARSE_CHECK(needed <= static_cast<double>(memory), "the result is too large: it would take ",
                 std::llround(needed / 1e9), " GB, and the memory holds ", memory / 1'000'000'000);
  }
}

void check_arithmetic(ScalarType dtype) {
  SPARSE_CHECK(
      dtype == at::kBFloat16 || (dtype <= at::kBool && dtype != at::kComplexHalf),
      "expected values of bool, uint8, a signed integer dtype, float16, bfloat16, float32, "
      "float64, complex64 or complex128, got ",
      dtype);
}

ScalarType widened(ScalarType dtype) {
  return c10::isIntegralType(dtype, /*includeBool=*/true) ? at::kLong
                                                          : c10::promoteTypes(dtype, at::kFloat);
}

OptionalInt known_number(const Tensor& number) {
  const Tensor plain = internals::unwrapped(number);
  const bool is_there = plain.is_cpu() && !internals::is_traced(plain) && plain.numel() == 1;
  const int64_t value = is_there ? *plain.const_data_ptr<int64_t>() : -1;
  return value >= 0 ? OptionalInt(value) : std::nullopt;
}

bool shares_pattern(const Sparse& a, const Sparse& b) {
  const auto is_same = [](const Tensor& first, const Tensor& second) {
    const Tensor x = internals::unwrapped(first);
    const Tensor y = internals::unwrapped(second);
    return x.is_same(y) || (!internals::is_traced(x) && !internals::is_traced(y) && !x.is_meta() &&
                            x.const_data_ptr() == y.const_data_ptr() && x.dtype() == y.dtype() &&
                            x.sizes() == y.sizes() && x.strides() == y.strides());
  };
  return std::equal(a.indices.begin(), a.indices.end(), b.indices.begin(), b.indices.end(),
                    is_same) &&
         a.format.coalesced && a.format.cells() == b.format.cells();
}

Sparse filled_with_true(const Sparse& input) {
  const Tensor flag = input.indices.back().new_ones({}, at::kBool);
  return input.with_values(flag.expand_symint(input.format.values_shape(input.nse())));
}

Tensor no_values(const Sparse& input) {
  input.check_contents();
  return input.values.slice(0, 0, 0).flatten();
}

SymFormat requested_format(SymIntArrayRef shape, const Request& request, const SymFormat* input) {
  SymFormat format{request.layout ? *request.layout : input->layout, SymDimVector(shape)};
  if (request.dense_dim) {
    format.dense_dim = *request.dense_dim;
  } else if (input != nullptr) {
    format.dense_dim = std::min(input->dense_dim, format.dim() - (format.is_coo() ? 0 : 2));
  }
  if (request.blocksize) {
    SPARSE_CHECK(format.is_blocked(), "layout ", format.layout, " takes no blocksize, got ",
                 *request.blocksize);
    SPARSE_CHECK(request.blocksize->size() == 2, "expected blocksize to be an int or a pair, got ",
                 *request.blocksize);
    format.block_rows = request.blocksize->front();
    format.block_columns = request.blocksize->back();
  } else if (format.is_blocked()) {
    SPARSE_CHECK(input != nullptr && input->is_blocked(), "layout ", format.layout,
                 " needs a blocksize, got none");
    format.check();
    format.block_rows = concrete(gcd(input->block_rows, format.rows()));
    format.block_columns = concrete(gcd(input->block_columns, format.columns()));
  }
  return format.check();
}

}  // namespace sparse_ext
