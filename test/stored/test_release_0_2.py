"""What release 0.2 saved still opens.

Never make the files of data/release_0_2 again: they stand for the ones that users have.
"""

import pytest
import torch
from torch.testing import assert_close

import torch_sparse_ext as tse
from devices import ROOT
from layers import sparse_names

FOLDER = ROOT / "test/stored/data/release_0_2"
EXPECTED = torch.load(FOLDER / "expected.pt")


@pytest.mark.integration
@pytest.mark.parametrize("name", ["pretrained", "unlisted"])
def test_a_saved_folder(transformers, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / name)
    assert len(sparse_names(model)) >= 7
    assert_close(model(EXPECTED["tokens"]).logits, EXPECTED[name])


@pytest.mark.integration
def test_a_folder_in_which_transformers_fused_the_layers(transformers):
    model = transformers.AutoModel.from_pretrained(FOLDER / "fused")
    assert len(sparse_names(model)) == 4
    assert_close(model(EXPECTED["tokens"]).last_hidden_state, EXPECTED["fused"])


@pytest.mark.integration
@pytest.mark.parametrize("starts_dense", [False, True])
def test_a_trainers_checkpoint_resumes(transformers, tmp_path, starts_dense):
    pytest.importorskip("accelerate")
    checkpoint = FOLDER / "checkpoint-2"
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    model = type(model)(model.config) if starts_dense else model
    rows = [torch.arange(6) * (i + 1) % 32 for i in range(8)]
    options = {"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    arguments = transformers.TrainingArguments(tmp_path, **options, use_cpu=True, report_to=[])
    data = [{"input_ids": row, "labels": row} for row in rows]
    transformers.Trainer(model, arguments, train_dataset=data).train(str(checkpoint))
    assert_close(model.eval()(EXPECTED["tokens"]).logits, EXPECTED["trained"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["window", "documents", "module"])
def test_a_mask_that_was_rounded_up_to_whole_blocks(name):
    mask = torch.load(FOLDER / "masks.pt", weights_only=True)[name]
    out = tse.attention(*EXPECTED["qkv"], mask() if name == "module" else mask)
    assert_close(out, EXPECTED["attention"][name])


def saved_training():
    with torch.serialization.safe_globals([torch.nn.Sequential, torch.nn.Tanh]):
        return torch.load(FOLDER / "module.pt", weights_only=True)


def assert_resumes(model):
    assert_close(model(EXPECTED["x"]), EXPECTED["module"])
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.load_state_dict(saved_training()["optimizer"])
    for _ in range(2):
        optimizer.zero_grad()
        model(EXPECTED["x"]).square().mean().backward()
        optimizer.step()
    assert_close(model(EXPECTED["x"]), EXPECTED["module_trained"])


def test_a_sparsified_module_and_its_average():
    saved = saved_training()
    average = torch.optim.swa_utils.AveragedModel(saved["module"])
    average.load_state_dict(saved["average"])
    assert_close(average(EXPECTED["x"]), EXPECTED["module"])
    assert_resumes(saved["module"])


@pytest.mark.integration
@pytest.mark.parametrize("name", ["compact.pt2", "compact_decomposed.pt2"])
def test_an_exported_compact_model_resumes_training(name):
    model = torch.export.load(FOLDER / name).module()
    assert_close(model(EXPECTED["x"][:3]), EXPECTED["module"][:3])
    assert_resumes(model)


@pytest.mark.integration
@pytest.mark.parametrize("name", ["arrays.pt2", "arrays_decomposed.pt2"])
def test_an_exported_program_of_array_operations(name):
    x, offs = EXPECTED["arrays_inputs"]
    x = x.clone().requires_grad_()
    outputs = torch.export.load(FOLDER / name).module()(x, offs)
    assert_close(list(outputs), EXPECTED["arrays"])
    (grad,) = torch.autograd.grad(sum(out.sin().sum() for out in outputs), x)
    assert_close(grad, EXPECTED["arrays_grad"], rtol=1e-4, atol=1e-4)


def test_a_plan():
    expected = [[0, 0, 2, 0], [0, 8, 0, 0], [0, 0, 0, 0], [0, 5, 0, 0]]
    for plan in torch.load(FOLDER / "plans.pt", weights_only=True):
        assert plan(torch.tensor([1.0, 2, 4, 8])).to_dense().tolist() == expected
