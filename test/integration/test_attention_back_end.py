"""The "sparse" back end of transformers against "eager", on tiny random models."""

import copy

import pytest
import torch
from torch.testing import assert_close

transformers = pytest.importorskip("transformers", minversion="5.27")

from transformers import masking_utils  # noqa: E402

import torch_sparse_ext as tse  # noqa: E402
import torch_sparse_ext.huggingface  # noqa: E402
from torch_sparse_ext.huggingface import _attention, _masks  # noqa: E402

pytestmark = pytest.mark.integration

LENGTH = 45
SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
DECODERS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 7},
    "gemma2": GROUPED
    | {"sliding_window": 7, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gpt_oss": GROUPED | {"sliding_window": 7, "num_local_experts": 2, "num_experts_per_tok": 2},
    "qwen3": GROUPED | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
}
ENCODERS = {"bert": {}, "modernbert": {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}}


def pair_of(name, **more):
    config = transformers.AutoConfig.for_model(
        name, **SIZES | (DECODERS | ENCODERS).get(name, {}) | more
    )
    kind = (
        transformers.AutoModelForMaskedLM if name in ENCODERS else transformers.AutoModelForCausalLM
    )
    eager = kind.from_config(config, attn_implementation="eager").eval()
    sparse = copy.deepcopy(eager)
    sparse.set_attn_implementation("sparse")
    assert (eager.config._attn_implementation, sparse.config._attn_implementation) == (
        "eager",
        "sparse",
    )
    return sparse, eager


@pytest.fixture
def no_pairs(monkeypatch):
    """Neither is a mask function asked about every pair, nor is a mask made dense."""
    monkeypatch.delattr(_masks, "block_mask")
    monkeypatch.delattr(_masks.ModelMask, "as_dense")


def inputs_for(case):
    ids, places = torch.randint(3, 50, (2, LENGTH)), torch.arange(LENGTH)
    lengths = torch.tensor([[LENGTH], [9]])
    return {"input_ids": ids} | {
        "plain": {},
        "right padding": {"attention_mask": (places < lengths).long()},
        "left padding": {"attention_mask": (places.flip(0) < lengths).long()},
        "holes": {"attention_mask": (places % 5 != torch.tensor([[2], [3]])).long()},
        "packed": {"position_ids": torch.stack([places % 20, places % 7]), "use_cache": False},
    }[case]


def assert_same_training_step(models, inputs, other_inputs=None):
    is_real = inputs.get("attention_mask", torch.ones(1, 1))
    is_real = is_real[..., None] if is_real.dim() == 2 else 1
    results = []
    for model, own in zip(models, (inputs, other_inputs or inputs), strict=True):
        logits = model(**own).logits * is_real
        grads = torch.autograd.grad(logits.sin().mean(), [*model.parameters()], allow_unused=True)
        results.append((logits, grads))
    assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("case", ["plain", "right padding", "left padding", "holes", "packed"])
