"""Checks too large or too long for the tests. They need about 8 GB."""

import torch

import torch_sparse_ext as tse

from ..rows import experts
from ..rows.structure import BSC, BSR, CSC, CSR
from .measure import process_bytes


def more_than_2_to_the_31_elements():
    x = torch.zeros(3, 2**15, 2**15, dtype=torch.int8)
    cells = torch.cat(
        [torch.randint(x.numel(), (100_000,)), torch.tensor([x.numel() - 1])]
    ).unique()
    x.view(-1)[cells] = values = torch.randint(1, 100, cells.shape, dtype=torch.int8)
    for layout, blocksize in ((CSR, None), (CSC, None), (BSR, 4), (BSC, (2, 8))):
        r = tse.to_ragged(x, layout, blocksize, index_dtype=torch.int32)
        flat = tse.to_sparse_coo(tse.reshape(r, (-1,), layout=torch.sparse_coo))
        is_nonzero = flat.values() != 0
        assert torch.equal(flat.indices()[0, is_nonzero], cells)
        assert torch.equal(flat.values()[is_nonzero], values)
        assert torch.equal(r.to_dense(), x)
    assert torch.equal(tse.to_dense(tse.to_sparse_coo(x.mT)), x.mT)
    print(f"{x.numel():,} elements: every layout converts, reshapes and comes back")


def many_training_steps(steps=10_000):
    layer, _ = experts.layers_of(experts.pruned_weights(8, 128, 128, 0.5, 0.95))
    optimizer = torch.optim.Adam(layer.parameters())
    readings = []
    for step in range(1, steps + 1):
        x, target = torch.randn(2, 8, 32, 128)
        mixing = tse.to_ragged(torch.randn(8, 32, 32).relu(), CSC)  # A new pattern every step.
        experts.step(layer, optimizer, mixing @ x.requires_grad_(), target)
        if step % (steps // 10) == 0:
            readings.append(process_bytes("VmRSS") / 2**20)
    print(f"resident MB over {steps:,} training steps:", *(f"{each:.1f}" for each in readings))
    assert readings[-1] < readings[0] + 5


if __name__ == "__main__":
    torch.manual_seed(0)
    many_training_steps()
    more_than_2_to_the_31_elements()
