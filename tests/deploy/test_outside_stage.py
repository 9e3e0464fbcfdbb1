"""A stage from another package, named in one list, runs in simulation and on real devices."""

import os
from pathlib import Path

import pytest
import torch
from deployments import NEEDS_NGINX, Deployment
from safetensors.torch import load_file
from support import cli, weights

from fedsim.experiments.run_folder import RunFolder

pytestmark = [pytest.mark.xdist_group("processes"), NEEDS_NGINX]

PACKAGE = '''
from dataclasses import dataclass, replace

from fedsim.core.options import Options
from fedsim.federation.stages.base import ClientHalf, ServerHalf, Stage


class Signs(Options, Stage):
    """Clients send only the signs of their updates."""

    size: float = 0.5

    def client_half(self, terms, site):
        return SendsSigns(self.size * terms["scale"])

    def server_half(self, plan, scheduler, evaluator):
        return Counts()


@dataclass
class SendsSigns(ClientHalf):
    size: float

    def encode(self, training, outgoing):
        return replace(outgoing, send={n: self.size * v.sign() for n, v in outgoing.send.items()})


class Counts(ServerHalf):
    def terms(self, trial):
        return {"scale": 0.25}

    def end_round(self, result):
        return replace(result, metrics=result.metrics | {"voters": len(result.responses.accepted)})
'''
SCENARIO = """
rounds = 1
data = { name = "table", path = "all.csv", target = "kind", test_fraction = 0 }
partition = { kind = "column", column = "site" }
model = { name = "linear" }
client = { batch_size = "full" }
runtime = { backend = "loop" }
signs = { size = 2 }
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    about = tmp_path / "site/signs-1.dist-info"
    about.mkdir(parents=True)
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: signs\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[fedsim.sections]\nsigns = signs:Signs\n")
    (about.parent / "signs.py").write_text(PACKAGE)
    monkeypatch.setenv("PYTHONPATH", str(about.parent), prepend=os.pathsep)


@pytest.mark.slow
def test_both_halves_run_in_simulation_and_on_devices(installed, tmp_path):
    site = Deployment(tmp_path, scenario=SCENARIO, command=cli)
    assert cli("run", "study.toml", "--out=simulated").returncode == 0
    with site.running():
        submitted = cli("deploy", "submit", site.server, "--name=real")
    assert submitted.returncode == 0, submitted.stderr
    assert "size = 2" in (site.server / "app/app.toml").read_text()
    for folder in (Path("simulated"), site.server / "runs/real"):
        start = load_file(folder / "start.safetensors")
        moves = torch.cat([(v - start[n]).flatten() for n, v in weights(folder).items()])
        # Steps of 2 * 0.25 from sites of 30 and 13 samples, which agree or do not.
        assert set(moves.abs().mul(86).round().tolist()) == {30 + 13, 30 - 13}
        assert RunFolder(folder).read_metrics()[0]["voters"] == 2
    torch.testing.assert_close(weights("simulated"), weights(site.server / "runs/real"))
