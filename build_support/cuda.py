"""Decides whether the CUDA kernels are built, and for which GPUs."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils import cpp_extension

SWITCH = "SPARSE_EXT_CUDA"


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


def _torchs_capabilities() -> set[tuple[int, int]]:
    """torch.cuda.get_arch_list() is empty unless a GPU is visible, so a header is read."""
    headers = (Path(folder, "ATen/cuda/CUDAConfig.h") for folder in cpp_extension.include_paths())
    text = "".join(header.read_text() for header in headers if header.is_file())
    return {(int(major), int(minor)) for major, minor in re.findall(r"code=sm_(\d+)(\d)", text)}


def default_architectures() -> str:
    """Those of the visible GPUs, or else torch's own. The last also serves later GPUs."""
    visible = {torch.cuda.get_device_capability(gpu) for gpu in range(torch.cuda.device_count())}
    capabilities = sorted(visible or _torchs_capabilities())
    if not capabilities:
        raise SystemExit("no GPU is visible, and torch names none: set TORCH_CUDA_ARCH_LIST")
    return ";".join(f"{major}.{minor}" for major, minor in capabilities) + "+PTX"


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
        return CudaChoice(omitted_because=obstacle)
    return CudaChoice(nvcc, os.environ.get("TORCH_CUDA_ARCH_LIST") or default_architectures())
