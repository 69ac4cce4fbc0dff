"""Random calls of the public functions: each is the function, its oracle, and other operands."""

import math

import torch

import calls
import oracle
import strategies
import torch_sparse_ext as tse
from oracle import BLOCKED, COMPRESSED, COO, LAYOUTS

from . import inputs
from .inputs import maybe_damaged


def random_format(rng, layouts=LAYOUTS):
    layout = rng.choice(layouts)
    if layout not in BLOCKED:
        return layout, None
    return layout, maybe_damaged(rng, (rng.choice([1, 1, 2]), rng.choice([1, 1, 3])))


# Each gives the function, its reference on (dense, stored), and its other tensors.
def to_dense(rng, case):
    return tse.to_dense, lambda dense, stored: dense


def convert(rng, case):
    ragged, through_dense = rng.random() < 0.5, rng.random() < 0.4
    layout, blocksize = random_format(rng, COMPRESSED if ragged else LAYOUTS)
    options = {"dense_dim": maybe_damaged(rng, rng.choice([0, len(case.dense_shape)]))}
    if layout != COO:
        options["index_dtype"] = maybe_damaged(rng, rng.choice([None, torch.int32, torch.int64]))
        if not ragged and rng.random() < 0.3:
            options["nse"] = maybe_damaged(rng, rng.randrange(12))
    return (
        lambda s: calls.convert(
            tse.to_dense(s) if through_dense else s, layout, blocksize, ragged, **options
        ),
        lambda dense, stored: dense,
    )


def masked_from_the_front(dense, keep):
    return dense * keep.reshape(*keep.shape, *[1] * (dense.dim() - keep.dim()))


def mask(rng, case):
    options, through_dense = random_format(rng, COMPRESSED), rng.random() < 0.5
    return (
        lambda s, keep: tse.to_ragged(tse.to_dense(s) if through_dense else s, *options, mask=keep),
        lambda dense, stored, keep: masked_from_the_front(dense, keep),
        torch.rand(case.sparse_shape) < 0.5,
    )


def reshape(rng, case):
    shape, rest = [], math.prod(case.shape)
    for _ in range(rng.randint(1, 3)):
        shape.append(rng.choice(strategies.divisors(rest)))
        rest //= shape[-1]
    shape = maybe_damaged(rng, [*shape, rng.choice([rest, -1])])
    layout, blocksize = random_format(rng) if rng.random() < 0.5 else (None, None)
    return (
        lambda s: tse.reshape(s, shape, layout=layout, blocksize=blocksize),
        lambda dense, stored: dense.reshape(shape),
    )


def permute(rng, case):
    dims = maybe_damaged(rng, rng.sample(range(len(case.shape)), len(case.shape)))
    return lambda s: tse.permute(s, dims), lambda dense, stored: dense.permute(dims)


def shape_function(rng, case):
    a, b = (maybe_damaged(rng, rng.randint(-2, 1)) for _ in range(2))
    name, arguments = rng.choice(
        [
            ("flatten", (a, b)),
            ("transpose", (a, b)),
            ("squeeze", (a,)),
            ("unsqueeze", (a,)),
            ("unflatten", (a, (1, -1))),
        ]
    )
    return (
        lambda s: getattr(tse, name)(s, *arguments),
        lambda dense, stored: getattr(torch, name)(dense, *arguments),
    )


def from_triplets(rng, case):
    ragged = rng.random() < 0.5
    options = *random_format(rng, COMPRESSED if ragged else LAYOUTS), ragged

    def function(s):
        s = s if s.layout == COO else tse.to_sparse_coo(s)
        return calls.from_triplets(s._values(), s._indices(), s.shape, *options)

    return function, lambda dense, stored: dense


def stack(rng, case):
    return lambda s: tse.stack([s, s]), lambda dense, stored: torch.stack([dense, dense])


def subscript(rng, case):
    def function(s):
        r = tse.stack([s, s])
        return tse.RaggedSparse(*oracle.arrays_of(r), r.shape, r.layout)[index]

    items = [0, -1, slice(1, None), slice(None), slice(0, 3, 2), None]
    index = [maybe_damaged(rng, rng.choice(items)) for _ in range(rng.randint(1, 3))]
    if rng.random() < 0.4:
        index[-1] = maybe_damaged(rng, rng.choice([torch.tensor([1, -1, 0]), torch.rand(2) < 0.5]))
    index = (..., index[-1]) if rng.random() < 0.3 else tuple(index)
    return function, lambda dense, stored: torch.stack([dense, dense])[index]


def matmul(rng, case):
    order = rng.choice([1, -1])
    inner = (case.shape or (1,))[-1 if order == 1 else max(-2, -len(case.shape))]
    shape = rng.choice(
        [(inner,), (inner, inputs.size(rng))[::order], (*case.shape[:-2], *(inner, 1)[::order])]
    )
    return (
        lambda s, other: tse.matmul(*(s, other)[::order]),
        lambda dense, stored, other: torch.matmul(*(dense, oracle.wide(other))[::order]),
        strategies.random_values(shape, case.dtype, exact=True),
    )


