"""What a sparse tensor means, worked out with plain indexing. It uses none of the operators."""

import math

import torch

from torch_sparse_ext import RaggedSparse

COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
BSR, BSC = torch.sparse_bsr, torch.sparse_bsc
COMPRESSED = (CSR, CSC, BSR, BSC)
LAYOUTS = (COO, *COMPRESSED)
BLOCKED = (BSR, BSC)
COLUMN_MAJOR = (CSC, BSC)


def wide(tensor):
    """In a dtype that holds every value exactly, and that all of torch's operators take."""
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.to(torch.float64 if tensor.is_floating_point() else torch.int64)


def dense_dim_of(s):
    return s.dense_dim if isinstance(s, RaggedSparse) else s.dense_dim()


def values_of(s):
    if isinstance(s, RaggedSparse):
        return s.values
    return s._values() if s.layout == COO else s.values()


def compressed_arrays(s):
    if isinstance(s, RaggedSparse):
        return s.compressed_indices, s.plain_indices, s.values
    if s.layout in COLUMN_MAJOR:
        return s.ccol_indices(), s.row_indices(), s.values()
    return s.crow_indices(), s.col_indices(), s.values()


def arrays_of(s):
    return (s._indices(), s._values()) if s.layout == COO else compressed_arrays(s)


def blocksize_of(s):
    if s.layout not in BLOCKED:
        return None
    end = values_of(s).dim() - dense_dim_of(s)
    return tuple(values_of(s).shape[end - 2 : end])


def cells_of(s):
    """Each stored cell's flat position among the sparse dimensions, and its value."""
    sparse_dim = len(s.shape) - dense_dim_of(s)
    if s.layout == COO:
        position = torch.zeros(s._nnz(), dtype=torch.int64, device=s.device)
        for size, index in zip(s.shape, s._indices(), strict=False):
            position = position * size + index
        return position, s._values()
    compressed, plain, values = compressed_arrays(s)
    height, width = blocksize_of(s) or (1, 1)
    rows, columns = s.shape[sparse_dim - 2 : sparse_dim]
    lines = max(columns // width if s.layout in COLUMN_MAJOR else rows // height, 1)
    line = torch.repeat_interleave(compressed.long().diff().flatten())
    row, column = line % lines, plain.long().flatten()
    if s.layout in COLUMN_MAJOR:
        row, column = column, row
    corner = (line // lines * rows + row * height) * columns + column * width
    within = torch.arange(height)[:, None] * columns + torch.arange(width)
    position = (corner[:, None, None] + within.to(corner.device)).flatten()
    return position, values.reshape(len(position), *s.shape[sparse_dim:])


def _spread(s, position, values):
    cells = math.prod(s.shape[: len(s.shape) - dense_dim_of(s)])
    return values.new_zeros(cells, *values.shape[1:]).index_add(0, position, values).view(s.shape)


def in_whole_blocks(s):
    """`s` itself, unless it is a mask whose last blocks overhang its shape."""
    if (
        not isinstance(s, RaggedSparse)
        or s.dtype != torch.bool
        or s.values.dim() != 3
        or s.dense_dim
    ):
        return s
    sides = [-(-size // side) * side for size, side in zip(s.shape[-2:], s.blocksize, strict=True)]
    is_whole = sides == list(s.shape[-2:])
    return s if is_whole else RaggedSparse(*arrays_of(s), (*s.shape[:-2], *sides), s.layout)


def dense_of(s):
    """In a wide dtype."""
    if (whole := in_whole_blocks(s)) is not s:
        return dense_of(whole)[..., : s.shape[-2], : s.shape[-1]]
    position, values = cells_of(s)
    dense = _spread(s, position, wide(values))
    return dense.clamp(max=1) if s.dtype == torch.bool else dense


def stored_in(s):
    position, values = cells_of(s)
    return _spread(s, position, position.new_ones(values.shape)) > 0


def whole_cells(mask, dense_dim, blocksize=None):
    """Grows a mask to whole dense parts and blocks."""
    if mask.numel() == 0:
        return mask
    sparse_shape = mask.shape[: mask.dim() - dense_dim]
    if blocksize is None:
        grouped = mask.reshape(-1, 1, 1, 1, math.prod(mask.shape[len(sparse_shape) :]))
    else:
        height, width = blocksize
        rows = math.prod(sparse_shape[:-1]) // height
        grouped = mask.reshape(rows, height, sparse_shape[-1] // width, width, -1)
    return grouped.any(dim=(1, 3, 4), keepdim=True).expand(grouped.shape).reshape(mask.shape)


def assert_valid(s):
    """torch's own invariant check. A ragged batch is checked as one tall or wide matrix."""
    arrays = [array.detach().cpu() for array in arrays_of(s)]
    options = {"check_invariants": True, "device": "cpu"}
    if s.layout == COO:
        torch.sparse_coo_tensor(*arrays, s.shape, is_coalesced=s.is_coalesced(), **options)
        return
    shape = list(s.shape)
    if isinstance(s, RaggedSparse):
        batch_dims = len(shape) - s.dense_dim - 2
        matrices, shape = math.prod(shape[:batch_dims]), shape[batch_dims:]
        shape[1 if s.layout in COLUMN_MAJOR else 0] *= matrices
        arrays = [array.clone(memory_format=torch.contiguous_format) for array in arrays]
    torch.sparse_compressed_tensor(*arrays, shape, layout=s.layout, **options)


def assert_same(actual, expected):
    torch.testing.assert_close(wide(actual), wide(expected), rtol=0, atol=0, equal_nan=True)


def assert_means(s, expected, stored=None):
    """`s` is valid and equals `expected`. It stores `stored`, and beyond that only padding."""
    assert_valid(s)
    assert_same(dense_of(s), expected)
    if stored is None:
        return
    stored = whole_cells(stored, dense_dim_of(s), blocksize_of(s))
    if isinstance(s, RaggedSparse) or s.layout == COO:
        assert torch.equal(stored_in(s), stored)
    elif stored.numel() > 0:
        matrices = math.prod(s.shape[: len(s.shape) - dense_dim_of(s) - 2])
        assert (stored_in(s) >= stored).all()
        assert (
            stored_in(s).view(matrices, -1).sum(1) == stored.reshape(matrices, -1).sum(1).max()
        ).all()


def assert_product(actual, exact, magnitude, terms):
    """Within the bound for `terms` roundings in the accumulator and one in the result's dtype.

    `magnitude` is the same product of absolute values.
    """
    assert actual.shape == exact.shape
    if not (actual.is_floating_point() or actual.is_complex()):
        assert torch.equal(actual, exact.to(actual.dtype))
        return
    result = torch.finfo(actual.dtype)
    accumulator = min(result.eps, torch.finfo(torch.float32).eps)
    bound = 2 * (terms + 2) * accumulator * magnitude + result.eps * (exact.abs() + result.tiny)
    assert ((wide(actual) - exact).abs() <= bound).all()


def softmax_of(dense, stored, dim):
    scores = dense.masked_fill(~stored, -math.inf)
    is_empty = (scores == -math.inf).all(dim, keepdim=True)
    return scores.masked_fill(is_empty, 0).softmax(dim).masked_fill(is_empty | ~stored, 0)
