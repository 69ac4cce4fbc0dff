import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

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


def with_ddp(rank, model, x):
    train(torch.nn.parallel.DistributedDataParallel(model), x.chunk(RANKS, 1)[rank])
    return model.state_dict()


def with_fsdp_after_a_refused_load(rank, model, x):
    mesh = init_device_mesh("cpu", (RANKS,))
    denser = torch.nn.Sequential(
        sparse_layer((3, 8, 6), density=1), *copy.deepcopy(model)[1:]
    ).double()
    whole = copy.deepcopy(denser.state_dict())
    for each in (model, denser):
        fully_shard(each, mesh=mesh)
    for state in (denser.state_dict(), whole):
        with pytest.raises(RuntimeError, match=r"before sharding|to be a DTensor"):
            model.load_state_dict(state)
    train(model, x.chunk(RANKS, 1)[rank])
    return {
        key: t.full_tensor() if hasattr(t, "full_tensor") else t
        for key, t in model.state_dict().items()
    }


def run_one_rank(rank, folder, job):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    torch.save(job(rank, *model_and_data()), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.integration
@pytest.mark.parametrize("job", [with_ddp, with_fsdp_after_a_refused_load])
def test_two_ranks_match_one_process(tmp_path, job):
    torch.multiprocessing.spawn(run_one_rank, (tmp_path, job), RANKS)
    model, x = model_and_data()
    train(model, x)
    for rank in range(RANKS):
        torch.testing.assert_close(
            dict(torch.load(tmp_path / f"{rank}.pt")), dict(model.state_dict())
        )
