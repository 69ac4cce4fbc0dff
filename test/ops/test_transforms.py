"""torch.func, forward mode and vectorize=True, each against the same transform of dense code."""

import itertools
import math

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional
from torch.testing import assert_close

import oracle
import torch_sparse_ext as tse
from layers import DenseTwin, sparse_layer
from oracle import BSC, BSR, COMPRESSED, COO, CSC, CSR, dense_of, stored_in
from strategies import Case, every_kind, name_of

pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")

SHAPE = (2, 4, 4)
RAGGED = every_kind(SHAPE)[5:]
M = [[0.0, 3, 0, 0], [1, 0, 0, 4], [0, 0, 0, 0], [0, 2, 5, 0]]


def keep():
    return torch.arange(32).view(SHAPE) % 3 > 0


def triplets(values):
    indices = torch.arange(3 * values.numel()).view(3, -1) % 2
    ours = tse.RaggedSparse.from_triplets(values.flatten(), indices, SHAPE, layout=BSC, blocksize=2)
    return ours.to_dense()


def dense_triplets(values):
    i, j, k = torch.arange(3 * values.numel()).view(3, -1) % 2
    places = torch.nn.functional.one_hot(i * 16 + j * 4 + k, 32).double()
    return (values.flatten() @ places).view(SHAPE)


def masked(x, y, mask):
    return tse.masked_matmul(x, y, mask, scale=0.5).to_dense()


# Each takes (r, x), and its twin (the dense r, x, where r stores).
OPERATIONS = {
    "to_dense": (lambda r, x: r.to_dense() * x, lambda a, x, stored: a * x),
    "r @ x": (lambda r, x: r @ x, lambda a, x, stored: a @ x),
    "x @ r": (lambda r, x: x @ r, lambda a, x, stored: x @ a),
    "shared x": (lambda r, x: r @ x[0] + x[1] @ r, lambda a, x, stored: a @ x[0] + x[1] @ a),
    "shared r": (lambda r, x: r[1] @ x + x @ r[0].mT, lambda a, x, stored: a[1] @ x + x @ a[0].mT),
    "vectors": (
        lambda r, x: r @ x[0, 0] + x[1, 1] @ r,
        lambda a, x, stored: a @ x[0, 0] + x[1, 1] @ a,
    ),
    "masked_matmul": (
        lambda r, x: masked(x, r @ x, r) + masked(x[0], x[1], r),
        lambda a, x, stored: (x @ (a @ x) + x[0] @ x[1]) * stored * 0.5,
    ),
    "softmax": (
        lambda r, x: sum(tse.softmax(r, dim) @ x for dim in range(3)),
        lambda a, x, stored: sum(oracle.softmax_of(a, stored, dim) @ x for dim in range(3)),
    ),
    "shapes": (
        lambda r, x: tse.permute(r.reshape(4, 2, 4), (1, 2, 0)) @ x,
        lambda a, x, stored: a.reshape(4, 2, 4).permute(1, 2, 0) @ x,
    ),
    "layouts": (
        lambda r, x: tse.to_ragged(tse.to_ragged(r, BSR, (4, 1)), CSC) @ x,
        lambda a, x, stored: a @ x,
    ),
    "mask": (
        lambda r, x: (
            tse.to_ragged(x, BSR, 2, mask=keep()) @ tse.to_ragged(r, CSR, mask=keep()).to_dense()
        ),
        lambda a, x, stored: (x * keep()) @ (a * keep()),
    ),
    "triplets": (lambda r, x: r @ triplets(x), lambda a, x, stored: a @ dense_triplets(x)),
    "batches": (lambda r, x: tse.stack(reversed(r)) @ x, lambda a, x, stored: a.flip(0) @ x),
}


def other(x):
    """Another pattern, with the values of x."""
    return tse.to_ragged(x, CSC, mask=keep())


def planned(values):
    indices = torch.arange(3 * values.numel()).view(3, -1) % 2
    return tse.TripletPlan(indices, SHAPE, layout=BSR, blocksize=2)(values.flatten()).to_dense()


def largest(terms, stored, dim):
    return torch.where(stored, terms, -100).amax(dim) * stored.any(dim)


def joined(r, q):
    rows = torch.cat([r[:, [3, 0, 3], 1:], q[:, :1, [2, 2, 0]]], 1)
    return torch.cat([rows, r.tril()[..., torch.tensor([True, False, False, False])]], 2)


