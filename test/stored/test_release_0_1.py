"""What release 0.1 saved still opens.

Never make the files of data/release_0_1 again: they stand for the ones that users have.
"""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torch_sparse_ext as tse
from devices import ROOT

FOLDER = ROOT / "test/stored/data/release_0_1"
EXPECTED = torch.load(FOLDER / "expected.pt")


def train(model, optimizer):
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(EXPECTED["x"]).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def assert_resumes(model):
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.load_state_dict(torch.load(FOLDER / "checkpoint.pt")["optimizer"])
    assert_close(model(EXPECTED["x"]), EXPECTED["output"])
    assert_close(train(model, optimizer), EXPECTED["losses"])
    assert_close(dict(model.state_dict()), dict(EXPECTED["trained"]))


def test_a_whole_module_resumes_training():
    safe = [torch.nn.Sequential, torch.nn.Tanh]
    with torch.serialization.safe_globals(safe):
        assert_resumes(torch.load(FOLDER / "module.pt", weights_only=True))


def test_a_state_dict_resumes_training():
    def layer(*shape):
        return tse.nn.SparseLinear.from_dense(
            torch.ones(shape), torch.zeros(shape[:-1]), layout=torch.sparse_csc
        )

    model = torch.nn.Sequential(layer(2, 8, 6), torch.nn.Tanh(), layer(4, 8))
    state = torch.load(FOLDER / "checkpoint.pt")["model"]
    model.load_state_dict(state)
    assert list(model.state_dict()) == list(state)
    assert_resumes(model)


def test_numpy_integers_in_a_saved_shape():
    with torch.serialization.safe_globals([np.dtype, type(np.dtype(np.int64))]):
        pass  # As transformers' Trainer does, which takes them off the list again.
    saved = torch.load(FOLDER / "numpy_sizes.pt", weights_only=True)
    layer = saved["module"]
    for r in (saved["ragged"], layer.weight()):
        assert torch.equal(r.to_dense(), torch.eye(4).view(2, 8))
        assert {type(size) for size in (*r.shape, layer.in_features, layer.out_features)} == {int}


def exported(name):
    return torch.export.load(FOLDER / name).module()


@pytest.mark.integration
@pytest.mark.parametrize("name", ["layers.pt2", "layers_decomposed.pt2"])
def test_an_exported_model_resumes_training(name):
    model = exported(name)
    assert_close(model(EXPECTED["x"][:, :3]), EXPECTED["output"][:, :3])
    assert_resumes(model)


@pytest.mark.integration
@pytest.mark.parametrize("name", ["operators.pt2", "operators_decomposed.pt2"])
def test_an_exported_program_of_every_operator(name):
    x = EXPECTED["operators_x"].clone().requires_grad_()
    outputs = exported(name)(x)
    assert_close(list(outputs), EXPECTED["operators_output"])
    (grad,) = torch.autograd.grad(sum(out.sin().sum() for out in outputs), x)
    assert_close(grad, EXPECTED["operators_grad"], rtol=1e-4, atol=1e-4)
