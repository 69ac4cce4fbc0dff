"""Builds, tests and times the library on a GPU, and writes one Markdown report.

It needs no network. Each stage has a share of ten minutes, and is written when it ends.
"""

import argparse
import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CORES = len(os.sched_getaffinity(0))
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
SHOWN_LINES = 60

FIRST_TESTS = ("test_gpu", "test_cuda_", "test_attention", "test_compact")

# The most telling first. The peers of the last take long to compile.
TIMED_ROWS = [
    ["--dtype=bfloat16", "--gpu-rows", "layers", "gradient", "experts", "product", "softmax"],
    ["--dtype=float32", "--gpu-rows", "100M", "huge line"],
    ["--dtype=float32", "to ", "reshape", "CSR", "graph", "matrix-vector", "sums", "cg with"],
    ["--dtype=bfloat16", "SmolLM2", "training step,", "layer's training", "uneven", "decoding"],
    ["--dtype=bfloat16", "--gpu-rows", "attention"],
]

# Small inputs that reach the conversion, product and softmax kernels of every layout.
SANITIZED_TESTS = [
    ("ops/test_products.py", "every_tile and contiguous and (float32 or bfloat16)"),
    ("ops/test_conversion.py", "long_lines and contiguous and dtype2"),
    ("ops/test_softmax.py", "longer_than_a_vector and float32"),
    ("ops/test_cases.py", "ragged"),
    ("cuda/test_cuda_kernels.py", "bfloat16 and (tiles or long_rows or outgrow or repeats)"),
]


@dataclass
class Stage:
    title: str
    commands: list
    seconds: float
    workers: int = 1
    environment: dict = field(default_factory=dict)
    is_markdown: bool = False  # Whether the commands print tables, which are kept whole.


def run(command, deadline, environment):
    """A verdict and the output, which is what there was so far if the time ran out."""
    if time.monotonic() >= deadline:
        return "not started", ""
    with tempfile.TemporaryFile("w+") as output:
        try:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | {"PYTHONUNBUFFERED": "1"} | environment,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            return "failed", str(error)
        try:
            verdict = "failed" if process.wait(max(deadline - time.monotonic(), 0)) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "cut off"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return verdict, output.read()


def section(stage, command, verdict, output):
    lines = output.strip().splitlines()
    heading = f"**{verdict}:** `{shlex.join(map(str, command)).replace(sys.executable, 'python')}`"
    if stage.is_markdown:
        return "\n".join([heading, "", *lines, "", ""])
    shown = lines[-1:] if verdict == "passed" else lines[-SHOWN_LINES:]
    return "\n".join([heading, "", "```", *shown, "```", "", ""])


def write_report(stages, path):
    """Whether all passed. Time that a stage leaves goes to the next. A failed build ends it."""
    deadline, verdicts = time.monotonic(), []
    for stage in stages:
        start, deadline = time.monotonic(), deadline + stage.seconds
        with path.open("a", buffering=1) as report, ThreadPoolExecutor(stage.workers) as pool:
            report.write(f"## {stage.title}\n\n")
            runs = [pool.submit(run, each, deadline, stage.environment) for each in stage.commands]
            for command, outcome in zip(stage.commands, runs, strict=True):
                verdict, output = outcome.result()
                verdicts.append(verdict)
                report.write(section(stage, command, verdict, output))
            report.write(f"This took {time.monotonic() - start:.0f} seconds.\n\n")
        if stage.title == "Build" and set(verdicts) != {"passed"}:
            break
    return set(verdicts) == {"passed"}


def test_files():
    """Those with tests for a GPU, the most telling first."""
    files = [
        path.relative_to(ROOT)
        for path in sorted(ROOT.glob("test/*/test_*.py"))
        if path.name == "test_gpu.py" or "(device" in path.read_text()
    ]
    return sorted(files, key=lambda path: not path.name.startswith(FIRST_TESTS))


def stages_for(is_rehearsal):
    device = "emulated" if is_rehearsal else "cuda"
    tests = [*PYTEST, f"--devices={device}", "--hypothesis-profile=brief"]
    sanitizer = shutil.which("compute-sanitizer") or Path(
        os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin", "compute-sanitizer"
    )
    sanitized = [
        (
            []
            if is_rehearsal
            else [sanitizer, f"--tool={tool}", "--error-exitcode=1", "--kernel-name=kns=sparse_ext"]
        )
        + [*tests, f"test/{file}", "-k", selection]
        for tool in (["memcheck"] if is_rehearsal else ["memcheck", "racecheck"])
        for file, selection in SANITIZED_TESTS
    ]
    benchmark = [sys.executable, "-m", "benchmarks", "--tables=peers", "--targets"]
    benchmark += ["--rounds=1"] if is_rehearsal else ["--device=cuda", "--profile"]
    targets = ["build", "emulation"] if is_rehearsal else ["build"]
    one_thread = {"OMP_NUM_THREADS": "1"}
    return [
        Stage(
            "Build",
            [["make", *targets, f"PYTHON={sys.executable}"]],
            150,
            environment={"SPARSE_EXT_CUDA": "1"},
        ),
        Stage(
            "Tests",
            [[*tests, file, "-k", f"{device} or test_gpu"] for file in test_files()],
            140,
            CORES,
            one_thread,
        ),
        Stage("Benchmark", [[*benchmark, *rows] for rows in TIMED_ROWS], 200, is_markdown=True),
        # Without torch's caching, memcheck knows where each tensor ends.
        Stage(
            "compute-sanitizer",
            sanitized,
            80,
            CORES,
            one_thread | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        ),
    ]


def main():
    import torch

    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.tools.gpu_report", description=__doc__
    )
    parser.add_argument("--out", type=Path, default=Path("build/gpu-report.md"))
    parser.add_argument(
        "--rehearse", action="store_true", help="on the emulation and the CPU, with no GPU"
    )
    parser.add_argument(
        "--slowdown", type=float, default=1, help="multiplies the time that is allowed"
    )
    parser.add_argument("--skip", nargs="+", default=[], metavar="STAGE", help="by their titles")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        raise SystemExit("no GPU is visible to torch")
    device = (
        "a rehearsal, with no GPU and no compute-sanitizer"
        if options.rehearse
        else torch.cuda.get_device_name()
    )
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(
        f"# GPU report: {device}\n\ntorch {torch.__version__}, {CORES} cores\n\n"
    )
    stages = [stage for stage in stages_for(options.rehearse) if stage.title not in options.skip]
    for stage in stages:
        stage.seconds *= options.slowdown
    has_passed = write_report(stages, options.out)
    print(f"The report is in {options.out}.")
    raise SystemExit(not has_passed)


if __name__ == "__main__":
    main()
