"""Hypothesis strategies. Sparse inputs are put together by hand, not by the operators."""

import math
from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st

import oracle
from oracle import BLOCKED, COLUMN_MAJOR, COMPRESSED, COO, LAYOUTS
from torch_sparse_ext import RaggedSparse

REAL = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
COMPLEX = [torch.complex64, torch.complex128]
INTEGER = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
NUMBERS = REAL + COMPLEX + INTEGER
EVERY_DTYPE = [
    *NUMBERS,
    torch.bool,
    torch.complex32,
    torch.uint16,
    torch.uint32,
    torch.uint64,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
]

when_thorough = pytest.mark.skipif(
    settings().max_examples < 1000, reason="only in the thorough profile"
)

sizes = st.sampled_from([2, 3, 1, 4, 2, 3, 5, 1, 2, 3, 4, 6, 2, 1, 3, 0])
index_dtypes = st.sampled_from([torch.int64, torch.int32])
STRIDINGS = ("contiguous", "transposed", "reversed", "sliced", "offset")
stridings = st.sampled_from(STRIDINGS)


def restrided(tensor, how):
    """The same values, elsewhere in memory."""
    if how == "contiguous" or tensor.dim() == 0:
        return tensor
    if how == "transposed":
        return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor
    if how == "reversed":
        dims = tuple(reversed(range(tensor.dim())))
        return tensor.permute(dims).contiguous().permute(dims)
    if how == "sliced":
        return tensor.new_empty((*tensor.shape[:-1], 2 * tensor.shape[-1]))[..., ::2].copy_(tensor)
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def random_values(shape, dtype, exact=False):
    """With `exact`, small integers, zero among them, whose small sums every dtype holds."""
    if dtype == torch.bool:
        return torch.rand(shape) < 0.7
    if exact or not (dtype.is_floating_point or dtype.is_complex):
        parts = torch.randint(-2 if dtype.is_signed else 0, 3, (*shape, 2)).double()
    else:
        parts = torch.randn((*shape, 2), dtype=torch.float64)
    return (
        (torch.view_as_complex(parts) if dtype.is_complex else parts[..., 0]).to(dtype).contiguous()
    )


