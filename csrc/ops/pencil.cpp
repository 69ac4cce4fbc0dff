#include "ops/pencil.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/real.h>

namespace sparse_ext {

Pencil::Pencil(const SquareBatch& batch, int64_t matrix, bool negates, Tensor anchor,
               bool checks_mass)
    : device(batch.device), name(batch.name_of(matrix)), anchor_(std::move(anchor)) {
  const int64_t n = batch.size();
  const at::TensorList indices = batch.pattern.tensors();
  const Tensor offsets = indices[0].slice(0, matrix * n, (matrix + 1) * n + 1);
  const auto first = number_on_host<int64_t>(offsets[0]);
  const auto last = number_on_host<int64_t>(offsets[-1]);
  const ScalarType given = batch.values.scalar_type();
  const Tensor both = batch.values.slice(0, first, last).to(c10::promoteTypes(given, at::kDouble));
  const Csr mass = Csr::in_new_arrays(offsets - first, indices[1].slice(0, first, last),
                                      both.select(1, 1).contiguous(), n);
  SPARSE_CHECK_LINALG(number_on_host<bool>(both.sum().isfinite()), name,
                      " has an infinity or a NaN in A or M");
  const MeasuredRows of_mass(device, mass);
  const Tensor diagonal = at::real(of_mass.diagonal);
  SPARSE_CHECK_LINALG(number_on_host<double>(diagonal.min()) > 0, "M is not positive definite for ",
                      name, ": its diagonal has ", number_on_host<double>(diagonal.min()));
  scales_ = diagonal.rsqrt().unsqueeze(1);
  const Tensor rows = ops::positions({mass.offsets, mass.plain}, mass.format().encode(), {1, 0});
  const Tensor of_entries =
      scales_.flatten().index_select(0, rows) * scales_.flatten().index_select(0, mass.plain);
  const auto made_hermitian = [&](const char* argument, const Tensor& values) {
    const Tensor mirrored = mass.with_values(values).mirrored_values();
    const double gap = asymmetry_of(values, mirrored);
    SPARSE_CHECK_LINALG(is_rounding(gap, given), argument, " is not Hermitian for ", name,
                        ": mirrored entries differ by ", gap, " of the largest; use (", argument,
                        " + ", argument, ".mH) / 2");
    // An entry whose mirror is not stored is all but zero.
    return (values + mirrored).div_(2).where(mirrored != 0, 0);
  };
  a_ = mass.with_values(
      made_hermitian("A", both.select(1, 0) * (negates ? -of_entries : of_entries)));
  m_values_ = mass.values * of_entries;
  if (number_on_host<double>(of_mass.others.max()) > 0) {
    m_values_ = made_hermitian("M", m_values_);
    m_ = mass.with_values(m_values_).filtered(m_values_ != 0);
  }
  const MeasuredRows of_a(device, a_);
  norm_ = number_on_host<double>((of_a.diagonal.abs() + of_a.others).max());
  norm_ = norm_ > 0 ? norm_ : 1;
  if (m_ && checks_mass && can_factor()) {
    check_mass(*m_);
  }
}

void Pencil::check_mass(const Csr& mass) const {
  if (number_on_host<double>(MeasuredRows(device, mass).others.max()) < 1) {
    return;
  }
  const Outcome outcome =
      factors_of(device, mass.view(), {}, Factoring::Cholesky, 1000 * operations_of_a_step(8))
          ->outcome(0);
  SPARSE_CHECK_LINALG(outcome.verdict == Outcome::Regular || outcome.verdict >= Outcome::TooLarge,
                      "M is not positive definite for ", name, ": the pivot for row ",
                      outcome.place, " is ", outcome.amount);
}

double Pencil::operations_of_a_step(int64_t columns) const {
  // A product with the matrix runs at a tenth of the speed of a dense one.
  const auto width = static_cast<double>(columns);
  return width * (80.0 * a_.plain.size(0) + (200 + 50 * width) * size());
}

Outcome::Verdict Pencil::shift_to(double shift, double most_operations) {
  const Csr shifted = a_.with_values(a_.values.sub(m_values_, shift));
  if (can_factor()) {
    auto factors =
        factors_of(device, shifted.view(), anchor_, Factoring::Cholesky, most_operations);
    if (const Outcome outcome = factors->outcome(0); outcome.verdict != Outcome::Regular) {
      return outcome.verdict;
    }
    factors_ = std::move(factors);
  } else {
    if (number_on_host<double>(at::real(shifted.diagonal()).min()) <= 0) {
      return Outcome::NotDefinite;
    }
    cycle_ =
        multigrid_cycle(device, multigrid_levels(device, shifted), a_.values.scalar_type(), false)
            .apply;
  }
  shift_ = shift;
  return Outcome::Regular;
}

void Pencil::drop_shift() {
  shift_ = -HUGE_VAL;
  factors_ = nullptr;
  cycle_ = nullptr;
}

Tensor Pencil::precondition(const Tensor& x) const {
  if (factors_ == nullptr) {
    return cycle_ ? cycle_(x.t().contiguous()).t().contiguous()
                  : x.clone(at::MemoryFormat::Contiguous);
  }
  const Tensor given = x.contiguous();
  Tensor result = device.empty(x.sizes(), x.scalar_type());
  Interruption interruption = new_interruption();
  factors_->solve(given.const_data_ptr(), result.mutable_data_ptr(), x.size(1), /*adjoint=*/false,
                  nullptr, interruption);
  return result;
}

}  // namespace sparse_ext
