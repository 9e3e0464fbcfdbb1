import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from support import COMMAND, cli, invoke


def test_the_demo_passes_90_percent_with_results_and_progress_apart():
    finished = cli("run")
    (folder,) = Path("runs").iterdir()
    summary = json.loads((folder / "summary.json").read_text())
    assert finished.returncode == 0
    assert summary["test_accuracy"] > 0.9
    assert f"test accuracy  {summary['test_accuracy']:.4f}" in finished.stdout
    assert "round 1/" not in finished.stdout
    assert "fedadmm-insa" in finished.stderr
    assert finished.stderr.count("\nround ") == summary["rounds"]
    assert not set("\x1b\r") & set(finished.stderr)


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar_with_loss_and_accuracy():
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen([*COMMAND, "run", "--set=rounds=3"], stderr=theirs, env=environment):
        os.close(theirs)
        screen = b""
        try:
            while block := os.read(ours, 4096):
                screen += block
        except OSError:
            pass  # how Linux reports the end of a terminal
    os.close(ours)
    for expected in (b"\x1b[", b"3/3", b"test loss", b"test accuracy"):
        assert expected in screen


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "fedsim", "--help"]
    finished = subprocess.run(command, capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in finished.stderr.splitlines()}
    assert "resume" in finished.stdout
    assert "typer" in imported
    assert not imported & {"torch", "flwr", "numpy", "ray"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "demmo"], "Did you mean 'demo'?"),
        (["run", "--set", "rounds"], "expected KEY=VALUE"),
        (["run", "--set", "client.lrr=1"], "Did you mean 'lr'?"),
        (["run", "--stop-after", "0"], "rounds count from 1"),
        (["resume", "."], "not a run folder"),
        (["list", "fedavgg"], "Did you mean 'fedavg'?"),
    ],
)
def test_a_mistake_exits_2_with_one_message(arguments, message):
    result = invoke(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert result.stderr.count("\n") == 1


def test_a_diverged_run_exits_1_and_its_files_are_strict_json():
    result = invoke("run", "--set=strategy.name=fedavg", "--set=client.lr=1e30", "--out=run")
    assert result.exit_code == 1
    assert "diverged" in result.stderr
    for text in (Path("run/summary.json").read_text(), Path("run/metrics.jsonl").read_text()):
        json.loads(text, parse_constant=pytest.fail)


def test_stop_after_says_how_to_resume():
    stopped = invoke("run", "--set=rounds=3", "--stop-after=1", "--out=[b]run")
    assert (stopped.exit_code, "stopped" in stopped.stdout) == (0, True)
    assert "fedsim resume '[b]run'" in stopped.stderr
    assert "run folder  [b]run" in stopped.stderr
    assert "completed" in invoke("resume", "[b]run").stdout


def test_list_shows_names_and_their_options():
    everything = invoke("list").stdout
    for name in ("demo", "fedadmm-insa", "resnet", "fashion-mnist", "dirichlet", "ray", "awa"):
        assert f"  {name} " in everything
    assert "balance = 5.0" in invoke("list", "fedadmm-insa").stdout
    assert "lr = 0.05" in invoke("list", "client").stdout
    assert "[strategy]" in invoke("list", "demo").stdout
