// Solves, determinants and eigenvectors: torch.linalg's rules for shapes, and the choice of a
// method.
#include <ATen/ops/real.h>

#include "common/solving.h"
#include "core/factors.h"
#include "native/front.h"
#include "ops/device.h"
#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

using OptionalTensor = std::optional<Tensor>;
using OptionalState = std::optional<std::vector<Tensor>>;
using TensorPair = std::tuple<Tensor, Tensor>;

// A square operand of either kind, as CSR with no padding.
struct LinearSystem {
  // `given` is a torch tensor, or a RaggedSparse's plain indices.
  LinearSystem(const char* argument, const Operand& operand, const Tensor& given) : source(given) {
    const SymIntArrayRef shape = operand.stored().format.sizes();
    SPARSE_CHECK(shape.size() >= 2 && shape[shape.size() - 2] == shape.back(), "expected ",
                 argument, " to be a square matrix or a batch of them, got shape ", shape);
    const ScalarType dtype = operand.stored().values.scalar_type();
    SPARSE_CHECK(
        c10::toRealValueType(dtype) == at::kFloat || c10::toRealValueType(dtype) == at::kDouble,
        "expected ", argument, " of float32, float64, complex64 or complex128, got ", dtype);
    const Sparse entries = operand.entries(/*is_read_only=*/true);
    const SymFormat rows{Layout::SparseCsr, entries.format.shape};
    matrix = entries.format == rows ? entries : rearranged(entries, rows);
    anchor =
        is_sparse(given) ? internals::arrays_of(internals::unwrapped(given)).indices.back() : given;
  }

  LinearSystem(const char* argument, const Tensor& tensor)
      : LinearSystem(argument, Operand(argument, tensor, Zeros::Harmless), tensor) {}

  Tensor watched(Tensor result) const {
    if (is_sparse(source)) {
      watch_values(result, source);
    }
    return result;
  }

  Tensor factors(Factoring method, bool must_be_regular) const {
    return call::factor(matrix.values.detach(), matrix.indices, matrix.format.encode(), anchor,
                        static_cast<int64_t>(method), must_be_regular);
  }

  std::vector<Tensor> prepared(Preconditioning kind) const {
    return call::prepare(matrix.values.detach(), matrix.indices, matrix.format.encode(),
                         static_cast<int64_t>(kind));
  }

  Tensor source;
  Sparse matrix;
  Tensor anchor;  // The caller's own indices, which outlive a conversion.
};

// The right-hand sides as (*A's batch, n, columns). Where A is broadcast, b's batch becomes
// columns, so that one factor serves it all.
class RightSides {
 public:
  RightSides(const Sparse& a, const Tensor& b, bool allows_batches_of_vectors) : format_(a.format) {
    check_strided("b", b, a.values);
    const SymIntArrayRef shape = format_.sizes();
    is_vector_ = b.dim() == 1 ||
                 (allows_batches_of_vectors && b.sym_sizes() == shape.slice(0, shape.size() - 1));
    SPARSE_CHECK(b.dim() > 0 && b.sym_size(is_vector_ ? -1 : -2) == format_.rows(),
                 "expected b of shape (..., n) or (..., n, k) for A of shape ", shape, ", got ",
                 b.sym_sizes());
    const Tensor matrices = is_vector_ ? b.unsqueeze(-1) : b;
    const auto batch = broadcast(format_.batch_shape(), batch_of(matrices.sym_sizes()));
    SPARSE_CHECK(batch.has_value(), "expected A and b whose batches broadcast, got shapes ", shape,
                 " and ", b.sym_sizes());
    full_ = joined(*batch, {format_.rows(), matrices.sym_size(-1)});
    const SymDimVector own = with_rank(format_.batch_shape(), batch->size());
    const int64_t rank = std::ssize(own);
    order_ = identity_order(rank + 2);
    const auto shared = std::stable_partition(order_.begin(), order_.end(), [&](int64_t dim) {
      return dim < rank ? own[dim] != 1 : dim == rank;
    });
    for (auto dim = shared; dim != order_.end(); ++dim) {
      columns_ *= full_[*dim];
    }
  }

  // For b, or something that broadcasts to the solution.
  Tensor folded(const char* argument, const Tensor& x) const {
    const Tensor matrices = is_vector_ ? x.unsqueeze(-1) : x;
    const auto both = broadcast(full_, matrices.sym_sizes());
    SPARSE_CHECK(both && *both == full_, "expected ", argument, " of the solution's shape, ",
                 SymIntArrayRef(full_).slice(0, full_.size() - (is_vector_ ? 1 : 0)), ", got ",
                 x.sym_sizes());
    return matrices.expand_symint(full_).permute(order_).reshape_symint(
        joined(format_.batch_shape(), {format_.rows(), columns_}));
  }

