import re
import shutil
import subprocess
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up_sweeps import accuracies, write_sweep
from PIL import Image
from scipy.stats import ttest_rel
from support import invoke

import fedsim
from fedsim.experiments.reports import paper
from fedsim.experiments.reports.options import ReportOptions
from fedsim.experiments.reports.paired import paired_difference
from fedsim.experiments.reports.study import Study
from fedsim.experiments.reports.table import Bold, Tied

# At alpha 0.1, "b" trails "a" by a little in every seed, and "c" by more but not in every seed.
FINALS = {
    ("a", 0.1): [0.70, 0.80, 0.90],
    ("b", 0.1): [0.69, 0.789, 0.891],
    ("c", 0.1): [0.75, 0.70, 0.86],
    ("a", 1): [0.50, 0.51, 0.52],
    ("b", 1): [0.60, 0.62, 0.64],
    ("c", 1): [0.99, None, 0.99],
}


def final(value):
    return ("diverged", accuracies(0.1)) if value is None else ("completed", accuracies(value))


@pytest.fixture
def grid():
    cells = [
        ("", {}, seed, *final(value), {"strategy.name": name, "partition.alpha": alpha})
        for (name, alpha), values in FINALS.items()
        for seed, value in enumerate(values)
    ]
    return write_sweep(cells, over={"strategy.name": [*"abc"], "partition.alpha": [0.1, 1]})


def lines(folder, make=paper.results_table, **options):
    table = make(Study.read(folder, ReportOptions(**options)))
    signs = {Bold: "*", Tied: "~"}
    return [table.header, *([signs.get(type(c), "") + c for c in row] for row in table.rows)]


def test_methods_are_rows_the_best_is_bold_and_what_the_seeds_cannot_tell_from_it_is_tied(grid):
    assert lines(grid) == [
        ["Method", "alpha = 0.1", "alpha = 1"],
        ["a", "*80.0 ± 10.0", "51.0 ± 1.0"],
        ["b", "79.0 ± 10.1", "*62.0 ± 2.0"],
        ["c", "~77.0 ± 8.2", "99.0 ± 0.0 (1 of 3 diverged)"],
    ]


def test_the_page_has_one_table_of_results_with_the_marks_of_the_papers(grid):
    fedsim.report(grid, size=(1.5, 1.5))
    page = (grid / "report.html").read_text()
    assert (page.count("<table"), page.count("<tbody")) == (1, 2)
    assert re.findall(r"<(strong|u)>(0\.\d+)", page) == [
        ("strong", "0.8000"),
        ("u", "0.7700"),
        ("strong", "0.6200"),
    ]
    assert "1 of the 18 runs diverged" in page
    assert r"c & \underline{77.0 $\pm$ 8.2}" in (grid / "table.tex").read_text()


def rivals(metric, finals, **settings):
    cells = [
        (name, {}, seed, "completed" if value else "diverged", [{metric: value or 9}])
        for name, values in finals.items()
        for seed, value in enumerate(values)
    ]
    return write_sweep(cells, metrics=[metric], **settings)


def bold_rows(folder, **options):
    return [row[0] for row in lines(folder, **options)[1:] if row[1].startswith("*")]


def test_nothing_that_diverged_is_bold_even_if_every_rival_did():
    folder = rivals("test_loss", {"a": [1, 1.1, None], "b": [None, 5, 5.1], "c": [None] * 3})
    assert [row[1] for row in lines(folder)[1:]] == [
        "1.05 ± 0.07 (1 of 3 diverged)",
        "5.05 ± 0.07 (1 of 3 diverged)",
        "diverged",
    ]
    differences = lines(folder, paper.differences_table, baseline="a")[1:]
    assert differences == [["b", "+3.90 (2 of 3 diverged)"], ["c", "diverged"]]


def test_a_difference_that_lost_a_seed_to_divergence_is_not_bold():
    folder = rivals("test_loss", {"a": [1, 1, 1, None], "b": [2, 2.01, 2.02, 2]})
    (row,) = lines(folder, paper.differences_table, baseline="a")[1:]
    assert re.fullmatch(r"\+1\.010 \[.*] \(1 of 4 diverged\)", row[1])


def test_a_sweep_in_which_everything_diverged_says_so(caplog):
    report = fedsim.report(rivals("test_loss", {"a": [None], "b": [None]}))
    assert report.latex.count("& diverged") == 2
    assert report.table["diverged"].tolist() == [1, 1]
    assert "2 of the 2 runs diverged" in caplog.text


