import csv
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest
from made_up_sweeps import accuracies, write_sweep
from support import invoke

from fedsim.experiments.reports import charts, paper, summary
from fedsim.experiments.reports.labels import WORK
from fedsim.experiments.reports.study import Study

AWKWARD = [
    "<script>alert(1)</script>",
    "R&D_50% #1 {x} $y$ \\z ~^",
    "=1+1",
    "_hidden μ 名",
    "[a] Wałęsa «é» Þ",
]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.texts, self.pictures = set(), [], [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]
        self.pictures += [dict(attributes)["title"]] if tag == "img" else []

    def handle_data(self, text):
        self.texts.append(text.strip())


def test_the_table_has_the_mean_spread_count_and_rounds_to_the_target():
    folder = write_sweep(
        [
            ("a", {}, 0, "completed", accuracies(0.5, 0.8, 0.6)),
            ("a", {}, 1, "completed", accuracies(0.1, 0.2, 0.8)),
            ("a", {}, 2, "completed", accuracies(0.1, 0.2, 0.7)),
            ("a", {}, 3, "diverged", accuracies(0.9, 0.9)),
            ("b", {}, 0, "completed", accuracies(0.1)),
            ("c", {}, 0, "failed", []),
        ],
        metrics=["test_accuracy"],
        target=0.75,
    )
    assert summary.as_lines(Study.read(folder)) == [
        ["Method", "n", "Diverged", "Test accuracy", "Rounds to 0.75"],
        ["a", "3 of 4", "1", "0.7000 ± 0.1000", "2.5 (2 of 3)"],
        ["b", "1", "0", "0.1000", "never"],
        ["c", "0 of 1", "0", "-", "-"],
    ]


def test_tuning_goes_by_the_validation_samples_and_never_by_the_test_samples():
    def tried(lr, seed, validation, test, status="completed"):
        return (
            "a",
            {"client.lr": lr},
            seed,
            status,
            accuracies(test, validation_accuracy=validation),
        )

    cells = [tried(1, 0, 0.6, 0.99), tried(1, 1, 0.9, 0.99), tried(2, 0, 0.8, 0.5)]
    cells += [tried(2, 1, 0.8, 0.5), tried(3, 0, 0.99, 0.9), tried(3, 1, 0.99, 0.9, "diverged")]
    (row,) = summary.as_lines(Study.read(write_sweep(cells)))[1:]
    assert row[:4] == ["a", "lr = 2", "2", "0.5000 ± 0.0000"]


def test_seeds_that_spend_differently_are_compared_at_equal_cost():
    from matplotlib.figure import Figure

    cheap = accuracies(0.2, 0.4, 0.6, 0.8, gradient_evaluations=1e6)
    dear = accuracies(0.2, 0.4, 0.6, 0.8, gradient_evaluations=2e6)
    study = Study.read(
        write_sweep([("a", {}, 0, "completed", cheap), ("a", {}, 1, "completed", dear)])
    )
    axes = Figure().subplots()
    charts.draw_curves(axes, study, study.compared, "test_accuracy", WORK)
    x, y = axes.get_lines()[0].get_data()
    assert (list(x), list(y)) == ([2, 3, 4], pytest.approx([0.3, 0.45, 0.6]))


def test_awkward_names_stay_text_in_the_page_the_csv_and_latex():
    cells = [(name, {}, 0, "completed", accuracies(0.5, 0.6)) for name in AWKWARD]
    folder = write_sweep(cells, metrics=["test_accuracy"])
    assert invoke("report", folder).exit_code == 0
    page = Page(folder / "report.html")
    assert not page.tags & {"script", "b"}
    assert set(AWKWARD) <= set(page.texts)
    with (folder / "summary.csv").open(newline="") as file:
        methods = [row["method"] for row in csv.DictReader(file)]
    assert methods == [f"'{name}" if name[0] == "=" else name for name in AWKWARD]
    assert pd.read_csv(folder / "metrics.csv")["test_accuracy"].tolist() == [0.5, 0.6] * 5
    latex = (folder / "table.tex").read_text()
    assert r"R\&D\_50\% \#1 \{x\} \$y\$ \textbackslash{}z" in latex
    assert r"\textless{}script\textgreater{}" in latex


