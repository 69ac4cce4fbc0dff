"""What only a real GPU shows: streams, waits, compiled graphs and device-side asserts."""

import subprocess
import sys

import pytest
import torch

import oracle
import torch_sparse_ext as tse
from devices import ROOT
from layers import sparse_layer
from waits import without_waits

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(params=without_waits)
def call(request):
    with torch.device("cuda"):
        made = without_waits[request.param]()
    torch.cuda.synchronize()
    return made


def assert_same_results(actual, expected):
    torch.cuda.synchronize()
    for pair in zip(actual, expected, strict=True):
        oracle.assert_same(*(t if t.layout == torch.strided else oracle.dense_of(t) for t in pair))


def test_torch_sees_no_wait(call):
    expected = call()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_results(actual, expected)


def test_reduce_overhead():
    layer = sparse_layer().cuda()
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x = torch.randn(3, 5, 6, device="cuda", requires_grad=True)
        actual, expected = (
            torch.autograd.grad(f(x).square().sum(), x)[0].clone() for f in (compiled, layer)
        )
        torch.testing.assert_close(actual, expected)


def test_work_follows_the_current_stream():
    x = torch.zeros(4, 64, 64, device="cuda")
    ones = torch.ones(64, 1, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # A kernel on any other stream would still see zeros.
        x.diagonal(dim1=1, dim2=2).fill_(1)
        sums = tse.matmul(tse.to_sparse_bsr(x, 16, nse=4), ones)
    torch.cuda.synchronize()
    assert (sums == 1).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")
def test_a_device_that_is_not_the_current_one():
    x = torch.eye(8, device="cuda:1")
    assert torch.equal(tse.to_ragged(x, torch.sparse_csc) @ x, x)


def test_a_bad_index_is_a_device_side_assert():
    program = (
        "import torch, torch_sparse_ext as tse;"
        "tse.from_triplets(torch.ones(1).cuda(), torch.tensor([[0], [3]]).cuda(), (2, 3));"
        "torch.cuda.synchronize()"
    )
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True
    )
    assert "device-side assert" in result.stderr