def test_the_figure_of_a_single_run_that_diverged_says_so():
    folder = write_sweep([("a", {}, 0, "diverged", accuracies(0.4, 0.1))]) / "run-0"
    assert lines(folder)[1][1] == "40.0 (diverged)"


@pytest.mark.parametrize(
    ("metric", "declared", "best"),
    [
        ("test_accuracy", {}, ["high"]),
        ("personal_rmse_worst_tenth", {}, ["low"]),
        ("own_test_gap", {}, ["low"]),
        ("test_mcc", {}, []),
        ("test_brier_score", {}, []),
        ("test_accuracy_drop", {}, []),
        ("test_negative_loss", {}, []),
        ("test_mcc", {"mcc": "higher"}, ["high"]),
        ("test_brier_score", {"test_brier_score": "lower"}, ["low"]),
        ("test_gap", {"gap": "higher"}, ["high"]),
    ],
)
@pytest.mark.parametrize("is_in_the_sweep", [False, True])
def test_a_direction_is_known_or_declared_and_never_guessed(
    metric, declared, best, is_in_the_sweep
):
    stored, given = (declared, {}) if is_in_the_sweep else ({}, declared)
    folder = rivals(metric, {"low": [0.2], "high": [0.8]}, better=stored)
    assert bold_rows(folder, better=given) == best
    assert (Study.read(folder, ReportOptions(better=given)).target is not None) == bool(best)


def test_no_rounds_are_counted_to_a_target_of_unknown_direction():
    with pytest.raises(fedsim.InputError, match="--better mcc=higher"):
        fedsim.report(rivals("test_mcc", {"a": [0.2]}), target=0.1)


def test_a_last_value_that_is_not_finite_is_not_replaced_by_an_earlier_one():
    folder = write_sweep([("a", {}, 0, "completed", [{"test_auc": 0.9}, {"test_auc": None}])])
    assert Study.read(folder).compared[0].values("test_auc") == []


@pytest.mark.parametrize(("direction", "chosen"), [("higher", 2), ("lower", 1)])
def test_tuning_by_a_metric_of_ones_own_follows_its_declared_direction(direction, chosen):
    figures = {1: (0.1, 0.5), 2: (0.9, 0.5), 3: (0.5, 0.9)}
    cells = [
        ("a", {"client.lr": lr}, 0, "completed", [{"validation_x": x, "validation_accuracy": a}])
        for lr, (x, a) in figures.items()
    ]
    study = Study.read(write_sweep(cells, tune_by="x", better={"x": direction}))
    assert study.compared[0].tuned == {"client.lr": chosen}


@given(st.lists(st.tuples(st.integers(0, 1000), st.integers(0, 1000)), min_size=2, max_size=9))
def test_the_interval_is_scipys(pairs):
    ours, theirs = np.array(pairs, float).T
    mean, margin = paired_difference(dict(enumerate(ours)), dict(enumerate(theirs)))
    if np.ptp(ours - theirs):
        wanted = ttest_rel(ours, theirs).confidence_interval()
        assert (mean - margin, mean + margin) == pytest.approx(tuple(wanted), abs=1e-6)
    else:
        assert margin == 0


def test_differences_pair_the_seeds_that_both_completed(grid):
    # The differences of "b" at alpha 1 are 10, 11 and 12, and t(0.975, 2) / sqrt(3) is 2.484.
    assert lines(grid, paper.differences_table, baseline="a")[1][2] == "*+11.0 [+8.5, +13.5]"
    table = fedsim.report(grid, baseline="a").table.set_index(["strategy.name", "partition.alpha"])
    assert table.loc[("c", 1), "test_accuracy_difference"] == pytest.approx(0.48)
    assert table.loc[("b", 1), "test_accuracy_difference_low"] == pytest.approx(0.08516, abs=1e-5)


def test_labels_order_decimals_and_size_reach_the_table_and_the_figures(grid):
    flags = ["--label=b=Ours & co", "--label=partition.alpha=μ", "--order=Ours & co,c,1"]
    assert invoke("report", grid, *flags, "--decimals=0", "--size=3x2").exit_code == 0
    latex = (grid / "table.tex").read_text()
    assert r"Method & $\mu$ = 1 & $\mu$ = 0.1 \\" in latex
    assert "\\midrule\n" + r"Ours \& co & \textbf{62 $\pm$ 2} & 79 $\pm$ 10 \\" + "\nc &" in latex
    assert Image.open(grid / "figures/test_accuracy-1.png").size == (600, 400)
    figure = fedsim.report(grid, labels={"b": "Ours"}, order=["c", "b"]).figures["comparison"]
    legend = [text.get_text() for text in figure.legends[0].get_texts()]
    assert legend == ["c (1 of 6 diverged)", "Ours", "a"]


