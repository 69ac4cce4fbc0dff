"""Builds csrc/ into torch_sparse_ext/_C.so, a plain torch library that uses no Python API."""

import json
import os
import sys
from pathlib import Path

import torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

from build_support.cuda import choose_cuda  # noqa: E402

CUDA = choose_cuda()
RECORD = {
    "torch": str(torch.__version__),
    "cxx11_abi": torch.compiled_with_cxx11_abi(),
    "torch_cuda": torch.version.cuda,
    "cuda": CUDA.version,
    "cuda_architectures": CUDA.architectures,
    "cuda_omitted_because": CUDA.omitted_because,
}


def units(suffix: str) -> list[str]:
    """A file for each folder, which includes its sources: headers take longer than most of those.

    Each file in simd/ is for another instruction set, and stays apart.
    """
    sources = sorted((ROOT / "csrc").rglob(f"*{suffix}"))
    found = [path for path in sources if path.parent.name == "simd"]
    for folder in sorted({path.parent for path in sources if path not in found}):
        members = (path.relative_to(ROOT / "csrc") for path in sources if path.parent == folder)
        text = "".join(f'#include "{name}"\n' for name in members)
        unit = (ROOT / "build" / folder.relative_to(ROOT)).with_suffix(suffix)
        if not unit.exists() or unit.read_text() != text:
            unit.parent.mkdir(parents=True, exist_ok=True)
            unit.write_text(text)
        found.append(unit)
    return [str(path.relative_to(ROOT)) for path in found]


def flags(name: str) -> list[str]:
    return (ROOT / "build_support" / name).read_text().split()


class RecordingBuild(BuildExtension):
    """Also writes what the library was built for, which the package checks before loading it."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, no_python_abi_suffix=True, **kwargs)

    def finalize_options(self) -> None:
        super().finalize_options()
        # Objects made for one torch must never be linked for another.
        self.build_temp = os.path.join(self.build_temp, f"torch-{torch.__version__}")

    def run(self) -> None:
        if CUDA.omitted_because:
            print(f"torch_sparse_ext: building without CUDA, because {CUDA.omitted_because}")
        else:
            os.environ["TORCH_CUDA_ARCH_LIST"] = CUDA.architectures
        self.force = True  # ninja knows what is out of date, headers and flags included.
        super().run()
        library = Path(self.get_ext_fullpath("torch_sparse_ext._C"))
        library.with_name("_build.json").write_text(json.dumps(RECORD, indent=2))


NVCC_FLAGS = flags("nvcc_flags.txt")
if os.environ.get("SPARSE_EXT_FORBID_SPILLS") == "1":
    NVCC_FLAGS.append("-Xptxas=--warning-as-error")

extension = (CUDAExtension if CUDA.version else CppExtension)(
    "torch_sparse_ext._C",
    units(".cpp") + (units(".cu") if CUDA.version else []),
    include_dirs=[str(ROOT / "csrc"), str(ROOT / "csrc" / "include")],
    define_macros=[("SPARSE_EXT_WITH_CUDA", None)] if CUDA.version else [],
    extra_compile_args={"cxx": flags("cxx_flags.txt"), "nvcc": NVCC_FLAGS},
    extra_link_args=["-fopenmp"],
    py_limited_api=True,
)

setup(
    ext_modules=[extension],
    cmdclass={"build_ext": RecordingBuild},
    install_requires=[f"torch=={torch.__version__.split('+')[0]}"],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
