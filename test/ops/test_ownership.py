"""A pattern is validated once and transposed once, and a change to it never crashes a kernel."""

import copy
import gc
import re
from collections import Counter

import pytest
import torch
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import oracle
import torch_sparse_ext as tse
from devices import emulation, error_start
from layers import sparse_layer
from oracle import BSR, COMPRESSED, CSC, CSR, dense_of
from strategies import Case, every_kind, name_of

RAGGED = every_kind((2, 8, 8))[5:]


def passes(call):
    """How often the call validates a pattern in a pass of its own, and how often it sorts."""
    with torch.profiler.profile() as profile:
        call()
    names = Counter(event.name for event in profile.events())
    return names["sparse_ext::validate"], names["sparse_ext::sort"]


def stepper(layer, forward, tokens):
    optimizer = torch.optim.AdamW(layer.parameters())

    def step():
        optimizer.zero_grad()
        x = torch.randn(*tokens, 6, dtype=layer.bias.dtype, requires_grad=True)
        forward(x).square().mean().backward()
        optimizer.step()

    return step


@pytest.mark.parametrize("layout", COMPRESSED, ids=str)
@pytest.mark.parametrize(
    ("shape", "tokens"), [((8, 6), (5,)), ((8, 6), (2, 5)), ((3, 8, 6), (3, 5)), ((3, 8, 6), (5,))]
)
def test_a_steady_training_step_neither_validates_nor_sorts(device, layout, shape, tokens):
    layer = sparse_layer(shape, layout)
    step = stepper(layer, layer, tokens)
    validations, sorts = passes(step)
    assert validations >= 1 <= sorts
    assert passes(step) == (0, 0)


def loaded(layer):
    layer.load_state_dict(sparse_layer(density=0.9).state_dict())
    return layer


def assigned(layer):
    layer.load_state_dict(sparse_layer(density=0.9).state_dict(), assign=True)
    return layer


def loaded_for_inference(layer):
    with torch.inference_mode():
        return loaded(layer)


def saved(layer):
    layer.state_dict()
    return layer


@pytest.mark.integration
@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
@pytest.mark.parametrize(
    "origin", [loaded, assigned, loaded_for_inference, saved, copy.deepcopy, torch.nn.Module.double]
)
def test_so_does_that_of_any_layer_compiled_or_not(device, backend, origin):
    if backend == "inductor" and origin is not loaded:
        pytest.skip("one case shows that Inductor passes the same tensors")
    torch.compiler.reset()
    layer = origin(sparse_layer())
    forward = torch.compile(layer, backend=backend, fullgraph=True) if backend else layer
    step = stepper(layer, forward, (3, 5))
    step()
    assert passes(step) == (0, 0)


@pytest.mark.parametrize("move", [torch.clone, lambda buffer: buffer])
def test_buffers_that_were_moved_through_data_are_steady_again(device, move):
    layer = sparse_layer()
    step = stepper(layer, layer, (3, 5))
    for buffer in layer.buffers():
        buffer.data = move(buffer)
    step()
    assert passes(step) == (0, 0)


def test_checkpointing_and_averaging_keep_it_steady(device):
    layer = sparse_layer()
    average = torch.optim.swa_utils.AveragedModel(layer)
    step = stepper(layer, lambda x: checkpoint(layer, x, use_reentrant=False), (3, 5))
    step()
    average.update_parameters(layer)
    assert passes(step) == (0, 0)


@pytest.mark.parametrize("case", RAGGED, ids=name_of)
def test_what_has_the_pattern_shares_its_owner(device, case):
    r, x = case.build().clone(), torch.randn(2, 8, 8).double()
    assert (
        passes(
            lambda: (
                r @ x,
                x @ r,
                r.to_dense(),
                tse.softmax(r, -1 if case.layout in (CSR, BSR) else -2),
            )
        )[1]
        == 1
    )
    relatives = [
        r.with_values(-r.values),
        r.mT,
        r.detach(),
        r.to(torch.float64),
        pytree.tree_map(lambda t: t, r),
    ]
    for other in relatives:
        assert passes(lambda s=other: (s @ x, x @ s, tse.masked_matmul(x, x, s), s.to_dense())) == (
            0,
            0,
        )


def test_a_pattern_is_validated_once(device):
    with torch.inference_mode():
        r, x = tse.to_ragged(torch.randn(8, 8).relu(), CSR), torch.randn(8, 8)
        assert passes(lambda: (r @ x, tse.softmax(r), r.reshape(4, 16), r @ x)) == (1, 0)


@pytest.mark.parametrize("case", every_kind((2, 8, 8))[1:], ids=name_of)
def test_arrays_from_outside_are_checked_again_but_not_sorted_again(case):
    s, x = case.build(), torch.randn(2, 8, 8).double()

    def both_sides():
        return tse.matmul(s, x), tse.matmul(x, s)

    assert passes(both_sides)[1] == 1
    assert passes(both_sides) == (2, 0)


def test_a_transpose_is_freed_with_its_pattern():
    x = torch.ones(64)
    with torch.profiler.profile(profile_memory=True) as profile:
        r = tse.to_ragged(torch.ones(64, 64), CSR)
        for _ in range(2):
            x @ r
        gc.disable()
        del r
        gc.enable()
    changes = [event.nbytes() for event in profile.profiler.kineto_results.events()]
    assert max(changes) >= 64 * 64 * 8
    assert sum(changes) == 0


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


def test_a_clone_follows_a_write_to_raw_memory(device):
    r, x = tse.to_ragged(torch.tensor([[1.0, 0, 0], [0, 2, 0]]), CSR), torch.tensor([1.0, 10])
    assert (x @ r).tolist() == [1, 20, 0]
    torch.from_dlpack(r.plain_indices)[0] = 2
    assert (x @ r.clone()).tolist() == [0, 20, 1]


def test_a_kept_state_dict_costs_no_validation(device):
    layer = sparse_layer()
    step, state = stepper(layer, layer, (3, 5)), layer.state_dict()
    step()
    assert passes(step) == (0, 0)
    assert state["weight.plain_indices"].data_ptr() == layer.weight.plain_indices.data_ptr()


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
    """An alias made before the pattern was last checked. The sanitizers see any stray access."""
    x = torch.randn(2, 8, 8).double()
    bits = torch.iinfo(case.index_dtype)
    refusals = 0
    for value in (-1, 0, 9, 10**6, bits.min, bits.max):
        for place in (0, 2, -2, -1):
            r = case.build().clone()
            hidden = torch.from_dlpack(oracle.arrays_of(r)[array])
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