@pytest.mark.parametrize(
    ("at", "wanted"), [(None, 0.7), ("last", 0.7), ("best", 0.5), ("last-2", 0.8), ("last-9", 0.6)]
)
def test_where_a_run_is_scored(at, wanted):
    pairs = [(0.3, 0.1), (0.5, 0.8), (0.9, 0.2), (0.7, 0.8)]
    rows = [{"test_accuracy": test, "validation_accuracy": own} for test, own in pairs]
    study = Study.read(write_sweep([("a", {}, 0, "completed", rows)]), ReportOptions(at=at))
    assert study.compared[0].values("test_accuracy") == [pytest.approx(wanted)]


@pytest.mark.parametrize(
    ("metric", "values", "wanted"),
    [
        ("test_accuracy", [0.9744, 0.9746], "97.45 ± 0.01"),
        ("test_accuracy", [0.97444], "97.4"),
        ("test_loss", [0.41, 0.45], "0.430 ± 0.028"),
        ("test_loss", [1204.2, 1290.0], "1247 ± 61"),
        ("test_loss", [2e-6, 4e-6], "3.00e-06 ± 1.41e-06"),
    ],
)
def test_the_decimals_show_the_spread(metric, values, wanted):
    cells = [("a", {}, seed, "completed", [{metric: v}]) for seed, v in enumerate(values)]
    assert lines(write_sweep(cells, metrics=[metric]))[1][1] == wanted


def test_a_lower_loss_is_better_and_rows_compete_only_within_their_block():
    over = {"strategy.name": ["a", "b"], "partition.clients": [*range(7)], "client.lr": [1, 2]}
    points = [dict(zip(over, values, strict=True)) for values in product(*over.values())]
    losses = [1 + p["partition.clients"] + (p["strategy.name"] == "a") for p in points]
    cells = [
        ("", {}, 0, "completed", [{"test_loss": v}], p) for p, v in zip(points, losses, strict=True)
    ]
    header, *rows = lines(write_sweep(cells, over=over))
    assert header == ["Setting", "Method", "lr = 1", "lr = 2"]
    assert rows[2:4] == [["clients = 1", "a", "3.00", "3.00"], ["", "b", "*2.00", "*2.00"]]


@pytest.mark.parametrize(
    ("values", "best", "warning"),
    [([1, 2, 3], 3, "largest"), ([3, 1, 2], 1, "smallest"), ([1, 2, 3], 2, ""), ([0, 1], 0, "")],
)
def test_a_tuned_value_on_the_edge_of_its_grid_gets_a_warning(values, best, warning):
    cells = [
        (
            "a",
            {"client.lr": v},
            0,
            "completed",
            accuracies(0.5, validation_accuracy=0.1 + (v == best) / 2),
        )
        for v in values
    ]
    result = invoke("report", folder := write_sweep(cells))
    for text in (result.stderr, (folder / "report.html").read_text()):
        assert (f"edge of its grid, as the {warning}" in text) == bool(warning)


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--at=best", "data.validation_fraction"),
        ("--at=last-0", "as in last-5"),
        ("--baseline=d", "Choose from: a, b, c"),
        ("--columns=partition.alfa", "Did you mean 'partition.alpha'"),
        ("--label=z=Z", "the runs have no 'z'"),
        ("--label=a=b", "would read the same"),
        ("--label=a", "NAME=TEXT"),
        ("--order=a,z", "the runs have no 'z'"),
        ("--better=accuracy=up", "accuracy=higher or"),
        ("--better=acuracy=higher", "Did you mean 'accuracy'"),
        ("--size=3", "3.3x2.4"),
        ("--size=300x200", "in inches"),
        ("--decimals=-1", "from 0 to"),
    ],
)
def test_a_wrong_option_is_refused_and_nothing_is_written(flag, complaint, grid):
    result = invoke("report", grid, flag)
    assert (result.exit_code, complaint in result.stderr) == (2, True)
    assert not [*grid.glob("*.tex"), *grid.glob("figures")]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no LaTeX")
def test_all_tables_compile_within_the_page(grid):
    fedsim.report(grid, baseline="a")
    tables = "\n\n".join(rf"\noindent\input{{sweep/{name}}}" for name in ("table", "differences"))
    Path("paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{tables}\end{{document}}"
    )
    log = subprocess.check_output(["pdflatex", "-halt-on-error", "paper.tex"], text=True)
    assert "Overfull" not in log