@pytest.mark.parametrize("name", DECODERS | ENCODERS)
def test_logits_and_gradients(no_pairs, name, case):
    assert_same_training_step(pair_of(name), inputs_for(case))


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"cache_implementation": "static"}, {"use_cache": False}],
    ids=["dynamic", "beams", "static", "no cache"],
)
@pytest.mark.parametrize("name", DECODERS)
def test_generation(no_pairs, name, options):
    inputs = {key: value[:, -12:] for key, value in inputs_for("left padding").items()}
    options = options | {"max_new_tokens": 6, "do_sample": False, "output_logits": True}
    ours, theirs = (
        m.generate(**inputs, **options, return_dict_in_generate=True) for m in pair_of(name)
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(ours.logits, theirs.logits, rtol=1e-3, atol=1e-4)


def test_from_pretrained_and_checkpointing(no_pairs, tmp_path):
    _, eager = pair_of("mistral")
    eager.save_pretrained(tmp_path)
    sparse = type(eager).from_pretrained(tmp_path, attn_implementation="sparse")
    sparse.train().gradient_checkpointing_enable()
    assert_same_training_step((sparse, eager), inputs_for("left padding"))


def test_a_compiled_model(no_pairs):
    (sparse, eager), inputs = pair_of("mistral", num_hidden_layers=1), inputs_for("right padding")
    compiled = torch.compile(sparse, backend="eager")
    assert_close(compiled(**inputs).logits[0], eager(**inputs).logits[0], rtol=1e-3, atol=1e-4)


def test_the_lengths_of_packed_sequences_are_honoured():
    inputs = {key: value[:1] for key, value in inputs_for("packed").items() if key != "use_cache"}
    bounds = torch.tensor([0, 20, 40, 45], dtype=torch.int32)
    lengths = {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": 20,
        "max_length_k": 20,
    }
    assert_same_training_step(pair_of("mistral"), inputs | lengths, inputs | {"use_cache": False})


def test_a_dense_mask_from_the_caller():
    additive = torch.randn(2, 1, LENGTH, LENGTH).masked_fill(
        torch.ones(LENGTH, LENGTH).tril(3) == 0, -torch.inf
    )
    assert_same_training_step(pair_of("llama"), inputs_for("plain") | {"attention_mask": additive})


def test_a_model_that_computes_with_its_mask():
    assert_same_training_step(
        pair_of("doge", num_key_value_heads=2, keep_window_size=16), inputs_for("right padding")
    )


def test_a_position_bias_and_cross_attention():
    sizes = {
        "vocab_size": 50,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 1,
        "num_heads": 4,
    }
    models = [
        transformers.AutoModelForSeq2SeqLM.from_config(
            transformers.T5Config(**sizes), attn_implementation=name
        ).eval()
        for name in ("sparse", "eager")
    ]
    models[0].load_state_dict(models[1].state_dict())
    inputs = inputs_for("right padding")
    assert_same_training_step(models, inputs | {"decoder_input_ids": inputs["input_ids"]})


GROUPS = torch.tensor([[0, 0, 1, 1, 0, 0, 2, 2, 2, 2, 2, 2]] * 2)
FUNCTIONS = {
    "its own": lambda b, h, i, j: (i + j + b) % 3 != 0,
    "a union": masking_utils.or_masks(
        masking_utils.causal_mask_function, masking_utils.blockwise_overlay(GROUPS)
    ),
    "chunks": masking_utils.chunked_causal_mask_function(3, torch.tensor([0, 5])),
    "groups that come back": masking_utils.packed_sequence_mask_function(GROUPS),
    "other positions": masking_utils.remap_positions_for_packed_sequence(
        masking_utils.causal_mask_function, GROUPS
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_mask_functions(name):
    padding = torch.arange(11).expand(2, -1) != torch.tensor([[4], [6]])
    arguments = 2, 5, 10, torch.tensor(6), 2, FUNCTIONS[name], padding
    assert torch.equal(_masks.sparse_mask(*arguments), masking_utils.eager_mask(*arguments))


@pytest.mark.parametrize("is_causal", [False, True])
def test_a_call_with_no_mask_and_a_sink_for_each_query(is_causal):
    (q, k, v), sinks = torch.randn(3, 1, 2, 9, 4), torch.randn(1, 2, 9, 1)
    out, _ = _attention.sparse_attention(
        None, q, k, v, None, is_causal=is_causal, sliding_window=3, sinks=sinks
    )
    allowed = tse.window_mask(9, 9, 2, 0 if is_causal else 2).to_dense()
    scores = torch.cat([(q @ k.mT / 2).masked_fill(~allowed, -torch.inf), sinks], -1)
    assert_close(out.transpose(1, 2), scores.softmax(-1)[..., :-1] @ v)


@pytest.mark.parametrize("argument", [{"output_attentions": True}, {"indices": torch.zeros(1)}])
def test_what_cannot_be_honoured_raises(argument):
    with pytest.raises(ValueError, match=f"cannot honour the argument {next(iter(argument))}"):
        pair_of("llama")[0](**inputs_for("plain"), **argument)
