"""The emulation can fail, and what it counts is within the documented budget."""

import math
import re
import subprocess

import pytest
import torch

import torch_sparse_ext as tse
from devices import ROOT
from oracle import BSR, COO, CSC, CSR
from strategies import Case, every_kind, name_of
from waits import without_waits


def run_planted(name):
    program = ROOT / "build/emulation/planted"
    return subprocess.run(
        [program, name], env={"ASAN_OPTIONS": "detect_leaks=0"}, capture_output=True, text=True
    )


def test_a_sound_kernel_passes(emulation):
    assert run_planted("sound").returncode == 0


@pytest.mark.parametrize(
    ("name", "report"),
    [
        ("global_overrun", "heap-buffer-overflow"),
        ("shared_overrun", "AddressSanitizer"),
        ("misaligned_load", "misaligned"),
        ("divergent_barrier", "barrier"),
        ("divergent_shuffle", "shuffle"),
        ("missing_barrier", "poisoned memory"),
        ("too_many_threads", "exceeds the limits"),
        ("wrong_stream", "stream"),
    ],
)
def test_a_planted_fault_is_found(emulation, name, report):
    result = run_planted(name)
    assert result.returncode != 0
    assert report in result.stderr


def counted(counter, call):
    before = counter()
    call()
    return counter() - before


@pytest.mark.parametrize("name", without_waits)
def test_the_host_does_not_wait(emulation, name):
    call = without_waits[name]()
    launches = emulation.emulation_launches()
    assert counted(emulation.emulation_host_waits, call) == 0
    assert emulation.emulation_launches() > launches


@pytest.mark.parametrize("name", without_waits)
def test_the_inputs_of_a_replayed_graph_can_be_changed(name):
    call = without_waits[name]()

    def output():
        out = call()[0]
        return out.clone() if out.layout == torch.strided else tse.to_dense(out)

    before = output()
    call.change_inputs()
    assert not torch.allclose(output(), before)


@pytest.mark.parametrize(
    "case", [*every_kind((3, 4, 6)), Case(COO, (3, 4, 6), coalesced=False)], ids=name_of
)
def test_the_host_waits_at_most_once(emulation, case):
    s = case.build()
    x, coo = tse.to_dense(s), tse.to_sparse_coo(s)
    blocks = tse.to_ragged(x, BSR, (4, 3))
    calls = {
        "dense": lambda: tse.to_dense(s),
        "reshape": lambda: tse.reshape(s, (2, 6, 6)),
        "permute": lambda: tse.permute(s, (2, 0, 1)),
        "triplets": lambda: tse.from_triplets(
            coo.values(), coo.indices(), s.shape, layout=BSR, blocksize=2
        ),
        "stack": lambda: tse.stack([s, s, s]),
        "stack into other blocks": lambda: tse.stack([blocks, s, coo, s]),
    }
    for label, source in (("strided", x), ("sparse", s)):
        calls |= {
            f"{label} to COO": lambda source=source: tse.to_sparse_coo(source),
            f"{label} to CSR": lambda source=source: tse.to_sparse_csr(source),
            f"{label} to BSC": lambda source=source: tse.to_sparse_bsc(source, (2, 3)),
            f"{label} to ragged": lambda source=source: tse.to_ragged(source, CSC),
            f"{label} by mask": lambda source=source: tse.to_ragged(source, CSR, mask=x > 0),
        }
    waits = {name: counted(emulation.emulation_host_waits, call) for name, call in calls.items()}
    assert waits["strided to CSR"] == 1
    assert {name: count for name, count in waits.items() if count > 1} == {}


def test_stacking_sorted_matrices_of_one_kind_needs_no_wait(emulation):
    x = torch.randn(4, 6).relu()
    for s in (tse.to_ragged(x, BSR, 2), tse.to_sparse_csc(x), tse.to_sparse_coo(x)):
        assert counted(emulation.emulation_host_waits, lambda s=s: tse.stack([s, s, s])) == 0


def test_launches_do_not_grow_with_the_batch(emulation):
    def launches(matrices):
        x = (torch.eye(8) * torch.ones(matrices, 1, 1)).requires_grad_()
        return counted(
            emulation.emulation_launches,
            lambda: (
                (tse.reshape(tse.to_ragged(x, BSR, 2), (matrices, 4, 16)) @ torch.ones(16, 3))
                .sum()
                .backward()
            ),
        )

    assert launches(2) == launches(40)


@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_empty_input_launches_nothing(emulation, shape):
    def convert_and_reshape():
        for layout in (CSR, CSC):
            tse.to_ragged(torch.zeros(shape), layout)
        tse.to_dense(tse.reshape(tse.to_sparse_coo(torch.zeros(shape)), (0, 7)))

    assert math.prod(shape) == 0
    assert counted(emulation.emulation_launches, convert_and_reshape) == 0


def test_every_wait_goes_through_one_function():
    """The emulation counts only that function's calls."""
    waiting = re.compile(r"\.(cpu|item|item<\w+>|nonzero)\(|cuda\w*Synchronize|cudaMemcpy")
    files = [path for path in (ROOT / "csrc").rglob("*.*") if waiting.search(path.read_text())]
    assert [path.name for path in files] == ["device.cpp"]
