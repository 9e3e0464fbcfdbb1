import re
from pathlib import Path

import pytest
from fedsim.strategies.fedadmm import FedADMM
from hub_models import save_tiny
from support import REPOSITORY, write_cifar, write_mnist, write_reviews

from fedsim import InputError
from fedsim.experiments.scenario import reference
from fedsim.experiments.scenario.bundled import bundled_scenarios
from fedsim.experiments.scenario.draft import Draft, parse_override
from fedsim.experiments.scenario.scenario import check_scenario
from fedsim.experiments.scenario.sections import FAMILIES, SECTIONS, Family


def load(source, overrides=(), **live):
    draft = Draft.read(source)
    for key, value in dict(overrides).items():
        draft.override(key, value)
    return check_scenario(draft, live)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("round = 3", "line 1: round: there is no such option here. Did you mean 'rounds'?"),
        (
            "\n[clients]\nlr = 1",
            "line 2: clients: there is no such section. Did you mean 'client'?",
        ),
        ("[client]\n\nepocs = 2", "line 3: client.epocs: there is no such option here. Did you"),
        ("[client]\nrounds = 2", "It belongs before the first section"),
        ("\n", "mine.toml is empty"),
        ("lr = 2", "It belongs in [client], as client.lr"),
        ("[partition]\nalpha = 1", 'option of partition.kind = "dirichlet" or "quantity"'),
        ("[partition]\nname = 'iid'", "Did you mean 'kind'?"),
        (
            "[strategy]\nname = 'fed-admm'",
            "line 2: strategy.name: 'fed-admm' is not known. Did you",
        ),
        ("[client]\nlr = -1", "line 2: client.lr: should be greater than 0, not -1"),
        ("[client]\nlr = nan", "finite number"),
        ("[client]\nbatch_size = 'ful'", "Did you mean 'full'?"),
        ("[client]\noptimizer = 'adam'\nmomentum = 0.9", "Set client.momentum = 0"),
        ("rounds = true", "rounds: should not be true or false"),
        ("rounds = 2.5", "rounds: should be a valid integer"),
        ("[model]\nhidden = 64", "model.hidden: should be a valid list"),
        ("[model]\nloss = 'mes'", "Did you mean 'mse'?"),
        ("[model]\nname = 'net.py'", 'as "net.py:NAME"'),
        ("[model]\nname = 'net.py:f'", "there is no file"),
        ("[data]\nname = 'table'", "data.path: is required"),
        ("strategy = 'fedavg'", "such as strategy.name"),
        ("[model]\nname = mlp", "line 2, column 8). Write key = value, with text in quotes"),
        ("[model]\nname = \u201cmlp\u201d", "curly quotes"),
        ("[client]\nlr = 0,1", "decimal point"),
        ("[partition]\nclients = 5000", "line 2: partition.clients: 5,000 clients"),
        ("[server]\nclients_per_round = 11", "more than the 10 clients"),
        ("[server]\ncohorts = [[10]]", "no client 10"),
        ("[data]\ntrain_size = 5000", "more than the 1,438"),
    ],
)
def test_a_mistake_is_named_with_its_place_and_remedy(text, message, run):
    Path("mine.toml").write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        run(scenario="mine.toml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_scenario_saved_on_windows_reads_the_same(encoding):
    Path("mine.toml").write_bytes(
        "# für\r\nrounds\xa0= 7\r\n[client]\r\nlr = 0.5\r\n".encode(encoding)
    )
    assert load("mine.toml").document == load({"rounds": 7, "client": {"lr": 0.5}}).document


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("k=1", 1),
        ("k = 1e-3", 0.001),
        ("k=[1, 2]", [1, 2]),
        ("k=false", False),
        ("k=word", "word"),
        ('k="1"', "1"),
        ("k=a=b.py:f", "a=b.py:f"),
        ("k=2024-01-02", "2024-01-02"),
        ("k=1#a", "1#a"),
        ("k=", None),
    ],
)
def test_an_override_is_toml_or_a_bare_word(text, value):
    assert parse_override(text) == ("k", value)


