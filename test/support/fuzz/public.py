"""The public functions on damaged input, against the dense oracle."""

import math

import torch

import oracle
import torch_sparse_ext as tse
from oracle import COLUMN_MAJOR, COMPRESSED, COO

from . import inputs
from .makers import MAKERS, index_select
from .outcomes import attempt

MOST_CELLS = 10**6  # For the oracle.


def has_meaning(s):
    """Whether the arrays stand for some tensor. Their order and repeats do not matter."""
    *indices, values = oracle.arrays_of(s)
    shape, dense_dim = tuple(s.shape), oracle.dense_dim_of(s)
    sparse_dim = len(shape) - dense_dim
    if min(shape, default=0) < 0 or dense_dim < 0 or sparse_dim < (0 if s.layout == COO else 2):
        return False
    if s.layout == COO:
        fits = values.shape == (s._nnz(), *shape[sparse_dim:])
        return fits and all(
            ((i >= 0) & (i < n)).all() for i, n in zip(indices[0], shape, strict=False)
        )
    offsets, plain = indices
    block = oracle.blocksize_of(s) or ()
    *batch, rows, columns = shape[:sparse_dim]
    height, width = block or (1, 1)
    if height * width == 0 or rows % height or columns % width or plain.dim() == 0:
        return False
    lines, length = (rows // height, columns // width)[:: -1 if s.layout in COLUMN_MAJOR else 1]
    if isinstance(s, tse.RaggedSparse):
        batch, lines = [], lines * math.prod(batch)
    nse = plain.shape[-1]
    return (
        (offsets.shape, plain.shape) == ((*batch, lines + 1), (*batch, nse))
        and values.shape == (*batch, nse, *block, *shape[sparse_dim:])
        and (offsets[..., 0] == 0).all()
        and (offsets[..., -1] == nse).all()
        and (offsets[..., 1:] >= offsets[..., :-1]).all()
        and ((plain >= 0) & (plain.long() < length)).all()
    )


def cells(shape):
    return math.prod(max(size, 1) for size in shape)


def is_wrongly_marked(s):
    """Reshaping COO keeps the entries' order, and with it a false claim to be coalesced."""
    return s.layout == COO and s.is_coalesced() and (oracle.cells_of(s)[0].diff() <= 0).any()


def keeps_narrow_indices(result, s):
    """A ragged batch may be wider than its int32 indices reach. A torch tensor may not, unless the
    operand was such a tensor already."""
    is_ragged = isinstance(s, tse.RaggedSparse)
    if isinstance(result, tse.RaggedSparse) != is_ragged or {result.layout, s.layout} - {
        *COMPRESSED
    }:
        return False
    own, given = (oracle.arrays_of(each)[1] for each in (result, s))
    is_kept = own.is_set_to(given) if is_ragged else own.dtype == given.dtype and own.equal(given)
    return is_kept and max(s.shape) > torch.iinfo(given.dtype).max


def check_answer(result, s, reference, others):
    if math.prod(result.shape) == 0 or result.device.type == "meta" == s.device.type:
        return
    assert has_meaning(s), "malformed input was accepted"
    if keeps_narrow_indices(result, s):
        assert has_meaning(result)
    elif result.layout != torch.strided and not (result.layout == COO and is_wrongly_marked(s)):
        oracle.assert_valid(result)
    if max(cells(s.shape), cells(result.shape)) <= MOST_CELLS:
        actual = oracle.wide(result) if result.layout == torch.strided else oracle.dense_of(result)
        expected = reference(oracle.dense_of(s), oracle.stored_in(s), *others)
        # Integers wrap around, also in the sum of a result's repeats.
        actual, expected = (oracle.wide(each.to(result.dtype)) for each in (actual, expected))
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6, equal_nan=True)


def run_round(rng):
    case = inputs.random_case(rng)
    sound = case.build()
    for _ in range(4):
        s = inputs.damaged_sparse(rng, sound) if rng.random() < 0.75 else sound
        if s is None:
            continue
        maker = rng.choice(MAKERS)
        function, reference, *others = maker(rng, case)
        others = [inputs.maybe_damaged(rng, other) for other in others]
        for device in ("cpu", "emulated"):
            answered, result = attempt(device, function, s, *others)
            if (
                answered
                and maker is index_select
                and not has_meaning(s)
                and s.device.type != "meta"
            ):
                oracle.assert_valid(result)  # The damage lies in lines that it has not read.
            elif answered:
                check_answer(result, s, reference, others)
            yield maker.__name__, answered
