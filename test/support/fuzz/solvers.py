"""tse.linalg on damaged matrices and arguments. Whatever it returns has to be right."""

import contextlib

import torch
from torch.utils import _pytree as pytree

import oracle
import systems
from calls import ComponentCalls
from strategies import KINDS
from torch_sparse_ext import linalg

from . import inputs
from .inputs import maybe_damaged
from .outcomes import REFUSALS, attempt
from .public import MOST_CELLS, cells, has_meaning

SOLVERS = {
    "solve": linalg.solve,
    "lu": lambda A, b: linalg.lu(A).solve(b),
    "cg": linalg.cg,
    "cg with amg": lambda A, b: linalg.cg(A, b, preconditioner="amg"),
    "gmres with ilu": lambda A, b: linalg.gmres(A, b, preconditioner="ilu"),
    "solve_triangular": lambda A, b: linalg.solve_triangular(A, b, upper=False),
    "slogdet": lambda A, b: linalg.slogdet(A)[1],
    "eigsh": lambda A, b: linalg.eigsh(A, 1)[1],
}


def check(name, result, A, b):
    if result.numel() == 0 or result.is_meta:
        return
    assert has_meaning(A), "malformed input was accepted"
    if cells(A.shape) > MOST_CELLS:
        return
    dense, result = oracle.dense_of(A), oracle.wide(result)
    if name == "slogdet":
        actual, expected = result.exp(), dense.det().abs()
    elif name == "eigsh":
        actual, expected = dense @ result, torch.linalg.eigvalsh(dense)[..., None, :1] * result
    else:
        is_vector = b.dim() == 1 or (b.shape == A.shape[:-1] and name != "solve_triangular")
        x, b = (each[..., None] if is_vector else each for each in (result, oracle.wide(b)))
        actual = (dense.tril() if name == "solve_triangular" else dense) @ x
        expected = b.expand_as(actual)
    if expected.isfinite().all():
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def damaged_components(rng, function, A, b):
    with ComponentCalls() as record, contextlib.suppress(*REFUSALS):
        A.values.requires_grad_()
        function(A, b).abs().sum().backward()
    for operator, sound in rng.sample(record.calls, min(len(record.calls), 4)):
        arguments = list(pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, sound))
        place = rng.randrange(len(arguments))
        arguments[place] = inputs.damaged(rng, arguments[place])
        if not any(torch.is_tensor(x) and x.is_meta for x in pytree.tree_leaves(arguments)):
            yield (
                operator.name().removeprefix("sparse_ext::"),
                attempt("cpu", operator, *arguments)[0],
            )


def run_round(rng):
    torch.manual_seed(rng.randrange(2**31))
    name, size, dtype = rng.choice([*SOLVERS]), rng.randint(0, 9), rng.choice(systems.FIELDS)
    make = rng.choice([systems.definite, rng.choice([*systems.REGULAR, systems.scattered])])
    dense, b = (
        systems.stacked([make], rng.choice([(), (2,)]), size, dtype),
        torch.randn(size, 2, dtype=dtype),
    )
    sound = systems.sparse(dense, rng.choice(KINDS))
    for device in ("cpu", "cpu", "emulated"):
        A = inputs.damaged_sparse(rng, sound) if rng.random() < 0.5 else sound
        given = maybe_damaged(rng, b)
        if A is not None:
            answered, result = attempt(device, SOLVERS[name], A, given)
            if answered:
                check(name, result, A, given)
            yield name, answered
    yield from damaged_components(rng, SOLVERS[name], systems.sparse(dense), b)
