"""Four kinds of sparse attention, each checked against torch's dense one.

With --model, a language model then reads packed documents, with "sparse" attention and "sdpa".
"""

import argparse
import re
import time
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention

import torch_sparse_ext as tse

HEADS, KV_HEADS, WIDTH, BLOCK = 4, 2, 64, 32


def window_and_global_tokens(tokens):
    first_four = tse.block_mask(
        lambda b, h, query, key: (query < 4) | (key < 4), None, None, tokens, tokens
    )
    return tse.window_mask(tokens, tokens, before=64, after=64) | first_four


def packed_documents(tokens):
    return tse.document_mask(torch.randint(5, (2, tokens)).sort().values)


def blocks_for_each_head(tokens):
    side = -(-tokens // BLOCK)
    chosen = torch.rand(HEADS, side, side) < torch.linspace(0.05, 0.5, HEADS).view(-1, 1, 1)
    chosen |= torch.eye(side, dtype=torch.bool)
    return tse.block_mask(
        lambda b, h, query, key: chosen[h, query // BLOCK, key // BLOCK],
        None,
        HEADS,
        tokens,
        tokens,
    )


def dense_attention(q, k, v, mask):
    return scaled_dot_product_attention(q, k, v, mask.to_dense(), enable_gqa=True)


def resident_megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


@torch.no_grad()
def compare_back_ends(name, tokens):
    """The documents are paragraphs of this project's manual. Their positions each start at 0."""
    import transformers

    import torch_sparse_ext.huggingface  # noqa: F401

    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    paragraphs = [text for page in pages for text in page.read_text().split("\n\n")]
    documents = transformers.AutoTokenizer.from_pretrained(name)(paragraphs)["input_ids"]
    ids = torch.tensor([token for each in documents for token in each])[None, :tokens]
    positions = torch.cat([torch.arange(len(each)) for each in documents])[None, :tokens]
    model(ids[:, :8])  # Reads the weights from their file.
    results = []
    for back_end in ("sparse", "sdpa"):
        model.set_attn_implementation(back_end)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, start = resident_megabytes("VmRSS"), time.perf_counter()
        results.append(model(ids, position_ids=positions, use_cache=False).last_hidden_state)
        seconds, peak = time.perf_counter() - start, resident_megabytes("VmHWM") - before
        print(f"{back_end}: {ids.shape[1]} tokens in {seconds:.1f} s and {peak:.0f} MB")
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    print("both back ends give the same result")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1000)
    parser.add_argument("--model", nargs="?", const="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--model-tokens", type=int, default=4096)
    options = parser.parse_args()
    tokens = options.tokens
    torch.manual_seed(0)
    q, k, v = (
        torch.randn(2, heads, tokens, WIDTH, requires_grad=True)
        for heads in (HEADS, KV_HEADS, KV_HEADS)
    )
    for make_mask in (window_and_global_tokens, packed_documents, blocks_for_each_head):
        mask = make_mask(tokens)
        outputs = tse.attention(q, k, v, mask), dense_attention(q, k, v, mask)
        results = ((out, torch.autograd.grad(out.square().sum(), (q, k, v))) for out in outputs)
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
        print(f"{make_mask.__name__}: the output and the gradients match dense attention")

    # Decoding: the newest query against the part of a cache that is filled.
    with torch.no_grad():
        for length in range(tokens - 3, tokens + 1):
            step = q[:, :, length - 1 : length], k[:, :, :length], v[:, :, :length]
            mask = tse.window_mask(1, length, before=100)
            torch.testing.assert_close(tse.attention(*step, mask), dense_attention(*step, mask))
    print("decoding matches dense attention")
    if options.model:
        compare_back_ends(options.model, options.model_tokens)
