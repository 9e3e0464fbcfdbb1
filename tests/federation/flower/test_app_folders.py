import json
import shutil
from pathlib import Path

import pytest
import torch
from flower_apps import CLIENT, OLDER_API, OWN_LOOP, STRATEGY, write_app
from safetensors.torch import load_file
from support import REPOSITORY, assert_identical, invoke, weights

import fedsim

EXAMPLE = REPOSITORY / "examples/flower-app"


@pytest.mark.parametrize("code", [CLIENT + STRATEGY, OLDER_API], ids=["messages", "server_fn"])
def test_the_run_folder_has_the_apps_metrics_and_model(code, run):
    result = run(scenario=write_app(code))
    assert [row["test_accuracy"] for row in result.metrics] == pytest.approx([4 / 30, 8 / 30])
    wanted = {"round": 2, "cohort": 3, "test_loss": 7, "train_loss": 4}
    assert {name: result.metrics[1][name] for name in wanted} == pytest.approx(wanted)
    assert weights(result.folder)["0"].item() == pytest.approx(8 / 3)
    assert result.summary["status"] == "completed"


def test_an_app_with_a_loop_of_its_own_gets_its_clients_metrics(run):
    result = run(scenario=write_app(CLIENT + OWN_LOOP))
    assert [(row["round"], row["loss"]) for row in result.metrics] == [(1, 4), (2, 4)]
    assert not (result.folder / "model.safetensors").exists()


def test_a_client_that_fails_is_listed(run):
    result = run({"broken": 2, "rounds": 1}, write_app())
    assert [row["dropped"] for row in result.metrics] == [{"failed": [2]}]
    assert weights(result.folder)["0"].item() == pytest.approx(2 / 3)


def test_a_run_in_which_nobody_trains_fails():
    result = invoke("run", write_app(), "--set=broken=99", "--out=out")
    assert (result.exit_code, "no data here" in result.stderr) == (1, True)
    assert json.loads(Path("out/summary.json").read_text())["status"] == "failed"


def test_the_example_repeats_from_its_run_folder_and_is_reported():
    keys = ["--set=partition.clients=4", "--set=num-server-rounds=3", "--set=learning-rate=0.02"]
    assert "test accuracy" in invoke("run", EXAMPLE, *keys, "--out=first").stdout
    again = fedsim.run("first/scenario.toml", out="again", quiet=True)
    assert_identical("first", "again")
    torch.testing.assert_close(again.model.state_dict(), load_file("first/model.safetensors"))
    assert again.summary["test_accuracy"] == again.metrics[-1]["accuracy"] > 0.85
    assert fedsim.report("first").table["method"].tolist() == ["FedAvg"]
    for command in ("resume", "attack", "membership", "export"):
        assert (
            "the run of a Flower app"
            in invoke(command, "first", *["--out=x"] * (command == "export")).stderr
        )


def test_the_scenario_beside_the_example_trains_the_same_model(run):
    """With one batch for each client's data, the order of the samples plays no part."""
    shutil.copytree(EXAMPLE, "app")
    keys = {"partition.clients": 1, "rounds": 2}
    fast = run(keys | {"client.batch_size": "full"}, "app/fast.toml")
    server = Path("app/digits_app/server_app.py")
    start = f"__import__('safetensors.torch').torch.load_file('{fast.folder}/start.safetensors')"
    text = server.read_text().replace("net.state_dict())", f"{start})")
    server.write_text(
        text.replace("=0)", "=0, min_train_nodes=1, min_available_nodes=1, min_evaluate_nodes=1)")
    )
    plain = run(keys | {"batch-size": 1500}, "app")
    torch.testing.assert_close(weights(fast.folder), weights(plain.folder), rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.xdist_group("ray")
def test_an_app_runs_on_ray(run):
    result = run({"runtime.kind": "ray", "runtime.workers": 2}, write_app())
    assert weights(result.folder)["0"].item() == pytest.approx(8 / 3)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["run", "--set=num-server-round=1"], "Did you mean 'num-server-rounds'"),
        (["run", "--set=broken=yes"], "Give a value like -1"),
        (["run", "--set=partition.clients=1"], "Add --set partition.clients=2"),
        (["run", "--set=runtime.kind=processes"], '"local" or "ray"'),
        (["run", "--stop-after=1"], "cannot stop to be resumed"),
        (["run", "--dry-run"], "only `fedsim run` takes"),
        (["sweep"], "only `fedsim run` takes"),
    ],
)
def test_a_mistake_is_refused_and_nothing_is_written(arguments, complaint):
    result = invoke(*arguments, write_app(), "--out=out")
    assert (result.exit_code, complaint in result.stderr) == (2, True)
    assert not list(Path("out").glob("[!.]*"))


def test_a_missing_library_is_named():
    result = invoke("run", write_app("import a_library_of_hers"))
    assert "a_library_of_hers" in result.stderr
    assert (result.exit_code, "pip install -e" in result.stderr) == (2, True)
