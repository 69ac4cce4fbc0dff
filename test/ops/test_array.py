"""What a RaggedSparse shares with a tensor: methods, torch's functions, collation and printing."""

import builtins

import pytest
import torch
from torch.nn import functional
from torch.utils.data import default_collate

import torch_sparse_ext as tse
from checks import check_against_dense
from oracle import BSC, CSR, dense_of
from strategies import every_kind, name_of

SHAPE = (2, 4, 6)


def ramp(*shape):
    return torch.arange(torch.Size(shape).numel()).double().view(shape) % 5


USES = {
    "T": lambda r: r[0].T + r[1].t() + torch.t(r[0]),
    "mH": lambda r: (r * 1j).mH.imag + torch.real(r.mT * (1 + 1j)),
    "transpose": lambda r: r.transpose(0, 2) + torch.transpose(r, 2, 0),
    "permute": lambda r: r.permute(1, 2, 0) + torch.permute(r, (1, 2, 0)) + r.movedim(0, -1),
    "flatten": lambda r: torch.flatten(r, 0, 1).unflatten(1, (2, 3)).unsqueeze(1).squeeze(1),
    "reshape": lambda r: torch.reshape(r, (r.size(1), r.numel() // r.size()[1])),
    "casts": lambda r: r.float().half().bfloat16().int().long().bool().double().cpu(),
    "mm": lambda r: torch.mm(r[0], r[1].T) + r[0].mm(ramp(6, 4)) + ramp(4, 6).mm(r[1].T),
    "mv": lambda r: torch.mv(r[0], ramp(6)),
    "bmm": lambda r: torch.bmm(r, r.mT) + r.bmm(ramp(2, 6, 4)) + torch.matmul(input=r, other=r.mT),
    "stack": lambda r: torch.stack([r, -r], 1) + torch.stack([r, r]).transpose(0, 1),
    "hstack": lambda r: torch.vstack(
        [torch.hstack([r[0], r[1]]), torch.concat([r[1], r[0]], dim=1)]
    ),
    "linear": lambda r: functional.linear(ramp(3, 6), r[0], ramp(4)),
    "linear of it": lambda r: functional.linear(r, ramp(3, 6), ramp(3)),
    "select": lambda r: r.select(0, 1) + torch.index_select(r, 0, torch.tensor([0])),
    "diagonal": lambda r: torch.diagonal(r, 1, 1, 2) + r.diagonal(-1, -1, -2) + r[0].diagonal(1),
    "torch's diagonal": lambda r: torch.diagonal(r) + torch.diag(r[0, :2]),
    "triangles": lambda r: torch.tril(r) + r.triu(diagonal=2),
    "broadcast_to": lambda r: torch.broadcast_to(r[0], SHAPE) + torch.clone(r),
}


@pytest.mark.parametrize("case", every_kind(SHAPE)[5:], ids=name_of)
@pytest.mark.parametrize("name", USES)
def test_as_for_a_tensor(device, case, name):
    check_against_dense(USES[name], USES[name], case.build())


def test_the_rest():
    r = every_kind(SHAPE)[5].build()
    assert torch.equal(dense_of(r.T), dense_of(r).permute(2, 1, 0))
    for result in (r.softmax(1), torch.softmax(r, 1), functional.softmax(r, dim=1)):
        assert torch.equal(result.values, tse.softmax(r, 1).values)
    assert r.grad is None
    assert r.requires_grad_() is r
    (r * 3).sum().backward()
    assert r.grad.plain_indices is r.plain_indices
    assert r.grad.values.unique().tolist() == [3]
    assert (r.is_floating_point(), torch.is_complex(r), r.is_cuda) == (True, False, False)
    with pytest.raises(RuntimeError, match="mm: expected operands with 2 and 2 dimensions"):
        torch.mm(r, r.mT)
    with pytest.raises(TypeError, match="out= is not supported"):
        torch.abs(r, out=torch.empty(0))
    with pytest.raises(TypeError, match="assignment to a part is not supported; use"):
        r[0] = 1


def test_importing_everything_leaves_pythons_own_names():
    assert not set(tse.__all__) & set(dir(builtins))


def test_default_collate():
    r = every_kind(SHAPE)[5].build()
    batch = default_collate([{"graph": matrix, "label": 1} for matrix in r])
    assert torch.equal(batch["graph"].to_dense(), r.to_dense())


def test_repr_shows_the_first_entries(device):
    x = torch.tensor([[[0.0, 0], [0, 0]], [[0, 0.5], [2, 0]]])
    assert repr(tse.to_ragged(x, CSR)).endswith("entries={(1, 0, 1): 0.5, (1, 1, 0): 2})")
    blocks = tse.to_ragged(torch.arange(16).view(2, 4, 2) // 4, BSC, (1, 2), dense_dim=1)
    assert repr(blocks).endswith("{(1, 0, 0): 2, (1, 0, 1): 2, (1, 1, 0): 2, (1, 1, 1): 2, ...})")
    assert "entries={}" in repr(tse.to_ragged(x[0], CSR))
    assert "entries" not in repr(tse.to_ragged(x, CSR).to("meta"))