@dataclass(frozen=True)
class Case:
    """A recipe for a sparse tensor."""

    layout: torch.layout
    sparse_shape: tuple
    dense_shape: tuple = ()
    blocksize: tuple | None = None
    ragged: bool = False
    coalesced: bool = True
    dtype: torch.dtype = torch.float64
    index_dtype: torch.dtype = torch.int64
    striding: str = "contiguous"
    density: float = 0.5
    seed: int = 0

    @property
    def shape(self):
        return (*self.sparse_shape, *self.dense_shape)

    def but(self, **changes):
        return replace(self, **changes)

    def build(self, exact=True):
        torch.manual_seed(self.seed)
        return self._coo(exact) if self.layout == COO else self._compressed(exact)

    def _values(self, nse_shape, exact):
        shape = (*nse_shape, *(self.blocksize or ()), *self.dense_shape)
        return restrided(random_values(shape, self.dtype, exact), self.striding)

    def _coo(self, exact):
        indices = (torch.rand(self.sparse_shape) < self.density).nonzero()
        if not self.coalesced:
            indices = torch.cat([indices, indices[: (len(indices) + 1) // 2]])
            indices = indices[torch.randperm(len(indices))]
        return torch.sparse_coo_tensor(
            restrided(indices.T.contiguous(), self.striding),
            self._values((len(indices),), exact),
            self.shape,
            is_coalesced=self.coalesced,
        )

    def _compressed(self, exact):
        *batch, rows, columns = self.sparse_shape
        height, width = self.blocksize or (1, 1)
        grid = (rows // height, columns // width)
        lines, length = grid[::-1] if self.layout in COLUMN_MAJOR else grid
        matrices = math.prod(batch)
        scores = torch.rand(matrices, lines * length)
        if self.ragged:
            mask = scores < self.density * (0.25 + 1.5 * torch.rand(matrices, 1))
        else:
            nse = math.ceil(self.density * lines * length)
            mask = scores.argsort(1) < nse
        mask = mask.view(matrices, lines, length)
        counts, plain = mask.sum(2), mask.nonzero()[:, 2]
        counts = counts.flatten() if self.ragged else counts.view(*batch, lines)
        plain = plain if self.ragged else plain.reshape(*batch, nse)
        compressed = torch.nn.functional.pad(counts.cumsum(-1), (1, 0))
        indices = [
            restrided(i.to(self.index_dtype).contiguous(), self.striding)
            for i in (compressed, plain)
        ]
        values = self._values(plain.shape, exact)
        if self.ragged:
            return RaggedSparse(*indices, values, self.shape, self.layout)
        if batch and values.numel() > 0:  # A zero before a matrix's first gap might be padding.
            is_leading = mask.flatten(1).cumprod(1).bool()[mask.flatten(1)].view(plain.shape)
            firsts = values[(..., *[0] * (values.dim() - plain.dim()))]
            wide = firsts.to(torch.complex128 if self.dtype.is_complex else torch.float64)
            firsts.copy_(wide.masked_fill(is_leading & (wide == 0), 1))
        return torch.sparse_compressed_tensor(*indices, values, self.shape, layout=self.layout)


KINDS = [(layout, False) for layout in LAYOUTS] + [(layout, True) for layout in COMPRESSED]


def every_kind(sparse_shape, blocksize=(2, 2), **options):
    """One case for each layout, as a torch tensor and ragged."""
    return [
        Case(
            layout,
            sparse_shape,
            blocksize=blocksize if layout in BLOCKED else None,
            ragged=ragged,
            **options,
        )
        for layout, ragged in KINDS
    ]


def kind_name(kind):
    layout, ragged = kind
    return ("ragged-" if ragged else "") + str(layout).removeprefix("torch.sparse_")


def name_of(case):
    kind = kind_name((case.layout, case.ragged))
    return f"{kind}-{'x'.join(map(str, case.shape))}{'' if case.coalesced else '-uncoalesced'}"


@st.composite
def cases(
    draw, dtypes=EVERY_DTYPE, kinds=KINDS, min_dims=0, most_dense=2, sides=(1, 2, 3), sizes=sizes
):
    layout, ragged = draw(st.sampled_from(kinds))
    dense_shape = tuple(draw(st.lists(sizes, max_size=most_dense))) if draw(st.booleans()) else ()
    fewest = max(min_dims - len(dense_shape), 0) if layout == COO else 2
    shape = draw(st.lists(sizes, min_size=fewest, max_size=4))
    blocksize = None
    if layout in BLOCKED:
        blocksize = (draw(st.sampled_from(sides)), draw(st.sampled_from(sides)))
        shape[-2:] = shape[-2] * blocksize[0], shape[-1] * blocksize[1]
    return Case(
        layout,
        tuple(shape),
        dense_shape,
        blocksize,
        ragged,
        coalesced=layout != COO or draw(st.booleans()),
        dtype=draw(st.sampled_from(dtypes)),
        index_dtype=draw(index_dtypes),
        striding=draw(stridings),
        density=draw(st.sampled_from([0.4, 0.15, 0.8, 1.0, 0.0])),
        seed=draw(st.integers(0, 999)),
    )


def divisors(n):
    return [d for d in range(1, n + 1) if n % d == 0] or [1, 2, 3]


@st.composite
def shapes_like(draw, shape, min_dims):
    """Shapes with the same number of elements."""
    rest = math.prod(shape)
    rank = draw(st.integers(max(min_dims, 0 if rest == 1 else 1), 5))
    result = []
    for _ in range(rank - 1):
        result.append(draw(st.sampled_from(divisors(rest))))
        rest //= result[-1]
    return tuple(draw(st.permutations([*result, rest][:rank])))


@st.composite
def formats_for(draw, shape, layouts=LAYOUTS):
    """A (layout, blocksize, dense_dim) that fits the shape."""
    layout = draw(st.sampled_from([each for each in layouts if each == COO or len(shape) >= 2]))
    dense_dim = draw(st.integers(0, len(shape) - (0 if layout == COO else 2)))
    blocksize = None
    if layout in BLOCKED:
        matrix = shape[len(shape) - dense_dim - 2 :][:2]
        blocksize = tuple(draw(st.sampled_from(divisors(size))) for size in matrix)
    return layout, blocksize, dense_dim


def with_values(s, values):
    """The same pattern with other values, as a tensor outside any graph if it is torch's."""
    if isinstance(s, RaggedSparse):
        return s.with_values(values)
    indices = oracle.arrays_of(s)[:-1]
    if s.layout == COO:
        return torch.sparse_coo_tensor(*indices, values, s.shape, is_coalesced=s.is_coalesced())
    return torch.sparse_compressed_tensor(*indices, values, s.shape, layout=s.layout)


# Those with gradients come twice, since they check more.
ARITHMETIC = [torch.float64, torch.float64, torch.complex128, *NUMBERS, torch.bool]
RAGGED_KINDS = KINDS[5:]


@st.composite
def cases_of_shape(draw, shape, dtypes=(torch.float64,), kinds=KINDS, dense_dim=None):
    layout, ragged = draw(st.sampled_from([k for k in kinds if k[0] == COO or len(shape) >= 2]))
    most_dense = len(shape) - (0 if layout == COO else 2)
    if dense_dim is None:
        dense_dim = draw(st.sampled_from([0, 0, 0, 1, 2]))
    sparse_dim = len(shape) - min(dense_dim, most_dense)
    matrix = shape[:sparse_dim][-2:]
    return Case(
        layout,
        tuple(shape[:sparse_dim]),
        tuple(shape[sparse_dim:]),
        tuple(draw(st.sampled_from(divisors(n))) for n in matrix) if layout in BLOCKED else None,
        ragged,
        coalesced=layout != COO or draw(st.booleans()),
        dtype=draw(st.sampled_from(dtypes)),
        index_dtype=draw(index_dtypes),
        density=draw(st.sampled_from([0.4, 0.15, 0.8, 1.0, 0.0])),
        seed=draw(st.integers(0, 999)),
    )


@st.composite
def broadcasting(draw, shape):
    """A shape that broadcasts against it."""
    if draw(st.booleans()):
        return tuple(shape)
    own = [draw(st.sampled_from([n, 1, 3 if n == 1 else n])) for n in (1, *shape)]
    return tuple(own[draw(st.integers(0, min(2, len(own)))) :])