def masked_matmul(rng, case):
    def reference(dense, stored, x, y):
        product = oracle.wide(x) @ oracle.wide(y)
        return product * (dense != 0 if is_bool else stored)

    def function(s, x, y):
        nonlocal is_bool
        is_bool = s.dtype == torch.bool
        return tse.masked_matmul(x, y, s)

    is_bool = False
    *batch, rows, columns = (1,) * (2 - len(case.shape)) + case.shape
    depth = inputs.size(rng)
    shapes = (*rng.choice([batch, [2, *batch]]), rows, depth), (depth, columns)
    return (
        function,
        reference,
        *(strategies.random_values(shape, case.dtype, exact=True) for shape in shapes),
    )


def softmax(rng, case):
    dim = maybe_damaged(rng, rng.randint(-len(case.shape), 0))
    return (
        lambda s: tse.to_dense(tse.softmax(s, dim)),
        lambda dense, stored: oracle.softmax_of(dense, stored, dim),
    )


def partner(rng, case, shape):
    """A sound sparse tensor in any layout, and its dense twin."""
    layout, ragged = rng.choice(strategies.KINDS if len(shape) >= 2 else strategies.KINDS[:1])
    sides = tuple(rng.choice(strategies.divisors(size)) for size in shape[-2:])
    blocksize = sides if layout in BLOCKED else None
    other = strategies.Case(layout, shape, (), blocksize, ragged, dtype=case.dtype).build()
    return other, oracle.dense_of(other)


def with_two_sparse(rng, case):
    name, order = rng.choice(["add", "mul", "matmul"]), rng.choice([1, -1])
    shape = case.shape[rng.randint(0, 1) :]
    if name == "matmul":
        shape = (*case.shape[-1:], inputs.size(rng)) if order == 1 else (2, *case.shape[-2:][:1])
    other, twin = partner(rng, case, shape)
    return (
        lambda s: getattr(tse, name)(*(s, other)[::order]),
        lambda dense, stored: getattr(torch, name)(*(dense, twin)[::order]),
    )


def with_a_strided(rng, case):
    name, shape = rng.choice(["add", "mul"]), [rng.choice([1, size]) for size in case.shape]
    return (
        getattr(tse, name),
        lambda dense, stored, x: getattr(torch, name)(dense, oracle.wide(x)),
        strategies.random_values(shape, case.dtype, exact=True),
    )


def reduction(rng, case):
    name, keepdim = rng.choice(["sum", "mean", "amax", "amin"]), rng.random() < 0.5
    dims = maybe_damaged(rng, rng.sample(range(len(case.shape)), rng.randint(0, len(case.shape))))
    return (
        lambda s: getattr(tse, name)(s, dims, keepdim),
        lambda dense, stored: getattr(dense, name)(dims, keepdim),
    )


def largest_term(rng, case):
    def reference(dense, stored, x):
        terms = dense * oracle.wide(x)  # Narrow integers wrap only after they are compared.
        lowest = -math.inf if terms.is_floating_point() else torch.iinfo(terms.dtype).min
        terms = torch.nn.functional.pad(terms.masked_fill(~stored, lowest), (0, 1))
        terms[..., -1] = lowest
        return terms.amax(-1).where(stored.any(-1), 0)

    return (
        lambda s, x: tse.matmul(s, x.flatten(), reduce="amax"),
        lambda dense, stored, x: reference(dense, stored, x.flatten()),
        strategies.random_values(case.shape[-1:], case.dtype, exact=True),
    )


def index_select(rng, case):
    dim = maybe_damaged(rng, rng.randint(-len(case.shape), 0))
    return (
        lambda s, index: tse.index_select(s, dim, index),
        lambda dense, stored, index: dense.index_select(dim, index),
        torch.randint(2, (inputs.size(rng),)),
    )


def along_a_diagonal(first, second):
    """Unlike torch's block_diag, this takes a batch, which a damaged shape may make."""
    pad = torch.nn.functional.pad
    (rows, columns), (more_rows, more_columns) = first.shape[-2:], second.shape[-2:]
    return pad(first, (0, more_columns, 0, more_rows)) + pad(second, (columns, 0, rows, 0))


def join(rng, case):
    dim, (other, twin) = rng.randint(-len(case.shape), 0), partner(rng, case, case.shape)
    if len(case.shape) == 2 == len(case.sparse_shape) and rng.random() < 0.5:
        return lambda s: tse.block_diag(s, other), lambda dense, _: along_a_diagonal(dense, twin)
    return lambda s: tse.cat([s, other], dim), lambda dense, stored: torch.cat([dense, twin], dim)


