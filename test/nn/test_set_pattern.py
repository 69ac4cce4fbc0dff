import copy

import pytest
import torch
from torch.testing import assert_close

import oracle
import torch_sparse_ext as tse
from layers import DenseTwin, assert_same_state, layer_of, pruned, sparse_layer
from oracle import BSR, COMPRESSED, CSR

SHAPE = (3, 8, 6)
MASKS = {
    "strided": lambda mask: mask,
    "coo": lambda mask: mask.to_sparse(),
    "padded": tse.to_sparse_csc,
    "blocks": lambda mask: tse.to_ragged(mask, BSR, (4, 3)),
    "with False": lambda mask: tse.to_ragged(mask + 1.0, CSR) > 1,
}


def step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).sin().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("layout", COMPRESSED, ids=str)
@pytest.mark.parametrize(
    ("kind", "compact"), [*((kind, False) for kind in MASKS), ("strided", True)]
)
def test_training_goes_on_as_for_a_masked_layer(device, layout, kind, compact):
    layer, x = sparse_layer(SHAPE, layout, compact=compact).double(), torch.randn(3, 5, 6).double()
    twin, values = DenseTwin(layer), layer.weight.values
    ours, theirs = (torch.optim.Adam(each.parameters(), lr=0.1) for each in (layer, twin))
    for density in (0.7, 0, 0.3):
        step(layer, ours, x), step(twin, theirs, x)
        twin.mask = pruned(SHAPE, density) != 0
        layer.set_pattern(MASKS[kind](twin.mask), optimizer=ours)
        state = theirs.state[twin.weight]
        for each in (twin.weight.data, twin.weight.grad, state["exp_avg"], state["exp_avg_sq"]):
            each.mul_(twin.mask)
        assert torch.equal(oracle.stored_in(layer.weight()), twin.mask)
        assert_close(layer.weight().grad.to_dense(), twin.weight.grad)
    step(layer, ours, x), step(twin, theirs, x)
    assert layer.weight.values is values
    assert_close(layer.weight().to_dense(), twin.weight)


def test_part_of_a_block_is_zeroed_and_stays_stored():
    layer = tse.nn.SparseLinear.from_dense(torch.ones(4, 4), layout=BSR, blocksize=2)
    layer.set_pattern(torch.eye(4, dtype=torch.bool))
    assert torch.equal(layer.weight().to_dense(), torch.eye(4))
    assert layer.weight.values.shape == (2, 2, 2)


@pytest.mark.parametrize("optimizer", [torch.optim.Adafactor, torch.optim.RMSprop, torch.optim.SGD])
def test_other_optimizers(optimizer):
    layer, x = sparse_layer(), torch.randn(3, 5, 6)
    optimizer = optimizer(layer.parameters())
    step(layer, optimizer, x)
    layer.set_pattern(torch.ones(SHAPE, dtype=torch.bool), optimizer=optimizer)
    step(layer, optimizer, x)
    assert (layer.weight().to_dense() != 0).all()


def test_nothing_is_dense():
    side = 2**20
    diagonal = tse.diag(torch.arange(1.0, side + 1))
    layer = tse.nn.SparseLinear(diagonal, compact=True)
    layer.set_pattern(torch.sparse_coo_tensor([[4, 4], [4, 9]], [True, True], (side, side)))
    assert layer.weight.values.tolist() == [5, 0]


@pytest.mark.parametrize("is_resized", [False, True])
@pytest.mark.parametrize("use", ["layer", "to_dense", "later", "later view"])
def test_a_gradient_for_the_old_pattern_raises(use, is_resized):
    layer = layer_of([[1, 0, 2]])
    taken, view = layer.weight(), layer.weight().reshape(3, 1)
    losses = {"layer": layer(torch.ones(3)).sum(), "to_dense": taken.to_dense().sum()}
    layer.set_pattern(torch.tensor([[is_resized, True, True]]))
    losses |= {"later": taken.to_dense().sum(), "later view": view.to_dense().sum()}
    with pytest.raises(RuntimeError, match=r"has been replaced since|by an inplace operation"):
        losses[use].backward()
    assert layer.weight.grad is None
    layer(torch.ones(3)).sum().backward()
    assert layer.weight.grad.to_dense().tolist() == [[is_resized, 1, 1]]


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        (torch.ones(SHAPE), {}, "a bool mask .* got torch.float32"),
        (torch.ones(8, 6, dtype=torch.bool), {}, r"of shape \[3, 8, 6\]"),
        (torch.ones(SHAPE, dtype=torch.bool, device="meta"), {}, "on meta"),
        ([True], {}, "mask to be a tensor"),
        (
            torch.ones(SHAPE) > 0,
            {"optimizer": torch.optim.SGD([torch.ones(1)])},
            "an optimizer that holds",
        ),
    ],
)
def test_bad_arguments_change_nothing(mask, options, message):
    layer = sparse_layer()
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises((RuntimeError, TypeError), match=f"set_pattern: expected .*{message}"):
        layer.set_pattern(mask, **options)
    assert_same_state(layer, before)
