"""Random expressions over the array operations, against the same on dense tensors.

Every step takes (2, n, n) operands to one such result, so that any two compose.
"""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional

import torch_sparse_ext as tse
from checks import check_against_dense
from oracle import BSC, BSR, CSC, CSR
from strategies import RAGGED_KINDS, cases_of_shape, when_thorough


def is_ours(a):
    return isinstance(a, tse.RaggedSparse)


def reversal(a):
    return torch.arange(a.shape[-1] - 1, -1, -1)


def halves_along_the_diagonal(a):
    first, second = a[0, :2, :2], a[1, 2:, 2:]
    return torch.block_diag(first, second).expand(a.shape)


# Of a sparse `a`, and a strided `x` of shape (n,).
UNARY = {
    "scale": lambda a, x: a * 0.5,
    "columns": lambda a, x: a * x,
    "rows": lambda a, x: a / (x[:, None].abs() + 1),
    "tanh": lambda a, x: -a.tanh(),
    "gelu": lambda a, x: functional.gelu(a),
    "threshold": lambda a, x: a * (a > 0.25),
    "transpose": lambda a, x: a.mT,
    "blocks": lambda a, x: tse.to_ragged(a, BSR, 2) if is_ours(a) else a,
    "by columns": lambda a, x: tse.to_ragged(a, CSC) if is_ours(a) else a,
    "tril": lambda a, x: a.tril(1),
    "reverse rows": lambda a, x: a[:, reversal(a)],
    "reverse columns": lambda a, x: a.index_select(2, reversal(a)),
    "roll": lambda a, x: torch.cat([a[..., 2:], a[..., :2]], 2),
    "swap": lambda a, x: torch.stack([a[1], a[0]]),
    "halves": lambda a, x: halves_along_the_diagonal(a),
    "batch sum": lambda a, x: a.sum(0, keepdim=True).expand(a.shape),
    "row sums": lambda a, x: a * a.sum(2, keepdim=True),
    "column means": lambda a, x: a * a.mean(1, keepdim=True),
    "largest": lambda a, x: a * a.amax(2, keepdim=True),
    "variances": lambda a, x: a * a.var(2, keepdim=True),
    "normalize": lambda a, x: functional.normalize(a, dim=1, eps=0.1),
    "where": lambda a, x: torch.where(x > 0, a, 0),
    "shift": lambda a, x: functional.pad(a, (2, -2)),
    "einsum of one": lambda a, x: torch.einsum("bij->bji", a),
    "diagonal": lambda a, x: (
        a + (tse.diag if is_ours(a) else torch.diag_embed)(a.diagonal(0, 1, 2) * x)
    ),
}
BINARY = {
    "+": lambda a, b: a + b,
    "-": lambda a, b: a - b[0],
    "*": lambda a, b: a * b,
    "* broadcast": lambda a, b: a[1] * b,
    "@": lambda a, b: a @ b,
    "einsum": lambda a, b: torch.einsum("bij,bkj->bki", a, b),
    "maximum": torch.maximum,
}

expressions = st.recursive(
    st.sampled_from([0, 1]),
    lambda inner: (
        st.tuples(st.sampled_from(list(UNARY)), inner)
        | st.tuples(st.sampled_from(list(UNARY)), st.tuples(st.sampled_from(list(UNARY)), inner))
        | st.tuples(st.sampled_from(list(BINARY)), inner, inner)
    ),
    max_leaves=4,
)


def evaluate(expression, a, b, x):
    if isinstance(expression, int):
        return (a, b)[expression]
    name, *inner = expression
    operands = [evaluate(each, a, b, x) for each in inner]
    return UNARY[name](*operands, x) if name in UNARY else BINARY[name](*operands)


def check(ours, expression, first, second):
    x = torch.randn(first.shape[-1], dtype=torch.float64)
    operands = first.build(exact=False), second.build(exact=False), x
    check_against_dense(ours, lambda *dense: evaluate(expression, *dense), *operands)


operands = cases_of_shape((2, 6, 6), kinds=RAGGED_KINDS, dense_dim=0)


@given(expressions, operands, operands)
def test_in_eager_mode(device, expression, first, second):
    check(lambda *inputs: evaluate(expression, *inputs), expression, first, second)


@pytest.mark.integration
@settings(max_examples=max(settings().max_examples // 24, 4))
@given(expressions.filter(lambda each: len(str(each)) > 30), operands, operands)
def test_compiled(expression, first, second):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *inputs: evaluate(expression, *inputs), backend="aot_eager", fullgraph=True
    )
    check(compiled, expression, first, second)


@pytest.mark.integration
@pytest.mark.parametrize("layout", [CSR, pytest.param(BSC, marks=when_thorough)], ids=str)
def test_one_graph_serves_every_size(layout):
    def everything(a, b, x):
        steps = [step(a, x) for step in UNARY.values()] + [step(a, b) for step in BINARY.values()]
        return sum(step.to_dense() for step in steps)

    torch.compiler.reset()
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(everything, backend=backend, fullgraph=True, dynamic=True)
    for side in (8, 10, 14):
        dense = (torch.randn(2, 2, side, side).double() - 0.5).relu()
        a, b = (tse.to_ragged(each, layout, 2 if layout == BSC else None) for each in dense)
        check_against_dense(compiled, everything, a, b, torch.randn(side).double())
    assert backend.frame_count <= 2
