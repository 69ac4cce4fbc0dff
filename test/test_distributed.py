import os

import pytest
import torch
import torch.distributed as dist

from layers import sparse_layer

RANKS = 2


def model_and_data():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        sparse_layer((3, 8, 6)), torch.nn.Tanh(), sparse_layer((4, 8), torch.sparse_csr)
    )
    return model.double(), torch.randn(3, 4 * RANKS, 6).double()


def train(model, x):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(4):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


def train_one_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    model, x = model_and_data()
    train(torch.nn.parallel.DistributedDataParallel(model), x.chunk(RANKS, 1)[rank])
    torch.save(model.state_dict(), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.integration
def test_two_ranks_match_one_process(tmp_path):
    torch.multiprocessing.spawn(train_one_rank, (tmp_path,), RANKS)
    model, x = model_and_data()
    train(model, x)
    for rank in range(RANKS):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), model.state_dict())
