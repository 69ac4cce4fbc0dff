"""A pattern is validated once and transposed once."""

import copy
import gc
from collections import Counter

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import oracle
import torch_sparse_ext as tse
from layers import sparse_layer
from memory import HAS_SEALS
from oracle import BSR, COMPRESSED, CSC, CSR
from strategies import every_kind, name_of

RAGGED = every_kind((2, 8, 8))[5:]


def passes(call):
    """How often the call checks a pattern in a pass of its own, and how often it sorts."""
    with torch.profiler.profile() as profile:
        call()
    names = Counter(event.name for event in profile.events())
    checksums = names["sparse_ext::checksum"] if HAS_SEALS else 0
    return names["sparse_ext::validate"] + checksums, names["sparse_ext::sort"]


def revalidations(device, calls=1):
    """Without seals, a GPU validates again in each of the `calls` that need sorted lines."""
    return 0 if device == "cpu" or HAS_SEALS else calls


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
    assert passes(step) == (revalidations(device), 0)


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
    assert passes(step) == (revalidations(device), 0)


@pytest.mark.parametrize("move", [torch.clone, lambda buffer: buffer])
def test_buffers_that_were_moved_through_data_are_steady_again(device, move):
    layer = sparse_layer()
    step = stepper(layer, layer, (3, 5))
    for buffer in layer.buffers():
        buffer.data = move(buffer)
    step()
    assert passes(step) == (revalidations(device), 0)


def test_checkpointing_and_averaging_keep_it_steady(device):
    layer = sparse_layer()
    average = torch.optim.swa_utils.AveragedModel(layer)
    step = stepper(layer, lambda x: checkpoint(layer, x, use_reentrant=False), (3, 5))
    step()
    average.update_parameters(layer)
    assert passes(step) == (revalidations(device), 0)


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
        counts = passes(lambda s=other: (s @ x, x @ s, tse.masked_matmul(x, x, s), s.to_dense()))
        assert counts == (revalidations(device, calls=2), 0)


def test_a_pattern_is_validated_once(device):
    with torch.inference_mode():
        r, x = tse.to_ragged(torch.randn(8, 8).relu(), CSR), torch.randn(8, 8)
        checks = 1 + revalidations(device, calls=2)
        assert passes(lambda: (r @ x, tse.softmax(r), r.reshape(4, 16), r @ x)) == (checks, 0)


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


def test_a_kept_state_dict_costs_no_validation(device):
    layer = sparse_layer()
    step, state = stepper(layer, layer, (3, 5)), layer.state_dict()
    step()
    assert passes(step) == (revalidations(device), 0)
    assert state["weight.plain_indices"].data_ptr() == layer.weight.plain_indices.data_ptr()


def test_lent_indices_are_compared_but_not_validated_or_sorted_again(device):
    r, x = tse.to_ragged(torch.randn(8, 8).relu(), CSR), torch.randn(8, 8)
    x @ r
    r.plain_indices.data_ptr()
    x @ r
    with torch.profiler.profile() as profile:
        x @ r
    names = {event.name for event in profile.events()}
    assert "sparse_ext::checksum" in names
    assert not names & {"sparse_ext::validate", "sparse_ext::sort"}


@pytest.mark.parametrize(
    "make",
    [
        lambda r: r.clone(),
        lambda r: r + r.mT,
        lambda r: r @ r,
        lambda r: r.reshape(2, 4, 16).reshape(2, 8, 8),
        lambda r: r.tril(),
        lambda r: r[[1, 0]],
        lambda r: r[..., [7, 1, 2, 3, 4, 5, 6, 0]],
        lambda r: tse.to_ragged(r, CSC),
        lambda r: tse.to_ragged(r, oracle.BSR, 2),
        lambda r: tse.to_ragged(r.to_dense(), CSR),
        lambda r: tse.to_ragged(tse.to_sparse_coo(r), CSR),
        lambda r: tse.stack([r[0], r[1]]),
        lambda r: tse.cat([r, r]),
        lambda r: tse.topk(r, 2),
        lambda r: tse.nn.SparseLinear(r[0], compact=True).weight(),
    ],
)
def test_a_new_pattern_is_steady_from_its_second_use(device, make):
    r, x = make(tse.to_ragged(torch.randn(2, 8, 8).relu(), CSR)), torch.randn(8, 8)
    r @ x, x @ r
    assert passes(lambda: (r @ x, x @ r)) == (0, 0)
