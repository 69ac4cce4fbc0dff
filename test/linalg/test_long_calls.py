"""Calls that would take minutes or all the memory, each in a process of its own."""

import subprocess
import sys

import pytest

from devices import ROOT

pytestmark = pytest.mark.integration

START = """
import signal, sys, torch
sys.path.insert(0, "test/support")
from cost import capped, process_bytes
from systems import LinAlgError, grid
import torch_sparse_ext as tse
from torch_sparse_ext import linalg

def expander(n):
    ends = [torch.arange(n).repeat(4), torch.randint(n, (4 * n,))]
    edges = tse.RaggedSparse.from_triplets(torch.ones(4 * n).double(), ends, (n, n))
    return edges + edges.mT + 99 * tse.eye(n).double()
"""


def output_of(program):
    command = [sys.executable, "-c", START + program]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_ctrl_c_stops_a_long_call():
    """Without the interruption, each call would reach the line after it."""
    program = """
signal.signal(signal.SIGALRM, signal.default_int_handler)
A, path = expander(20_000), grid(300_000)
b = torch.ones(300_000).double()
for call in (
    lambda: linalg.cholesky(A),
    lambda: linalg.lu(A),
    lambda: linalg.cg(path, b, preconditioner=None),
    lambda: linalg.gmres(path, b),
    lambda: linalg.eigsh(A, 200),
):
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    try:
        call()
    except KeyboardInterrupt as error:
        frames = error.__traceback__
        while frames.tb_next:
            frames = frames.tb_next
        print(frames.tb_frame.f_code.co_name)
print(linalg.lu(grid(1)).solve(b[:1]).item())
"""
    assert output_of(program).split() == ["_poll"] * 5 + ["0.5"]


def test_a_factor_that_cannot_fit_is_refused_and_cg_works():
    program = """
A, b = expander(120_000), torch.ones(120_000).double()
with capped(400):
    try:
        linalg.solve(A, b)
    except LinAlgError as error:
        print(error)
    torch.testing.assert_close(A @ linalg.cg(A, b), b)
"""
    assert "GB, which the memory cannot hold; use cg" in output_of(program)


def test_memory_follows_the_factor():
    program = """
import ctypes
from pathlib import Path
for A in (grid(400, 400), grid(36, 36, 36)):
    linalg.slogdet(A)  # The analysis stays with the pattern.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = process_bytes("VmHWM")
    entries = linalg.cholesky(A).nse
    print((process_bytes("VmHWM") - before) / (8 * entries))
"""
    assert max(map(float, output_of(program).split())) < 3