  Tensor unfolded(const Tensor& x) const {
    SymDimVector shape;
    DimVector back(order_.size());
    for (size_t i = 0; i < order_.size(); ++i) {
      shape.push_back(full_[order_[i]]);
      back[order_[i]] = static_cast<int64_t>(i);
    }
    const Tensor matrices = x.reshape_symint(shape).permute(back);
    // A copy, since backward reads x and the caller may write to the result.
    return (is_vector_ ? matrices.squeeze(-1) : matrices).clone(at::MemoryFormat::Contiguous);
  }

 private:
  const SymFormat& format_;
  bool is_vector_;
  SymDimVector full_;  // The solution's shape, as matrices.
  DimVector order_;
  SymInt columns_ = 1;
};

struct SolveOptions {
  SolveMethod method;
  Preconditioning preconditioning = Preconditioning::None;
  std::vector<Tensor> state = {};
  OptionalTensor x0 = std::nullopt;
  std::optional<double> rtol = std::nullopt;
  OptionalInt max_iter = std::nullopt;
};

Tensor solved(const LinearSystem& a, const Tensor& b, SolveOptions options) {
  const internals::WithoutAutocast in_full_precision;
  const Sparse& matrix = a.matrix;
  const RightSides sides(matrix, b, !is_triangular(options.method));
  SPARSE_CHECK(b.dtype() == matrix.values.dtype(), "expected b of A's dtype, ",
               matrix.values.scalar_type(), ", got ", b.scalar_type());
  if (options.x0 && options.x0->defined()) {
    check_strided("x0", *options.x0, b);
    options.x0 = sides.folded("x0", options.x0->detach());
  }
  if (options.method == SolveMethod::Direct && options.state.empty()) {
    options.state = {a.factors(Factoring::Any, /*must_be_regular=*/true)};
  }
  const bool reads_values = options.method != SolveMethod::Precondition;
  const Tensor x = call::solve(reads_values ? matrix.values : matrix.values.detach(),
                               matrix.indices, matrix.format.encode(), sides.folded("b", b),
                               /*adjoint=*/false, static_cast<int64_t>(options.method),
                               static_cast<int64_t>(options.preconditioning), options.state,
                               options.x0, options.rtol, options.max_iter);
  return sides.unfolded(a.watched(x));
}

Tensor solve_system(const LinearSystem& a, const Tensor& b, const OptionalTensor& factors) {
  if (factors && factors->defined()) {
    return solved(a, b, {.method = SolveMethod::Direct, .state = {*factors}});
  }
  const c10::Device device = a.matrix.values.device();
  return solved(a, b,
                !device.is_meta() && is_asynchronous(device)
                    ? SolveOptions{SolveMethod::CgOrGmres, Preconditioning::Jacobi}
                    : SolveOptions{SolveMethod::Direct});
}

Tensor solve_triangle_of(const LinearSystem& a, const Tensor& b, bool upper, bool unitriangular) {
  return solved(a, b,
                {upper ? (unitriangular ? SolveMethod::UnitUpper : SolveMethod::Upper)
                       : (unitriangular ? SolveMethod::UnitLower : SolveMethod::Lower)});
}

template <SolveMethod kMethod>
Tensor iterated(const LinearSystem& a, const Tensor& b, std::optional<double> rtol,
                OptionalInt max_iter, const OptionalTensor& x0, std::string_view preconditioner,
                const OptionalState& state) {
  constexpr std::array<std::string_view, 5> kNames{"none", "jacobi", "amg", "ilu", "function"};
  const auto name = std::ranges::find(kNames, preconditioner);
  SPARSE_CHECK(name != kNames.end(),
               "expected the preconditioner 'jacobi', 'amg', 'ilu' or 'none', got '",
               preconditioner, "'");
  const auto kind = Preconditioning(name - kNames.begin());
  const bool needs_state =
      kind == Preconditioning::Multigrid || kind == Preconditioning::IncompleteLu;
  return solved(a, b,
                {kMethod, kind,
                 state         ? *state
                 : needs_state ? a.prepared(kind)
                               : std::vector<Tensor>(),
                 x0, rtol, max_iter});
}

TensorPair slogdet_of(const LinearSystem& a, const OptionalTensor& given) {
  const Tensor factors =
      given && given->defined() ? *given : a.factors(Factoring::Any, /*must_be_regular=*/false);
  const Tensor both = a.watched(
      call::slogdet(a.matrix.values, a.matrix.indices, a.matrix.format.encode(), factors));
  const Tensor signs = both.select(-1, 0);
  return {(both.is_complex() ? signs : signs.detach()).clone(at::MemoryFormat::Contiguous),
          at::real(both.select(-1, 1)).clone(at::MemoryFormat::Contiguous)};
}

