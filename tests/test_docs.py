"""The examples in the documentation run as they are printed."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support import REPOSITORY

from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import check_scenario
from fedsim.experiments.scenario.sections import SECTIONS

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
TUTORIALS = [page for page in PAGES if page.parent.name == "tutorials"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


EXAMPLES = [
    pytest.param(
        page, id=page.name, marks=[pytest.mark.slow] * (page.stem in ("feddf", "fedproto"))
    )
    for page in PAGES
    if blocks(page, "python") and page not in TUTORIALS
]


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, run, capsys):
    """A block that starts with a file's name is saved as that file; scenarios are then run."""
    for block in blocks(page, "python") + blocks(page, "toml"):
        if named := re.match(r"# (\w+\.(?:py|toml))\n", block):
            Path(named[1]).write_text(block)
        elif block in blocks(page, "python"):
            exec(block, {})
    summaries = [run(scenario=path).summary for path in Path().glob("*.toml")]
    accuracies = [own.get("personal_accuracy") or own["test_accuracy"] for own in summaries]
    assert accuracies or capsys.readouterr().out
    assert all(accuracy > 0.9 for accuracy in accuracies)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "toml")], ids=lambda p: p.name)
def test_printed_scenarios_have_valid_keys_and_values(page):
    for block in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", block):
            Path(named[1]).write_text(block)
    for block in blocks(page, "toml"):
        values = tomllib.loads(block)
        describes_an_update = "before" in values  # for `fedsim attack`
        if values.keys() & SECTIONS and not describes_an_update:
            check_scenario(Draft.read(values), {})


@pytest.mark.slow
@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.name)
def test_a_tutorial_works_from_start_to_end(page):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "ini":
            name, _, content = block.removeprefix("# ").partition("\n")
            Path(name).write_text(content)
        else:
            program = ["bash", "-e"] if language == "sh" else [sys.executable]
            subprocess.run([*program, "-c", block], check=True, env=os.environ | {"PATH": path})
    assert list(Path().rglob("report.html"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
