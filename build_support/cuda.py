"""Decides whether the CUDA kernels are built, and for which GPUs."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils import cpp_extension

SWITCH = "SPARSE_EXT_CUDA"
FEWEST = {(7, 5), (8, 0)}  # Tensor-core tiles need the second.


@dataclass(frozen=True)
class CudaChoice:
    version: str | None = None
    architectures: str | None = None
    omitted_because: str | None = None


def _nvcc_version() -> str | None:
    if cpp_extension.CUDA_HOME is None:
        return None
    nvcc = Path(cpp_extension.CUDA_HOME, "bin", "nvcc")
    if not nvcc.is_file():
        return None
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
    found = re.search(r"release (\d+\.\d+)", banner)
    return found[1] if found else None


def default_architectures() -> str:
    """Those of the visible GPUs, or else the fewest that serve all. The PTX is for later GPUs."""
    visible = {torch.cuda.get_device_capability(gpu) for gpu in range(torch.cuda.device_count())}
    return ";".join(f"{major}.{minor}" for major, minor in sorted(visible or FEWEST)) + "+PTX"


def _obstacle(nvcc: str | None) -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is not a CUDA build"
    if nvcc is None:
        return "no nvcc was found (put it on PATH, or set CUDA_HOME)"
    if nvcc.split(".")[0] != torch.version.cuda.split(".")[0]:
        return f"nvcc is for CUDA {nvcc}, but torch for CUDA {torch.version.cuda}"
    return None


def choose_cuda() -> CudaChoice:
    """No GPU needs to be visible. SPARSE_EXT_CUDA=0 forbids CUDA, and =1 insists on it."""
    switch = os.environ.get(SWITCH, "")
    if switch not in ("", "0", "1"):
        raise SystemExit(f"expected {SWITCH} to be 0 or 1, got {switch!r}")
    if switch == "0":
        return CudaChoice(omitted_because=f"{SWITCH}=0 was set")
    nvcc = _nvcc_version()
    if obstacle := _obstacle(nvcc):
        if switch == "1":
            raise SystemExit(f"{SWITCH}=1 was set, but {obstacle}")
        if torch.cuda.device_count() > 0:  # pip would hide a mere message.
            raise SystemExit(
                f"torch sees a GPU, but {obstacle}. Install the toolkit for CUDA "
                f"{torch.version.cuda} and run `CUDA_HOME=/path/to/it pip install .`, or build for "
                f"the CPU alone with `{SWITCH}=0 pip install .`"
            )
        return CudaChoice(omitted_because=obstacle)
    return CudaChoice(nvcc, os.environ.get("TORCH_CUDA_ARCH_LIST") or default_architectures())
