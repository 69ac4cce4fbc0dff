"""Small inputs that sparse libraries are known to get wrong, in every layout."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import oracle
import torch_sparse_ext as tse
from calls import as_leaf, convert, from_triplets, gradient_as_dense
from oracle import BLOCKED, BSR, COO, CSR, dense_of
from strategies import KINDS, kind_name

A = [[0.0, 5, 0], [7, 0, 2]]
X = [[1.0, 2], [3, 4], [5, 6]]
W = [[1.0, 2], [3, 4]]
R = [[[0.0, 5], [0, 0]], [[2, 6], [0, 3]]]


class Kind:
    """A layout, as a torch tensor or ragged. Blocks are 1x1, so every kind has one pattern."""

    def __init__(self, layout, ragged):
        self.layout, self.ragged = layout, ragged
        self.options = layout, 1 if layout in BLOCKED else None, ragged
        self.pads = layout != COO and not ragged

    def of(self, x, **options):
        return convert(torch.as_tensor(x), *self.options, **options)

    def of_triplets(self, values, indices, size, index_dtype=torch.int64):
        indices = torch.tensor(indices, dtype=index_dtype)
        return from_triplets(torch.as_tensor(values), indices, size, *self.options)


@pytest.fixture(params=KINDS, ids=kind_name)
def kind(request, device):
    return Kind(*request.param)


def coordinates(s):
    return tse.to_sparse_coo(s).indices().T.tolist()


@pytest.mark.parametrize("x", [[[[1.0, 2]], [[0, 4]]], [[[1.0, 0]], [[3, 4]]], R])
def test_nse_varies(kind, x):
    x = torch.tensor(x)
    s = kind.of(x)
    oracle.assert_means(s, x, x != 0)
    assert torch.equal(tse.to_dense(s), x)
    if kind.ragged:
        assert torch.equal(s.nse, (x != 0).sum((1, 2)))


@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 0, 4)])
def test_no_matrices(kind, shape):
    s = kind.of(torch.zeros(shape))
    oracle.assert_valid(s)
    assert s.shape == tse.to_dense(s).shape == shape


def test_what_is_zero(kind):
    assert coordinates(kind.of([[-0.0, math.nan, 0, 1]])) == [[0, 1], [0, 3]]


@pytest.mark.parametrize(("shape", "dense_dim"), [((1, 2, 1, 2), 1), ((4,), 0)])
def test_dimensions_of_size_one(device, shape, dense_dim):
    s = tse.reshape(torch.eye(2).to_sparse(1), shape)
    oracle.assert_means(s, torch.eye(2).reshape(shape))
    assert s.dense_dim() == dense_dim


def test_hybrid(device):
    x = torch.randn(2, 3, 4, 5, 6)
    s = x.to_sparse(3)
    result = tse.reshape(s, (3, 8, 5, 6))
    oracle.assert_means(result, x.reshape(3, 8, 5, 6))
    assert result.sparse_dim() == 2
    assert result._values().data_ptr() == s._values().data_ptr()


def test_rank_changes(kind):
    s, expected = kind.of(A), [[0, 5], [0, 7], [0, 2]]
    assert dense_of(tse.reshape(s, (3, 2))).tolist() == expected
    assert dense_of(tse.reshape(s, (1, 3, 2))).tolist() == [expected]
    assert dense_of(tse.reshape(s, (6,), layout=COO)).tolist() == [0, 5, 0, 7, 0, 2]


def test_flat_index_past_32_bits(kind):
    big = kind.of_triplets([1.0], [[69999], [69998]], (70000, 70000), torch.int32)
    assert coordinates(tse.reshape(big, (35000, 140000))) == [[34999, 139998]]
    assert coordinates(tse.reshape(big, (4900000000, 1), layout=COO)) == [[4899999998, 0]]


def test_size_zero(kind):
    empty = kind.of(torch.zeros(0, 6))
    assert tse.reshape(empty, (3, -1)).shape == (3, 0)
    with pytest.raises(RuntimeError, match="cannot infer -1"):
        tse.reshape(empty, (0, -1))
    with pytest.raises(RuntimeError, match="6 elements"):
        tse.reshape(kind.of(A), (0, 6))


def test_a_stored_zero_stays_and_gets_its_gradient(kind):
    values = torch.tensor([0.0, 1], requires_grad=True)
    s = tse.reshape(kind.of_triplets(values, [[0, 1], [2, 1]], (2, 3)), (3, 2))
    assert coordinates(s) == [[1, 0], [2, 0]]
    tse.to_dense(s).backward(torch.tensor(X))
    assert values.grad.tolist() == [3, 5]


def test_one_huge_value(kind):
    expected = torch.zeros(3, 4)
    expected[0, 0] = 9.034914e23
    oracle.assert_means(kind.of_triplets([9.034914e23], [[0], [0]], (3, 4)), expected)


def test_edge_order(kind):
    values = torch.ones(3, requires_grad=True)
    s = kind.of_triplets(values, [[0, 0, 0], [2, 0, 1]], (1, 3))
    tse.matmul(s, torch.tensor([[10.0], [20], [30]])).sum().backward()
    assert values.grad.tolist() == [30, 10, 20]


def test_repeated_index(kind):
    s = kind.of_triplets([3.0, 4], [[0, 0], [1, 1]], (1, 3))
    assert tse.matmul(s, torch.tensor(X)).tolist() == [[21, 28]]


def test_batched_product_and_its_gradient(kind):
    s, leaf = as_leaf(kind.of(R))
    product = tse.matmul(s, torch.tensor(W))
    assert product.tolist() == [[[15, 20], [0, 0]], [[20, 28], [9, 12]]]
    product.sum().backward()
    grad = gradient_as_dense(s, leaf.grad)
    if kind.pads:  # A leaf's padding is stored like any other entry.
        grad *= torch.tensor(R) != 0
    assert grad.tolist() == [[[0, 7], [0, 0]], [[3, 7], [0, 7]]]


def test_broadcast(kind):
    x = torch.tensor(X)
    product = tse.matmul(kind.of(A), torch.stack([x, -x]))
    assert product.tolist() == [[[15, 20], [17, 26]], [[-15, -20], [-17, -26]]]


def test_gradient_memory_follows_the_nse(kind):
    values = torch.ones(2, requires_grad=True)
    huge = kind.of_triplets(values, [[0, 199999], [5, 7]], (200000, 200000))
    with torch.profiler.profile(profile_memory=True) as profile:
        tse.matmul(huge, torch.ones(200000, 2)).sum().backward()
    assert values.grad.tolist() == [2, 2]
    sizes = [max(e.self_cpu_memory_usage, e.self_device_memory_usage) for e in profile.events()]
    assert 1e6 < sum(sizes) < 1e8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("length", [600, 4096])
def test_half_precision_accumulates_in_float32(kind, dtype, length):
    ones = torch.ones(length, 2, dtype=dtype)
    assert tse.matmul(kind.of(ones.T[:1]), ones).tolist() == [[length, length]]


def test_missing_times_infinity(kind):
    assert tse.matmul(kind.of(R[0]), torch.tensor([[math.inf], [1]])).tolist() == [[5], [0]]


def test_batched_masked_product(kind):
    pattern = torch.tensor(R) != 0
    x, y = (torch.randn(2, 2, 2, requires_grad=True) for _ in range(2))
    actual = tse.to_dense(tse.masked_matmul(x, y, kind.of(pattern)))
    expected = (x @ y) * pattern
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.sum(), (x, y)) for out in (actual, expected))
    )


def test_softmax_gradient(kind):
    x = torch.tensor([[1.0, 2], [3, 5]], requires_grad=True)
    tse.to_dense(tse.softmax(kind.of(x), dim=-1))[0, 0].backward()
    torch.testing.assert_close(x.grad, torch.tensor([[0.1966, -0.1966], [0, 0]]), rtol=0, atol=1e-4)


def test_padded_attention(kind):
    allowed = (torch.rand(3, 8, 8) < torch.tensor([0.1, 0.4, 0.8]).view(3, 1, 1)) | torch.eye(
        8
    ).bool()
    mask = convert(allowed, kind.layout, 2 if kind.layout in BLOCKED else None, kind.ragged)
    q, k, v = inputs = [torch.randn(3, 8, 4, requires_grad=True) for _ in range(3)]
    actual = tse.matmul(tse.softmax(tse.masked_matmul(q, k.mT, mask, scale=0.5, fill=-math.inf)), v)
    expected = scaled_dot_product_attention(q, k, v, allowed)
    torch.testing.assert_close(actual, expected)
    weights = torch.randn(3, 8, 4)
    torch.testing.assert_close(
        *(torch.autograd.grad(out, inputs, weights) for out in (actual, expected))
    )


@pytest.mark.parametrize(("layout", "blocksize"), [(CSR, None), (BSR, 1)])
def test_pruning_holds(device, layout, blocksize):
    weight = torch.tensor(R)
    layer = tse.nn.SparseLinear.from_dense(weight, layout=layout, blocksize=blocksize)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        layer(torch.randn(2, 5, 2)).square().sum().backward()
        optimizer.step()
    trained = layer.weight().to_dense()
    assert torch.equal(trained != 0, weight != 0)
    assert torch.equal(trained != weight, weight != 0)
