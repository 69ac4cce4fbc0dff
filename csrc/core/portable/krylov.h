// The vector passes of CG and GMRES. Besides for_each, the executor has
//
//   for_each_team(stream, n, weight, f)  f(team, i) for i in [0, n), by all lanes of a team
//
// and a team has is_first(), each(range, f), and sum(range, f), whose result every lane gets. A
// lane takes the same places of a range every time.
#pragma once

#include "core/numbers.h"
#include "core/solver_kernels.h"

namespace sparse_ext::portable {

// Calls f(team, system, chunk, the chunk's places in a vector of all systems).
template <class Exec, class F>
void for_each_chunk(Stream stream, const Systems& systems, int64_t passes, const F& f) {
  const int64_t size = systems.size;
  const Divisor chunks(systems.chunks());
  const int64_t length = round_up(ceil_div(size, chunks.value()), 32);
  Exec::for_each_team(
      stream, systems.count * chunks.value(), passes * smaller(length, size) / 2,
      SPARSE_LAMBDA(const typename Exec::Team& team, int64_t i) {
        const auto [system, chunk] = chunks.split(i);
        const int64_t first = system * size;
        f(team, system, chunk,
          Range{first + smaller(chunk * length, size),
                first + smaller((chunk + 1) * length, size)});
      });
}

struct CgSums {
  double ru = 0;
  double uw = 0;
  double rr = 0;

  SPARSE_HD CgSums operator+(CgSums other) const {
    return {ru + other.ru, uw + other.uw, rr + other.rr};
  }
};

template <class Exec, class T>
void step_cg(Stream stream, const CgStep& task) {
  using Team = typename Exec::Team;
  // A residual of CG grows by the root of the condition number at most.
  constexpr double kDiverged = 100 / kEpsilon<T>;
  const int64_t chunks = task.systems.chunks();
  CgSums* const sums = reinterpret_cast<CgSums*>(task.sums);
  for_each_chunk<Exec>(
      stream, task.systems, 2,
      SPARSE_LAMBDA(const Team& team, int64_t system, int64_t chunk, Range places) {
        const T* r = static_cast<const T*>(task.r);
        const T* u = static_cast<const T*>(task.u);
        const T* w = static_cast<const T*>(task.w);
        const bool is_done = task.before[system].is_done != 0;
        const CgSums own = team.sum(is_done ? Range{0, 0} : places, [=](int64_t i) {
          return CgSums{real_dot(r[i], u[i]), real_dot(u[i], w[i]), real_dot(r[i], r[i])};
        });
        if (team.is_first()) {
          sums[system * chunks + chunk] = own;
        }
      });
  for_each_chunk<Exec>(
      stream, task.systems, 4,
      SPARSE_LAMBDA(const Team& team, int64_t system, int64_t chunk, Range places) {
        const CgSums total =
            team.sum(Range{0, chunks}, [=](int64_t i) { return sums[system * chunks + i]; });
        const CgState old = task.before[system];
        const bool is_first = old.alpha == 0;
        const double beta = is_first ? 0 : total.ru / old.gamma;
        const double alpha = total.ru / (total.uw - (is_first ? 0 : beta * total.ru / old.alpha));
        const double first = is_first ? total.rr : old.first;
        const double goal = task.goals[system];
        const bool goes_on = old.is_done == 0 && total.rr > goal * goal &&
                             total.rr <= kDiverged * first && is_finite(alpha) && alpha != 0;
        if (chunk == 0 && team.is_first()) {
          task.after[system] = {total.ru, alpha, first, goes_on ? 0.0 : 1.0};
        }
        if (!goes_on) {
          return;
        }
        const auto a = static_cast<Real<T>>(alpha);
        const auto b = static_cast<Real<T>>(beta);
        T* x = static_cast<T*>(task.x);
        T* r = static_cast<T*>(task.r);
        T* u = static_cast<T*>(task.u);
        T* p = static_cast<T*>(task.p);
        T* s = static_cast<T*>(task.s);
        const T* w = static_cast<const T*>(task.w);
        const T* weights = static_cast<const T*>(task.weights);
        const int64_t shift = (system - system % task.matrices) * task.systems.size;
        const auto advance = [=](int64_t i) {
          const T direction = u[i] + p[i] * b;
          const T image = w[i] + s[i] * b;
          const T rest = r[i] - image * a;
          x[i] += direction * a;
          p[i] = direction;
          s[i] = image;
          return r[i] = rest;
        };
        if (weights == nullptr) {
          team.each(places, advance);
        } else {
          team.each(places, [=](int64_t i) { u[i] = advance(i) * weights[i - shift]; });
        }
      });
}

template <class T>
struct Gmres {
  using Wide = InDouble<T>;

