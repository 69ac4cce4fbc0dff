"""Memory follows the entries, the offsets and the result. The calls are in cost.py."""

import json
import os
import subprocess
import sys

import pytest
import torch

import cost
import torch_sparse_ext as tse
from devices import ROOT
from oracle import CSR

pytestmark = pytest.mark.integration


def test_every_call_stays_under_its_cap():
    # Freed memory goes back at once, so that no call lives on what an earlier one left.
    environment = {
        "PYTHONPATH": str(ROOT),
        "MALLOC_MMAP_THRESHOLD_": "65536",
        "MALLOC_ARENA_MAX": "1",
    }
    command = [sys.executable, cost.__file__]
    report = json.loads(subprocess.check_output(command, env=os.environ | environment))
    assert report["planted"]["failures"]
    assert all(report[group]["calls"] > 0 for group in cost.GROUPS)
    assert {
        group: report[group]["failures"] for group in cost.GROUPS if report[group]["failures"]
    } == {}
    assert max(report["leaks"]) < 8


def test_a_wide_matrix_keeps_no_offset_for_each_column(device):
    r, x = cost.scattered((64, 10**6), (CSR, True)), torch.randn(64)
    with torch.profiler.profile(profile_memory=True) as profile:
        tse.matmul(x, r)
    assert 0 < sum(event.nbytes() for event in profile.profiler.kineto_results.events()) < 10**5


@pytest.mark.parametrize("subscript", [1, slice(0, 2), torch.tensor([1, 0])], ids=type)
def test_rows_of_the_callers_own_arrays_are_all_that_is_read(subscript):
    plain = torch.tensor([0, 1, 2])
    r = tse.RaggedSparse(torch.arange(4), plain, torch.ones(3), (3, 3), CSR)
    plain[2] = 99  # Only a pass over all entries could find this.
    assert torch.equal(r[subscript].to_dense(), torch.eye(3)[subscript])
    with pytest.raises(RuntimeError, match="sparse_ext::"):
        r[1:].to_dense()
