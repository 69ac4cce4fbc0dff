"""What save_pretrained writes loads right, or raises."""

import copy
import itertools
import json
import random
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import architectures
import torch_sparse_ext as tse
from devices import ROOT
from layers import assert_same_state, prune_weights, sparse_names
from oracle import BSR
from tiny_models import (
    MODELS,
    TOKENS,
    UNTIED,
    dense_and_sparse,
    each_model,
    fresh,
    run,
    untied_pair,
)

pytestmark = pytest.mark.integration


@each_model
@pytest.mark.parametrize("options", [{}, {"compact": False, "layout": BSR, "blocksize": 2}])
def test_save_pretrained_and_from_pretrained(transformers, name, options, tmp_path):
    _, model = dense_and_sparse(transformers, name, **options)
    for folder, shard_size in ((tmp_path / "first", "1GB"), (tmp_path / "again", "8KB")):
        model.save_pretrained(folder, max_shard_size=shard_size)
        loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        assert_same_state(loaded, model.state_dict())
        assert torch.equal(run(loaded).logits, run(model).logits)
        model = loaded
    run(model.half().float().train()).loss.backward()
    assert all(each.grad is not None for each in model.parameters())


def test_from_pretrained_builds_no_dense_weight(transformers, tmp_path):
    dense_and_sparse(transformers, "LlamaForCausalLM")[1].save_pretrained(tmp_path)
    shapes = set()

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            shapes.update(
                [out.shape] if torch.is_tensor(out) and not (out.is_meta or out.is_sparse) else []
            )
            return out

    with Watch():
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert shapes
    assert not shapes & {(16, 16), (24, 16), (16, 24)}


def test_a_part_another_head_and_another_dtype(transformers, tmp_path):
    model = prune_weights(fresh(transformers, "LlamaForCausalLM"))
    tse.nn.sparsify(model.model.layers[1])
    model.save_pretrained(tmp_path / "whole")
    base = transformers.AutoModel.from_pretrained(tmp_path / "whole", dtype=torch.bfloat16)
    assert_same_state(base, copy.deepcopy(model.model).bfloat16().state_dict())
    base.save_pretrained(tmp_path / "base")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    assert sparse_names(loaded) == sparse_names(model)


