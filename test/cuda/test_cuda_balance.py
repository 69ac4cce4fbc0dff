"""No thread block of a long launch has much of its work, on even input or with one huge line."""

import pytest
import torch

import devices
import torch_sparse_ext as tse
from calls import as_leaf
from oracle import BSR, COO, CSC, CSR

PROCESSORS = 132  # An H100's.
SHORT = 100_000  # Instructions of a warp that one block may have, however little the others do.
LONG = 3_000_000  # Of a whole launch: a few microseconds of a full H100.
SIDE = 2**15


def pattern(kind, side=SIDE, block=None, dtype=torch.float32):
    """A batch of two matrices with `side` entries in all, which one line may have."""
    places = torch.arange(side)
    matrices = places % 2 if kind == "even" else torch.zeros_like(places)
    rows = torch.randint(side, (side,)) if kind != "one line" else torch.full_like(places, 7)
    grid = tse.RaggedSparse.from_triplets(
        torch.ones(side), (matrices, rows, places), (2, side, side)
    )
    values = torch.randn(side, *[block, block] * bool(block)).to(dtype)
    shape = 2, side * (block or 1), side * (block or 1)
    indices = grid.compressed_indices, grid.plain_indices
    return tse.RaggedSparse(*indices, values, shape, BSR if block else CSR)


def with_backward(function, r):
    r, leaf = as_leaf(r)
    x = torch.randn(r.shape[-1], 4).to(r.dtype).requires_grad_()
    out = function(r, x)
    out = out.values if isinstance(out, tse.RaggedSparse) else out
    torch.autograd.grad(out, (leaf, x), out.detach(), allow_unused=True)


def assert_balanced(call):
    with devices.loads_on(PROCESSORS) as loads:
        call()
    assert loads
    assert [load for load in loads if load.most_work > max(SHORT, load.work / 50)] == []
    assert [load for load in loads if load.work > LONG and load.blocks < 2 * PROCESSORS] == []


OPERATORS = {
    "reshape": lambda r, _: r.reshape(4, -1),
    "permute": lambda r, _: tse.permute(r, (2, 0, 1)),
    "to CSC": lambda r, _: tse.to_ragged(r, CSC),
    "to BSR": lambda r, _: tse.to_ragged(r, BSR, 2),
    "to COO": lambda r, _: tse.to_ragged(tse.reshape(r, r.shape, layout=COO), CSR),
    "padding": lambda r, _: tse.to_ragged(r.to_padded(), CSR),
    "matmul": lambda r, x: r @ x,
    "a vector": lambda r, x: r @ x[:, 0],
    "from the right": lambda r, x: x.mT @ r,
    "amax product": lambda r, x: tse.matmul(r, x, reduce="amax"),
    "masked_matmul": lambda r, x: tse.masked_matmul(x, x.mT, r),
    "softmax": lambda r, _: tse.softmax(r),
    "sum": lambda r, _: r.sum(),
    "row sums": lambda r, _: r.sum(2),
    "column sums": lambda r, _: r.mT.sum(2) + r.sum(1),
    "row maxima": lambda r, _: r.amax(2),
    "+": lambda r, _: r + r.mT,
    "*": lambda r, x: r * r[0] * x[:, 0],
    "subscripts": lambda r, _: r[:, 3:, ::2].tril(),
    "index_select": lambda r, _: r.index_select(1, torch.tensor([7, 3, 7])),
    "cat": lambda r, _: tse.cat([r, r], 2),
    "diagonal": lambda r, _: r.diagonal(),
    "var": lambda r, _: r.var(2),
    "log_softmax": lambda r, _: r.log_softmax(2),
    "topk": lambda r, _: tse.topk(r, 2),
}


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["even", "one line"])
@pytest.mark.parametrize("name", OPERATORS)
def test_operators_on_single_elements(emulation, name, kind):
    r = pattern(kind)
    assert_balanced(lambda: with_backward(OPERATORS[name], r))


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["even", "one line"])
@pytest.mark.parametrize("is_left", [False, True])
def test_products_with_a_sparse_diagonal(emulation, kind, is_left):
    def product(r, x):
        diagonal = tse.to_ragged(tse.diag(x[:, 0]), CSR)
        return r @ diagonal if is_left else diagonal @ r

    r = pattern(kind, 6000)[0]
    assert_balanced(lambda: with_backward(product, r))


