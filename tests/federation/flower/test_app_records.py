"""A Flower app's rounds, metrics, model and nodes are recorded whatever drives its strategy."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from flower_apps import CLIENT, OLDER_API, OWN_LOOP, PROJECT, STRATEGY, write_app
from support import invoke, weights

# As in `CLIENT`, a round adds 4/3 to the model.
WORKFLOW = """
from flwr.client.mod import secaggplus_mod
from flwr.server import LegacyContext
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

def client_of(context):
    own = Client(context.node_config["partition-id"])
    if context.run_config["broken"] in (own.i, 99):
        own.fit = lambda *_: 1 / 0
    return own.to_client()

client, server = ClientApp(client_of, mods=[secaggplus_mod] * SECURE), ServerApp()
strategy = FedAvg(
    initial_parameters=ndarrays_to_parameters([np.zeros(1000, np.float32)]),
    evaluate_fn=lambda n, x, _: (x[0][0], {"accuracy": np.float32(n / 4)}),
)

@server.main()
def main(grid, context):
    secure = SecAggPlusWorkflow(3, THRESHOLD, max_weight=3) if SECURE else None
    DefaultWorkflow(secure)(grid, LegacyContext(context, ServerConfig(num_rounds=2), strategy))
"""
OWN_START = """
from flwr.app import ConfigRecord
from flwr.serverapp.strategy import Result

def score(arrays):
    return MetricRecord({"accuracy": float(arrays["0"].numpy()[0])})

class Halving(FedAvg):
    def step(self, n, arrays, grid):
        replies = grid.send_and_receive(self.configure_train(n, arrays, ConfigRecord(), grid))
        mean, _ = self.aggregate_train(n, replies)
        return ArrayRecord([mean["0"].numpy() / 2])

    def by_hand(self, n, arrays, grid):
        content = RecordDict({"arrays": arrays})
        replies = grid.send_and_receive([Message(content, i, "train") for i in grid.get_node_ids()])
        rows = [reply.content["arrays"]["0"].numpy() for reply in replies]
        return ArrayRecord([np.average(rows, 0, [1, 2, 3]) / 2])

    def start(self, grid, arrays, evaluate_fn=None):
        result = Result()
        for n in (1, 2):
            result.arrays = arrays = self.STEP(n, arrays, grid)
            if evaluate_fn:
                evaluate_fn(n, arrays)
            else:
                result.evaluate_metrics_serverapp[n] = score(arrays)
        return None if evaluate_fn else result

@server.main()
def main(grid, context):
    Halving().start(grid, ArrayRecord([np.zeros(1)]), EVALUATE)
