"""The Jacobian of a pixel shuffle and a linear layer, by pushing a sparse identity through them.

The steps are linear, so applying them to every row of the identity gives the Jacobian. A dense
identity would have a row and a column for each number in the image.
"""

import argparse

import torch

import torch_sparse_ext as tse

CHANNELS, OUTPUTS = 4, 3


def model(images, w, library):
    """(n, side, side, 4) to (n, outputs). `library` is torch or tse."""
    n, side = images.shape[:2]
    quads = library.reshape(images, (n, side, side, 2, 2))
    shuffled = library.permute(quads, (0, 1, 3, 2, 4))
    return library.matmul(library.flatten(shuffled, 1), w)


def hybrid_identity(side):
    """(numbers, side, side, channels): the pixel is sparse, and its channels are dense."""
    row = torch.arange(side * side * CHANNELS)
    y, x, channel = torch.unravel_index(row, (side, side, CHANNELS))
    size = len(row), side, side, CHANNELS
    return tse.from_triplets(torch.eye(CHANNELS)[channel], (row, y, x), size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=256)
    side = parser.parse_args().side
    torch.manual_seed(0)
    identity = hybrid_identity(side)
    w = torch.randn(len(identity), OUTPUTS)
    jacobian = model(identity, w, tse).T
    stored = identity._values().nbytes + identity._indices().nbytes
    print(
        f"the identity takes {stored / 1e6:.1f} MB, and dense {identity.numel() * 4 / 1e6:.0f} MB"
    )

    image = torch.randn(1, side, side, CHANNELS)
    expected = torch.func.jacrev(lambda x: model(x, w, torch)[0])(image)
    torch.testing.assert_close(jacobian, expected.flatten(1))
    print(f"the {tuple(jacobian.shape)} Jacobian matches autograd's")
