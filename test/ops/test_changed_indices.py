"""However indices are changed, no result is stale and no kernel crashes."""

import copy
import re

import pytest
import torch
from torch.testing import assert_close

import memory
import oracle
import torch_sparse_ext as tse
from devices import emulation, error_start, launched
from oracle import BSR, COMPRESSED, CSC, CSR, dense_of
from strategies import Case, every_kind, name_of

RAGGED = every_kind((2, 8, 8))[5:]


def in_place(index):
    return index


def through_data(index):
    return index.data


def through_numpy(index):
    return torch.from_numpy(index.numpy())


@pytest.mark.parametrize("way", [in_place, through_data, through_numpy])
@pytest.mark.parametrize("made_by", ["us", "the caller", "torch"])
def test_changed_indices_give_the_new_product(device, way, made_by):
    if way is through_numpy and device == "cuda":
        pytest.skip("NumPy has no CUDA arrays")
    plain, ones = torch.tensor([0, 1]), torch.ones(2)
    arrays = torch.tensor([0, 1, 2]), plain, torch.tensor([1.0, 2])
    s = (
        torch.sparse_csr_tensor(*arrays, (2, 3))
        if made_by == "torch"
        else tse.RaggedSparse(*arrays, (2, 3), CSR)
    )
    if made_by == "us":
        s = s.clone()
        plain = s.plain_indices
    for columns, expected in (([0, 1], [1, 2, 0]), ([2, 1], [0, 2, 1]), ([2, 0], [2, 0, 1])):
        way(plain).copy_(torch.tensor(columns))
        for _ in range(2):
            assert tse.matmul(ones, s).tolist() == expected


@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize(
    ("name", "contents", "expected"),
    [("plain_indices", [2, 1], [0, 20, 1]), ("compressed_indices", [0, 2, 2], [1, 2, 0])],
)
def test_a_write_through_data_is_seen_at_any_time(device, name, contents, expected, is_kept):
    r, x = tse.to_ragged(torch.tensor([[1.0, 0, 0], [0, 2, 0]]), CSR), torch.tensor([1.0, 10])
    kept = getattr(r, name).data if is_kept else None
    for _ in range(3):
        assert (x @ r).tolist() == [1, 20, 0]
    (kept if is_kept else getattr(r, name).data).copy_(torch.tensor(contents))
    assert (x @ r).tolist() == expected


def test_a_write_to_an_alias_that_outlived_the_indices(device):
    r, x = tse.to_ragged(torch.tensor([[1.0, 0, 0], [0, 2, 0]]), CSR), torch.tensor([1.0, 10])
    r = tse.RaggedSparse(r.compressed_indices, r.plain_indices.data, r.values, r.shape, CSR)
    for _ in range(3):
        assert (x @ r).tolist() == [1, 20, 0]
    r.plain_indices[0] = 2
    assert (x @ r).tolist() == [0, 20, 1]


def through_dlpack(index):
    return torch.from_dlpack(index)


def through_the_storage(index):
    return index.new_empty(0).set_(index.untyped_storage()).view(index.shape)


def through_data_of_a_slice(index):
    return index[:].data


def through_a_pointer(index):
    return memory.at_address(index.data_ptr(), index)


RAW = [through_dlpack, through_the_storage, through_data_of_a_slice, through_a_pointer]
CHANGED = "the indices were changed through their raw memory"


def two_patterns(density, layout):
    """With one NSE and the same values, and both arrays different."""
    first = tse.to_ragged(torch.randn(40, 130) * (torch.rand(40, 130) < density), layout)
    return first, tse.to_ragged(first.to_dense().flip(0, 1), layout).with_values(first.values)


def products(r):
    x = torch.arange(130.0 * 40).sin().view(130, 40)
    return r @ x, r @ x[:, 0], r @ x[:, :3], x @ r, x[0] @ r


@pytest.mark.parametrize("way", RAW)
@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize(("density", "layout"), [(0.03, CSR), (0.8, CSR), (0.3, CSC)], ids=str)
def test_a_write_to_raw_memory_is_never_missed(host_device, way, is_kept, density, layout):
    r, other = two_patterns(density, layout)
    arrays = oracle.arrays_of(r)[:2]
    kept = [way(each) for each in arrays] if is_kept else None
    for _ in range(3):
        products(r)
    for alias, contents in zip(kept or map(way, arrays), oracle.arrays_of(other), strict=False):
        alias.copy_(contents)
    try:
        results = products(r)
    except RuntimeError as error:  # A GPU cannot tell the host in time to start again.
        assert host_device == "emulated"
        assert CHANGED in str(error)
        results = products(r.clone())
    assert_close(results, products(other.to_dense()), rtol=0, atol=1e-4)


