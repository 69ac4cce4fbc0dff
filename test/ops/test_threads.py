from concurrent.futures import ThreadPoolExecutor

import torch

import torch_sparse_ext as tse
from oracle import BSC, BSR, CSR


def test_calls_from_several_python_threads_at_once():
    """They share a pattern, and so its owner, while others come and go."""
    shared = tse.to_ragged(torch.randn(4, 96, 96).relu(), CSR)

    def work(seed):
        x = torch.randn(4, 96, 96, generator=torch.Generator().manual_seed(seed)).requires_grad_()
        own = tse.to_ragged(tse.permute(tse.to_sparse_bsr(x.relu(), 2), (0, 2, 1)), BSC)
        scores = tse.softmax(tse.masked_matmul(x @ shared, own @ x, shared))
        out = tse.to_ragged(tse.reshape(scores, (2, 192, 96)), BSR, 4).to_dense()
        return out.detach(), *torch.autograd.grad(out.square().sum(), x)

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(work, range(60)))
    torch.testing.assert_close(together, [work(seed) for seed in range(60)], rtol=0, atol=0)