def diagonals(rng, case):
    name, offset = rng.choice(["diagonal", "tril", "triu"]), maybe_damaged(rng, rng.randint(-2, 2))

    def function(s):
        nonlocal row
        row = max(len(s.shape) - oracle.dense_dim_of(s), 2) - 2
        return getattr(tse, name)(s, offset)

    def reference(dense, stored):
        matrices, near = dense.movedim((row, row + 1), (-2, -1)), min(max(offset, -99), 99)
        if name == "diagonal":
            return matrices.diagonal(near, -2, -1).movedim(-1, row)
        return getattr(matrices, name)(near).movedim((-2, -1), (row, row + 1))

    row = 0
    return function, reference


def planned(rng, case):
    layout, blocksize = random_format(rng, COMPRESSED)

    def function(s):
        s = s if s.layout == COO else tse.to_sparse_coo(s)
        return tse.TripletPlan(s._indices(), s.shape, layout=layout, blocksize=blocksize)(
            s._values()
        )

    return function, lambda dense, stored: dense


def sparse_mask(rng, case):
    (other, _), options = partner(rng, case, case.shape), random_format(rng, COMPRESSED)

    def reference(dense, stored):
        keep = oracle.stored_in(other)
        sizes = zip(dense.shape[::-1], keep.shape[::-1], strict=False)
        broadcasts = all(a == b or 1 in (a, b) for a, b in sizes)
        return dense * keep if broadcasts else masked_from_the_front(dense, keep)

    return lambda s: tse.to_ragged(s, *options, mask=other), reference


def attention(rng, case):
    def function(s, q, k, v):
        # `bool` keeps any damage, but cannot bring indices back from the meta device.
        converts = isinstance(s, tse.RaggedSparse) and not (
            s.compressed_indices.is_meta or s.plain_indices.is_meta
        )
        return tse.attention(q, k, v, s.bool() if converts else s, is_causal=is_causal)

    def reference(dense, stored, q, k, v):
        q, k, v = (each.double() for each in (q, k, v))
        shared = max(len(each) if each.dim() == 3 else 1 for each in (k, v))
        if shared > 1 and q.dim() > 2 and q.shape[-3] > shared:
            k, v = (
                each.expand(shared, -1, -1).repeat_interleave(q.shape[-3] // shared, 0)
                for each in (k, v)
            )
        allowed = dense[..., : q.shape[-2], : k.shape[-2]] != 0
        scores = q @ k.mT / math.sqrt(max(q.shape[-1], 1))
        scores, allowed = torch.broadcast_tensors(scores, allowed.tril() if is_causal else allowed)
        return oracle.softmax_of(scores, allowed, -1) @ v if scores.numel() else scores @ v

    *batch, rows, columns = (1,) * (2 - len(case.shape)) + case.shape
    depth, is_causal = inputs.size(rng), rng.random() < 0.3
    shapes = (*batch, rows, depth), (columns, depth), (columns, inputs.size(rng))
    return function, reference, *(torch.randn(shape).double() for shape in shapes)


def in_torchs_spelling(rng, case):
    dim, order = maybe_damaged(rng, rng.randint(-len(case.shape), 0)), rng.choice([1, 2, 3])
    margins = maybe_damaged(rng, [rng.randint(-1, 2) for _ in range(4)])
    function = rng.choice(
        [
            lambda x: x.var(dim, correction=0),
            lambda x: torch.linalg.vector_norm(x, order, dim),
            lambda x: x.argmax(dim),
            lambda x: x.min(dim).values,
            lambda x: x.count_nonzero(dim),
            lambda x: x.nonzero(),
            lambda x: torch.kron(x, x[(slice(2),) * x.dim()]),
            lambda x: torch.einsum("...ij,...kj->...ki", x, x),
            lambda x: torch.nn.functional.pad(x, margins),
            lambda x: x[..., [0, -1], [1, 0]],
            lambda x: torch.where(x > 0, x, 0),
        ]
    )

    def on_ragged(s):
        r = tse.to_ragged(s, keep_zeros=True)
        return r if r.dtype.is_complex else function(r.double())

    return on_ragged, lambda dense, _: dense if dense.is_complex() else function(dense.double())


def pooling(rng, case):
    dims = maybe_damaged(rng, rng.sample(range(len(case.shape)), rng.randint(0, len(case.shape))))
    return lambda s: tse.sum(s, dims, layout=COO), lambda dense, stored: dense.sum(dims)


def topk(rng, case):
    k, dim = maybe_damaged(rng, rng.randint(0, 3)), rng.randint(-len(case.shape), 0)

    def reference(dense, stored):
        keys = dense.double().masked_fill(~stored, -math.inf)
        return dense * (keys.argsort(dim=dim, descending=True, stable=True).argsort(dim) < k)

    return lambda s: tse.topk(s, k, dim), reference


MAKERS = [
    *(in_torchs_spelling, in_torchs_spelling, pooling, topk),
    *(with_two_sparse, with_two_sparse, with_a_strided, reduction, largest_term, index_select),
    *(join, diagonals, planned, sparse_mask, attention),
    *(to_dense, convert, convert, mask, reshape, reshape, permute, shape_function, from_triplets),
    *(stack, subscript, matmul, matmul, masked_matmul, softmax),
]
