"""Layers on a damaged state, mask or input."""

import torch

import oracle
import torch_sparse_ext as tse
from oracle import BLOCKED, COMPRESSED

from . import inputs
from .outcomes import attempt


def random_layer(rng, shape):
    layout = rng.choice(COMPRESSED)
    weight = torch.randn(shape) * (torch.rand(shape) < rng.choice([0, 0.05, 0.5, 1]))
    options = {"blocksize": (1, 2) if layout in BLOCKED else None, "compact": rng.random() < 0.7}
    return tse.nn.SparseLinear.from_dense(weight, torch.randn(shape[:-1]), layout=layout, **options)


def random_call(rng):
    """A layer of experts, its input and its offs."""
    torch.manual_seed(rng.randrange(2**31))
    shape = inputs.size(rng), inputs.size(rng), 2 * rng.choice([0, 1, 3, 17, 40])
    counts = torch.tensor([inputs.size(rng) for _ in range(shape[0])], dtype=torch.int64)
    x = torch.randn(int(counts.sum()) + rng.randrange(2), shape[2], requires_grad=True)
    return random_layer(rng, shape), x, counts.cumsum(0)


def check_output(layer, out, x, offs):
    assert (offs.diff(prepend=offs.new_zeros(1), append=offs.new_full((1,), len(x))) >= 0).all()
    weight, expected = oracle.dense_of(layer.weight().detach()), torch.zeros(out.shape).double()
    for i, end in reversed(list(enumerate(offs))):
        expected[:end] = x[:end].double() @ weight[i].mT + layer.bias[i]
    torch.testing.assert_close(out.double(), expected, rtol=1e-4, atol=1e-4)


def run_round(rng):
    layer, x, offs = random_call(rng)
    shape = layer.weight.shape
    state = random_layer(rng, shape).state_dict()
    key = rng.choice(list(state))
    state[key] = inputs.damaged(rng, state[key])
    changes = {
        "load": (layer.load_state_dict, state),
        "set_pattern": (
            layer.set_pattern,
            rng.choice([inputs.damaged, lambda _, m: m])(rng, torch.rand(shape) < 0.4),
        ),
    }
    for name, (change, argument) in changes.items():
        device, before = rng.choice(["cpu", "emulated"]), oracle.dense_of(layer.weight().detach())
        answered, _ = attempt(device, change, argument)
        oracle.assert_valid(layer.weight())
        assert answered or torch.equal(oracle.dense_of(layer.weight().detach()), before)
        yield name, answered
        given = [inputs.damaged(rng, each) if rng.random() < 0.3 else each for each in (x, offs)]
        answered, out = attempt(device, layer, *given)
        if answered:
            check_output(layer, out, *given)
        yield "layer", answered