"""


def main_of(body):
    return f"{CLIENT}\n@server.main()\ndef main(grid, context):\n    {body.strip()}\n"


def workflow(is_secure=True, threshold=2):
    return write_app(f"{OLDER_API}SECURE, THRESHOLD = {is_secure}, {threshold}{WORKFLOW}")


def column(result, name):
    return [row.get(name) for row in result.metrics]


@pytest.mark.parametrize("is_secure", [False, True])
def test_a_workflow_has_its_rounds_its_servers_metrics_and_its_model(is_secure, run):
    result = run(scenario=workflow(is_secure))
    assert (column(result, "round"), column(result, "cohort")) == ([1, 2], [3, 3])
    assert column(result, "test_accuracy") == [0.25, 0.5]
    assert column(result, "test_loss") == pytest.approx([4 / 3, 8 / 3], abs=1e-4)
    assert column(result, "train_loss") == [4, 4]
    assert weights(result.folder)["0"].tolist() == pytest.approx([8 / 3] * 1000, abs=1e-4)
    sent = 3 * 1000 * (8 if is_secure else 4)  # a masked number is an int64
    assert sent < result.metrics[0]["bytes_up"] < sent + 3 * 3000  # keys and shares
    assert (result.summary["evaluated_by"], result.summary["not_recorded"]) == ("server", {})


def test_a_client_that_leaves_a_secure_round_is_not_in_its_cohort(run):
    result = run({"broken": 2}, workflow())
    assert (column(result, "cohort"), result.metrics[0]["dropped"]) == ([2, 2], {"failed": [2]})
    assert weights(result.folder)["0"][0].item() == pytest.approx(4 / 3, abs=1e-4)


def test_a_secure_round_that_halts_is_void(run):
    app = workflow()
    code = Path(app, "app/code.py")
    code.write_text(code.read_text().replace("in (own.i, 99)", "!= own.i"))
    assert run({"broken": 2}, app).summary["void_rounds"] == 2


def test_exchanging_keys_is_not_training():
    result = invoke("run", workflow(), "--set=broken=99", "--out=out")
    assert (result.exit_code, "Every client failed to train" in result.stderr) == (1, True)
    assert not Path("out/model.safetensors").exists()


@pytest.mark.parametrize("step", ["step", "by_hand"])
@pytest.mark.parametrize("evaluate", ["None", "lambda n, arrays: score(arrays)"])
def test_a_strategy_with_its_own_start_has_the_model_that_it_made(step, evaluate, run):
    code = CLIENT + OWN_START.replace("STEP", step).replace("EVALUATE", evaluate)
    result = run(scenario=write_app(code))
    assert column(result, "test_accuracy") == pytest.approx([2 / 3, 1])
    assert weights(result.folder)["0"].item() == pytest.approx(1)
    assert list(result.summary["not_recorded"]) == ["rounds"] * (step == "by_hand")


def test_a_server_that_evaluates_now_and_then_is_not_mixed_with_the_clients(run):
    body = """
    score = lambda n, arrays: MetricRecord({"loss": 0.5}) if n == 2 else None
    FedAvg().start(grid, ArrayRecord([np.zeros(1)]), 3, evaluate_fn=score)
    """
    result = run(scenario=write_app(main_of(body)))
    assert column(result, "test_loss") == column(result, "loss") == [None, 0.5, None]
    assert column(result, "evaluate_loss") == pytest.approx([7, 7, 7])
    assert result.summary["test_loss"] == 0.5


def test_a_wrapped_strategy_that_is_started_twice_counts_each_round_once(run):
    body = """
    from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping as Clipping
    arrays, score = ArrayRecord([np.zeros(1)]), lambda n, _: MetricRecord({"loss": n})
    for _ in range(2):
        arrays = Clipping(FedAvg(), 0, 1, 3).start(grid, arrays, 1, evaluate_fn=score).arrays
    """
    result = run(scenario=write_app(main_of(body).replace("x + i", "x + 9")))
    assert (column(result, "round"), column(result, "test_loss")) == ([1, 2], [1, 1])
    assert weights(result.folder)["0"].item() == pytest.approx(2)


def test_a_loop_without_a_strategy_says_what_is_missing(run, caplog):
    twice = OWN_LOOP.replace("_ in range(2)", "n in '1122'").replace(
        '"train"', '"train", group_id=n'
    )
    result = run(scenario=write_app(CLIENT + twice))
    assert (column(result, "round"), column(result, "cohort")) == ([1, 2], [3, 3])
    gaps = result.summary["not_recorded"]
    assert set(gaps) == {"rounds", "model", "server_metrics"}
    assert all(gap in caplog.text for gap in gaps.values())


def test_one_of_several_models_is_not_saved_as_the_apps(run):
    body = """
    from flwr.app import ConfigRecord
    for start, strategy in enumerate([FedAvg(), FedAvg()]):
        sent = strategy.configure_train(1, ArrayRecord([np.full(1, start)]), ConfigRecord(), grid)
        strategy.aggregate_train(1, grid.send_and_receive(sent))
    """
    result = run(scenario=write_app(main_of(body)))
    assert (len(result.metrics), "several" in result.summary["not_recorded"]["model"]) == (1, True)
    assert not (result.folder / "model.safetensors").exists()


def test_the_node_count_survives_flowers_own_migration(run, monkeypatch, caplog):
    app, configuration = write_app(CLIENT + STRATEGY), Path("home/config.toml").resolve()
    monkeypatch.setenv("FLWR_HOME", str(configuration.parent))
    head = '[project]\nname = "a"\nversion = "1"\n[tool.flwr.app]\npublisher = "b"\n'
    tail = "\n# mine\n[tool.flwr.federations.here]\noptions.num-supernodes = 5\n[tool.other]\n# x\n"
    project = Path(app, "pyproject.toml")
    project.write_text(head + PROJECT.replace("here.options.num-supernodes = 3", tail))
    migrate = "from flwr.cli.config_migration import migrate; migrate('folder', [], True)"
    subprocess.run([sys.executable, "-c", migrate], check=True, env=os.environ)
    assert "# options.num-supernodes = 5" in project.read_text()

    def nodes():
        return run({"rounds": 1}, app).metrics[0]["cohort"]

    assert (nodes(), caplog.text.count("partition.clients")) == (5, 0)
    configuration.write_text(configuration.read_text().replace("= 5", "= 4"))
    assert (nodes(), "not the 5" in caplog.text) == (4, True)
    migrated = project.read_text()
    project.write_text(migrated.partition("#")[0])
    assert nodes() == 4
    configuration.unlink()
    assert (nodes(), "Flower's default of 2" in caplog.text) == (2, True)
    project.write_text(migrated)  # as on another machine
    assert nodes() == 5
