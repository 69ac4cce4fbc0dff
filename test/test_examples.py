"""Each example checks itself against its dense version. Here they run at a small size."""

import runpy
import sys

import pytest

from devices import ROOT

pytestmark = pytest.mark.integration


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("command", "verdict"),
    [
        ("demo", "reshape and backward match dense"),
        ("pruned_experts --features 64 --steps 3", "and reloaded"),
        ("attention --tokens 128", "match dense attention"),
        ("graph_network --graphs 20 --epochs 1", "edge weights match dense"),
        ("jacobian --side 6", "Jacobian matches"),
    ],
)
def test_example(run, command, verdict):
    assert verdict in run(*command.split())


def test_demo_takes_pattern_files(run, tmp_path):
    (tmp_path / "a.smtx").write_text("2, 4, 1\n0 1 1\n3\n")
    (tmp_path / "b.smtx").write_text("2, 4, 2\n0 1 2\n0 2\n")
    assert "NSE per matrix: [1, 2]" in run("demo", tmp_path / "a.smtx", tmp_path / "b.smtx")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "2, 4, 1\n0 1 1\n4\n",
        "2, 4, 1\n0 1 1\n-1\n",
        "2, 4, 2\n0 1 2\n3\n",
        "2, 4, 1\n0 1\n3\n",
        "2, 4, 1\n1 2 2\n3\n",
    ],
)
def test_demo_refuses_a_damaged_file(run, tmp_path, text):
    (tmp_path / "a.smtx").write_text(text)
    with pytest.raises(SystemExit, match=r"cannot read .*a\.smtx"):
        run("demo", tmp_path / "a.smtx")
