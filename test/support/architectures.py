"""Builds each architecture of transformers tiny, then sparsifies, saves, loads and compares it."""

import argparse
import collections
import contextlib
import importlib
import random
import tempfile
import warnings

import torch

import torch_sparse_ext as tse
from layers import prune_weights, sparse_names

# Their folders fuse, split or permute linear layers' weights, or stack experts, or rename keys.
WITH_CONVERTERS = [
    *("gte", "hrm_text", "jina_embeddings_v3", "minimax_m3_vl", "nomic_bert", "radio"),
    *("llava", "mixtral", "vit"),
]

MOST_WEIGHTS = 20_000_000
SMALL = {
    2: "num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers "
    "num_decoder_layers num_encoder_layers num_attention_heads n_head n_heads num_heads "
    "num_key_value_heads encoder_attention_heads decoder_attention_heads num_experts_per_tok",
    4: "num_experts num_local_experts n_routed_experts",
    16: "head_dim d_kv kv_lora_rank q_lora_rank",
    32: "hidden_size d_model n_embd dim embed_dim embedding_size out_hidden_size projection_dim "
    "hidden_size_per_layer_input",
    48: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size "
    "shared_expert_intermediate_size hidden_dim",
    128: "vocab_size vocab_size_per_layer_input",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}
# For configs that name particular layers.
WIDTHS = {name: size for name, size in SIZES.items() if "layers" not in name and name != "depth"}


def shrunk(settings, sizes):
    """A config's dict with these sizes at most, also in its sub-configs."""
    out = {}
    layers = settings.get("num_hidden_layers")
    for key, value in settings.items():
        if isinstance(value, dict) and key.endswith(("config", "encoder", "decoder")):
            value = shrunk(value, sizes)
        elif type(value) is int and key in sizes:
            value = min(value, sizes[key])
        elif type(value) is int and key.endswith("token_id"):
            value = min(value, 3)
        elif isinstance(value, list) and len(value) == layers and "layer" in key:
            value = value[-sizes.get("num_hidden_layers", layers) :]
        out[key] = value
    return out


def auto_class_for(model_type):
    import transformers

    config = transformers.CONFIG_MAPPING[model_type]
    for name in ("ImageTextToText", "CausalLM", "Seq2SeqLM", "MaskedLM", ""):
        auto = f"AutoModelFor{name}".removesuffix("For")
        if config in getattr(transformers, auto)._model_mapping:
            return auto
    raise LookupError("it has no model of its own")


def tiny_model(auto, usual, sizes):
    config = type(usual).from_dict(shrunk(usual.to_dict(), sizes))
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > MOST_WEIGHTS:
            raise MemoryError("it is not tiny")
    torch.manual_seed(0)
    return auto.from_config(config).float().eval()


def pruned_model(model_type, auto=None):
    import transformers

    auto = getattr(transformers, auto or auto_class_for(model_type))
    usual = transformers.AutoConfig.for_model(model_type)
    try:
        model = tiny_model(auto, usual, SIZES)
    except Exception:
        model = tiny_model(auto, usual, WIDTHS)
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear):  # Some start as zeros.
                layer.weight.normal_(0, 0.1)
    return prune_weights(model)


def differences(a, b):
    a, b = a.state_dict(), b.state_dict()
    return {
        key
        for key in a.keys() | b.keys()
        if key not in a
        or key not in b
        or a[key].shape != b[key].shape
        or not torch.equal(*(each[key].double().nan_to_num() for each in (a, b)))
    }


def output_of(model):
    """None for a model that needs more than tokens."""
    tokens = torch.arange(4, 12).view(1, 8)
    options = (
        {"decoder_input_ids": tokens} if getattr(model.config, "is_encoder_decoder", 0) else {}
    )
    with contextlib.suppress(Exception), torch.no_grad():
        torch.manual_seed(0)
        out = model(input_ids=tokens, **options)[0]
        return out if torch.is_tensor(out) else None


def outcome(model_type, folder):
    """It is "exact", or starts with "not built", "dense fails", "nothing" or "WRONG"."""
    try:
        model = pruned_model(model_type)
    except Exception as error:
        return f"not built: {error!r}"
    try:
        model.save_pretrained(f"{folder}/dense")
        unsaved = differences(model, type(model).from_pretrained(f"{folder}/dense"))
    except Exception as error:
        return f"dense fails: {error!r}"
    expected = output_of(model)
    try:
        if not sparse_names(tse.nn.sparsify(model)):
            return "nothing to convert"
        model.save_pretrained(f"{folder}/sparse")
        loaded = type(model).from_pretrained(f"{folder}/sparse")
    except Exception as error:
        return f"WRONG: {error!r}"
    # What the dense model loses on the way, such as a weight that it never saves, is not counted.
    if wrong := [key for key in differences(model, loaded) if not key.startswith(tuple(unsaved))]:
        return f"WRONG: {sorted(wrong)[:3]}"
    if expected is not None and not unsaved:
        out = output_of(loaded)
        if out is None or not torch.allclose(out, expected, rtol=1e-3, atol=1e-3, equal_nan=True):
            return "WRONG: it fails to run" if out is None else "WRONG: another output"
    return "exact"


def main():
    import transformers

    importlib.import_module("torch_sparse_ext.huggingface")
    parser = argparse.ArgumentParser(prog="architectures", description=__doc__)
    parser.add_argument("types", nargs="*", default=sorted(transformers.CONFIG_MAPPING.keys()))
    parser.add_argument("--sample", type=int, help="only so many of them")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    types = options.types
    counts = collections.Counter()
    for name in (
        random.Random(options.seed).sample(types, options.sample) if options.sample else types
    ):
        with tempfile.TemporaryDirectory() as folder:
            result = outcome(name, folder)
        counts[result.partition(":")[0]] += 1
        print(f"{name:32}{result:.200}", flush=True)
    print(dict(counts))
    raise SystemExit(counts["WRONG"] > 0 or counts["exact"] == 0)


if __name__ == "__main__":
    main()
