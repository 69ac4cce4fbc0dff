// The kernels behind tse.linalg. Patterns are validated, and elements are of with_field's types.
#pragma once

#include "core/factors.h"

namespace sparse_ext {

// Vectors of `size` elements, end to end: one for each system that is being solved. Sums over one
// are taken in double, by chunks that depend on the size alone.
struct Systems {
  static constexpr int64_t kShortestChunk = 2048;
  static constexpr int64_t kMostChunks = 512;

  Element element = Element::Double;
  int64_t count = 0;
  int64_t size = 0;

  SPARSE_HD int64_t chunks() const { return smaller(ceil_div(size, kShortestChunk), kMostChunks); }
};

// What a system carries from one step of CG to the next. It starts as zeros.
struct CgState {
  double gamma;    // r^H u
  double alpha;    // The last step's length.
  double first;    // r^H r at the first step.
  double is_done;  // It has reached its goal, broken down or diverged.
};

// One step of CG as Chronopoulos and Gear (1989) arrange it, with all sums in one pass. On entry r
// is the residual, u that preconditioned, and w = A u. The step updates p, s = A p, x and r.
struct CgStep {
  Systems systems;
  void* x = nullptr;
  void* r = nullptr;
  void* u = nullptr;
  const void* w = nullptr;
  void* p = nullptr;
  void* s = nullptr;
  // Unless it is null, the step also writes u = weights * r. System i has vector i % matrices.
  const void* weights = nullptr;
  int64_t matrices = 1;
  const double* goals = nullptr;  // For each system's |r|.
  double* sums = nullptr;         // Scratch: (count, chunks, 3)
  const CgState* before = nullptr;
  CgState* after = nullptr;
};

// A cycle of GMRES with up to `length` steps. The small arrays are in double, and start as zeros.
struct GmresCycle {
  Systems systems;
  int64_t length = 0;
  void* basis = nullptr;          // (length + 1, count, size)
  const double* goals = nullptr;  // For each system's residual.
  void* triangle = nullptr;       // (count, length, length + 1): the rotated Hessenberg's columns
  void* rotations = nullptr;      // (count, length, 2)
  void* rest = nullptr;           // (count, length + 1): the rotated right-hand side
  void* sums = nullptr;           // Scratch: (count, length + 1, chunks)
  void* factors = nullptr;        // Scratch: (count, length + 1)
  int64_t* vectors = nullptr;     // For each system: how many of the basis are in use,
  int64_t* is_done = nullptr;     // and whether that is final.
};

// x = T^-1 b, where T is one triangle of a matrix whose diagonal blocks have `block` rows.
struct TriangularTask {
  CsrMatrices matrix;
  int64_t block = 0;
  bool is_upper = false;
  bool has_unit_diagonal = false;
  int64_t columns = 0;  // b and x are contiguous (columns, rows).
  const void* b = nullptr;
  void* x = nullptr;
};

struct RowSizes {
  void* diagonal = nullptr;
  double* others = nullptr;     // The sum of the other entries' absolute values,
  double* strongest = nullptr;  // and the largest of them.
};

// Aggregates for multigrid: roots at least three edges apart, and what is nearest to each.
struct Aggregation {
  CsrMatrices strong;       // Each row has its diagonal.
  int64_t* keys = nullptr;  // For each row: its state, a random priority and its number.
  int64_t* near = nullptr;  // For each row: the largest key among its neighbours.
};

// x @ y for CSR matrices with int32 indices, pattern and values in one pass.
struct WholeProduct {
  CsrMatrices x;
  CsrMatrices y;
  int64_t* starts = nullptr;  // Gets the counts, which `allocate` then scans.
  std::function<AssemblyTask::Arrays()> allocate;
};

// Doubles in rows without gaps.
struct TallMatrix {
  double* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;
};

struct SolverKernels {
  void (*step_cg)(Stream, const CgStep&);
  // Makes vector number `step` of the basis orthonormal to those before it. For step 0 it is the
  // residual, and later the product of A with the one before, preconditioned.
  void (*step_gmres)(Stream, const GmresCycle&, int64_t step);
  // out = the combination of `vectors`, laid out like the basis, that makes each residual least.
  void (*finish_gmres)(Stream, const GmresCycle&, const void* vectors, void* out);
  void (*solve_triangular)(Stream, const TriangularTask&);

  void (*measure_rows)(Stream, const CsrMatrices&, const RowSizes&);
  // Flags the diagonal and the strong entries, and writes the values of the Jacobi step that
  // smooths a prolongator. That has the weak entries added to the diagonal.
  void (*mark_strong)(Stream, const CsrMatrices&, const RowSizes&, bool* keep, void* smoother);
  void (*start_roots)(Stream, const Aggregation&);
  // One round. Sets *is_open if rows are left undecided.
  void (*choose_roots)(Stream, const Aggregation&, int64_t* is_open);
  // Writes each row's root, or -1 for a row with no strong entry.
  void (*join_roots)(Stream, const Aggregation&, int64_t* roots);

  // The rest is null on a GPU.
  std::shared_ptr<const Factors> (*factor)(FactorTask&, Interruption&) = nullptr;
  // ILU(0): L below the diagonal, and U from it on. Returns the first row with no pivot, or -1.
  int64_t (*factor_incompletely)(const CsrMatrices&, int64_t block, void* out) = nullptr;
  void (*multiply_whole)(Stream, const WholeProduct&) = nullptr;
  // out = x @ y, or `out` plus that, and out = x^T @ y. For so few columns they have about twice
  // the speed of some BLAS, and their bits do not depend on threads.
  void (*multiply_tall)(Stream, TallMatrix x, TallMatrix y, TallMatrix out, bool adds) = nullptr;
  void (*correlate_tall)(Stream, TallMatrix x, TallMatrix y, TallMatrix out) = nullptr;
};

}  // namespace sparse_ext
