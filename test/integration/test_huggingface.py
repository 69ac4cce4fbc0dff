"""Sparse layers in models of transformers, and adapters of peft on them."""

import copy
import gc
import weakref

import pytest
import torch
from torch.testing import assert_close

import torch_sparse_ext as tse
from layers import assert_same_state, prune_weights, sparse_names
from tiny_models import (
    TOKENS,
    dense_and_sparse,
    each_model,
    fresh,
    run,
    untied_pair,
)

pytestmark = pytest.mark.integration


@each_model
def test_there_and_back(transformers, name):
    dense, model = dense_and_sparse(transformers, name)
    assert len(sparse_names(model)) >= 8
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert_close(run(model).logits, run(dense).logits)
    if model.can_generate():
        options = {
            "max_new_tokens": 3,
            "attention_mask": torch.ones_like(TOKENS),
            "pad_token_id": 0,
        }
        assert torch.equal(*(each.generate(TOKENS, **options) for each in (model, dense)))

    other = fresh(transformers, name)
    tse.nn.load_state_dict(other, model.state_dict())
    assert_same_state(other, model.state_dict())
    other.load_state_dict(dense.state_dict())
    for each in (model, other):
        assert_same_state(tse.nn.densify(each), dense.state_dict())
        assert [type(m) for m in each.modules()] == [type(m) for m in dense.modules()]
        assert not hasattr(each.config, "quantization_config")


@each_model
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_trains_and_merges(transformers, name, tmp_path):
    peft = pytest.importorskip("peft")
    pair, losses = [], []
    for base in dense_and_sparse(transformers, name):
        torch.manual_seed(1)
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=2)).eval()
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(run(model).loss)
            losses[-1].backward()
            optimizer.step()
        pair.append(run(model).logits)
    assert losses[2] != losses[0]
    assert_close((losses[3:], pair[1]), (losses[:3], pair[0]), rtol=1e-4, atol=1e-4)
    assert all("lora_" in key for key, each in model.named_parameters() if each.requires_grad)

    model.save_pretrained(tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_close(run(adapted).logits, pair[1])
    count = len(sparse_names(model))
    assert len(sparse_names(copy.deepcopy(adapted).unload())) == count
    merged = adapted.merge_and_unload()
    assert 0 < len(sparse_names(merged)) < count
    merged.save_pretrained(tmp_path / "merged")
    for each in (merged, type(merged).from_pretrained(tmp_path / "merged")):
        assert_close(run(each).logits, pair[1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "pissa"}], ids=str)
def test_lora_that_reads_the_weight_names_the_remedy(transformers, options):
    peft = pytest.importorskip("peft")
    _, sparse = dense_and_sparse(transformers, "LlamaForCausalLM")
    with pytest.raises(ValueError, match="densify"):
        peft.get_peft_model(copy.deepcopy(sparse), peft.LoraConfig(r=2, **options))


@pytest.mark.parametrize("offloads", [False, True])
def test_a_model_that_accelerate_has_wrapped(offloads):
    accelerate = pytest.importorskip("accelerate")
    model, x = prune_weights(torch.nn.Sequential(torch.nn.Linear(8, 8))), torch.randn(8)
    expected, dense = model(x).detach(), weakref.ref(model[0].weight)
    if offloads:
        accelerate.cpu_offload(model, "cpu")
        with pytest.warns(UserWarning, match="not all in memory"):
            assert not sparse_names(tse.nn.sparsify(model))
        accelerate.hooks.remove_hook_from_module(model, recurse=True)
        accelerate.cpu_offload(tse.nn.sparsify(model), "cpu")
    else:
        accelerate.dispatch_model(model, {"0": "cpu"}, force_hooks=True)
        assert hasattr(tse.nn.sparsify(model)[0], "_hf_hook")
    assert_close(model(x), expected)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    gc.collect()
    assert dense() is None
    model[0].weight.data.zero_()
    assert_close(model(x), model[0].bias)


@pytest.mark.parametrize("tokens", [24, 32, 40])
def test_resizing_a_sparse_head(transformers, tokens):
    outputs = []
    for model in untied_pair(transformers):
        torch.manual_seed(0)
        model.resize_token_embeddings(tokens)
        outputs.append(run(model).logits)
    assert outputs[1].shape[-1] == tokens
    assert_close(*outputs)


def test_a_model_that_rescales_its_weights_in_place(transformers):
    config = transformers.RwkvConfig(
        vocab_size=32, hidden_size=16, num_hidden_layers=2, rescale_every=1
    )
    dense = transformers.RwkvForCausalLM(config)
    for layer in dense.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.reset_parameters()
    model = tse.nn.sparsify(copy.deepcopy(prune_weights(dense)))
    for is_training in (False, True):
        assert_close(*(run(each.train(is_training)).logits for each in (model, dense)))


@pytest.mark.parametrize("are_sparse", [(False, True), (True, False), (True, True)], ids=str)
@pytest.mark.parametrize("through", ["peft", "transformers"])
def test_an_adapter_with_a_saved_head_between_dense_and_sparse(
    transformers, are_sparse, through, tmp_path
):
    peft = pytest.importorskip("peft")
    pair = untied_pair(transformers)
    source, target = (copy.deepcopy(pair[is_sparse]) for is_sparse in are_sparse)
    config = peft.LoraConfig(r=2, modules_to_save=["lm_head"], init_lora_weights=False)
    adapted = peft.get_peft_model(source, config).eval()
    run(adapted).loss.backward()
    torch.optim.SGD(adapted.parameters(), lr=1).step()
    adapted.save_pretrained(tmp_path)
    if through == "peft":
        target = peft.PeftModel.from_pretrained(target, tmp_path)
    else:
        target.load_adapter(str(tmp_path))
    assert_close(run(target).logits, run(adapted).logits)


def test_sparsify_leaves_adapters_dense(transformers):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(untied_pair(transformers)[0], peft.LoraConfig(r=2))
    names = sparse_names(tse.nn.sparsify(model))
    assert len(names) == 15
    assert not [name for name in names if "lora_" in name]
    expected = run(model).logits
    assert_close(run(model.merge_and_unload()).logits, expected)
