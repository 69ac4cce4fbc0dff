"""The tables that `make bench` prints, as Markdown."""

import functools
import statistics
import timeit
import traceback
from dataclasses import replace

import torch

import torch_sparse_ext as tse

from ..rows import inputs
from ..workload import Contender, Row, Unavailable, Workload
from . import measure


class LostDevice(Exception):
    """Its argument is the row at which a kernel faulted."""


def print_line(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*cells):
    print()
    print_line(*cells)
    print_line(*["---"] * len(cells))


def build(row, setting):
    torch.manual_seed(0)
    with torch.device(setting.device):
        return row.build(setting)


def first_line(error):
    return (str(error) or repr(error)).splitlines()[0][:80]


def tolerance_for(result, least):
    """Some peers add half types in their own precision."""
    if not result.is_floating_point():
        return 0
    return max(least, 16 * torch.finfo(result.dtype).eps) * float(result.abs().max())


def working_peers(workload, result):
    """Checks that every peer agrees with `result`. One that torch refuses gets a note."""
    expected = workload.comparable(result)
    peers, notes = {}, []
    for name, peer in workload.peers.items():
        try:
            theirs = peer.run(*peer.prepare())
        except Exception as error:  # Triton and torch.compile refuse in many ways.
            notes.append(f"{name} fails: {first_line(error)}")
            continue
        for ours, other in zip(expected, workload.comparable(theirs), strict=True):
            tolerance = tolerance_for(ours, workload.tolerance)
            torch.testing.assert_close(ours, other, rtol=0, atol=tolerance, check_device=False)
        peers[name] = peer
    return peers, notes


def limit_of(workload, result, ms, setting):
    device, (unit, per_ms) = setting.device, setting.unit
    if not (workload.flops or workload.input_bytes):
        return ""
    if not workload.flops:
        written = measure.bytes_in(result) - workload.shared_bytes
        return f"{measure.memory_limit(workload.input_bytes, written, device) * per_ms:.2f} {unit}"
    rate = workload.flops / ms / 1e6
    if device != "cpu":
        return f"{rate:.0f} GFLOP/s reached"
    peak = measure.fma_peak(torch.get_num_threads())
    return f"{workload.flops / peak / 1e6:.2f} ms ({rate / peak:.0%} of peak)"


def profile_note(contender):
    times = measure.kernel_times(contender)
    longest = ", ".join(f"`{name}` {time:.1f}" for name, time in times[:4])
    return f"kernels {sum(time for _, time in times):.1f} µs: {longest}"


def print_row(row, setting, options):
    """Returns its ratio."""
    unit, per_ms = setting.unit
    workload = build(row, setting)
    result = workload.ours.run(*workload.ours.prepare())
    peers, notes = working_peers(workload, result) if setting.with_peers else ({}, [])
    times = measure.medians({"ours": workload.ours, **peers}, setting.device, options.rounds)
    times |= measure.medians(workload.beside, setting.device, options.rounds)
    ranked = sorted(peers, key=times.get)
    ratio = times[ranked[0]] / times["ours"] if ranked else float("nan")
    target = f" ({'short of' if ratio < row.target else 'meets'} {row.target:g})"
    notes += [f"{name} {times[name] * per_ms:.2f} {unit}" for name in workload.beside]
    notes += [profile_note(workload.ours)] if options.profile else []
    print_line(
        row.name,
        f"{times['ours'] * per_ms:.2f}",
        "; ".join(f"{name} {times[name] * per_ms:.2f}" for name in ranked),
        f"{ratio:.{1 if ratio >= 3 else 2}f}" + target * options.targets if ranked else "",
        limit_of(workload, result, times["ours"], setting),
        "; ".join(filter(None, [*notes, workload.note])),
    )
    return ratio


