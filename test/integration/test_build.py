"""What was built, and what happens where it does not fit."""

import json
import os
import platform
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_sparse_ext as tse
from calls import component_names
from devices import ROOT

PACKAGE = Path(tse.__file__).parent
INSTRUCTION_SETS = {"default": "portable", "avx2": "avx2", "avx512": "avx512"}


def python(*arguments, cwd=ROOT, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )


def test_every_operator_with_the_cpu_key_has_the_cuda_key():
    assert "sparse_ext::_multiply" in component_names("CPU")
    assert component_names("CPU") == component_names("CUDA")


def test_build_info_says_what_was_built():
    info = tse.build_info()
    assert info["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert (info["cuda"] is None) != (info["cuda_omitted_because"] is None)
    assert info["instruction_set"] in (*INSTRUCTION_SETS.values(), "neon")


@pytest.mark.integration
@pytest.mark.skipif(platform.machine() != "x86_64", reason="there is one set")
@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_the_lesser_instruction_sets(capability):
    """The rest of the suite runs on the best that the machine has."""
    names = list(INSTRUCTION_SETS.values())
    if names.index(INSTRUCTION_SETS[capability]) >= names.index(
        tse.build_info()["instruction_set"]
    ):
        pytest.skip("not below the instruction set in use")
    vectorized = (
        "conversion",
        "shapes",
        "triplets",
        "products",
        "softmax",
        "pruned",
        "plans",
        "attention",
    )
    files = [*(f"test/ops/test_{name}.py" for name in vectorized), "test/nn/test_compact.py"]
    result = python(
        *[
            "-m",
            "pytest",
            "-qx",
            "--devices=cpu",
            "-m",
            "not integration",
            "--hypothesis-profile=brief",
            "--one-in=2",
            "-p",
            "no:cacheprovider",
            *files,
        ],
        ATEN_CPU_CAPABILITY=capability,
    )
    assert result.returncode == 0, result.stdout
    assert f"instruction set: {INSTRUCTION_SETS[capability]}" in result.stdout


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"torch": "2.0.1"}, "built for torch 2.0.1, but found"),
        ({"cxx11_abi": not torch.compiled_with_cxx11_abi()}, "built for the C++11 ABI"),
        ({"cuda": "9.0", "torch_cuda": "9.0"}, "built for a torch with CUDA 9.0, but found"),
        ({}, "cannot load its library"),
        (None, "is not built"),
    ],
)
def test_import_checks_the_build_before_loading_it(tmp_path, changes, message):
    (tmp_path / "_core").mkdir()
    loader = shutil.copy(PACKAGE / "_core/library.py", tmp_path / "_core")
    if changes is not None:
        (tmp_path / "_build.json").write_text(json.dumps(tse.build_info() | changes))
    with pytest.raises(ImportError, match="pip install --no-build-isolation") as error:
        runpy.run_path(loader)
    assert message in str(error.value)


@pytest.mark.skipif(torch.version.cuda is None, reason="torch is not a CUDA build")
def test_the_default_architectures(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from build_support.cuda import default_architectures

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert default_architectures() == "7.5;8.0+PTX"
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(12, 0), (7, 5), (7, 5)].__getitem__)
    assert default_architectures() == "7.5;12.0+PTX"


@pytest.mark.skipif(torch.version.cuda is None, reason="torch is not a CUDA build")
def test_a_gpu_with_no_fitting_nvcc_stops_the_build(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from build_support import cuda

    monkeypatch.delenv(cuda.SWITCH, raising=False)
    monkeypatch.setattr(cuda, "_nvcc_version", lambda: "9.2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert "nvcc is for CUDA 9.2" in cuda.choose_cuda().omitted_because
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(SystemExit, match="SPARSE_EXT_CUDA=0 pip install"):
        cuda.choose_cuda()
    monkeypatch.setenv(cuda.SWITCH, "0")
    assert cuda.choose_cuda().version is None


def test_an_isolated_build_uses_the_installed_torch():
    program = """
import importlib.util, sys, setuptools.build_meta
sys.path[:] = [folder for folder in sys.path if not folder.endswith("-packages")]
assert importlib.util.find_spec("torch") is None
from build_support import backend
print(backend.get_requires_for_build_wheel(), importlib.util.find_spec("torch").origin)
"""
    requirements, origin = python("-c", program).stdout.split()
    assert (requirements, Path(origin).resolve()) == ("[]", Path(torch.__file__).resolve())


@pytest.mark.integration
@pytest.mark.parametrize("target", ["test-cuda", "gpu-report"])
def test_the_gpu_commands_fail_without_a_gpu(target):
    command = ["make", "-j1", "-o", "build", target, f"PYTHON={sys.executable}", "ARGS="]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode != 0
    assert "no GPU is visible" in result.stderr


def test_the_version():
    assert re.fullmatch(r"\d+\.\d+\.\d+", tse.__version__)


@pytest.mark.integration
def test_only_torch_is_required():
    program = """
import sys
sys.modules.update(dict.fromkeys(["scipy", "transformers", "peft"]))
import torch, torch_sparse_ext as tse
tse.nn.densify(tse.nn.sparsify(torch.nn.Linear(2, 2), filter=lambda *_: True))
import torch_sparse_ext.huggingface
"""
    assert "huggingface needs transformers" in python("-c", program).stderr