// `mass` may be null.
TensorPair eigsh_of(const LinearSystem& a, const LinearSystem* mass, int64_t k, bool largest) {
  const internals::WithoutAutocast in_full_precision;
  const SymFormat& format = a.matrix.format;
  const Tensor& values = a.matrix.values;
  const Sparse identity = diagonal_matrices(values.detach().new_ones_symint({format.rows()}), 0);
  const Sparse& m = mass != nullptr ? mass->matrix : identity;
  SPARSE_CHECK(m.format.rows() == format.rows() &&
                   broadcast(m.format.batch_shape(), format.batch_shape()).has_value(),
               "expected M whose shape broadcasts with A's, ", format.sizes(), ", got ",
               m.format.sizes());
  SPARSE_CHECK(m.values.dtype() == values.dtype(), "expected M of A's dtype, ",
               values.scalar_type(), ", got ", m.values.scalar_type());
  const Sparse pencil = both_values({a.matrix, m}, /*intersects=*/false);
  const Tensor pairs = a.watched(call::eigenpairs(
      pencil.values, pencil.indices, format.with_shape(pencil.format.sparse_shape()).encode(),
      a.anchor, k, largest));
  if (mass != nullptr) {
    mass->watched(pairs);
  }
  return {at::real(pairs.select(-2, 0)).clone(at::MemoryFormat::Contiguous),
          pairs.slice(-2, 1).clone(at::MemoryFormat::Contiguous)};
}

Tensor factored(const LinearSystem& a, bool by_cholesky) {
  return a.factors(by_cholesky ? Factoring::Cholesky : Factoring::Lu, /*must_be_regular=*/true);
}

std::vector<Tensor> prepared(const LinearSystem& a, bool is_multigrid) {
  return a.prepared(is_multigrid ? Preconditioning::Multigrid : Preconditioning::IncompleteLu);
}

// The arrays of a RaggedSparse that no later change of the operand touches.
std::vector<Tensor> snapshot(const LinearSystem& a) {
  const ScalarType dtype =
      fits_int32(a.matrix.format.rows(), a.matrix.nse()) ? at::kInt : at::kLong;
  const auto copy = [&](size_t i) { return a.matrix.indices[i].to(dtype, false, /*copy=*/true); };
  return {copy(0), copy(1), a.matrix.values.clone()};
}

// For Python, whose operands may be of either kind: see `operands`.
std::vector<LinearSystem> systems_in(at::TensorList arrays, IntArrayRef layouts,
                                     SymIntArrayRef shapes) {
  SPARSE_CHECK(layouts.size() == 1 || layouts.size() == 2, "expected A and perhaps M, got ",
               layouts.size(), " matrices");
  const auto given =
      operands(layouts.size() == 1 ? "A" : "A and M", arrays, layouts, shapes, Zeros::Harmless);
  std::vector<LinearSystem> systems;
  for (size_t i = 0; i < given.size(); ++i) {
    systems.emplace_back(i == 0 ? "A" : "M", given[i], arrays[layouts[i] == 0 ? 0 : 1]);
    arrays = arrays.slice(layouts[i] == 0 ? 1 : 3);
  }
  return systems;
}

std::string schema_on_systems(const char* name, std::string_view rest) {
  return c10::str("_ragged.", name, "(Tensor[] arrays_to_", name,
                  ", int[] layouts, SymInt[] shapes", rest);
}

template <class Result, class... Arguments>
void define_on_system(torch::Library& m, const char* name, std::string_view rest,
                      Result (*function)(const LinearSystem&, Arguments...)) {
  const auto run = [name, function](at::TensorList arrays, IntArrayRef layouts,
                                    SymIntArrayRef shapes, Arguments... arguments) {
    const OperatorName scope(name);
    return function(systems_in(arrays, layouts, shapes)[0], arguments...);
  };
  define(m, schema_on_systems(name, rest), run, {at::Tag::pt2_compliant_tag});
}

template <class Function, class... Arguments>
auto on_system(const char* name, const Tensor& a, Function function,
               const Arguments&... arguments) {
  const OperatorName scope(name);
  return function(LinearSystem("A", a), arguments...);
}

}  // namespace

Tensor solve(const Tensor& a, const Tensor& b, const OptionalTensor& factors) {
  return on_system("solve", a, solve_system, b, factors);
}

