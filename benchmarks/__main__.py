import argparse
import importlib.util
import subprocess
import sys
import warnings
from pathlib import Path

import torch

import torch_sparse_ext as tse

from .rows import (  # noqa: F401
    arrays,
    attention,
    counts,
    gpu_attention,
    gpu_layers,
    gpu_products,
    layers,
    models,
    products,
    solvers,
)
from .tools import measure, reports
from .tools.attention_lengths import lengths
from .tools.sweep import sweep
from .workload import GPU_ROWS, ROWS, Setting

if importlib.util.find_spec("scipy") is None:
    print("SciPy is not installed, so there are no rows for linear algebra.")
else:
    from .rows import linalg  # noqa: F401

TABLES = ("peers", "overhead", "scaling", "sweep", "lengths")

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("rows", nargs="*", help="only the rows whose names contain one of these")
parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
parser.add_argument(
    "--dtype", choices=("float32", "bfloat16", "float16", "float64"), default="float32"
)
parser.add_argument(
    "--scale", type=int, help="multiplies the sizes; 8 on a GPU, to exceed its L2 cache"
)
parser.add_argument("--tables", nargs="+", choices=(*TABLES, "all"), default=TABLES[:2])
parser.add_argument(
    "--gpu-rows", action="store_true", help="only those made for a GPU, on any device"
)
parser.add_argument("--targets", action="store_true", help="show what each row aims at")
parser.add_argument("--profile", action="store_true", help="list each row's longest CUDA kernels")
parser.add_argument("--no-peers", action="store_true", help="time our own code alone")
parser.add_argument("--after", metavar="ROW", help="start at the row after this one")
parser.add_argument("--rounds", type=int, default=9)
parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="a folder with dlmc/")
parser.add_argument("--plots", type=Path, help="a folder to draw the plots in")
options = parser.parse_args()
if options.device == "cuda" and not torch.cuda.is_available():
    raise SystemExit("No GPU is visible, so nothing was measured.")

if options.plots:
    from .tools import plots

warnings.filterwarnings("ignore", "Sparse .*")
scale = options.scale or (8 if options.device == "cuda" else 1)
setting = Setting(
    options.device, getattr(torch, options.dtype), scale, options.data, not options.no_peers
)
tables = TABLES if "all" in options.tables else options.tables
every_row = GPU_ROWS if options.gpu_rows else GPU_ROWS + ROWS if options.device == "cuda" else ROWS
rows = [
    row for row in every_row if not options.rows or any(part in row.name for part in options.rows)
]
if options.after:
    rows = rows[[row.name for row in rows].index(options.after) + 1 :]
threads = torch.get_num_threads()
print(f"{options.dtype}, {scale} times the base size")
if options.device == "cuda":
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}")
else:
    vectors = tse.build_info()["instruction_set"]
    peak = measure.fma_peak(threads)
    print(f"torch {torch.__version__}, {threads} threads, {vectors}, FMA peak {peak:.0f} GFLOP/s")

failed = []
if "peers" in tables:
    try:
        ratios, failed = reports.against_peers(rows, setting, options)
    except reports.LostDevice as lost:
        (row,) = lost.args
        subprocess.run([sys.executable, "-m", "benchmarks", *sys.argv[1:], f"--after={row.name}"])
        raise SystemExit(f"A kernel faulted in: {row.name}") from None
    if options.plots:
        plots.draw_ratios(ratios, options.plots / "ratios.png")
if "overhead" in tables:
    reports.overhead(setting)
if "scaling" in tables:
    # Whole jobs have no bound on memory, and take long at ten times their size.
    scaled = rows if options.rows else [row for row in rows if row.memory_bound]
    reports.scaling(scaled, setting, options.rounds, options.targets)
if "sweep" in tables:
    maps = sweep(setting, options.rounds)
    if options.plots:
        plots.draw_sweep(maps, options.plots / "sweep.png")
if "lengths" in tables:
    curves = lengths(setting, options.rounds)
    if options.plots:
        plots.draw_lengths(curves, options.plots / "attention.png")
if failed:
    raise SystemExit(f"These rows failed: {'; '.join(failed)}")