def test_changing_a_name_drops_the_options_that_no_longer_apply(caplog):
    scenario = load("demo", {"strategy.name": "fedavg", "partition.kind": "iid"})
    assert scenario.document["partition"] == {
        "kind": "iid",
        "clients": 20,
        "test_fraction": 0,
        "validation_fraction": 0,
    }
    assert "Dropped strategy.penalty" in caplog.text
    assert "Dropped partition.alpha" in caplog.text
    with pytest.raises(InputError, match=r"^strategy\.penalty"):
        load("demo", {"strategy.name": "fedavg", "strategy.penalty": 2})


def test_paths_are_relative_to_where_they_were_written(tmp_path):
    Path("study").mkdir()
    Path("study/net.py").write_text("def net(): ...")
    Path("study/a.toml").write_text("data = {name='mnist', path='x'}\nmodel.name = 'net.py:net'")
    document = load("study/a.toml").document
    assert document["data"]["path"] == str(tmp_path / "study/x")
    assert document["model"]["name"] == f"{tmp_path}/study/net.py:net"
    assert load("study/a.toml", {"data.path": "x"}).data.path == tmp_path / "x"


def test_a_live_strategy_is_recorded_by_name_and_can_be_overridden():
    scenario = load("demo", {"strategy.memory": 0.5}, strategy=FedADMM(penalty=3))
    assert scenario.document["strategy"] == {"name": "fedadmm", "penalty": 3, "memory": 0.5}


def test_adam_has_a_default_rate_of_its_own(run):
    assert load({"client": {"optimizer": "adam"}}).client.lr == 0.001
    assert run({"client.optimizer": "adam", "rounds": 10}).summary["test_accuracy"] > 0.8


MARKS = {"resnet18-cifar": pytest.mark.vision, "lora-imdb": pytest.mark.slow}
MARKS |= dict.fromkeys(("shakespeare", "insa-mnist-cnn"), pytest.mark.slow)
REFERENCE_DATA = {
    "flamby-heart": "heart-disease",
    "flamby-tcga": "tcga-brca",
    "shakespeare": "shakespeare.csv.gz",
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, ())) for name in bundled_scenarios()]
)
def test_every_bundled_scenario_runs_shortened(name, run, tmp_path, request):
    document = load(name).document
    data, keys = (
        document["data"]["name"],
        {"rounds": min(2, document["rounds"]), "client.epochs": 1},
    )
    if data == "imdb":
        write_reviews(tmp_path / "reviews.csv", 30)
        keys |= {"data.path": "reviews.csv", "data.length": 8, "data.train_size": None}
    if name == "lora-imdb":
        keys |= {"model.name": save_tiny("gpt2")}
    if name in REFERENCE_DATA:
        keys["data.path"] = str(request.getfixturevalue("reference_data") / REFERENCE_DATA[name])
        keys |= {"data.test_size": 20}
    if name == "segmentation":
        keys |= {"data.train_size": 40, "data.test_size": 10}
    if data in ("mnist", "fashion-mnist", "cifar10"):
        (write_cifar if data == "cifar10" else write_mnist)(tmp_path / "data")
        keys |= {"data.path": "data", "data.train_size": None}
        keys |= {"partition.min_samples": 2} if "min_samples" in document["partition"] else {}
    if name == "pfllib":
        keys |= {"partition.counts": [[1] * 10] * 2}
    if data == "synthetic":
        keys |= {"data.samples": 60, "data.features": 8}
    if "clients_per_round" in document["server"] and data != "digits" and name != "shakespeare":
        keys |= {"partition.clients": 4, "server.clients_per_round": 2}
    assert run(keys, name).summary["status"] == "completed"


def test_the_reference_is_what_the_code_says():
    page = (REPOSITORY / "docs/reference/scenario-keys.md").read_text()
    assert page == reference.markdown(), "run `make docs`"


def test_every_option_is_documented():
    classes = [family.resolve(name) for family in FAMILIES for name in family.names()]
    classes += [kind for kind in SECTIONS.values() if not isinstance(kind, Family)]
    for cls in classes:
        assert reference.description(cls), cls
        assert all(row.meaning for row in reference.option_rows(cls)), cls