ARRAY_OPERATIONS = {
    "arithmetic": (
        lambda r, x: ((r - other(x)).tanh() * x[0, 0] + r * other(x) + r[0] * other(x)).to_dense(),
        lambda a, x, stored: (a - x * keep()).tanh() * x[0, 0] + (a + a[0]) * x * keep(),
    ),
    "reductions": (
        lambda r, x: (r * x).sum(2) * r.mean(1) + r.amax(2, stored_only=True) + r.sum(0).amin(0),
        lambda a, x, stored: (a * x).sum(2) * a.mean(1) + largest(a, stored, 2) + a.sum(0).amin(0),
    ),
    "indexing": (
        lambda r, x: tse.block_diag(joined(r, other(x))).to_dense() * r.diagonal()[..., None],
        lambda a, x, stored: joined(a, x * keep()) * a.diagonal(0, 1, 2)[..., None],
    ),
    "sparse x sparse": (
        lambda r, x: (r @ other(x) @ tse.diag(x[0, 0])).to_dense(),
        lambda a, x, stored: a @ (x * keep()) * x[0, 0],
    ),
    "amax and mean": (
        lambda r, x: tse.matmul(r, x, reduce="amax") * tse.matmul(r, x, reduce="mean"),
        lambda a, x, stored: (
            largest(a[..., None] * x[:, None], stored[..., None], 2)
            * (a @ x / stored.sum(2, keepdim=True).clamp(min=1))
        ),
    ),
    "plan": (lambda r, x: r @ planned(x), lambda a, x, stored: a @ dense_triplets(x)),
}


