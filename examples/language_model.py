"""Prunes a language model, sparsifies it, generates, saves and reloads it.

Magnitude pruning with no retraining costs quality, and at 70% the text is nonsense. Choosing what
to prune is not this library's job: it runs whatever zeros it is given, with the same output.
"""

import argparse
import copy
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import torch_sparse_ext as tse
import torch_sparse_ext.huggingface  # So that from_pretrained knows sparse layers.


@torch.no_grad()
def prune_by_magnitude(model, sparsity):
    """Zeroes each row's smallest weights, in every linear layer but the head."""
    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear):
            smallest = layer.weight.abs().topk(int(sparsity * layer.in_features), largest=False)
            layer.weight.scatter_(1, smallest.indices, 0)


def generate(model, prompt, count):
    """The new tokens, and how many came in a second."""
    start = time.perf_counter()
    tokens = model.generate(**prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)
    return tokens[0, -count:], count / (time.perf_counter() - start)


def compare(dense, tokenizer, prompt, count):
    models = {"masked dense": dense, "sparse": tse.nn.sparsify(copy.deepcopy(dense))}
    runs = [[generate(model, prompt, count) for model in models.values()] for _ in range(3)]
    tokens = runs[0][0][0]
    text = torch.cat([prompt["input_ids"][0], tokens])[None]
    with torch.no_grad():
        expected = dense(text).logits
    for index, (name, model) in enumerate(models.items()):
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            model.save_pretrained(folder)
            saved = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
            for each in (model, AutoModelForCausalLM.from_pretrained(folder)):
                torch.testing.assert_close(each(text).logits, expected, rtol=1e-3, atol=1e-3)
        held = sum(each.nbytes for each in itertools.chain(model.parameters(), model.buffers()))
        speed = statistics.median(run[index][1] for run in runs)
        print(f"  {name}: {speed:.1f} tokens/s, {held / 1e6:.0f} MB, file {saved / 1e6:.0f} MB")
    assert torch.equal(runs[0][1][0], tokens)
    print(f"  the same output, also when reloaded: {tokenizer.decode(tokens)!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--prompt", default="What is a sparse matrix?")
    parser.add_argument("--tokens", type=int, default=32)
    options = parser.parse_args()
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    print(f"not pruned: {tokenizer.decode(generate(model, prompt, options.tokens)[0])!r}")
    for sparsity in (0.5, 0.7):
        print(f"{sparsity:.0%} sparse")
        prune_by_magnitude(model, sparsity)
        compare(model, tokenizer, prompt, options.tokens)
    print("Magnitude pruning costs quality. Choosing what to prune is not this library's job.")