  GmresCycle cycle;

  SPARSE_HD int64_t vector_size() const { return cycle.systems.count * cycle.systems.size; }
  SPARSE_HD T* vector(int64_t i) const { return static_cast<T*>(cycle.basis) + i * vector_size(); }
  SPARSE_HD Wide* row(void* array, int64_t number) const {
    return static_cast<Wide*>(array) + number * (cycle.length + 1);
  }
  SPARSE_HD Wide* column(int64_t system, int64_t j) const {
    return row(cycle.triangle, system * cycle.length + j);
  }
  SPARSE_HD Wide* sums(int64_t system, int64_t i) const {
    return static_cast<Wide*>(cycle.sums) +
           (system * (cycle.length + 1) + i) * cycle.systems.chunks();
  }

  // out -= the first `count` of `vectors`, times the system's factors. A sweep takes two.
  template <class Team>
  SPARSE_HD void subtract(const Team& team, int64_t system, Range places, const T* vectors,
                          int64_t count, T* out) const {
    const Wide* factors = row(cycle.factors, system);
    for (int64_t j = 0; j < count; j += 2) {
      const T* first = vectors + j * vector_size();
      const T* second = j + 1 < count ? first + vector_size() : first;
      const T a = number_cast<T>(factors[j]);
      const T b = j + 1 < count ? number_cast<T>(factors[j + 1]) : T{};
      team.each(places, [=](int64_t i) { out[i] = out[i] - (first[i] * a + second[i] * b); });
    }
  }

