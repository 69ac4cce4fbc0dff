"""The three devices. The emulated one is CPU tensors served by the kernels of csrc/cuda/."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path

import torch

import torch_sparse_ext as tse

NAMES = ("cpu", "emulated", "cuda")
ROOT = Path(__file__).resolve().parents[1]


@functools.cache
def emulation():
    path = Path(os.environ.get("SPARSE_EXT_EMULATION", ROOT / "build/emulation/libemulation.so"))
    if not path.exists():
        raise RuntimeError(f"{path} is missing: run `make emulation`")
    library = ctypes.CDLL(str(path))
    library.emulation_backend.restype = ctypes.c_void_p
    library.emulation_host_waits.restype = library.emulation_launches.restype = ctypes.c_int64
    return library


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


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
