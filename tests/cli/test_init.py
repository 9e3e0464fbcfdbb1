import re
from pathlib import Path

import pytest
from support import invoke


@pytest.mark.parametrize("flags", [[], ["--model", "--strategy"]])
def test_what_init_writes_learns(flags, run):
    assert invoke("init", "my study", *flags).exit_code == 0
    assert run({"rounds": 15}, "my study/scenario.toml").summary["test_accuracy"] > 0.85


def test_the_sections_that_init_comments_out_work_when_turned_on():
    invoke("init", "a.toml", "--strategy")
    head, mark, tail = Path("a.toml").read_text().partition("to turn it on.\n")
    Path("a.toml").write_text(head + mark + re.sub("(?m)^# ", "", tail))
    result = invoke("sweep", "a.toml", "--set=rounds=1", "--seeds=1", "--set=runtime.workers=1")
    assert (result.exit_code, "SCAFFOLD" in result.stdout) == (0, True), result.stderr


def test_init_overwrites_nothing_and_then_writes_nothing():
    Path("model.py").write_text("mine")
    result = invoke("init", "--model")
    assert (result.exit_code, [path.name for path in Path().iterdir()]) == (2, ["model.py"])
    assert Path("model.py").read_text() == "mine"


def test_a_dry_run_shows_the_split_and_writes_nothing():
    Path("t.csv").write_text("x,y,site\n1,a,p\n2,b,p\n3,a,p\n4,b,q\n")
    Path("s.toml").write_text(
        'partition = {kind = "column", column = "site"}\n'
        'data = {name = "table", path = "t.csv", target = "y", test_fraction = 0}'
    )
    result = invoke("run", "s.toml", "--dry-run")
    table = [line.split() for line in result.stdout.split("\n\n")[1].splitlines()]
    assert table[0] == ["client", "samples", "classes", "a", "b"]
    assert table[1:] == [["0", "3", "2", "2", "1"], ["1", "1", "1", ".", "1"]]
    assert sorted(path.name for path in Path().iterdir()) == ["s.toml", "t.csv"]


def test_a_dry_run_finds_what_only_the_data_shows():
    result = invoke("run", "--dry-run", "--set=partition.clients=5000")
    assert (result.exit_code, "Lower partition.clients" in result.stderr) == (2, True)