  // Brings column step - 1 to triangular form. `norm` is what is left of vector number `step`.
  SPARSE_HD void rotate(int64_t system, int64_t step, double norm) const {
    Wide* rest = row(cycle.rest, system);
    Wide* h = column(system, step - 1);
    Wide* pair = static_cast<Wide*>(cycle.rotations) + system * cycle.length * 2;
    double whole = norm * norm;
    for (int64_t i = 0; i < step; ++i) {
      whole += real_dot(h[i], h[i]);
    }
    for (int64_t i = 0; i + 1 < step; ++i, pair += 2) {
      const Wide upper = conjugate(pair[0]) * h[i] + pair[1] * h[i + 1];
      h[i + 1] = pair[0] * h[i + 1] - pair[1] * h[i];
      h[i] = upper;
    }
    const double length = sqrt(real_dot(h[step - 1], h[step - 1]) + norm * norm);
    const double noise = kEpsilon<T> * sqrt(whole);
    if (!(length > noise)) {  // The vector adds nothing, or is not finite.
      cycle.is_done[system] = 1;
      return;
    }
    pair[0] = h[step - 1] * (1 / length);
    pair[1] = number_cast<Wide>(norm / length);
    h[step - 1] = number_cast<Wide>(length);
    rest[step] = -(pair[1] * rest[step - 1]);
    rest[step - 1] = conjugate(pair[0]) * rest[step - 1];
    cycle.vectors[system] = step;
    cycle.is_done[system] = norm <= noise || magnitude(rest[step]) <= cycle.goals[system] ? 1 : 0;
  }
};

// Classical Gram-Schmidt twice, in three passes of which each subtracts and then measures.
template <class Exec, class T>
void step_gmres(Stream stream, const GmresCycle& cycle, int64_t step) {
  using Team = typename Exec::Team;
  using Wide = InDouble<T>;
  const Gmres<T> gmres{cycle};
  const int64_t chunks = cycle.systems.chunks();
  for (int pass = step == 0 ? 2 : 0; pass < 3; ++pass) {
    const Range measured = pass < 2 ? Range{0, step} : Range{step, step + 1};
    for_each_chunk<Exec>(
        stream, cycle.systems, step + 1,
        SPARSE_LAMBDA(const Team& team, int64_t system, int64_t chunk, Range places) {
          if (cycle.is_done[system] != 0) {
            return;
          }
          T* w = gmres.vector(step);
          gmres.subtract(team, system, places, gmres.vector(0), pass > 0 ? step : 0, w);
          for (int64_t j = measured.begin; j < measured.end; ++j) {
            const T* v = gmres.vector(j);
            const Wide sum = team.sum(
                places, [=](int64_t i) { return conjugate(in_double(v[i])) * in_double(w[i]); });
            if (team.is_first()) {
              gmres.sums(system, j)[chunk] = sum;
            }
          }
        });
    const Divisor each(measured.size());
    Exec::for_each_team(
        stream, cycle.systems.count * measured.size(), chunks + step,
        SPARSE_LAMBDA(const Team& team, int64_t item) {
          const auto [system, place] = each.split(item);
          const int64_t j = measured.begin + place;
          const Wide* parts = gmres.sums(system, j);
          const Wide total = team.sum(Range{0, chunks}, [=](int64_t i) { return parts[i]; });
          if (!team.is_first() || cycle.is_done[system] != 0) {
            return;
          }
          const double norm = pass == 2 ? sqrt(real_part(total)) : 0;
          gmres.row(cycle.factors, system)[j] = pass == 2 ? number_cast<Wide>(1 / norm) : total;
          if (pass < 2) {
            gmres.column(system, step - 1)[j] += total;
          } else if (step > 0) {
            gmres.rotate(system, step, norm);
          } else {
            gmres.row(cycle.rest, system)[0] = number_cast<Wide>(norm);
            cycle.is_done[system] = norm > cycle.goals[system] ? 0 : 1;
          }
        });
  }
  for_each_chunk<Exec>(
      stream, cycle.systems, 1,
      SPARSE_LAMBDA(const Team& team, int64_t system, int64_t, Range places) {
        T* w = gmres.vector(step);
        const bool is_done = cycle.is_done[system] != 0;
        const double factor = real_part(gmres.row(cycle.factors, system)[step]);
        team.each(places, [=](int64_t i) {
          w[i] = is_done ? T{} : number_cast<T>(in_double(w[i]) * factor);
        });
      });
}

template <class Exec, class T>
void finish_gmres(Stream stream, const GmresCycle& cycle, const T* vectors, T* out) {
  using Team = typename Exec::Team;
  const Gmres<T> gmres{cycle};
  // The factors come out negated, since they are subtracted.
  Exec::for_each(
      stream, cycle.systems.count,
      SPARSE_LAMBDA(int64_t system) {
        InDouble<T>* rest = gmres.row(cycle.rest, system);
        for (int64_t j = cycle.vectors[system] - 1; j >= 0; --j) {
          const InDouble<T>* column = gmres.column(system, j);
          const InDouble<T> factor = rest[j] * (-1 / real_part(column[j]));
          gmres.row(cycle.factors, system)[j] = factor;
          for (int64_t i = 0; i < j; ++i) {
            rest[i] += column[i] * factor;
          }
        }
      },
      cycle.length * cycle.length);
  for_each_chunk<Exec>(
      stream, cycle.systems, cycle.length,
      SPARSE_LAMBDA(const Team& team, int64_t system, int64_t, Range places) {
        team.each(places, [=](int64_t i) { out[i] = T{}; });
        gmres.subtract(team, system, places, vectors, cycle.vectors[system], out);
      });
}

}  // namespace sparse_ext::portable
