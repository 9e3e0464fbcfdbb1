from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import assert_identical, on_quadratic

import fedsim


def records(result, kind="updates"):
    return {path.stem: load_file(path) for path in sorted((result.folder / kind).glob("*"))}


def test_the_record_is_what_the_server_received_after_clipping_and_noise(run):
    keys = on_quadratic(1, 0.5, 3) | {"privacy.noise_multiplier": 0.5, "privacy.noise_at": "client"}
    keys |= {"privacy.noise_seed": 0}
    result = run(keys | {"record": {}})
    ends = torch.stack([record["end"] for record in records(result).values()])
    torch.testing.assert_close(ends.mean(dim=0), result.model.x.detach())
    assert len(ends.unique()) == 6
    assert not (result.folder / "truth").exists()
    assert_identical(result.folder, run(keys).folder)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"clients": [1, 2]}, [(1, 1), (2, 2)]),
        ({"rounds": [3]}, [(3, 1), (3, 2)]),
        ({"rounds": [1, 2, 3], "clients": [1]}, [(1, 1), (3, 1)]),
    ],
)
def test_what_is_left_out_means_first_participation_or_the_whole_cohort(record, expected, run):
    keys = on_quadratic(3, 0.1, 4) | {"server.cohorts": [[0, 1], [2], [1, 2]], "record": record}
    assert list(records(run(keys))) == [f"round-{r}-client-{c}" for r, c in expected]


@pytest.mark.parametrize(
    "record", [{"rounds": [2], "clients": [0]}, {"clients": [3]}, {"clients": []}, {"rounds": [9]}]
)
def test_a_choice_that_would_record_nothing_is_refused(record, run):
    with pytest.raises(fedsim.InputError, match="record: "):
        run(on_quadratic(2, 0.1, 4) | {"server.cohorts": [[0], [1]], "record": record}, out="run")
    assert not Path("run").exists()


def test_the_recorded_dual_is_what_a_server_works_out_from_earlier_messages(run):
    keys = on_quadratic(6, 0.1, centres=[0, 5]) | {
        "strategy.name": "fedadmm-insa",
        "client.epochs": 9,
    }
    dual = torch.zeros(2, dtype=torch.float64)
    for record in records(run(keys | {"record": {"clients": [1], "rounds": range(1, 7)}})).values():
        torch.testing.assert_close(record["linear"], -dual)
        dual -= record["strength"] * (record["end"] - record["start"])
    assert dual.all()


@pytest.mark.slow
@pytest.mark.xdist_group("ray")
def test_ray_records_and_noises_as_the_local_runtime_does(run):
    keys = {"rounds": 2, "record": {"clients": [2, 5], "rounds": [2], "truth": True}}
    keys |= {
        "privacy.noise_multiplier": 0.01,
        "privacy.noise_at": "client",
        "privacy.risk_client": 1,
        "privacy.noise_seed": 0,
    }
    local, ray = run(keys), run(keys | {"runtime.kind": "ray", "runtime.workers": 2})
    assert records(ray, "truth").keys() == {"reference", "round-2-client-2", "round-2-client-5"}
    for kind in ("updates", "truth"):
        torch.testing.assert_close(records(ray, kind), records(local, kind), rtol=0, atol=1e-5)
    risk = local.summary["risk_relative_entropy"]
    assert ray.summary["risk_relative_entropy"] == pytest.approx(risk, rel=1e-3)
