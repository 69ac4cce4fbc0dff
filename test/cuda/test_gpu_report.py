"""The report's stages, with stand-ins for their commands."""

import argparse
import importlib
import subprocess
import sys

import pytest
import torch

from devices import ROOT

pytestmark = pytest.mark.integration


@pytest.fixture
def gpu_report(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.tools.gpu_report")


def python(program):
    return [sys.executable, "-c", program]


def test_failures_and_cut_off_stages_leave_their_output(gpu_report, tmp_path):
    report = tmp_path / "report.md"
    stages = [
        gpu_report.Stage("One", [python("print('so' + 'und')")], 4),
        gpu_report.Stage(
            "Two", [python("print('so ' + 'far'); import time; time.sleep(600)"), python("")], 0
        ),
        gpu_report.Stage("Three", [python("exit('bro' + 'ken')"), ["/no/such/tool"]], 60, 2),
    ]
    assert not gpu_report.write_report(stages, report)
    text = report.read_text()
    assert [line.split(":")[0] for line in text.splitlines() if line.startswith("**")] == [
        f"**{verdict}" for verdict in ("passed", "cut off", "not started", "failed", "failed")
    ]
    assert all(output in text for output in ("sound", "so far", "broken"))


def test_a_failed_build_ends_it(gpu_report, tmp_path):
    report = tmp_path / "report.md"
    stages = [gpu_report.Stage(title, [python("exit(1)")], 60) for title in ("Build", "Tests")]
    assert not gpu_report.write_report(stages, report)
    assert "Tests" not in report.read_text()
    assert gpu_report.write_report([gpu_report.Stage("Build", [python("")], 60)], report)


def test_each_selection_for_compute_sanitizer_has_tests(gpu_report):
    files = [f"test/{file}" for file, _ in gpu_report.SANITIZED_TESTS]
    selection = " or ".join(
        f"({file.partition('/')[2]} and {words})" for file, words in gpu_report.SANITIZED_TESTS
    )
    command = [*gpu_report.PYTEST, "--collect-only", "--devices=cuda", *files, "-k", selection]
    collected = subprocess.check_output(command, cwd=ROOT, text=True)
    assert all(f"{file}::" in collected for file in files)


def test_a_failing_row_does_not_stop_the_rest(gpu_report, capsys):
    from benchmarks.tools import reports
    from benchmarks.workload import Contender, Row, Setting, Unavailable, Workload

    def raising(error):
        def build(_):
            raise error

        return build

    rows = [
        Row("broken", 1, raising(ValueError("no such size"))),
        Row("absent", 1, raising(Unavailable("it needs a package"))),
        Row("sound", 1, lambda _: Workload(Contender(lambda: torch.ones(1)))),
    ]
    options = argparse.Namespace(rounds=1, profile=False, targets=False)
    ratios, failed = reports.against_peers(rows, Setting(), options)
    assert (list(ratios), failed) == (["sound"], ["broken"])
    printed = capsys.readouterr().out
    assert "failed: no such size" in printed and "skipped: it needs a package" in printed
    with pytest.raises(reports.LostDevice):
        reports.against_peers([Row("", 1, raising(RuntimeError("CUDA error")))], Setting(), options)
