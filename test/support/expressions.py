"""Everyday expressions in torch's spelling, for a sparse or a strided (..., 4, 6) tensor."""

import torch
from torch.nn import functional

import torch_sparse_ext as tse


def ramp(*shape):
    return (torch.arange(torch.Size(shape).numel()) * 7 % 5 - 1).double().view(shape)


def other(s):
    """A second operand of the same kind and shape, with another pattern and no gradient."""
    x = (ramp(4, 6) * (ramp(6, 4).T > 0)).expand(s.shape).contiguous()
    return like(s, x)


def like(s, x):
    if s.layout == torch.strided:
        return x
    blocksize = (2, 2) if s.layout in (torch.sparse_bsr, torch.sparse_bsc) else None
    if isinstance(s, torch.Tensor):
        return x.to_sparse(layout=s.layout, blocksize=blocksize)
    return tse.to_ragged(x, s.layout, blocksize)


def columns(s):
    """A sparse (..., 6, 4) operand."""
    return like(s, ramp(6, 4).relu().expand(*s.shape[:-2], 6, 4).contiguous())


def matrix(s):
    return s if s.dim() == 2 else s[0]


def bool_product(a, b):
    return a.double() @ b.double() > 0 if a.layout == torch.strided else a @ b


def index(*numbers):
    return torch.tensor(numbers)


CONVERSIONS = {
    "to_dense": lambda s: s.to_dense(),
    "to COO": lambda s: s.to_sparse(),
    "to CSR": lambda s: s.to_sparse_csr(),
    "to CSC": lambda s: s.to_sparse_csc(),
    "to BSR": lambda s: s.to_sparse_bsr((1, 2)),
    "to BSC": lambda s: s.to_sparse_bsc((2, 3)),
}

SHAPES = {
    "cast": lambda s: s.float(),
    "clone": lambda s: s.clone(),
    "reshape": lambda s: s.reshape(1, 2, -1, 3),
    "reshape to a vector": lambda s: s.reshape(-1) if isinstance(s, torch.Tensor) else s.view(-1),
    "view": lambda s: s.view(-1, 4),
    "flatten": lambda s: s.flatten(0, 1),
    "unflatten": lambda s: s.unflatten(-1, (2, 3)),
    "permute": lambda s: s.permute(*range(s.dim())[::-1]),
    "transpose": lambda s: s.transpose(0, -1),
    "mT": lambda s: s.mT,
    "t": lambda s: matrix(s).t(),
    "movedim": lambda s: s.movedim(0, -1),
    "unsqueeze": lambda s: s.unsqueeze(1),
    "squeeze": lambda s: s.unsqueeze(0).squeeze(),
    "squeeze one": lambda s: s.unsqueeze(0).squeeze(0).squeeze((0, 1)),
    "expand": lambda s: s.expand(2, *s.shape),
    "pad": lambda s: functional.pad(s, (1, 2, -1, 4)),
    "zeros_like": lambda s: torch.zeros_like(s),
}

SUBSCRIPTS = {
    "s[1]": lambda s: s[1],
    "s[1:3]": lambda s: s[1:3],
    "s[:]": lambda s: s[:],
    "s[..., 2]": lambda s: s[..., 2],
    "s[..., 1::2]": lambda s: s[..., 1::2],
    "s[None]": lambda s: s[None],
    "s[i, j]": lambda s: matrix(s)[1, 2],
    "s[rows]": lambda s: s[index(1, 0, -1)],
    "s[..., columns]": lambda s: s[..., index(5, 0, 0)],
    "s[..., mask]": lambda s: s[..., ramp(6) > 0],
    "s[rows, columns]": lambda s: s[..., index(0, 3, 3, 1), index(1, -1, -1, 2)],
    "index_select": lambda s: s.index_select(-1, index(4, 1, 1)),
    "narrow": lambda s: s.narrow(-1, 1, 4),
    "split": lambda s: s.split(4, -1)[1],
    "split by sizes": lambda s: s.split([1, 3], -2)[1],
    "chunk": lambda s: s.chunk(2, 0)[0],
    "unbind": lambda s: s.unbind(0)[1],
    "diagonal": lambda s: torch.diagonal(s, 1, -2, -1),
    "torch's diagonal": lambda s: torch.diagonal(s),
    "tril": lambda s: s.tril(),
    "triu": lambda s: s.triu(1),
    "cat": lambda s: torch.cat([s, other(s)]),
    "cat columns": lambda s: torch.cat([other(s), s], -1),
    "stack": lambda s: torch.stack([s, other(s)]),
    "stack within": lambda s: torch.stack([s, s], 1),
    "block_diag": lambda s: torch.block_diag(matrix(s), matrix(s)),
}

