"""Two gloo ranks on loopback. They are started once, and do every job."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close

import torch_sparse_ext as tse
from layers import prune_weights, sparse_layer
from oracle import CSR, stored_in

pytestmark = pytest.mark.integration

RANKS = 2


def network(density=0.5, seed=0):
    """Blocks by expert, then a compact layer, then an ordinary one."""
    torch.manual_seed(seed)
    compact = tse.nn.sparsify(
        prune_weights(torch.nn.Linear(8, 32), density), filter=lambda *_: True
    )
    layers = sparse_layer((3, 8, 6), density=density), torch.nn.Tanh(), compact
    return torch.nn.Sequential(*layers, sparse_layer((4, 32), CSR, density)).double()


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.05)


def train(model, optimizer, steps=2):
    x = torch.linspace(-1, 1, 3 * 4 * RANKS * 6).view(3, -1, 6).sin().double()
    for _ in range(steps):
        optimizer.zero_grad()
        model(
            x.chunk(RANKS, 1)[dist.get_rank()] if dist.is_initialized() else x
        ).square().mean().backward()
        optimizer.step()


def replicated(model):
    return torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model


def sharded(model, **options):
    if dist.is_initialized():
        for part in (*model.children(), model):
            fully_shard(part, mesh=init_device_mesh("cpu", (RANKS,)), **options)
    return model


def whole_state(model):
    state = getattr(model, "module", model).state_dict()
    return {key: t.full_tensor() if hasattr(t, "full_tensor") else t for key, t in state.items()}


def resuming(wrap):
    """The second model starts with another NSE. This is the way of docs/training.md."""

    def job(folder):
        model = wrap(network())
        optimizer = adam(model)
        train(model, optimizer)
        if dist.is_initialized():
            saved = dict(zip(("model", "adam"), get_state_dict(model, optimizer), strict=True))
            dcp.save(saved, checkpoint_id=folder)

            entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
            state = {
                key.removeprefix("model."): torch.empty(entry.size, dtype=entry.properties.dtype)
                for key, entry in entries.items()
                if key.startswith("model.")
            }
            dcp.load({"model": state}, checkpoint_id=folder)
            model = network(density=0.9, seed=1)
            tse.nn.load_state_dict(model, state)
            model = wrap(model)
            optimizer = adam(model)
            own, adams = get_state_dict(model, optimizer)
            dcp.load({"model": own, "adam": adams}, checkpoint_id=folder)
            set_state_dict(model, optimizer, model_state_dict=own, optim_state_dict=adams)
        train(model, optimizer)
        return whole_state(model)

    return job


def regrowing_under_ddp(folder):
    model = network()
    wrapped, optimizer = replicated(model), adam(model)
    train(wrapped, optimizer)
    model[2].set_pattern(stored_in(model[2].weight()).flip(0), optimizer=optimizer)
    train(wrapped, optimizer)
    return whole_state(model)


def refusals_under_fsdp(folder):
    model, denser = sharded(network()), network(density=1)
    states = copy.deepcopy(denser.state_dict()), sharded(denser).state_dict()
    for state in states if dist.is_initialized() else ():
        with pytest.raises(RuntimeError, match=r"before sharding|to be a DTensor"):
            model.load_state_dict(state)
        with pytest.raises(RuntimeError, match="got a sharded one"):
            model[3].set_pattern(torch.ones(4, 32, dtype=torch.bool))
    train(model, adam(model))
    return whole_state(model)


class Convolution(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = sparse_layer((4, 6), CSR, compact=True)

    def forward(self, adjacency, x):
        x = self.layer(x)
        return adjacency.to(x.dtype) @ x


def a_ragged_input_under_mixed_precision(folder):
    torch.manual_seed(0)
    model, adjacency, x = (
        Convolution(),
        tse.to_ragged(torch.randn(5, 5).relu(), CSR),
        torch.randn(5, 6),
    )
    if not dist.is_initialized():
        model, x = model.bfloat16(), x.bfloat16()
    out = sharded(model, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))(adjacency, x)
    out.sum().backward()
    grad = model.layer.weight.values.grad
    return out.detach(), grad.full_tensor().bfloat16() if dist.is_initialized() else grad


JOBS = {
    "DDP": resuming(replicated),
    "FSDP2": resuming(sharded),
    "regrowing": regrowing_under_ddp,
    "refusals": refusals_under_fsdp,
    "mixed precision": a_ragged_input_under_mixed_precision,
}


def run_one_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    torch.save({name: job(folder / name) for name, job in JOBS.items()}, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
    # gloo's threads abort the process if they free a tensor while Python shuts down.
    os._exit(0)


def test_two_ranks_match_one_process(tmp_path):
    torch.multiprocessing.spawn(run_one_rank, (tmp_path,), RANKS)
    expected = {name: job(None) for name, job in JOBS.items()}
    for rank in range(RANKS):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)
