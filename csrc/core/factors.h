// Direct factorizations, as operators see them. csrc/cpu/linalg/ implements them.
#pragma once

#include <memory>

#include "core/interruption.h"
#include "core/tasks.h"

namespace sparse_ext {

// One CSR matrix or a batch, with a validated pattern and one of with_field's types. All but the
// operands of a WholeProduct are square.
struct CsrMatrices {
  Element element = Element::Double;
  Compressed pattern;
  const void* values = nullptr;
};

// Any is Cholesky for each matrix that allows it, and else LU.
enum class Factoring { Any, Cholesky, Lu };

// How the factorization of one matrix, or a solve with it, has ended.
struct Outcome {
  enum Verdict {
    Regular,
    NearlySingular,  // There is a factor, but a solution would have hardly one right digit.
    Singular,
    NotFinite,
    NotHermitian,
    NotDefinite,
    TooLarge,    // `amount` is the bytes that it would take.
    TooSlow,     // `amount` is the floating-point operations.
    Inaccurate,  // `amount` is a solution's backward error.
  };

  Verdict verdict = Regular;
  int64_t place = 0;  // The row or column at fault, in the caller's numbering.
  double amount = 0;  // Unless said above, the pivot there.
};

// The orderings and symbolic analyses of a batch. They hold a copy of its pattern, and are used
// only where that is still the same.
struct Analyses;

struct FactorTask {
  CsrMatrices matrices;
  Factoring method = Factoring::Any;
  double most_bytes = 0;
  double most_operations = 0;                // For each matrix.
  std::shared_ptr<const Analyses> analyses;  // In: of an earlier call, or null. Out: of this one.
};

// It keeps a copy of the matrices, and never changes, so threads may share it.
class Factors {
 public:
  virtual ~Factors() = default;

  virtual bool are_of(const CsrMatrices& matrices) const = 0;
  virtual Outcome outcome(int64_t matrix) const = 0;
  virtual int64_t entries(int64_t matrix) const = 0;  // Without the zeros that fill up supernodes.

  // x = A^-1 b or A^-H b, for contiguous (matrices, n, columns) arrays and regular matrices. With
  // `outcomes`, one for each matrix, it checks the backward error and refines.
  virtual void solve(const void* b, void* x, int64_t columns, bool adjoint, Outcome* outcomes,
                     Interruption&) const = 0;
  // One of each for each matrix. The logarithms are real.
  virtual void slogdet(void* signs, void* logarithms) const = 0;
  // A^-H at the entries of A. NaN for a matrix that has no factor.
  virtual void invert_at_entries(void* out, Interruption&) const = 0;
};

}  // namespace sparse_ext
