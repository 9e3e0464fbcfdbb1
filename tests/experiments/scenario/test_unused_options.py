from pathlib import Path

import pytest
from fedsim.attacks import attack
from fedsim.strategies.fedavg import FedAvg

from fedsim.core.notices import collected_notices
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import check_scenario
from fedsim.experiments.sweeps.sweep import Sweep


class Damped(FedAvg):
    damped: bool = False
    damping: float = 0.5

    def unused_options(self):
        return {} if self.damped else {"damping": "strategy.damped is false"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"damping": 0.9}, ["strategy.damping has no effect: strategy.damped is false."]),
        ({"damping": 0.5}, []),
        ({"damping": 0.9, "damped": True}, []),
    ],
)
def test_an_idle_option_is_mentioned_once_unless_it_has_its_default(options, expected):
    draft = Draft.read({})
    with collected_notices() as notices:
        for _ in range(2):
            check_scenario(draft, {"strategy": Damped(**options)})
    assert notices == expected


TINY = {"rounds": 1, "data.name": "moons", "data.samples": 20, "partition.clients": 4}


def idle_keys(notices):
    return [notice.split()[0] for notice in notices if "has no effect" in notice]


@pytest.mark.parametrize(
    ("key", "value", "idle_beside", "effective_beside"),
    [
        ("server.evaluate_models", 2, {}, {"strategy.name": "local-only"}),
        ("server.clients_per_round", 2, {"strategy.name": "centralized"}, {}),
        ("runtime.state_megabytes", 1, {}, {"strategy.name": "scaffold"}),
        ("runtime.workers", 2, {}, None),
        ("sweep.seeds", 2, {}, None),
    ],
)
def test_an_option_that_the_rest_of_the_run_leaves_idle(
    key, value, idle_beside, effective_beside, run
):
    for beside, expected in ((idle_beside, [key]), (effective_beside, [])):
        if beside is not None:
            with collected_notices() as notices:
                run(TINY | {key: value} | beside)
            assert idle_keys(notices) == expected


def test_a_saved_scenario_stays_quiet(run):
    folder = run({"rounds": 1, "data.name": "quadratic"}).folder
    with collected_notices() as notices:
        run(scenario=folder / "scenario.toml")
    assert notices == []


@pytest.mark.parametrize(
    ("other", "expected"), [("fedprox", ["server.evaluate_models"]), ("local-only", [])]
)
def test_a_sweep_mentions_once_what_is_idle_in_all_its_runs(other, expected):
    keys = TINY | {"server.evaluate_models": 2, "runtime.workers": 1, "sweep.seeds": 2}
    keys |= {"sweep.over.strategy.name": ["fedavg", other]}
    Path("empty.toml").write_text("seed = 0")
    with collected_notices() as notices, Sweep.planned("empty.toml", keys, None) as sweep:
        sweep.run()
    assert idle_keys(notices) == expected


def test_an_attack_mentions_its_idle_options(run):
    folder = run(TINY | {"record.clients": [0]}).folder
    options = {"iterations": 1, "trials": 0, "trial_share": 0.5, "total_variation": 0.1}
    with collected_notices() as notices:
        attack(folder, method="awa", options=options, quiet=True)
    assert idle_keys(notices) == ["trial_share", "total_variation"]
