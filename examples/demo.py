"""Converts a batch with uneven NSE, reshapes it and runs backward, checking against dense.

With no arguments the batch is generated. Given .smtx files of one shape, it is those pruned layers.
"""

import argparse
import statistics
import timeit
import warnings

import torch

import torch_sparse_ext as tse
from smtx import read_mask


def generated_mask():
    density = torch.linspace(0.02, 0.3, 8).view(-1, 1, 1)
    return (torch.rand(8, 64, 64) < density).repeat_interleave(16, 1).repeat_interleave(16, 2)


def milliseconds(call):
    return statistics.median(timeit.repeat(call, number=1, repeat=9)) * 1e3


def check(x, sparse, in_stored_block):
    """Merges the batch into the rows, and checks the result and the gradient."""
    merged = tse.to_dense(tse.reshape(sparse, (-1, x.shape[-1])))
    assert torch.equal(merged, x.flatten(0, 1))
    weights = torch.randn_like(x)
    x.grad = None
    merged.backward(weights.flatten(0, 1))
    assert torch.equal(x.grad, weights * in_stored_block)


def show(x, layout, convert, block):
    print(f"\n{layout}, {block}x{block} blocks")
    options = {"layout": layout, "blocksize": (block, block)}
    loop = milliseconds(lambda: [matrix.to_sparse(**options) for matrix in x.detach()])
    try:
        x.detach().to_sparse(**options)
    except RuntimeError as error:
        print(f"  torch:          {str(error).splitlines()[0]}")

    ragged, padded = tse.to_ragged(x, layout, block), convert(x, block)
    print(f"  NSE per matrix: {ragged.nse.tolist()}")
    has_nonzero = torch.max_pool2d((x != 0).float(), block)
    for sparse in (ragged, padded):
        check(x, sparse, has_nonzero.repeat_interleave(block, 1).repeat_interleave(block, 2))
    print("  reshape and backward match dense, padded and ragged")

    padded_bytes = sum(
        array.nbytes
        for array in (
            (padded.crow_indices(), padded.col_indices(), padded.values())
            if layout == torch.sparse_bsr
            else (padded.ccol_indices(), padded.row_indices(), padded.values())
        )
    )
    print(
        f"  memory (MB):    dense {x.nbytes / 1e6:.1f}, padded {padded_bytes / 1e6:.1f}, "
        f"ragged {ragged.nbytes / 1e6:.1f}"
    )
    x = x.detach()
    print(
        f"  time (ms):      torch's loop {loop:.1f}, "
        f"padded {milliseconds(lambda: convert(x, block)):.1f}, "
        f"ragged {milliseconds(lambda: tse.to_ragged(x, layout, block)):.1f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*")
    parser.add_argument("--block", type=int, help="16 for the generated batch, 2 for files")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse .* tensor support is in beta")
    torch.manual_seed(0)
    masks = [read_mask(file) for file in options.files] or list(generated_mask())
    shapes = sorted({tuple(mask.shape) for mask in masks})
    block = options.block or (2 if options.files else 16)
    if len(shapes) > 1 or block < 1 or any(side % block for side in shapes[0]):
        parser.error(f"expected matrices of one shape that blocks of {block} divide, got {shapes}")
    mask = torch.stack(masks)
    x = ((torch.rand(mask.shape) + 0.5) * mask).requires_grad_()
    print(f"a batch of shape {tuple(x.shape)}, with {mask.sum((1, 2)).tolist()} nonzeros")
    show(x, torch.sparse_bsr, tse.to_sparse_bsr, block)
    show(x, torch.sparse_bsc, tse.to_sparse_bsc, block)
