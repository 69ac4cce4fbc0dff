// The part of SolverKernels that both devices share.
#pragma once

#include "core/portable/aggregation.h"
#include "core/portable/krylov.h"

namespace sparse_ext::portable {

template <class Exec>
SolverKernels solver_kernels(decltype(SolverKernels::solve_triangular) solve_triangular) {
  return {.step_cg =
              [](Stream stream, const CgStep& task) {
                with_field(task.systems.element,
                           [&]<class T>(T) { step_cg<Exec, T>(stream, task); });
              },
          .step_gmres =
              [](Stream stream, const GmresCycle& cycle, int64_t step) {
                with_field(cycle.systems.element,
                           [&]<class T>(T) { step_gmres<Exec, T>(stream, cycle, step); });
              },
          .finish_gmres =
              [](Stream stream, const GmresCycle& cycle, const void* vectors, void* out) {
                with_field(cycle.systems.element, [&]<class T>(T) {
                  finish_gmres<Exec>(stream, cycle, static_cast<const T*>(vectors),
                                     static_cast<T*>(out));
                });
              },
          .solve_triangular = solve_triangular,
          .measure_rows =
              [](Stream stream, const CsrMatrices& matrix, const RowSizes& out) {
                with_field(matrix.element,
                           [&]<class T>(T) { measure_rows<Exec, T>(stream, matrix, out); });
              },
          .mark_strong =
              [](Stream stream, const CsrMatrices& matrix, const RowSizes& sizes, bool* keep,
                 void* smoother) {
                with_field(matrix.element, [&]<class T>(T) {
                  mark_strong<Exec>(stream, matrix, sizes, keep, static_cast<T*>(smoother));
                });
              },
          .start_roots = start_roots<Exec>,
          .choose_roots = choose_roots<Exec>,
          .join_roots =
              [](Stream stream, const Aggregation& task, int64_t* roots) {
                with_field(task.strong.element,
                           [&]<class T>(T) { join_roots<Exec, T>(stream, task, roots); });
              }};
}

}  // namespace sparse_ext::portable
