"""Clocks, memory, and what the machine could do at best."""

import ctypes
import functools
import gc
import re
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

import torch_sparse_ext as tse

from ..workload import Contender


def time_once(contender, device):
    """Milliseconds. The result is freed after the clock stops."""
    arguments = contender.prepare()
    if device == "cuda":
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        _result = contender.run(*arguments)
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop)
    start = time.perf_counter()
    _result = contender.run(*arguments)
    return (time.perf_counter() - start) * 1e3


def medians(contenders, device, rounds):
    """Each contender runs once per round, in turns."""
    times = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            times[name].append(time_once(contender, device))
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def replayed(contender, device):
    """The same work as a CUDA graph, which leaves out the host's time. A CPU has no graphs."""
    if device != "cuda":
        return contender
    arguments, stream, graph = contender.prepare(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            contender.run(*arguments)
    with torch.cuda.graph(graph, stream=stream):
        result = contender.run(*arguments)

    def run(_inputs=(contender, arguments)):  # The graph reads their memory.
        graph.replay()
        return result

    return Contender(run)


def kernel_times(contender):
    """The microseconds that one call spends in each CUDA kernel, longest first."""
    arguments = contender.prepare()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        contender.run(*arguments)
        torch.cuda.synchronize()
    times = Counter()
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            name = re.sub(r"^void |\(anonymous namespace\)::|\w+::", "", event.name)
            times[name.split("(")[0][:60]] += event.device_time
    return times.most_common()


def bytes_in(result):
    if isinstance(result, list | tuple):
        return sum(map(bytes_in, result))
    if isinstance(result, torch.Tensor) and result.is_sparse:
        return result._indices().nbytes + result._values().nbytes
    return result.nbytes


def process_bytes(field):
    """Resident memory: "VmRSS" for now, "VmHWM" for its peak."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak_memory(contender, device):
    """The most that one call adds to the process's resident memory, and its result."""
    arguments = contender.prepare()
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = contender.run(*arguments)
        return torch.cuda.max_memory_allocated() - before, result

    def allow_huge_pages(allowed):
        set_thp_disable = 41
        libc.prctl(set_thp_disable, *map(ctypes.c_ulong, (not allowed, 0, 0, 0)))

    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = process_bytes("VmHWM")
    allow_huge_pages(False)  # They would add up to 4 MB to each array, by the heap's history.
    result = contender.run(*arguments)
    allow_huge_pages(True)
    return process_bytes("VmHWM") - before, result


def memory_limit(read, written, device):
    """Milliseconds to read and write that many bytes once, in memory that is already mapped."""
    source, target = (torch.ones(max(size // 4, 1), device=device) for size in (read, written))
    return medians({"": Contender(lambda: (source.amax(), target.fill_(2)))}, device, 7)[""]


@functools.cache
def fma_peak(threads):
    """GFLOP/s, with the vectors that the library uses here."""
    flags = {
        "avx512": ["-DVECTOR_BYTES=64", "-mavx512f"],
        "avx2": ["-DVECTOR_BYTES=32", "-mavx2", "-mfma"],
        "portable": ["-DVECTOR_BYTES=16"],
        "neon": ["-DVECTOR_BYTES=16"],
    }[tse.build_info()["instruction_set"]]
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "fma_peak"), Path(__file__).with_name("fma_peak.cpp")
        subprocess.run(
            ["c++", "-O3", "-fopenmp", "-ffp-contract=fast", *flags, source, "-o", program],
            check=True,
        )
        return float(subprocess.check_output([program, str(threads)]))