@pytest.mark.parametrize("array", [0, 1])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_one_changed_index_is_seen_wherever_it_lies(array, index_dtype):
    size, x = 301, torch.arange(1.0, 302)
    rows = torch.arange(size + 1, dtype=index_dtype)
    r = tse.RaggedSparse(rows, rows[:-1] * 2, torch.ones(size), (size, 2 * size), CSR).clone()
    alias = torch.from_dlpack(oracle.arrays_of(r)[array])
    for place in range(1 - array, size):
        x @ r, x @ r
        alias[place] += 1
        assert torch.equal(x @ r, x @ dense_of(r).float())
        alias[place] -= 1


@pytest.mark.usefixtures("emulation")
def test_a_gpu_refuses_a_kept_transpose_of_other_indices():
    r, x = tse.to_ragged(torch.tensor([[1.0, 0, 0], [0, 2, 0]]), CSR), torch.tensor([1.0, 10])
    alias = torch.from_dlpack(r.plain_indices)
    assert (x @ r).tolist() == [1, 20, 0]
    alias[0] = 2
    with pytest.raises(RuntimeError, match=CHANGED):
        x @ r
    assert (x @ r.clone()).tolist() == [0, 20, 1]


def full(shape, blocksize=None):
    dense = torch.randint(1, 4, shape).bfloat16()
    return tse.to_ragged(dense, BSR if blocksize else CSR, blocksize)


def swap_two_entries(plain, values):
    """The matrix stays the same, but its first line is no longer sorted."""
    for array in (plain, values):
        array[:2] = array[:2].flip(0)


def times_columns(r):
    return r @ torch.ones(r.shape[1], 104, dtype=r.dtype)


@pytest.mark.parametrize(
    ("shape", "blocksize", "use"),
    [
        ((24, 32), None, times_columns),
        ((496, 32), 16, times_columns),
        ((8, 8), None, lambda r: r + r.clone()),
        ((8, 8), None, lambda r: r[[0, 2]]),
        ((8, 8), None, lambda r: r[:, 1:3]),
        ((8, 8), None, lambda r: r.diagonal()),
        ((8, 8), None, lambda r: r.reshape(4, 16)),
        ((8, 8), None, tse.to_sparse_coo),
        ((8, 8), None, lambda r: tse.masked_matmul(*torch.ones(2, 8, 8, dtype=r.dtype), r)),
    ],
)
def test_a_line_unsorted_through_raw_memory_is_refused(host_device, shape, blocksize, use):
    r = full(shape, blocksize)
    alias = torch.from_dlpack(r.plain_indices)
    for _ in range(3):
        r.to_dense(), use(r)
    swap_two_entries(alias, r.values)
    with pytest.raises(RuntimeError, match="must be sorted and unique"):
        use(r)


@pytest.mark.usefixtures("emulation")
@pytest.mark.parametrize("blocksize", [None, 2, 32])
def test_a_gpu_product_that_needs_no_order_stays_one_launch(blocksize):
    r = full((32, 64), blocksize).float()
    x = torch.randint(3, (64, 104)).float()
    alias, expected = torch.from_dlpack(r.plain_indices), r.to_dense() @ x
    for _ in range(3):
        r @ x
    swap_two_entries(alias, r.values)
    with launched() as names:
        actual = r @ x
    assert len(names) == 1
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("way", RAW)
@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("density", [0.03, 0.8])
def test_a_layer_follows_a_write_to_raw_memory(way, compact, density):
    matrices = two_patterns(density, CSR)
    layer, other = (tse.nn.SparseLinear(each, compact=compact) for each in matrices)

    def results(module):
        x = torch.arange(9.0 * 130).sin().view(9, 130).requires_grad_()
        out = module(x)
        return module(x[0]), out, torch.autograd.grad(out.square().sum(), x)

    aliases = [way(each) for each in layer.weight.buffers()]
    for _ in range(3):
        results(layer)
    for alias, contents in zip(aliases, other.weight.buffers(), strict=True):
        alias.copy_(contents)
    assert_close(results(layer), results(other))


@pytest.mark.parametrize("copied", [torch.Tensor.share_memory_, copy.deepcopy, torch.clone])
def test_torch_can_still_copy_and_share_our_indices(copied):
    r, x = tse.to_ragged(torch.tensor([[1.0, 0, 0], [0, 2, 0]]), CSR), torch.tensor([1.0, 10])
    x @ r
    assert copied(r.plain_indices).tolist() == [0, 1]
    x @ r
    torch.from_dlpack(r.plain_indices)[0] = 2
    assert (x @ r).tolist() == [0, 20, 1]