def test_a_float16_t5_keeps_layers_in_float32(transformers, tmp_path):
    outputs = []
    for model in dense_and_sparse(transformers, "T5ForConditionalGeneration"):
        model.save_pretrained(tmp_path)
        loaded = type(model).from_pretrained(tmp_path, dtype=torch.float16)
        assert loaded.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
        outputs.append(run(loaded).logits)
    assert_close(*outputs, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("key", ["format", "values", "plain_indices", None])
def test_a_damaged_checkpoint_is_refused(transformers, tmp_path, key):
    from safetensors.torch import load_file, save_file

    dense_and_sparse(transformers, "LlamaForCausalLM")[1].save_pretrained(tmp_path)
    state = copy.deepcopy(load_file(tmp_path / "model.safetensors"))
    weight = "model.layers.0.mlp.down_proj.weight"
    state.pop(f"{weight}.{key}") if key else state[f"{weight}.plain_indices"].fill_(255)
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(RuntimeError, match=r"sparse layer 'model\.layers\.0\.mlp\.down_proj'"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def in_a_fresh_process(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    subprocess.run(command, cwd=ROOT, check=True)


SAVING_WITHOUT_THE_IMPORT = """
import sys, torch, torch_sparse_ext as tse
tse.nn.SparseWeight(tse.diag(torch.ones(1)))  # A first layer, before transformers is there.
import transformers
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**eval(sys.argv[2]))).eval()
for layer in model.modules():
    if isinstance(layer, torch.nn.Linear):
        layer.weight.data[::2] = 0
model.config.save_pretrained(f"{sys.argv[1]}/original")
tse.nn.sparsify(model.model.layers)
model.save_pretrained(sys.argv[1])
torch.save(model(torch.arange(12).view(2, 6)).logits, f"{sys.argv[1]}/logits.pt")
assert "torch_sparse_ext.huggingface" not in sys.modules
"""
LOADING_IN_TURN = """
import sys, pytest, torch, transformers
folder, load = sys.argv[1], transformers.AutoModelForCausalLM.from_pretrained
original = transformers.AutoConfig.from_pretrained(f"{folder}/original")
for options in ({}, {"ignore_mismatched_sizes": True}):
    pytest.raises(ValueError, load, folder, **options).match("import torch_sparse_ext.huggingface")
pytest.raises(RuntimeError, load, folder, config=original)
arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[])
trainer = transformers.Trainer(transformers.LlamaForCausalLM(original), arguments)
pytest.raises(RuntimeError, trainer.train, folder).match("size mismatch")
assert "torch_sparse_ext" not in sys.modules

import torch_sparse_ext.huggingface
for options in ({}, {"config": original}):
    logits = load(folder, **options)(torch.arange(12).view(2, 6)).logits
    assert torch.equal(logits, torch.load(f"{folder}/logits.pt"))
"""


def test_fresh_processes_with_and_without_the_import(transformers, tmp_path):
    pytest.importorskip("accelerate")
    in_a_fresh_process(SAVING_WITHOUT_THE_IMPORT, tmp_path, UNTIED)
    listed = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (listed["quant_method"], len(listed["layers"])) == ("torch_sparse_ext", 14)
    in_a_fresh_process(LOADING_IN_TURN, tmp_path)


def test_a_saved_folders_config_and_tensors_serve_by_themselves(transformers, tmp_path):
    from safetensors.torch import load_file

    _, model = untied_pair(transformers)
    before = model.config.to_dict()
    model.save_pretrained(tmp_path)
    assert model.config.to_dict().keys() == before.keys()
    other = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(tmp_path)
    )
    assert not any(tse.nn.load_state_dict(other, load_file(tmp_path / "model.safetensors")))
    assert_same_state(other, model.state_dict())
    tse.nn.densify(other).save_pretrained(tmp_path / "dense")
    assert "torch_sparse_ext" not in (tmp_path / "dense/config.json").read_text()


def test_layers_with_no_entries(transformers, tmp_path):
    dense, _ = untied_pair(transformers)
    for layer in dense.model.layers:
        layer.mlp.up_proj.weight.data.zero_()
    model = tse.nn.sparsify(dense, filter=lambda name, _: "mlp" in name)
    model.save_pretrained(tmp_path)
    assert_same_state(type(model).from_pretrained(tmp_path), model.state_dict())


@pytest.mark.parametrize(
    ("whole", "part"),
    [("qwen3_5", "AutoModelForCausalLM"), ("llava", "AutoModel"), ("gemma3", "AutoModel")],
)
def test_a_part_loads_as_from_the_dense_folder(transformers, whole, part, tmp_path):
    dense = architectures.pruned_model(whole, "AutoModelForImageTextToText")
    dense.save_pretrained(tmp_path / "dense")
    tse.nn.sparsify(dense).save_pretrained(tmp_path / "sparse")
    loaded = []
    for name in ("dense", "sparse"):
        torch.manual_seed(0)
        loaded.append(getattr(transformers, part).from_pretrained(tmp_path / name))
    assert sparse_names(loaded[1])
    assert_same_state(tse.nn.densify(loaded[1]), loaded[0].state_dict())


@pytest.mark.parametrize("model_type", architectures.WITH_CONVERTERS)
def test_an_architecture_with_converters_reloads_exactly(transformers, model_type, tmp_path):
    assert architectures.outcome(model_type, tmp_path) == "exact"


def test_a_seeded_dozen_of_the_other_architectures(transformers, tmp_path):
    types = sorted(transformers.CONFIG_MAPPING.keys())
    random.Random(0).shuffle(types)
    outcomes = (architectures.outcome(name, tmp_path / name) for name in types)
    tried = (each for each in outcomes if each.startswith(("exact", "WRONG")))
    assert list(itertools.islice(tried, 12)) == ["exact"] * 12


@pytest.mark.parametrize("save_only_model", [False, True])
def test_trainer_resumes_into_a_dense_model(transformers, tmp_path, save_only_model):
    pytest.importorskip("accelerate")
    dense, sparse = untied_pair(transformers)
    options = {"max_steps": 2, "save_steps": 1, "save_only_model": save_only_model}
    arguments = transformers.TrainingArguments(tmp_path, **options, use_cpu=True, report_to=[])
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    transformers.Trainer(sparse, arguments, train_dataset=data).train()
    checkpoint = tmp_path / f"checkpoint-{2 if save_only_model else 1}"
    arguments.learning_rate *= not save_only_model
    transformers.Trainer(dense, arguments, train_dataset=data).train(str(checkpoint))
    assert_close(dense.state_dict(), sparse.state_dict())


def test_device_map_plans_with_the_true_sizes(transformers, tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    from transformers.integrations import accelerate

    _, model = untied_pair(transformers)
    model.save_pretrained(tmp_path)
    sizes, compute = [], accelerate.compute_module_sizes
    monkeypatch.setattr(
        accelerate,
        "compute_module_sizes",
        lambda *a, **k: sizes.append(compute(*a, **k)) or sizes[-1],
    )
    true = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    load = type(model).from_pretrained
    assert_same_state(
        load(tmp_path, device_map="auto", max_memory={"cpu": 2 * true}), model.state_dict()
    )
    assert max(each[0][""] for each in sizes) == pytest.approx(true)
    for options in (
        {"device_map": "auto", "max_memory": {"cpu": true // 2}},
        {"device_map": {"": "disk"}},
    ):
        with pytest.raises(RuntimeError, match=r"offloading to disk .* not supported"):
            load(tmp_path, **options, offload_folder=tmp_path / "offloaded")


def test_another_number_of_labels(transformers, tmp_path):
    config = transformers.BertConfig(**MODELS["BertForMaskedLM"], num_labels=4)
    dense = prune_weights(transformers.BertForSequenceClassification(config))
    model = tse.nn.sparsify(dense)
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        type(model).from_pretrained(tmp_path, num_labels=5)
    loaded = type(model).from_pretrained(tmp_path, num_labels=5, ignore_mismatched_sizes=True)
    assert_same_state(loaded.bert, model.bert.state_dict())
    assert (type(loaded.classifier), loaded(TOKENS).logits.shape) == (torch.nn.Linear, (2, 5))
