"""A result is a copy or a true view: no call in place on one tensor leaves another half changed."""

import contextlib

import pytest
import torch

import oracle
import torch_sparse_ext as tse
from calls import convert_like
from oracle import COO, CSR, dense_of
from strategies import Case, every_kind, name_of, with_values

CASES = [*every_kind((4, 6)), *every_kind((1, 4, 6))]
each_kind = pytest.mark.parametrize("case", CASES, ids=name_of)

CHANGES = [
    lambda s, other: s.add_(other) if s.is_sparse or s.dim() == 2 else None,  # torch's may crash.
    lambda s, other: s.copy_(other),
    lambda s, other: s.mul_(other),
    lambda s, other: s.zero_(),
    lambda s, other: s.resize_as_sparse_(other).copy_(other),
]


def results_of(s, case):
    layout = CSR if case.layout == COO else case.layout
    return [
        tse.reshape(s, s.shape),
        tse.reshape(s, (-1, 12)),
        tse.reshape(s, (-1,), layout=COO),
        tse.unsqueeze(s, 0),
        tse.permute(s, range(len(s.shape))),
        tse.transpose(s, -1, -2),
        tse.softmax(s),
        tse.masked_matmul(torch.ones(4, 1).double(), torch.ones(1, 6).double(), s),
        tse.stack([s]),
        tse.to_sparse_coo(s),
        tse.to_ragged(s, layout),
        convert_like(s, case.but(ragged=False)),
        tse.to_ragged(s, layout).to_padded(),
    ]


@each_kind
@pytest.mark.parametrize("change", CHANGES)
def test_changing_one_torch_tensor_leaves_the_others(case, change):
    changes = 0
    for changed in range(len(results_of(case.build(), case)) + 1):
        s = case.build()
        others = [s, *results_of(s, case)]
        target = others.pop(changed)
        if isinstance(target, tse.RaggedSparse):
            continue
        own, *before = (dense_of(each) for each in (target, *others))
        like = Case(
            target.layout, target.shape, blocksize=oracle.blocksize_of(target), density=0.7, seed=1
        )
        with contextlib.suppress(RuntimeError):  # torch lacks most for batches.
            change(target, like.build())
            changes += not torch.equal(target.to_dense(), own)
        for other, expected in zip(others, before, strict=True):
            oracle.assert_means(other, expected)
    assert changes >= 2  # Every layout has two results in COO, which takes all of the changes.


@each_kind
def test_scipy_may_drop_the_zeros_of_what_it_was_given(case):
    pytest.importorskip("scipy")
    s = case.build()
    values = oracle.values_of(s).clone()
    values.view(-1)[values.numel() // 2 :] = 0
    sibling = with_values(s, values)
    before = [dense_of(each) for each in (s, sibling)]
    tse.to_scipy(sibling).eliminate_zeros()
    for each, expected in zip((s, sibling), before, strict=True):
        oracle.assert_means(each, expected)


def test_from_scipy_shares_all_arrays_or_none():
    sparse = pytest.importorskip("scipy.sparse")
    m = sparse.csr_array(torch.ones(2, 3).numpy())
    m.indptr = m.indptr.astype("int64")
    s = tse.from_scipy(m)
    m.data[0] = 0
    m.indptr = m.indptr.astype(m.indices.dtype)
    m.eliminate_zeros()
    oracle.assert_means(s, torch.ones(2, 3))
