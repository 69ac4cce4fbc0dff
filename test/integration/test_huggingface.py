"""transformers and peft, on tiny random models. Nothing is downloaded."""

import copy
import importlib

import pytest
import torch
from torch.testing import assert_close

import torch_sparse_ext as tse
from layers import assert_same_state, prune_weights, sparse_names
from oracle import BSR

pytestmark = pytest.mark.integration

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
MODELS = {
    "LlamaForCausalLM": SIZES | {"intermediate_size": 24, "tie_word_embeddings": True},
    "BertForMaskedLM": SIZES | {"intermediate_size": 24},
    "T5ForConditionalGeneration": {
        "vocab_size": 32,
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 24,
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    },
    "GPT2LMHeadModel": SIZES | {"bos_token_id": 0, "eos_token_id": 0},
}
each_model = pytest.mark.parametrize("name", MODELS)
TOKENS = torch.arange(12).view(2, 6)


@pytest.fixture(scope="module")
def transformers():
    module = pytest.importorskip("transformers")
    importlib.import_module("torch_sparse_ext.huggingface")
    return module


def fresh(transformers, name):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**MODELS[name])).eval()


def dense_and_sparse(transformers, name, **options):
    dense = prune_weights(fresh(transformers, name))
    return dense, tse.nn.sparsify(copy.deepcopy(dense), **options)


def run(model):
    return model(input_ids=TOKENS, labels=TOKENS)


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
