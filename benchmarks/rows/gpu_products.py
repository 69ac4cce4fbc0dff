"""Products and reductions at a GPU's sizes, on even patterns and on those with one huge line."""

import itertools
import math

import torch

import torch_sparse_ext as tse

from ..workload import Contender, Workload, gpu_row
from . import inputs
from .products import by_triton, stacked
from .structure import BSR, CSR

DEPTH = 128


def rows_by_block(name, blocks):
    def register(build):
        for block in blocks:
            gpu_row(f"{name}, {block}x{block}", block=block)(build)
        return build

    return register


def pruned_square(setting, block):
    """One matrix that is 70% sparse, with 8,192 on a side at a GPU's usual scale."""
    side = 1024 * setting.scale
    dense = inputs.filled(setting, inputs.rising_mask(1, side, side, 0.3, 0.3, block))[0]
    return dense, tse.to_ragged(dense, BSR if block > 1 else CSR, block if block > 1 else None)


def as_dense(result):
    result = result[0] if isinstance(result, list) else result
    return [result if result.layout == torch.strided else tse.to_dense(result)]


@rows_by_block("70% sparse product", (16, 32, 64, 128))
def product(setting, block):
    dense, r = pruned_square(setting, block)
    other, padded = inputs.randn(setting, 1, len(dense), len(dense) // 4), r.to_padded()
    peers = {
        "dense": Contender(lambda: dense @ other),
        **by_triton(setting, "bsr_dense_mm", [padded], other),
    }
    flops = 2 * r.values.numel() * other.shape[-1]
    return Workload(Contender(lambda: r @ other), peers, stacked, flops=flops)


@rows_by_block("70% sparse masked product", (16, 32, 64, 128))
def masked_product(setting, block):
    dense, r = pruned_square(setting, block)
    x, y = (inputs.randn(setting, len(dense), DEPTH) for _ in range(2))
    mask = dense != 0
    peers = {
        "dense, not masked": Contender(lambda: x @ y.mT),
        **by_triton(setting, "sampled_addmm", [r.to_padded()], [x], [y.mT], beta=0.0),
    }
    return Workload(
        Contender(lambda: tse.masked_matmul(x, y.mT, r)),
        peers,
        lambda result: [as_dense(result)[0] * mask],
        flops=2 * r.values.numel() * DEPTH,
    )


@rows_by_block("softmax", (1, 32))
def softmax(setting, block):
    dense, r = pruned_square(setting, block)
    scores = dense.masked_fill(dense == 0, -math.inf)
    peers = {"dense": Contender(lambda: scores.softmax(-1))}
    if block > 1:
        peers |= by_triton(setting, "bsr_softmax", [r.to_padded()])
    indices = r.nbytes - r.values.nbytes
    ours = Contender(lambda: tse.softmax(r))
    return Workload(ours, peers, as_dense, input_bytes=r.values.nbytes, shared_bytes=indices)


@gpu_row("row maxima of 100M entries", reduce=lambda x: x.amax(1))
@gpu_row("row sums of 100M entries", reduce=lambda x: x.sum(1))
@gpu_row("sum of 100M entries", reduce=lambda x: x.sum())
def reduction(setting, reduce):
    """A full matrix, so that the peer is torch's own reduction of the same values."""
    dense = torch.rand(1536 * setting.scale, 1024 * setting.scale, dtype=setting.dtype) + 0.5
    r = tse.to_ragged(dense, CSR)
    peers = {"dense": Contender(lambda: reduce(dense))}
    return Workload(Contender(lambda: reduce(r)), peers, input_bytes=dense.nbytes)


def even_and_uneven(setting, block):
    """Two square patterns with the same NSE. In the second, one line has half of it."""
    lines = 65536 * setting.scale // block

    def pattern(rows):
        columns = torch.cat([torch.arange(lines), torch.randint(lines, (lines,))])
        ones = torch.ones(2 * lines)
        grid = tse.RaggedSparse.from_triplets(ones, (rows, columns), (lines, lines))
        shape = (len(grid.values), *[block, block] * (block > 1))
        indices = grid.compressed_indices, grid.plain_indices
        values, side = inputs.randn(setting, *shape), lines * block
        return tse.RaggedSparse(*indices, values, (side, side), BSR if block > 1 else CSR).clone()

    rows = torch.randint(lines, (2 * lines,))
    return pattern(rows), pattern(rows.masked_fill(torch.arange(2 * lines) < lines, lines // 3))


def with_backward(x, out):
    return torch.autograd.grad(out, x, out.detach())


# Each takes the pattern, a strided operand and an even pattern.
ON_A_HUGE_LINE = {
    "product": (1, lambda r, x, _: r @ x),
    "product of 32x32 blocks": (32, lambda r, x, _: r @ x),
    "amax product": (1, lambda r, x, _: with_backward(x, tse.matmul(r, x, reduce="amax"))),
    "sparse x sparse": (1, lambda r, _, even: r @ even),
    "softmax": (1, lambda r, *_: tse.softmax(r)),
    "row sums": (1, lambda r, *_: r.sum(1)),
    "row maxima": (1, lambda r, *_: r.amax(1)),
}


def huge_line(setting, block, operation):
    """It has no peer. The time to compare with is our own on the even pattern."""
    even, uneven = even_and_uneven(setting, block)
    x = inputs.randn(setting, len(even), 64).requires_grad_()
    beside = {"even": Contender(lambda: operation(even, x, even))}
    return Workload(Contender(lambda: operation(uneven, x, even)), beside=beside)


for name, (side, function) in ON_A_HUGE_LINE.items():
    gpu_row(f"one huge line: {name}", block=side, operation=function)(huge_line)


@gpu_row("conjugate gradients to 1e-8")
def conjugate_gradients(setting):
    """In float64, on a grid of 200^3 at a GPU's scale. The peer looks at every eighth residual."""
    side = 25 * setting.scale
    nodes = torch.arange(side**3).view(side, side, side)
    edges = torch.cat(
        [torch.stack([nodes.narrow(d, i, side - 1).flatten() for i in (0, 1)]) for d in range(3)], 1
    )
    indices = torch.cat([edges, edges.flip(0), nodes.flatten().expand(2, -1)], 1).int()
    values = torch.where(indices[0] == indices[1], 6.0, -1.0).double()
    r = tse.RaggedSparse.from_triplets(values, indices, (side**3,) * 2)
    b, padded = torch.randn(side**3, dtype=torch.float64), r.to_padded()

    def solve(matrix):
        x, residual, direction, norm = torch.zeros_like(b), b.clone(), b.clone(), b @ b
        goal = 1e-16 * norm
        for count in itertools.count(1):
            image = matrix @ direction
            step = norm / (direction @ image)
            x.addcmul_(direction, step)
            residual.addcmul_(image, step, value=-1)
            norm, before = residual @ residual, norm
            direction = torch.addcmul(residual, direction, norm / before)
            if count % 8 == 0 and norm <= goal:
                return x

    return Workload(
        Contender(lambda: tse.linalg.cg(r, b, rtol=1e-8)),
        {"cuSPARSE": Contender(lambda: solve(padded))},
    )
