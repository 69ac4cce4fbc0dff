"""Tiny random models of transformers, dense and sparse. Nothing is downloaded."""

import copy

import pytest
import torch

import torch_sparse_ext as tse
from layers import prune_weights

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


def fresh(transformers, name):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**MODELS[name])).eval()


def dense_and_sparse(transformers, name, **options):
    dense = prune_weights(fresh(transformers, name))
    return dense, tse.nn.sparsify(copy.deepcopy(dense), **options)


def run(model):
    return model(input_ids=TOKENS, labels=TOKENS)


UNTIED = MODELS["LlamaForCausalLM"] | {"tie_word_embeddings": False}


def untied_pair(transformers):
    dense = prune_weights(transformers.LlamaForCausalLM(transformers.LlamaConfig(**UNTIED)).eval())
    return dense, tse.nn.sparsify(copy.deepcopy(dense))
