"""Installs the last commit in new environments, each by another route, and tests it there.

Every entry downloads a torch and compiles the library, so this is not part of CI.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD_TOOLS = ["setuptools>=70.1", "ninja"]
TEST_TOOLS = [
    "pytest",
    "pytest-xdist",
    "hypothesis",
    "scipy",
    "numpy",
    "transformers",
    "peft",
    "accelerate",
    "expecttest",
    "matplotlib",
    "torch_geometric",
]


@dataclass(frozen=True)
class Entry:
    torch: str | None  # None for the CPU-only torch of --cpu-python.
    source: str
    is_isolated: bool


ENTRIES = {
    "oldest": Entry("torch==2.11.*", "git URL", is_isolated=False),
    "pinned": Entry("torch==2.14.1", "sdist", is_isolated=True),
    "newest": Entry("torch", "folder", is_isolated=True),
    "cpu": Entry(None, "wheel", is_isolated=False),
}


class Environment:
    def __init__(self, folder, python, has_own_torch):
        sharing = ["--system-site-packages"] if has_own_torch else []
        subprocess.run([python, "-m", "venv", *sharing, folder], check=True)
        self.variables = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        path = [str(folder / "bin"), *os.environ["PATH"].split(os.pathsep)]
        if has_own_torch:
            path = [each for each in path if not Path(each, "nvcc").exists()]
            self.variables["CUDA_HOME"] = str(folder / "no-cuda")
        self.variables["PATH"] = os.pathsep.join(path)

    def run(self, *command, cwd):
        result = subprocess.run(
            command, cwd=cwd, env=self.variables, capture_output=True, text=True
        )
        if result.returncode != 0:
            raise SystemExit(f"{command} failed:\n{result.stdout[-8000:]}{result.stderr[-8000:]}")
        return result.stdout


def install(entry, environment, clone):
    """Returns the CPU seconds of the build."""

    def python(*arguments):
        environment.run("python", *arguments, cwd=clone)

    python("-m", "pip", "install", *BUILD_TOOLS, *TEST_TOOLS, *filter(None, [entry.torch]))
    start = os.times()
    isolation = [] if entry.is_isolated else ["--no-build-isolation"]
    if entry.source == "sdist":
        python("-c", "import build_support.backend as backend; backend.build_sdist('dist')")
    elif entry.source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", *isolation, "--wheel-dir=dist", ".")
    target = {"git URL": f"git+file://{clone}", "folder": "."}.get(entry.source)
    python("-m", "pip", "install", *isolation, target or next((clone / "dist").iterdir()))
    end = os.times()
    return end.children_user + end.children_system - start.children_user - start.children_system


def check(entry, folder, cpu_python):
    clone = folder / "clone"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    python = sys.executable if entry.torch else cpu_python
    environment = Environment(folder / "environment", python, has_own_torch=not entry.torch)
    seconds = install(entry, environment, clone)
    # Only the installed package can be imported now, also where tests look for the source.
    shutil.rmtree(clone / "torch_sparse_ext")
    (installed,) = folder.glob("environment/lib/python*/site-packages/torch_sparse_ext")
    (clone / "torch_sparse_ext").symlink_to(installed)

    print(f"The build took {seconds:.0f} CPU seconds.", file=sys.stderr)
    environment.run("python", clone / "examples/demo.py", cwd=folder)
    program = "import json, torch_sparse_ext as tse; print(json.dumps(tse.build_info()))"
    info = json.loads(environment.run("python", "-c", program, cwd=folder))
    report = environment.run("make", "-s", "-o", "build", "test", "PYTHON=python", cwd=clone)
    route = entry.source + ("" if entry.is_isolated else ", --no-build-isolation")
    cuda = f"nvcc {info['cuda']}" if info["cuda"] else f"none: {info['cuda_omitted_because']}"
    cells = info["torch"], route, cuda, f"{seconds / 60:.1f}", report.splitlines()[-1]
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", nargs="+", choices=ENTRIES, default=list(ENTRIES))
    parser.add_argument("--cpu-python", help="an interpreter that has a CPU-only torch")
    parser.add_argument("--keep", action="store_true", help="leave the environments, to debug")
    options = parser.parse_args()
    if "cpu" in options.entries and not options.cpu_python:
        parser.error("the cpu entry needs --cpu-python")
    print("| torch | installed from | CUDA kernels | CPU minutes | tests |\n" + "| --- " * 5 + "|")
    for name in options.entries:
        folder = Path(tempfile.mkdtemp(prefix=f"sparse-ext-{name}-"))
        try:
            check(ENTRIES[name], folder, options.cpu_python)
        finally:
            if not options.keep:
                shutil.rmtree(folder)