PRODUCTS = {
    "s @ x": lambda s: s @ ramp(6, 3),
    "s @ v": lambda s: s @ ramp(6),
    "x @ s": lambda s: ramp(3, 4) @ s,
    "v @ s": lambda s: ramp(4) @ s,
    "s @ batch": lambda s: s @ ramp(2, 6, 3),
    "s @ t": lambda s: s @ columns(s),
    "a part of s @ t": lambda s: (s @ columns(s))[..., 1:],
    "bool @": lambda s: bool_product(s > 0, ramp(6, 3) > 0),
    "bool @ sparse": lambda s: bool_product(s > 0, columns(s) > 0),
    "bmm": lambda s: torch.bmm(s, ramp(2, 6, 3)) if s.dim() == 3 else torch.mm(s, ramp(6, 3)),
    "mv": lambda s: torch.mv(matrix(s), ramp(6)),
    "addmm": lambda s: torch.addmm(ramp(3), matrix(s), ramp(6, 3), beta=2, alpha=3),
    "addmm on the right": lambda s: torch.addmm(ramp(6), ramp(3, 4), matrix(s)),
    "sparse.mm": lambda s: (torch.mm if s.layout == torch.strided else torch.sparse.mm)(
        matrix(s), ramp(6, 3)
    ),
    "linear": lambda s: functional.linear(s, ramp(3, 6), ramp(3)),
    "linear by it": lambda s: functional.linear(ramp(2, 3, 6), matrix(s), ramp(4)),
    "einsum": lambda s: torch.einsum("...ij,kj->k...i", s, ramp(3, 6)),
    "einsum of two": lambda s: torch.einsum("...ij,...ik->...kj", s, other(s)),
    "tensordot": lambda s: torch.tensordot(s, ramp(6, 2, 4), ([-1, -2], [0, 2])),
    "kron": lambda s: torch.kron(s, matrix(other(s))),
    "kron with strided": lambda s: torch.kron(ramp(2, 3), s),
}

ARITHMETIC = {
    "s + t": lambda s: s + other(s),
    "s - t": lambda s: s - other(s),
    "x + s": lambda s: ramp(*s.shape) + s,
    "s + x": lambda s: s + ramp(6),
    "x - s": lambda s: ramp(4, 6) - s,
    "s * t": lambda s: s * other(s),
    "s * x": lambda s: s * ramp(*s.shape),
    "row * s": lambda s: ramp(6) * s,
    "s * 2": lambda s: s * 2,
    "s / 2": lambda s: s / 2,
    "s / x": lambda s: s / (ramp(4, 1) + 2),
    "-s": lambda s: -s,
    "abs": lambda s: s.abs(),
    "relu": lambda s: s.relu(),
    "tanh": lambda s: s.tanh(),
    "sin": lambda s: s.sin(),
    "gelu": lambda s: functional.gelu(s),
    "leaky_relu": lambda s: functional.leaky_relu(s),
    "s ** 2": lambda s: s**2,
    "clamp": lambda s: s.clamp(-1, 1.5),
    "s > 1": lambda s: s > 1,
    "s != t": lambda s: s != other(s),
    "maximum": lambda s: torch.maximum(s, other(s)),
    "where": lambda s: torch.where(ramp(6) > 0, s, 0),
    "where it is": lambda s: torch.where(s > 0, s, 0.0),
    "masked_fill": lambda s: s.masked_fill(ramp(4, 1) > 0, 0),
    "equal": lambda s: torch.tensor([torch.equal(s, s.clone()), torch.equal(s, other(s))]),
    "allclose": lambda s: torch.tensor([torch.allclose(s, s * c) for c in (1 + 1e-9, 2)]),
}

REDUCTIONS = {
    "sum": lambda s: s.sum(),
    "sum of rows": lambda s: s.sum(-1),
    "sum, keepdim": lambda s: s.sum(0, keepdim=True),
    "mean": lambda s: s.mean(),
    "mean of columns": lambda s: s.mean(-2),
    "amax": lambda s: s.amax(-1),
    "amin": lambda s: s.amin(0),
    "max": lambda s: s.max(),
    "max of rows": lambda s: s.max(-1).values,
    "min's indices": lambda s: s.min(0, keepdim=True).indices,
    "argmax": lambda s: s.argmax(),
    "argmin": lambda s: s.argmin(-1),
    "var": lambda s: s.var(-1),
    "std": lambda s: s.std(correction=0),
    "norm": lambda s: s.norm(),
    "norm of rows": lambda s: torch.norm(s, 1, -1),
    "vector_norm": lambda s: torch.linalg.vector_norm(s, 3, (0, -1)),
    "normalize": lambda s: functional.normalize(s, dim=-1),
    "any": lambda s: s.any(-1),
    "all": lambda s: s.all(),
    "count_nonzero": lambda s: s.count_nonzero(0),
    "nonzero": lambda s: s.nonzero(),
    "trace": lambda s: matrix(s).trace(),
}

ON_ANY_ARRAY = SHAPES | SUBSCRIPTS | PRODUCTS | ARITHMETIC | REDUCTIONS
EXPRESSIONS = CONVERSIONS | ON_ANY_ARRAY