def against_peers(rows, setting, options):
    """Returns each row's ratio, and the names of those that failed.

    It stops early only at a fault on the GPU, which ends this process's use of it.
    """
    unit, _ = setting.unit
    print_header("row", f"ours ({unit})", f"peers ({unit})", "ratio", "limit", "notes")
    ratios, failed = {}, []
    for row in rows:
        try:
            ratios[row.name] = print_row(row, setting, options)
        except Unavailable as reason:
            print_line(row.name, *[""] * 4, f"skipped: {reason}")
        except Exception as error:
            traceback.print_exc()
            print_line(row.name, *[""] * 4, f"failed: {first_line(error)}")
            failed.append(row.name)
            if isinstance(error, torch.AcceleratorError) or "CUDA error" in str(error):
                raise LostDevice(row) from None
    return ratios, failed


def on_threads(count, contender):
    def prepare():
        torch.set_num_threads(count)
        return contender.prepare()

    return Contender(contender.run, prepare)


def plain_copy(setting):
    return Workload(Contender(inputs.randn(setting, 3_000_000 * setting.scale).clone))


def scaling(rows, setting, rounds, with_targets):
    """Ours alone: times over the usual one on two threads, and peak memory over the result's."""
    print_header(
        "row",
        "1 thread: time",
        "bfloat16: time",
        "10x size: time",
        "memory",
        "10x size: memory",
        *["bound"] * with_targets,
    )
    setting = replace(setting, with_peers=False)

    threads = torch.get_num_threads()

    def memory(contender):
        peak, result = measure.peak_memory(contender, setting.device)
        size = measure.bytes_in(result)
        return f"{peak / size:.2f}x" if size > 2**22 else f"{peak / 2**20:.1f} MB"

    for row in [*rows, Row("for scale: torch's clone of 12 MB", 0, plain_copy, None)]:
        usual, half, large = (
            build(row, replace(setting, **changes)).ours
            for changes in ({}, {"dtype": torch.bfloat16}, {"scale": 10})
        )
        variants = {"one": (1, usual), "two": (2, usual), "half": (2, half), "large": (2, large)}
        times = measure.medians(
            {name: on_threads(*each) for name, each in variants.items()}, setting.device, rounds
        )
        print_line(
            row.name,
            *(f"{times[name] / times['two']:.1f}x" for name in ("one", "half", "large")),
            memory(usual),
            memory(large),
            *[f"{row.memory_bound:g}x" if row.memory_bound else ""] * with_targets,
        )
    torch.set_num_threads(threads)


def overhead(setting):
    x = torch.tensor([[[0.0, 5], [0, 0]], [[2, 6], [0, 3]]], device=setting.device)
    r, s, coo = tse.to_ragged(x, torch.sparse_csr), tse.to_sparse_csr(x), tse.to_sparse_coo(x)
    bind = functools.partial
    calls = {
        "conversion": (bind(tse.to_ragged, x, torch.sparse_bsr, 1), bind(tse.to_sparse_bsr, x, 1)),
        "from_triplets": tuple(
            bind(function, coo.values(), coo.indices(), x.shape, layout=torch.sparse_csr)
            for function in (tse.RaggedSparse.from_triplets, tse.from_triplets)
        ),
        "to_dense": tuple(bind(tse.to_dense, each) for each in (r, s)),
        "reshape": tuple(bind(tse.reshape, each, (2, 4)) for each in (r, s)),
        "permute": tuple(bind(tse.permute, each, (1, 0, 2)) for each in (r, s)),
        "matmul": tuple(bind(tse.matmul, each, x) for each in (r, s)),
        "masked_matmul": tuple(bind(tse.masked_matmul, x, x, each) for each in (r, s)),
        "softmax": tuple(bind(tse.softmax, each) for each in (r, s)),
        "for scale: torch's conversion of one matrix": (None, x[1].to_sparse_csr),
    }
    print_header("call on a (2, 2, 2) input", "ragged (µs)", "padded (µs)")
    for name, pair in calls.items():
        print_line(name, *(microseconds(call) if call else "" for call in pair))


def microseconds(call):
    return f"{statistics.median(timeit.repeat(call, number=1000, repeat=9)) * 1e3:.1f}"
