// torch_sparse_ext for C++. Each function is also the operator `sparse_ext::<name>`, and means what
// the Python function of that name does. All are differentiable.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#pragma GCC visibility push(default)
namespace sparse_ext {

at::Tensor to_sparse_csr(const at::Tensor& x, std::optional<int64_t> dense_dim = std::nullopt,
                         std::optional<int64_t> nse = std::nullopt,
                         std::optional<at::ScalarType> index_dtype = std::nullopt);
at::Tensor to_sparse_csc(const at::Tensor& x, std::optional<int64_t> dense_dim = std::nullopt,
                         std::optional<int64_t> nse = std::nullopt,
                         std::optional<at::ScalarType> index_dtype = std::nullopt);
at::Tensor to_sparse_bsr(const at::Tensor& x, at::IntArrayRef blocksize,
                         std::optional<int64_t> dense_dim = std::nullopt,
                         std::optional<int64_t> nse = std::nullopt,
                         std::optional<at::ScalarType> index_dtype = std::nullopt);
at::Tensor to_sparse_bsc(const at::Tensor& x, at::IntArrayRef blocksize,
                         std::optional<int64_t> dense_dim = std::nullopt,
                         std::optional<int64_t> nse = std::nullopt,
                         std::optional<at::ScalarType> index_dtype = std::nullopt);
at::Tensor to_sparse_coo(const at::Tensor& x, std::optional<int64_t> dense_dim = std::nullopt);
at::Tensor to_dense(const at::Tensor& s);

at::Tensor reshape(const at::Tensor& s, at::IntArrayRef shape,
                   std::optional<at::Layout> layout = std::nullopt,
                   at::OptionalIntArrayRef blocksize = std::nullopt,
                   std::optional<int64_t> dense_dim = std::nullopt);
at::Tensor permute(const at::Tensor& s, at::IntArrayRef dims);

// `indices` is one (ndim, n) tensor, or a vector for each dimension. The default layout is COO.
at::Tensor from_triplets(const at::Tensor& values, at::TensorList indices, at::IntArrayRef size,
                         std::optional<at::Layout> layout = std::nullopt,
                         at::OptionalIntArrayRef blocksize = std::nullopt);

at::Tensor matmul(const at::Tensor& a, const at::Tensor& b, std::string_view reduce = "sum");
at::Tensor masked_matmul(const at::Tensor& x, const at::Tensor& y, const at::Tensor& mask,
                         const at::Scalar& scale = 1.0, const at::Scalar& fill = 0.0);
at::Tensor softmax(const at::Tensor& s, int64_t dim = -1);
at::Tensor attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                     const at::Tensor& mask, std::optional<double> scale = std::nullopt,
                     const std::optional<at::Tensor>& bias = std::nullopt, bool is_causal = false,
                     double dropout_p = 0, std::optional<double> softcap = std::nullopt,
                     const std::optional<at::Tensor>& sinks = std::nullopt);
// As with return_lse=True.
std::tuple<at::Tensor, at::Tensor> attention_with_lse(
    const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const at::Tensor& mask,
    std::optional<double> scale = std::nullopt,
    const std::optional<at::Tensor>& bias = std::nullopt, bool is_causal = false,
    double dropout_p = 0, std::optional<double> softcap = std::nullopt,
    const std::optional<at::Tensor>& sinks = std::nullopt);

at::Tensor add(const at::Tensor& a, const at::Tensor& b, const at::Scalar& alpha = 1);
at::Tensor mul(const at::Tensor& a, const at::Tensor& b);
at::Tensor mul(const at::Tensor& a, const at::Scalar& b);

at::Tensor sum(const at::Tensor& s, at::OptionalIntArrayRef dim = std::nullopt,
               bool keepdim = false, bool stored_only = false,
               std::optional<at::Layout> layout = std::nullopt);