@pytest.mark.integration
@pytest.mark.parametrize("name", ["softmax", "sum", "row sums", "row maxima"])
def test_cheap_operators_on_a_longer_line(emulation, name):
    r = tse.to_ragged(torch.rand(1, 1, 2**19) + 1, CSR)
    assert_balanced(lambda: with_backward(OPERATORS[name], r))


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["even", "one line"])
@pytest.mark.parametrize("with_offs", [False, True])
def test_products_of_blocks(emulation, kind, with_offs):
    layer = tse.nn.SparseLinear(pattern(kind, 4096, 16, torch.bfloat16))
    x = torch.randn(8, layer.in_features).bfloat16()
    assert_balanced(lambda: layer(x, torch.tensor([5, 8])) if with_offs else layer(x))


@pytest.mark.integration
def test_many_repeats_of_one_position(emulation):
    count = 2**20
    s = tse.from_triplets(torch.ones(count), torch.zeros(1, count, dtype=torch.int64), (1,))
    assert_balanced(lambda: tse.to_sparse_coo(s))


@pytest.mark.integration
@pytest.mark.parametrize("block", [1, 32])
def test_the_gradient_of_a_small_weight_over_many_tokens(emulation, block):
    r = tse.to_ragged(
        torch.eye(32).bfloat16(), BSR if block > 1 else CSR, block if block > 1 else None
    )
    x = torch.randn(2**16, 32).bfloat16()
    assert_balanced(lambda: tse.masked_matmul(x.mT, x, r))


@pytest.mark.integration
def test_decoding(emulation):
    q, (k, v) = torch.randn(4, 1, 16).bfloat16(), torch.randn(2, 1, 2**15, 16).bfloat16()
    mask = tse.window_mask(1, 2**15, 2**15)
    assert_balanced(lambda: tse.attention(q, k, v, mask))


@pytest.mark.integration
@pytest.mark.parametrize("shape", [(2, 2**19), (2**10, 2**10)], ids=str)
def test_conversion_and_compact_layers(emulation, shape):
    weight, x = torch.randn(shape).relu().bfloat16(), torch.randn(1, shape[1]).bfloat16()

    def call():
        layer = tse.nn.SparseLinear.from_dense(weight, layout=CSR, compact=True)
        return layer(x), layer.weight().to_dense()

    assert_balanced(call)


@pytest.mark.integration
@pytest.mark.parametrize(("depth", "tokens"), [(64, 1), (2048, 16), (64, 64), (512, 512)])
def test_a_layer_of_4096_rows_fills_the_gpu(emulation, depth, tokens):
    weight, x = torch.randn(4096, depth).relu().bfloat16(), torch.randn(tokens, depth).bfloat16()
    layer = tse.nn.SparseLinear.from_dense(weight, layout=CSR, compact=True)
    with devices.loads_on(PROCESSORS) as loads:
        layer(x)
    assert [load.blocks for load in loads if "multiply" in load.kernel] == [2 * PROCESSORS]


@pytest.mark.integration
def test_attention_with_a_global_token(emulation):
    allowed = torch.eye(512, dtype=torch.bool)
    allowed[0], allowed[:, 0] = True, True
    grid = tse.to_ragged(allowed, CSR)
    blocks = torch.ones(len(grid.values), 16, 16, dtype=torch.bool)
    mask = tse.RaggedSparse(grid.compressed_indices, grid.plain_indices, blocks, (8192, 8192), BSR)
    x = torch.randn(8192, 8).bfloat16().requires_grad_()
    assert_balanced(lambda: tse.attention(x, x, x, mask).sum().backward())


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["even", "one line"])
@pytest.mark.parametrize("method", [tse.linalg.cg, tse.linalg.gmres])
def test_iterations(emulation, method, kind):
    r = pattern(kind)[0] * 1e-6
    A, b = r + r.mT + tse.eye(SIDE), torch.randn(SIDE)
    assert_balanced(lambda: method(A, b, rtol=1e-2))