@pytest.mark.skipif(
    not shutil.which("pdftotext") or not shutil.which("pdflatex"), reason="no LaTeX"
)
def test_the_table_compiles_with_its_names_as_text():
    cells = [(name, {}, 0, "completed", accuracies(0.5)) for name in AWKWARD]
    Path("table.tex").write_text(paper.results_table(Study.read(write_sweep(cells))).as_latex())
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, capture_output=True)
    text = subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], text=True)
    assert all(
        part in text for part in ("<script>alert(1)</script>", "R&D", "50% #1", "=1+1", "[a]")
    )


def test_a_runs_page_has_everything_needs_no_network_and_runs_none_of_its_code(run):
    Path("net.py").write_text(
        "from torch import nn\ndef net(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))"
    )
    keys = {"rounds": 3, "model.name": "net.py:net", "strategy.name": "fedadmm-insa"}
    keys |= {"devices.speed": 100, "record.clients": [0], "record.truth": True}
    run(keys | {"data.train_size": 40}, out="run")
    assert invoke("attack", "run", "--method=sme", "--iterations=2", "--out=beside").exit_code == 0
    Path("net.py").write_text("raise SystemExit('the run was executed')")
    Path("run/secret.png").write_text("no picture")
    script = (
        "import sys; from fedsim.cli.app import app; app(['report', 'run'], standalone_mode=False)"
    )
    subprocess.run(
        [sys.executable, "-c", f"{script}; assert 'torch' not in sys.modules"], check=True
    )
    page = Page("run/report.html")
    assert all(address.startswith(("#", "data:")) for address in page.addresses)
    drawn = ["test_accuracy", "clients", "partition", "penalty", "primal_residual"]
    drawn += [f"test_accuracy-by-{cost}" for cost in ("work", "bytes", "time")]
    assert {f"{name}.png" for name in drawn} <= set(page.pictures)
    assert not {"secret.png", "reconstruction.png"} & set(page.pictures)
    assert "Mean PSNR" in Path("run/report.html").read_text()
    assert all(Path(f"run/figures/{name}.pdf").read_bytes()[:4] == b"%PDF" for name in drawn)
    assert invoke("report", "run", "--attack=beside").exit_code == 0
    assert "reconstruction.png" in Page("run/report.html").pictures


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["."], "neither a run nor a sweep"),
        (["sweep", "--metric=test_acuracy"], "Did you mean 'test_accuracy'"),
        (["sweep", "--out=."], "holds other things"),
        (["sweep", "--attack=sweep"], "has no result.json"),
    ],
)
def test_a_wrong_request_is_refused(arguments, complaint):
    write_sweep([("a", {}, 0, "completed", accuracies(0.5))])
    result = invoke("report", *arguments)
    assert (result.exit_code, complaint in result.stderr) == (2, True)


def test_a_sweep_cannot_point_outside_its_folder():
    index = write_sweep([("a", {}, 0, "completed", accuracies(0.5))]) / "sweep.json"
    index.write_text(re.sub("run-0", "../elsewhere", index.read_text()))
    assert "outside the sweep" in invoke("report", "sweep").stderr


def test_epsilon_is_that_of_all_rounds_and_not_of_the_last_evaluation(run):
    keys = {"rounds": 9, "privacy.noise_multiplier": 5.0, "server.evaluate_every": 2}
    keys |= {"privacy.noise_seed": 0}
    result = run(keys, stop_after=3)
    assert Study.read(result.folder).compared[0].values("epsilon") == [result.summary["epsilon"]]
    assert result.summary["epsilon"] > result.metrics[1]["epsilon"]


def test_figures_are_not_written_through_a_link():
    Path("mine").mkdir()
    (write_sweep([("a", {}, 0, "completed", accuracies(0.5))]) / "figures").symlink_to("../mine")
    assert (invoke("report", "sweep").exit_code, list(Path("mine").iterdir())) == (2, [])


@pytest.mark.parametrize("is_seeded", [False, True])
def test_a_private_run_is_reported_without_its_counts_and_without_its_key(is_seeded, run):
    keys = {"rounds": 3, "privacy.noise_multiplier": 0.5, "server.clients_per_round": 3}
    keys |= {"server.sampling": "poisson", "privacy.noise_seed": 0 if is_seeded else None}
    folder = run(keys, stop_after=2).folder
    assert invoke("report", folder, "--out=out", "--size=1.5x1.5").exit_code == 0
    assert ("not private" in Path("out/report.html").read_text()) == is_seeded
    if not is_seeded:
        key = (folder / "noise.key").read_bytes().strip()
        assert not any(key in file.read_bytes() for file in Path("out").rglob("*.*"))
