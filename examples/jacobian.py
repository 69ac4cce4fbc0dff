"""The Jacobian of a pixel shuffle, a pooling and a linear layer, by pushing an identity through.

The steps are linear, so applying them to every row of the identity gives the Jacobian. A dense
identity would have a row and a column for each number in the image.
"""

import argparse

import torch

import torch_sparse_ext as tse

CHANNELS, OUTPUTS = 4, 3


def model(images, w):
    """(n, side, side, 4) to (n, outputs), for strided and sparse images alike."""
    n, side = images.shape[:2]
    shuffled = images.reshape(n, side, side, 2, 2).permute(0, 1, 3, 2, 4)
    pooled = shuffled.reshape(n, side // 2, 4, side // 2, 4).sum((2, 4)) / 16
    return torch.einsum("nyx,yxo->no", pooled, w)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=256, help="an even number")
    side = parser.parse_args().side
    torch.manual_seed(0)
    numbers, w = side * side * CHANNELS, torch.randn(side // 2, side // 2, OUTPUTS)
    identity = tse.to_sparse_coo(tse.eye(numbers))
    with tse.extend_torch():
        jacobian = model(identity.reshape(numbers, side, side, CHANNELS), w).T
    stored = identity.values().nbytes + identity.indices().nbytes
    print(f"the identity takes {stored / 1e6:.1f} MB, and dense {numbers**2 * 4 / 1e6:.0f} MB")

    image = torch.randn(1, side, side, CHANNELS)
    expected = torch.func.jacrev(lambda x: model(x, w)[0])(image)
    torch.testing.assert_close(jacobian, expected.flatten(1))
    print(f"the {tuple(jacobian.shape)} Jacobian matches autograd's")