at::Tensor mean(const at::Tensor& s, at::OptionalIntArrayRef dim = std::nullopt,
                bool keepdim = false, bool stored_only = false,
                std::optional<at::Layout> layout = std::nullopt);
at::Tensor amax(const at::Tensor& s, at::OptionalIntArrayRef dim = std::nullopt,
                bool keepdim = false, bool stored_only = false,
                std::optional<at::Layout> layout = std::nullopt);
at::Tensor amin(const at::Tensor& s, at::OptionalIntArrayRef dim = std::nullopt,
                bool keepdim = false, bool stored_only = false,
                std::optional<at::Layout> layout = std::nullopt);
at::Tensor topk(const at::Tensor& s, int64_t k, int64_t dim = -1, bool largest = true);

at::Tensor index_select(const at::Tensor& s, int64_t dim, const at::Tensor& index);
at::Tensor cat(at::TensorList tensors, int64_t dim = 0);
at::Tensor block_diag(at::TensorList matrices);
at::Tensor diagonal(const at::Tensor& s, int64_t offset = 0);
at::Tensor tril(const at::Tensor& s, int64_t diagonal = 0);
at::Tensor triu(const at::Tensor& s, int64_t diagonal = 0);
at::Tensor diag(const at::Tensor& v, int64_t offset = 0);  // CSR.

// `factors` is the result of cholesky or lu for the same `a`: the entries of each matrix's factor,
// in a tensor whose storage owns the factors. With any other tensor, `a` is factored again.
at::Tensor solve(const at::Tensor& a, const at::Tensor& b,
                 const std::optional<at::Tensor>& factors = std::nullopt);
at::Tensor cholesky(const at::Tensor& a);
at::Tensor lu(const at::Tensor& a);
std::tuple<at::Tensor, at::Tensor> slogdet(const at::Tensor& a,
                                           const std::optional<at::Tensor>& factors = std::nullopt);
at::Tensor solve_triangular(const at::Tensor& a, const at::Tensor& b, bool upper,
                            bool unitriangular = false);
// `preconditioner` is "jacobi", "none", "amg" or "ilu". The last two are made of `a`, unless
// `state` has the result of the function of that name.
at::Tensor cg(const at::Tensor& a, const at::Tensor& b, std::optional<double> rtol = std::nullopt,
              std::optional<int64_t> max_iter = std::nullopt,
              const std::optional<at::Tensor>& x0 = std::nullopt,
              std::string_view preconditioner = "jacobi",
              const std::optional<std::vector<at::Tensor>>& state = std::nullopt);
at::Tensor gmres(const at::Tensor& a, const at::Tensor& b,
                 std::optional<double> rtol = std::nullopt,
                 std::optional<int64_t> max_iter = std::nullopt,
                 const std::optional<at::Tensor>& x0 = std::nullopt,
                 std::string_view preconditioner = "jacobi",
                 const std::optional<std::vector<at::Tensor>>& state = std::nullopt);
std::vector<at::Tensor> amg(const at::Tensor& a);
std::vector<at::Tensor> ilu(const at::Tensor& a);
std::tuple<at::Tensor, at::Tensor> eigsh(const at::Tensor& a, int64_t k,
                                         const std::optional<at::Tensor>& m = std::nullopt,
                                         bool largest = false);

// While any of these is alive and not removed, torch's own operators take sparse tensors of every
// layout, in the whole process. Like any change to the dispatcher, making the first and removing
// the last must not overlap with operators that other threads are running.
class [[nodiscard]] TorchExtension {
 public:
  TorchExtension();
  TorchExtension(TorchExtension&& other) noexcept
      : is_active_(std::exchange(other.is_active_, false)) {}
  TorchExtension(const TorchExtension&) = delete;
  TorchExtension& operator=(const TorchExtension&) = delete;
  ~TorchExtension() { remove(); }

  void remove();

 private:
  bool is_active_ = true;
};

inline TorchExtension extend_torch() {
  return {};
}

}  // namespace sparse_ext
#pragma GCC visibility pop