def dual(f, v, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(
            f(forward_ad.make_dual(v, v.cos()), forward_ad.make_dual(x, x.sin()))
        ).tangent


def loss(f):
    return lambda *inputs: f(*inputs).sin().sum()


def several(tensor):
    return torch.stack([tensor, -tensor, tensor.cos()], -1)


BOTH = (0, 1)
TRANSFORMS = {
    "grad": lambda f, v, x: func.grad(loss(f), BOTH)(v, x),
    "vjp": lambda f, v, x: func.vjp(f, v, x)[1](f(v, x)),
    "jvp": lambda f, v, x: func.jvp(f, (v, x), (v.cos(), x.sin())),
    "jacrev": lambda f, v, x: func.jacrev(f, BOTH)(v, x),
    "jacfwd": lambda f, v, x: func.jacfwd(f, BOTH)(v, x),
    "hessian": lambda f, v, x: func.hessian(loss(f), BOTH)(v, x),
    "reverse over forward": lambda f, v, x: func.jacrev(func.jacfwd(loss(f), BOTH), BOTH)(v, x),
    "vmap over values": lambda f, v, x: func.vmap(f, (-1, None))(several(v), x),
    "vmap over x": lambda f, v, x: func.vmap(f, (None, -1))(v, several(x)),
    "vmap twice": lambda f, v, x: func.vmap(func.vmap(f, (-1, None)), (None, -1))(
        several(v), several(x)
    ),
    "vmap of grad": lambda f, v, x: func.vmap(func.grad(loss(f), BOTH), (None, -1))(v, several(x)),
    "grad of vmap": lambda f, v, x: func.grad(loss(func.vmap(f, (-1, None))), BOTH)(several(v), x),
    "forward mode": dual,
    "vectorize": lambda f, v, x: functional.jacobian(f, (v, x), vectorize=True),
    "vectorize forward": lambda f, v, x: functional.jacobian(
        f, (v, x), vectorize=True, strategy="forward-mode"
    ),
    "vectorize hessian": lambda f, v, x: functional.hessian(loss(f), (v, x), vectorize=True),
}


def densifier(r):
    """Plain torch code from values like those of `r` to the dense tensor."""
    position, _ = oracle.cells_of(r)
    places = torch.nn.functional.one_hot(position, math.prod(r.shape)).double()
    return lambda values: (values.flatten() @ places).view(r.shape)


EVERY_OPERATION = OPERATIONS | ARRAY_OPERATIONS


@pytest.mark.parametrize(
    ("operation", "case"),
    [*itertools.product(OPERATIONS, RAGGED), *itertools.product(ARRAY_OPERATIONS, RAGGED[::3])],
    ids=lambda each: each if isinstance(each, str) else name_of(each),
)
def test_ragged(device, case, operation):
    ours, twin = EVERY_OPERATION[operation]
    r, x = case.build(exact=False), torch.randn(SHAPE).double()
    dense, stored = densifier(r), stored_in(r)
    for name, transform in TRANSFORMS.items():
        actual = transform(lambda v, x: ours(r.with_values(v), x), r.values, x)
        expected = transform(lambda v, x: twin(dense(v), x, stored), r.values, x)
        assert_close(actual, expected, msg=lambda message, name=name: f"{name}: {message}")


@pytest.mark.parametrize(
    "case",
    [*every_kind(SHAPE)[:5], *every_kind((4, 4))[:5], Case(COO, SHAPE, coalesced=False)],
    ids=name_of,
)
def test_a_constant_torch_tensor(device, case):
    s, x = case.build(exact=False), torch.randn(SHAPE).double()
    a, stored = dense_of(s), stored_in(s)

    def ours(y, x):
        scores = tse.softmax(tse.masked_matmul(x, y, s))
        return (
            tse.matmul(s, x)
            + tse.matmul(y, tse.transpose(s, -1, -2))
            + tse.matmul(scores, x)
            + tse.to_dense(s)
        )

    def twin(y, x):
        return a @ x + y @ a.mT + oracle.softmax_of(x @ y, stored, -1) @ x + a

    for name, transform in TRANSFORMS.items():
        actual, expected = (transform(f, x[0].cos(), x) for f in (ours, twin))
        assert_close(actual, expected, msg=lambda message, name=name: f"{name}: {message}")


def test_known_values(device):
    r, x = tse.to_ragged(torch.tensor(M), CSR), torch.tensor([1.0, 2, 3, 4])
    assert func.grad(lambda x: (r @ x).sum())(x).tolist() == [1, 5, 5, 4]
    assert func.jvp(lambda x: r @ x, (x,), (x,))[1].tolist() == [6, 17, 0, 19]
    assert functional.jacobian(lambda x: r @ x, x, vectorize=True).tolist() == M


def test_a_coo_tensor_as_an_argument(device):
    s, x = torch.tensor(M).to_sparse(), torch.ones(4)
    assert func.grad(lambda x, s: tse.matmul(s, x).sum())(x, s).tolist() == [1, 5, 5, 4]
    with pytest.raises(RuntimeError, match=r"matmul: .*use a RaggedSparse"):
        func.grad(lambda s: tse.matmul(s, x).sum())(s)


def test_the_pattern_of_a_strided_tensor_follows_its_primal(device):
    x = torch.tensor(M)
    for jacobian in (func.jacfwd, func.jacrev):
        actual = jacobian(lambda x: tse.to_ragged(x, CSC).to_dense())(x)
        assert torch.equal(actual.view(16, 16), (x != 0).flatten().float().diag())


def test_what_cannot_be_transformed_says_so(device):
    x = torch.tensor([M, M])
    with pytest.raises(RuntimeError, match=r"to_ragged: vmap cannot .* mask"):
        func.vmap(lambda x: tse.to_ragged(x, CSR).values)(x)
    with pytest.raises(RuntimeError, match=r"to_sparse_csr: .*use a RaggedSparse"):
        func.grad(lambda x: tse.to_dense(tse.to_sparse_csr(x)).sum())(x)
    with pytest.raises(RuntimeError, match=r"from_triplets: .*not over indices"):
        func.vmap(lambda i: tse.RaggedSparse.from_triplets(x[0, 0], i, (4, 4)).values)(
            torch.zeros(3, 2, 4, dtype=torch.int64)
        )


def test_vmap_over_the_values_of_a_mask(device):
    r, x = RAGGED[3].build(), torch.randn(SHAPE).double()
    flags = torch.rand(3, *r.values.shape) < 0.5

    def function(values):
        return tse.masked_matmul(x, x, r.with_values(values), fill=7).to_dense()

    assert_close(func.vmap(function)(flags), torch.stack([function(each) for each in flags]))


@pytest.mark.parametrize("operation", EVERY_OPERATION)
def test_vmap_over_nothing(device, operation):
    r, x = RAGGED[3].build(), torch.randn(SHAPE).double()
    ours = EVERY_OPERATION[operation][0]
    out = func.vmap(lambda v: ours(r.with_values(v), x))(r.values.new_empty(0, *r.values.shape))
    assert out.shape == (0, *ours(r, x).shape)


@pytest.mark.parametrize("layout", COMPRESSED, ids=str)
@pytest.mark.parametrize("shape", [(8, 6), (3, 8, 6)])
def test_per_sample_gradients_run_batched(device, layout, shape):
    layer = sparse_layer(shape, layout).double()

    def gradients(module, samples):
        def sample_loss(parameters, x):
            return func.functional_call(module, parameters, x).sin().sum()

        x = torch.linspace(-1, 1, samples * 12).view(samples, 2, 6).double()
        with torch.profiler.profile() as profile:
            result = func.vmap(func.grad(sample_loss), (None, 0))(
                dict(module.named_parameters()), x
            )
        return result, sum(event.name == "sparse_ext::_sample" for event in profile.events())

    (actual, calls), (expected, _) = gradients(layer, 5), gradients(DenseTwin(layer), 5)
    assert_close(
        func.vmap(densifier(layer.weight().detach()))(actual["weight.values"]), expected["weight"]
    )
    assert_close(actual["bias"], expected["bias"])
    assert 0 < calls == gradients(layer, 20)[1]
