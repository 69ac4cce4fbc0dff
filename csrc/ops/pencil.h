// One Hermitian eigenproblem A v = lambda M v, in double precision. It is scaled so that M has a
// unit diagonal, and negated if the largest eigenvalues are wanted, so solvers look only for the
// lowest.
#pragma once

#include "ops/preconditioners.h"

namespace sparse_ext {

class Pencil {
 public:
  // `batch` has values of shape (nse, 2). With `checks_mass`, M is factored if that is what it
  // takes to see that it is definite.
  Pencil(const SquareBatch& batch, int64_t matrix, bool negates, Tensor anchor, bool checks_mass);

  int64_t size() const { return a_.rows(); }
  double norm() const { return norm_; }  // A bound on A's.
  // (n, 1). An eigenvector here, times these, is one of the caller's.
  const Tensor& scales() const { return scales_; }
  // On (n, columns) blocks. The second may return its argument.
  Tensor times_a(const Tensor& x) const { return a_.times_matrix(x); }
  Tensor times_m(const Tensor& x) const { return m_ ? m_->times_matrix(x) : x; }

  bool has_mass() const { return m_.has_value(); }

  // Makes precondition() about (A - shift * M)^-1, if that is definite: by a Cholesky factor of at
  // most `most_operations`, or on a GPU by multigrid. Otherwise it returns why not.
  Outcome::Verdict shift_to(double shift, double most_operations);
  void drop_shift();
  // Below every eigenvalue if it has a factor. -infinity without a preconditioner.
  double shift() const { return shift_; }
  bool can_factor() const { return solvers_of(device).factor != nullptr; }
  Tensor precondition(const Tensor& x) const;
  // Of a step of an iteration on a block of so many columns.
  double operations_of_a_step(int64_t columns) const;

  const Device& device;
  const std::string name;

 private:
  void check_mass(const Csr& mass) const;

  Tensor anchor_;
  Tensor scales_;
  Csr a_;
  Tensor m_values_;       // On A's pattern.
  std::optional<Csr> m_;  // Unless it is the identity.
  double norm_ = 0;
  double shift_ = -HUGE_VAL;
  std::shared_ptr<const Factors> factors_;
  LinearMap cycle_;
};

// The k lowest eigenvalues, and M-orthonormal vectors, as accurate as the dtype `wanted` can show.
std::pair<Tensor, Tensor> lowest_pairs(Pencil& pencil, int64_t k, ScalarType wanted);

}  // namespace sparse_ext
