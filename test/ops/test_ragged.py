import math
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader

import oracle
import strategies
import torch_sparse_ext as tse
from devices import error_start
from oracle import BSR, COMPRESSED, COO, CSC, CSR, dense_of, stored_in
from strategies import Case, cases, every_kind, name_of

ragged_cases = cases(kinds=[(layout, True) for layout in COMPRESSED])


@given(ragged_cases)
def test_attributes(device, case):
    r = case.build()
    assert (r.shape, r.layout, r.dtype) == (case.shape, case.layout, case.dtype)
    assert (r.blocksize, r.dense_dim) == (case.blocksize, len(case.dense_shape))
    assert r.device == torch.empty(0).device
    cells = stored_in(r.with_values(torch.ones(r.values.shape[: r.values.dim() - r.dense_dim])))
    assert r.nse.dtype == torch.int64
    assert torch.equal(r.nse, cells.sum((-2, -1)) // math.prod(case.blocksize or ()))


@given(ragged_cases)
def test_transposing_copies_nothing(device, case):
    r = case.build()
    row = len(case.sparse_shape) - 2
    oracle.assert_means(r.mT, dense_of(r).transpose(row, row + 1))
    assert [a.data_ptr() for a in oracle.arrays_of(r.mT)] == [
        a.data_ptr() for a in oracle.arrays_of(r)
    ]


@given(ragged_cases.filter(lambda case: len(case.sparse_shape) > 2), st.data())
def test_indexing_the_batch(device, case, data):
    r = case.build()
    ends = st.none() | st.integers(-7, 7)
    part = slice(data.draw(ends), data.draw(ends))
    oracle.assert_means(r[part], dense_of(r)[part], stored_in(r)[part])
    for index in range(-len(r), len(r)):
        oracle.assert_means(r[index], dense_of(r)[index], stored_in(r)[index])
    assert len(list(r)) == case.shape[0]


@given(cases(min_dims=2).filter(lambda case: len(case.sparse_shape) >= 2), st.data())
def test_stack(device, case, data):
    densities = data.draw(st.lists(st.sampled_from([0.0, 0.3, 1.0]), min_size=1, max_size=4))
    parts = [
        case.but(density=density, seed=seed, index_dtype=data.draw(strategies.index_dtypes)).build()
        for seed, density in enumerate(densities)
    ]
    r = tse.stack(parts)
    assert r.layout == (CSR if case.layout == COO else case.layout)
    oracle.assert_means(
        r, *(torch.stack([of(part) for part in parts]) for of in (dense_of, stored_in))
    )


@pytest.mark.parametrize("first", every_kind((4, 6)), ids=name_of)
def test_stack_takes_the_layout_of_the_first(device, first):
    parts = [case.build() for case in (first, *every_kind((4, 6), (1, 3)))]
    r = tse.stack(parts)
    assert r.blocksize == first.blocksize
    oracle.assert_means(r, torch.stack([dense_of(part) for part in parts]))


@pytest.mark.integration
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_stack_collates_in_workers(context):
    matrices = [Case(CSC, (5, 4), ragged=True, seed=seed).build() for seed in range(6)]
    loader = DataLoader(
        matrices, 3, collate_fn=tse.stack, num_workers=2, multiprocessing_context=context
    )
    batches = [dense_of(batch) for batch in loader]
    oracle.assert_same(torch.cat(batches), torch.stack([dense_of(matrix) for matrix in matrices]))


def test_to_changes_the_dtype_of_the_values_alone(device):
    r = Case(BSR, (2, 4, 4), blocksize=(2, 2), ragged=True, index_dtype=torch.int32).build()
    for moved in (r.to(torch.float32), r.to(r.device, torch.float32), r.to(torch.ones(1))):
        assert (moved.dtype, moved.plain_indices.dtype) == (torch.float32, torch.int32)
        oracle.assert_means(moved, dense_of(r))
    assert all(array.is_meta for array in oracle.arrays_of(r.to("meta")))
    for copy in (r.clone(), r.to(copy=True)):
        assert not {a.data_ptr() for a in oracle.arrays_of(copy)} & {
            a.data_ptr() for a in oracle.arrays_of(r)
        }


def test_with_values_takes_another_dense_shape(device):
    r = Case(CSR, (2, 3, 3), ragged=True).build()
    pairs = r.with_values(torch.stack([r.values, -r.values], 1))
    oracle.assert_means(pairs, torch.stack([dense_of(r), -dense_of(r)], -1))
    with pytest.raises(RuntimeError, match="with_values: expected values whose shape starts with"):
        r.with_values(r.values[1:])


@pytest.mark.parametrize(
    ("changes", "detail"),
    [
        ({"compressed_indices": [0, 1]}, "compressed_indices of shape [3]"),
        ({"compressed_indices": [0, 3, 2]}, "compressed_indices"),
        ({"plain_indices": [0, 3]}, "plain_indices must be within the size"),
        ({"plain_indices": [0.0, 1.0]}, "int32 or int64"),
        ({"values": [1.0]}, "as many indices as values"),
        ({"shape": (6,)}, "at least 2 dimensions"),
        ({"layout": COO}, "CSR, CSC, BSR or BSC"),
        ({"layout": BSR}, "blocksize"),
    ],
)
def test_the_constructor_checks_its_arguments(host_device, changes, detail):
    good = {
        "compressed_indices": [0, 1, 2],
        "plain_indices": [0, 2],
        "values": [1.0, 2],
        "shape": (2, 3),
        "layout": CSR,
    }
    arguments = {
        k: torch.tensor(v) if isinstance(v, list) else v for k, v in (good | changes).items()
    }
    start = error_start(host_device, "RaggedSparse")
    with pytest.raises(RuntimeError, match=f"{start}.*{re.escape(detail)}"):
        tse.RaggedSparse(**arguments)


def test_where_only_a_tensor_will_do():
    r = tse.to_ragged(torch.eye(2), CSR)
    with pytest.raises(TypeError, match="expected a tensor here, got a RaggedSparse"):
        tse.masked_matmul(r, r, torch.eye(2))


@pytest.mark.parametrize(
    "use",
    [
        np.asarray,
        np.array,
        bool,
        float,
        torch.tensor,
        torch.as_tensor,
        lambda r: 0.0 == r,  # noqa: SIM300
        lambda r: r == r.clone(),
        lambda r: r == torch.eye(2),
        lambda r: torch.eye(2) != r,
        lambda r: np.eye(2) == r,
        lambda r: np.eye(2) + r,
        lambda r: 1 in r,
        lambda r: tse.stack([r])[np.False_],
        lambda r: tse.stack([r])[False],
    ],
)
def test_no_protocol_falls_back_to_a_wrong_default(use):
    with pytest.raises(TypeError):
        use(tse.to_ragged(torch.eye(2), CSR))


def test_it_is_hashable_and_differs_from_what_is_no_array():
    r = tse.to_ragged(torch.eye(2), CSR)
    assert {r: 1, r.clone(): 2}[r] == 1
    assert r != None and r != "text" and r in [None, r]  # noqa: E711
    with pytest.raises(TypeError, match=r"to_dense\(\) or to_scipy\(\)"):
        np.asarray(r)


@pytest.mark.parametrize("case", every_kind((3, 2, 4, 4))[5:], ids=name_of)
def test_iteration_has_one_backward_step_for_all_items(device, case):
    r = case.build()
    r.values.requires_grad_()
    items = list(r)
    for item, dense, stored in zip(items, dense_of(r.detach()), stored_in(r), strict=True):
        oracle.assert_means(item.detach(), dense, stored)
    assert len({item.values.grad_fn for item in items}) == 1
    oracle.assert_means(next(reversed(r)).detach(), dense_of(r.detach())[-1])


@pytest.mark.parametrize("case", every_kind((1, 4, 4)), ids=name_of)
def test_numpy_integers_are_like_pythons(case):
    s, one, two = case.build(), np.int64(1), np.int32(2)
    r = tse.to_ragged(s, BSR, two, dense_dim=np.int64(0))
    results = [
        (tse.reshape(s, (two, np.int8(-1))), (2, 8)),
        (tse.reshape(s, np.array([8, 2])), (8, 2)),
        (r.reshape(two, 8), (2, 8)),
        (tse.permute(s, np.array([1, 0, 2])), (4, 1, 4)),
        (tse.transpose(s, np.int64(0), two), (4, 4, 1)),
        (tse.flatten(s, one, two), (1, 16)),
        (tse.unflatten(s, one, np.array([2, -1])), (1, 2, 2, 4)),
        (tse.squeeze(s, np.int64(0)), (4, 4)),
        (tse.unsqueeze(s, one), (1, 1, 4, 4)),
        (tse.softmax(s, one), (1, 4, 4)),
        (r[np.int64(0)], (4, 4)),
        (r[np.int64(0) : one], (1, 4, 4)),
        (tse.RaggedSparse(*oracle.arrays_of(r), np.array([1, 4, 4]), BSR), (1, 4, 4)),
        (tse.RaggedSparse.from_triplets(torch.ones(1), [[0], [0]], (two, one)), (2, 1)),
    ]
    for result, shape in results:
        assert result.shape == shape
        assert {type(size) for size in result.shape} == {int}


@pytest.mark.parametrize("coalesced", [True, False])
@pytest.mark.parametrize("hybrid", [False, True])
def test_vectors_stack_into_a_matrix(device, coalesced, hybrid):
    shapes = ((), (5,)) if hybrid else ((5,), ())
    rows = [Case(COO, *shapes, coalesced=coalesced, seed=seed).build() for seed in range(3)]
    oracle.assert_means(tse.stack(rows), torch.stack([dense_of(row) for row in rows]))


def test_repr():
    r = tse.to_ragged(torch.tensor([[[0.0, 5], [0, 0]], [[2, 6], [0, 3]]]), BSR, (1, 1))
    assert repr(r) == (
        "RaggedSparse(shape=(2, 2, 2), layout=torch.sparse_bsr, blocksize=(1, 1), nse=[1, 3], "
        "dtype=torch.float32, entries={(0, 0, 1): 5, (1, 0, 0): 2, (1, 0, 1): 6, (1, 1, 1): 3})"
    )
    assert "total_nse=4, dtype=torch.float32, device='meta'" in repr(r.to("meta"))


def test_it_is_a_pytree():
    r = Case(CSC, (2, 3, 4), ragged=True).build()
    leaves, spec = pytree.tree_flatten({"r": r})
    assert list(map(id, leaves)) == list(map(id, oracle.arrays_of(r)))
    spec = pytree.treespec_loads(pytree.treespec_dumps(spec))
    oracle.assert_means(pytree.tree_unflatten(leaves, spec)["r"], dense_of(r))
