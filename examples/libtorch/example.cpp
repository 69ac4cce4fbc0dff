// Converts a batch with uneven NSE, reshapes it and runs backward, with no Python.
#include <ATen/ops/arange.h>
#include <sparse_ext/sparse_ext.h>

#include <iostream>

int main() {
  // The first matrix has one block, and the second has four.
  at::Tensor x = at::arange(1, 33, at::kFloat).view({2, 4, 4});
  x[0].narrow(0, 2, 2).zero_();
  x[0].narrow(1, 2, 2).zero_();
  x.requires_grad_();

  // ATen's own operators now take the batch. Ours can be called by name too.
  const auto extension = sparse_ext::extend_torch();
  const at::Tensor bsr = x.to_sparse_bsr({2, 2});
  const at::Tensor dense = sparse_ext::to_dense(bsr.reshape({4, 8}));
  dense.sum().backward();

  const bool is_right = dense.equal(x.view({4, 8})) && x.grad().equal(x.ne(0).to(at::kFloat));
  std::cout << (is_right ? "the result and the gradient match" : "mismatch") << '\n';
  return is_right ? 0 : 1;
}