Tensor cholesky(const Tensor& a) {
  return on_system("cholesky", a, factored, true);
}

Tensor lu(const Tensor& a) {
  return on_system("lu", a, factored, false);
}

TensorPair slogdet(const Tensor& a, const OptionalTensor& factors) {
  return on_system("slogdet", a, slogdet_of, factors);
}

Tensor solve_triangular(const Tensor& a, const Tensor& b, bool upper, bool unitriangular) {
  return on_system("solve_triangular", a, solve_triangle_of, b, upper, unitriangular);
}

Tensor cg(const Tensor& a, const Tensor& b, std::optional<double> rtol, OptionalInt max_iter,
          const OptionalTensor& x0, std::string_view preconditioner, const OptionalState& state) {
  return on_system("cg", a, iterated<SolveMethod::Cg>, b, rtol, max_iter, x0, preconditioner,
                   state);
}

Tensor gmres(const Tensor& a, const Tensor& b, std::optional<double> rtol, OptionalInt max_iter,
             const OptionalTensor& x0, std::string_view preconditioner,
             const OptionalState& state) {
  return on_system("gmres", a, iterated<SolveMethod::Gmres>, b, rtol, max_iter, x0, preconditioner,
                   state);
}

std::vector<Tensor> amg(const Tensor& a) {
  return on_system("amg", a, prepared, true);
}

std::vector<Tensor> ilu(const Tensor& a) {
  return on_system("ilu", a, prepared, false);
}

TensorPair eigsh(const Tensor& a, int64_t k, const OptionalTensor& m, bool largest) {
  const OperatorName scope("eigsh");
  const LinearSystem system("A", a);
  if (!m || !m->defined()) {
    return eigsh_of(system, nullptr, k, largest);
  }
  const LinearSystem mass("M", *m);
  return eigsh_of(system, &mass, k, largest);
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  const std::string iteration =
      "float? rtol=None, int? max_iter=None, Tensor? x0=None, str preconditioner='jacobi', "
      "Tensor[]? state=None) -> Tensor";
  define(m, "solve(Tensor A, Tensor b, *, Tensor? factors=None) -> Tensor", solve);
  define(m, "cholesky(Tensor A) -> Tensor", cholesky);
  define(m, "lu(Tensor A) -> Tensor", lu);
  define(m, "slogdet(Tensor A, *, Tensor? factors=None) -> (Tensor sign, Tensor logabsdet)",
         slogdet);
  define(m,
         "solve_triangular(Tensor A, Tensor b, *, bool upper, bool unitriangular=False) -> Tensor",
         solve_triangular);
  define(m, "cg(Tensor A, Tensor b, *, " + iteration, cg);
  define(m, "gmres(Tensor A, Tensor b, *, " + iteration, gmres);
  define(m, "amg(Tensor A) -> Tensor[]", amg);
  define(m, "ilu(Tensor A) -> Tensor[]", ilu);
  define(m,
         "eigsh(Tensor A, int k, *, Tensor? M=None, bool largest=False) -> (Tensor values, Tensor "
         "vectors)",
         eigsh);

  define_on_system(m, "solve", ", Tensor b, Tensor? factors) -> Tensor", solve_system);
  define_on_system(m, "factor", ", bool by_cholesky) -> Tensor", factored);
  define_on_system(m, "slogdet", ", Tensor? factors) -> (Tensor, Tensor)", slogdet_of);
  define_on_system(m, "solve_triangular", ", Tensor b, bool upper, bool unitriangular) -> Tensor",
                   solve_triangle_of);
  define_on_system(m, "cg", ", Tensor b, " + iteration, iterated<SolveMethod::Cg>);
  define_on_system(m, "gmres", ", Tensor b, " + iteration, iterated<SolveMethod::Gmres>);
  define_on_system(m, "precondition", ", Tensor b, " + iteration,
                   iterated<SolveMethod::Precondition>);
  define_on_system(m, "prepare", ", bool is_multigrid) -> Tensor[]", prepared);
  define_on_system(m, "snapshot", ") -> Tensor[]", snapshot);
  const auto eigsh_in = [](at::TensorList arrays, IntArrayRef layouts, SymIntArrayRef shapes,
                           int64_t k, bool largest) {
    const OperatorName scope("eigsh");
    const std::vector<LinearSystem> both = systems_in(arrays, layouts, shapes);
    return eigsh_of(both[0], both.size() == 2 ? &both[1] : nullptr, k, largest);
  };
  define(m, schema_on_systems("eigsh", ", int k, bool largest) -> (Tensor, Tensor)"), eigsh_in,
         {at::Tag::pt2_compliant_tag});
}

}  // namespace sparse_ext
