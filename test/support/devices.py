"""The three devices. The emulated one is CPU tensors served by nvcc's code for csrc/cuda/."""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch

import torch_sparse_ext as tse

NAMES = ("cpu", "emulated", "cuda")
ROOT = Path(__file__).resolve().parents[2]
LIBRARY = ROOT / "build/emulation/libemulation.so"
NVCC = f"{home}/bin/nvcc" if (home := os.environ.get("CUDA_HOME")) else "nvcc"
NO_EMULATION = "" if shutil.which(NVCC) else "the emulation needs nvcc"


class Traffic(ctypes.Structure):
    """Bytes read from global memory."""

    _fields_ = [(name, ctypes.c_int64) for name in ("total", "in_vectors", "most_of_a_thread")]


@functools.cache
def emulation():
    if not LIBRARY.exists():
        raise RuntimeError(f"{LIBRARY} is missing: run `make emulation`")
    library = ctypes.CDLL(str(LIBRARY))
    library.emulation_backend.restype = ctypes.c_void_p
    library.emulation_host_waits.restype = library.emulation_launches.restype = ctypes.c_int64
    library.emulation_violations.restype = library.emulation_kernels.restype = ctypes.c_char_p
    library.emulation_loads.restype = ctypes.c_char_p
    library.emulation_traffic.restype = Traffic
    return library


def launches_by_kernel():
    lines = emulation().emulation_kernels().decode().splitlines()
    launches = Counter()  # Two files may each have their copy of a kernel.
    for name, count in map(str.split, lines):
        launches[name] += int(count)
    return launches


def demangled(names):
    return subprocess.check_output(["c++filt"], input="\n".join(names), text=True).splitlines()


@contextlib.contextmanager
def launched():
    """Afterwards, the list has the name of each emulated launch."""
    before, names = launches_by_kernel(), []
    yield names
    names += demangled((launches_by_kernel() - before).elements())


class Load(NamedTuple):
    """Of one launch. Work is in instructions of a warp."""

    kernel: str
    blocks: int
    work: int
    most_work: int  # Of one block.


@contextlib.contextmanager
def loads_on(processors):
    """Afterwards, the list has a Load for each emulated launch."""
    loads = []
    emulation().emulation_start_loads(processors)
    try:
        yield loads
    finally:
        lines = [line.split() for line in emulation().emulation_loads().decode().splitlines()]
    names = demangled(name for name, *_ in lines)
    loads += [Load(name, *map(int, line[1:])) for name, line in zip(names, lines, strict=True)]


def _substitute(backend):
    library = ctypes.CDLL(str(Path(tse.__file__).with_name("_C.so")))
    library.sparse_ext_substitute_cpu_backend(ctypes.c_void_p(backend))


@contextlib.contextmanager
def using(name):
    if name not in NAMES:
        raise ValueError(f"expected one of {NAMES}, got {name}")
    _substitute(emulation().emulation_backend() if name == "emulated" else None)
    try:
        # A default device is a mode that sees every call, so the emulation has one as a GPU does.
        default = {"emulated": "cpu", "cuda": "cuda"}.get(name)
        with torch.device(default) if default else contextlib.nullcontext():
            yield
    finally:
        _substitute(None)
        # Also one that the caller took for the error that it expected.
        if name == "emulated" and (violations := emulation().emulation_violations()):
            raise AssertionError(violations.decode())


def error_start(name, function=r"\S+"):
    """A regular expression for the library's errors. A device-side assert names no function."""
    named = f"sparse_ext::{function}: "
    return named if name == "cpu" else f"({named}|sparse_ext: device-side assert: )"


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
