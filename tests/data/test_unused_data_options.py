from pathlib import Path

import pytest

from fedsim.experiments.runs.experiment import split_data
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import check_scenario

TABLE = {"data.name": "table", "data.path": "t.csv", "partition.clients": 2}
TEXT = TABLE | {"data.name": "text", "data.stop_words": "none"}
MOONS = {"data.name": "moons", "data.samples": 50}


@pytest.mark.parametrize(
    ("key", "value", "beside"),
    [
        ("data.test_fraction", 0, {"data.name": "rastrigin"}),
        ("data.test_fraction", 0.4, {"data.name": "muller-brown"}),
        ("data.standardize", False, {"data.name": "least-squares"}),
        ("data.standardize", False, TEXT),
        ("data.standardize", False, TABLE | {"data.ignore": ["x"]}),
        ("data.categorical", ["label"], TABLE),
        ("data.words", 5, TABLE | {"data.name": "text", "data.vocabulary": "words.txt"}),
        ("data.condition", 3, {"data.name": "quadratic", "data.dimension": 1}),
        ("data.encoding", "cp1251", {"data.name": "point-clouds"}),
        ("partition.clients", 5, TABLE | {"partition.kind": "column", "partition.column": "text"}),
        ("partition.column", "site", {"data.name": "quadratic"}),
        ("partition.alpha", 9, MOONS | {"partition.kind": "dirichlet", "partition.clients": 1}),
        ("selection.kind", "random", MOONS),
        ("devices.decimal", ",", MOONS),
        ("devices.speed", 5, TABLE | {"devices.path": "devices.csv"}),
        ("incentive.cost", 3, MOONS | {"incentive.path": "terms.csv"}),
    ],
)
def test_an_option_without_effect_is_mentioned_only_if_it_is_set(key, value, beside, caplog):
    Path("t.csv").write_text("x,text,label\n" + "1,fine,a\n2,dull,b\n" * 5)
    Path("words.txt").write_text("fine\ndull\n")
    Path("devices.csv").write_text("speed\n10\n20\n")
    for keys in (beside | {key: None}, beside | {key: value}):
        assert "no effect" not in caplog.text
        draft = Draft({}, "scenario")
        for pair in keys.items():
            draft.override(*pair)
        _, _, clients = split_data(scenario := check_scenario(draft, {}))
        if scenario.devices:
            scenario.devices.clock(clients, 0, None)
    assert f"{key} has no effect" in caplog.text
