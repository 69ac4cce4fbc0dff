"""The emulation can fail, and what it counts is within the documented budget."""

import ctypes
import math
import re
import subprocess

import pytest
import torch

import devices
import torch_sparse_ext as tse
from devices import ROOT
from memory import HAS_SEALS
from oracle import BSR, COO, CSC, CSR
from strategies import Case, every_kind, name_of
from waits import without_waits


def run_planted(name):
    program = ROOT / "build/emulation/planted"
    done = subprocess.run(
        [program, name], env={"ASAN_OPTIONS": "detect_leaks=0"}, capture_output=True, text=True
    )
    return done.returncode, done.stdout.strip()


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("block_barrier", "31 32"),
        ("warp_barrier", "31 32"),
        ("async_copy", "31 32"),
        ("atomic_or", "3 63"),
        ("unwritten_read", "-1 -1"),
    ],
)
def test_a_kernel_with_no_race_runs(emulation, name, ends):
    assert run_planted(name) == (0, ends)


@pytest.mark.parametrize(
    ("name", "report"),
    [
        ("global_overrun", "out of bounds, at st.global"),
        ("shared_overrun", "out of bounds, at st.shared"),
        ("misaligned_load", "misaligned"),
        ("divergent_barrier", "a barrier was not reached"),
        ("divergent_shuffle", "a shuffle .* was not reached"),
        ("missing_barrier", r"race in shared memory: thread \d+ reads what thread \d+ writes"),
        ("half_warp_barrier", "race in shared memory"),
        ("overwrite_while_read", r"race in shared memory: thread \d+ writes what thread \d+ reads"),
        ("plain_or", "race in global memory: .* in another block"),
        ("early_read", "cp.async is used before its wait"),
        ("wait_without_barrier", "cp.async is used before its wait|race in shared memory"),
        ("too_many_threads", "exceeds the limits"),
        ("wrong_stream", "not on the current stream"),
        ("unknown_instruction", "unknown instruction nanosleep"),
        ("failed_assert", "device-side assert: values must be digits"),
    ],
)
def test_a_planted_fault_is_found(emulation, name, report):
    status, output = run_planted(name)
    assert status == 1
    assert re.search(report, output)


def test_the_library_catches_only_its_own_faults():
    """So it cannot catch an emulated device-side assert, which is of another type."""
    # An Interruption catches what Python's signal handlers raise, and runs no kernel.
    paths = (path for path in (ROOT / "csrc").rglob("*.*") if path.stem != "interruption")
    sources = "".join(path.read_text() for path in paths)
    caught = set(re.findall(r"catch \((?:const )?([\w:.]+)", sources))
    assert {"Fault"} <= caught <= {"Fault", "c10::Error", "std::bad_alloc"}


def run_ptx(emulation, ptx, name, threads, shared_bytes, arguments):
    pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    emulation.emulation_run(
        ptx.encode(), name.encode(), threads, ctypes.c_size_t(shared_bytes), pointers
    )


def test_a_violation_fails_a_test_that_swallows_the_error(emulation):
    with pytest.raises(AssertionError, match="a trap"), devices.using("emulated"):
        run_ptx(emulation, ".entry broken()\n{\ntrap;\n}\n", "broken", 32, 0, [])


@pytest.mark.integration
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_model_of_tensor_cores_runs_tritons_product(emulation, dtype):
    pytest.importorskip("triton")
    from triton_product import SIDE, THREADS, compiled_for_sm_80

    ptx, shared_bytes = compiled_for_sm_80(dtype)
    assert all(name in ptx for name in ("cp.async.cg", "ldmatrix", "mma.sync"))
    depth = 160
    a, b = (
        torch.randint(-8, 9, (SIDE, depth)).to(dtype),
        torch.randint(-8, 9, (depth, SIDE)).to(dtype),
    )
    out = torch.empty(SIDE, SIDE)
    arguments = [
        ctypes.c_uint64(n) for n in (a.data_ptr(), b.data_ptr(), out.data_ptr(), depth, 0, 0)
    ]
    run_ptx(emulation, ptx, "product", THREADS, shared_bytes, arguments)
    assert torch.equal(out, a.float() @ b.float())

    run_ptx(
        emulation,
        re.sub(r"cp.async.wait_group\s+\d+;", "", ptx),
        "product",
        THREADS,
        shared_bytes,
        arguments,
    )
    assert b"before its wait" in emulation.emulation_violations()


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


@pytest.mark.parametrize("case", every_kind((3, 4, 6)), ids=name_of)
def test_an_array_operation_waits_at_most_once(emulation, case):
    s, other = case.build(), case.but(seed=1).build()
    transposed, index = tse.transpose(other, 1, 2), torch.tensor([2, 0, 2])
    coo = Case(COO, case.shape, coalesced=False).build()
    calls = {
        "+": lambda: tse.add(s, other),
        "*": lambda: tse.mul(s, other),
        "@": lambda: tse.matmul(s, transposed),
        "sum": lambda: tse.sum(s, 0),
        "amax": lambda: tse.amax(s, 0),
        "tril": lambda: tse.tril(s),
        "batch": lambda: tse.index_select(s, 0, index),
        "cat": lambda: tse.cat([s, other, s], 2),
        "block_diag": lambda: tse.block_diag(s, other),
    }
    if case.ragged or case.layout == COO:
        calls |= {f"index {d}": lambda d=d: tse.index_select(s, d, index) for d in (1, 2)}
        calls["cat of repeats"] = lambda: tse.cat([s, coo, coo], 1)
    if case.ragged:
        one = other[0]
        calls |= {
            "broadcast *": lambda: s * one,
            "slices": lambda: s[1:, ::2, 1:5],
            "slices and an index": lambda: s[1:, index, 2:],
            "slices and a mask": lambda: s[index > 0, 1:, 2],
            "filter": lambda: s.filter(s.coordinates()[0] > 0),
        }
    waits = {name: counted(emulation.emulation_host_waits, call) for name, call in calls.items()}
    assert waits["+"] == 1
    assert {name: count for name, count in waits.items() if count > 1} == {}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_launches_of_attention(emulation, dtype):
    """The mask's bits, the tiles, and a look for NaN. Without seals, also a validation."""
    mask, (q, k, v) = tse.window_mask(40, 40, 9), torch.randn(3, 2, 40, 64).to(dtype)
    tse.attention(q, k, v, mask)  # The pattern is now known.
    launches = counted(emulation.emulation_launches, lambda: tse.attention(q, k, v, mask))
    assert launches == (3 if HAS_SEALS else 4)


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

    assert launches(40) == launches(200)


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