def test_a_new_tensor_on_changed_indices(device):
    offsets, columns = torch.tensor([0, 1, 2]), torch.tensor([0, 1])
    for new, expected in (([0, 1], [1, 2, 0]), ([2, 0], [2, 0, 1])):
        columns.copy_(torch.tensor(new))
        s = torch.sparse_csr_tensor(offsets, columns, torch.tensor([1.0, 2]), (2, 3))
        assert tse.matmul(torch.ones(2), s).tolist() == expected


def test_our_indices_beside_other_offsets(device):
    r, ones = tse.to_ragged(torch.tensor([[1.0, 0, 0], [0, 2, 0]]), CSR), torch.tensor([1.0, 10])
    other = tse.RaggedSparse(torch.tensor([0, 2, 2]), r.plain_indices, r.values, r.shape, CSR)
    for _ in range(2):
        assert ((ones @ r).tolist(), (ones @ other).tolist()) == ([1, 20, 0], [1, 2, 0])


@pytest.mark.integration
def test_patterns_that_a_compiled_graph_makes_or_changes(device):
    def function(r, x, a, b):
        before = x @ r
        r.plain_indices.copy_(r.plain_indices.flip(0))
        made = [x @ tse.stack([tse.to_ragged(each, CSR)]) for each in (a, b, a.mT)]
        return before, x @ r, *made

    a, x = torch.eye(4) * torch.arange(1.0, 5), torch.randn(3, 4)
    compiled = torch.compile(function, fullgraph=True)
    r, twin = (tse.to_ragged(a, CSR) for _ in range(2))
    for _ in range(3):
        assert_close(compiled(r, x, a, a.flip(0)), function(twin, x, a, a.flip(0)))
        assert_close(x @ r, x @ dense_of(r).float())


def attention_and_gradient(r, x):
    leaf = x.detach().requires_grad_()
    return torch.autograd.grad(tse.attention(leaf, leaf, leaf, r != 0), leaf, x)


def every_use(r, x):
    uses = [
        lambda: r @ x,
        lambda: x @ r,
        lambda: r @ x[0, 0],
        lambda: x[0, 0] @ r,
        lambda: r.to(torch.bfloat16) @ x.bfloat16().mT,
        lambda: tse.masked_matmul(x, x, r),
        lambda: tse.masked_matmul(x[:, None], x[0], r),
        r.to_dense,
        r.to_padded,
        lambda: list(r),
        lambda: r[1],
        lambda: r.reshape(4, -1),
        lambda: tse.to_sparse_coo(r),
        lambda: tse.permute(r, (2, 0, 1)),
        lambda: tse.stack([r, r]) @ x,
        lambda: (r + r.mT, r * r.mT, r * r[0], r * x[0]),
        lambda: r @ r,
        lambda: attention_and_gradient(r, x),
        lambda: tse.matmul(r, x, reduce="amax"),
        lambda: [reduce(r, dim) for reduce in (tse.sum, tse.mean) for dim in range(3)],
        lambda: (r[:, [3, 1]], r[..., [3, 1]], r[:, 2:, 2::2], r.tril(), r.diagonal()),
        lambda: (tse.cat([r, r], 2), tse.block_diag(r, r)),
    ]
    uses += [lambda dim=dim: tse.softmax(r, dim) for dim in range(3)]
    return uses + [
        lambda to=to: tse.to_ragged(r, to, 2 if to in oracle.BLOCKED else None) for to in COMPRESSED
    ]


@pytest.mark.parametrize(
    "case", [*RAGGED, Case(CSC, (2, 8, 8), ragged=True, index_dtype=torch.int32)], ids=name_of
)
@pytest.mark.parametrize("array", [0, 1])
def test_no_change_behind_every_counter_crashes_a_kernel(host_device, case, array):
    """The sanitizers see any stray access."""
    x = torch.randn(2, 8, 8).double()
    bits = torch.iinfo(case.index_dtype)
    refusals = 0
    for value in (-1, 0, 9, 10**6, bits.min, bits.max):
        for place in (0, 2, -2, -1):
            r = case.build().clone()
            hidden = memory.unseen_alias(oracle.arrays_of(r)[array])
            for use in every_use(r, x):
                use()
            hidden[place] = value
            for use in every_use(r, x):
                try:
                    use()
                except RuntimeError as error:
                    if re.match("a race .* writes what .* writes.*scatter_words", str(error)):
                        # to_dense has two values for one place, and either may stay.
                        assert emulation().emulation_violations().decode() == f"{error}\n"
                        continue
                    assert re.search(error_start(host_device), str(error))
                    refusals += 1
    assert refusals > 0
