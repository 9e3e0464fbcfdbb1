"""The examples in the documentation run as they are printed."""

import re
from pathlib import Path

import pytest
from support import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_examples_run(page, run, capsys):
    """A block that starts with a file's name is saved as that file; scenarios are then run."""
    for block in blocks(page, "python") + blocks(page, "toml"):
        if named := re.match(r"# (\w+\.(?:py|toml))\n", block):
            Path(named[1]).write_text(block)
        elif "import" in block:
            exec(block, {})
    accuracies = [run(scenario=path).summary["test_accuracy"] for path in Path().glob("*.toml")]
    assert accuracies or capsys.readouterr().out
    assert all(accuracy > 0.9 for accuracy in accuracies)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
