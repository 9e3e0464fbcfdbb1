"""A secure round on devices that is cut short. They are the real ones, called in this process."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import Message, RecordDict
from support import invoke

from fedsim import RunError
from fedsim.deploy import device_experiment
from fedsim.deploy.device_app import Device
from fedsim.deploy.messenger import Drop, _receive
from fedsim.deploy.remote_nodes import Devices
from fedsim.deploy.server_bundle import ServerBundle
from fedsim.experiments.runs.request import Request, drafted
from fedsim.experiments.scenario.scenario import check_scenario
from fedsim.federation import messages
from fedsim.federation.flower.internals import begin_run
from fedsim.federation.rounds import DropReason, Outcome
from fedsim.federation.server.nodes import QuorumError
from fedsim.federation.stages.secure.aggregator import Aggregator
from fedsim.runtimes.superlink.device_bundle import DeviceBundle
from fedsim.runtimes.superlink.enrolment import Enrolment

SCENARIO = """
rounds = 2
data = { train_size = 100 }
partition = { kind = "iid" }
model = { name = "linear" }
strategy = { name = "scaffold" }
client = { batch_size = "full" }
server = { secure_aggregation = true }
runtime = { backend = "loop" }
"""
NAMES = list("abcde")


class Crash(BaseException):
    pass


class Federation:
    """It stands in for the messenger, with a network that delivers at once or not at all."""

    names = NAMES

    def __init__(self):
        Path("study.toml").write_text(SCENARIO)
        words = "--server=localhost", f"--devices={','.join(NAMES)}", "--split", "--out=out"
        assert invoke("deploy", "init", "study.toml", *words).exit_code == 0
        self.offline, self.gone, self.after_exchange = set(), set(), lambda title: None
        begin_run(1)
        self.restart_devices()
        self.restart_server()
        self.state = self.experiment.initial

    def restart_devices(self):
        self.devices = [Device(DeviceBundle(Path("out/devices", name)), None) for name in NAMES]
        self.enrolled = set()

    def restart_server(self, **settings):
        bundle = ServerBundle(Path("out/server"))
        with drafted(
            bundle.scenario, Request({f"server.{k}": v for k, v in settings.items()})
        ) as d:
            scenario = check_scenario(d, {})
        sizes = np.full(len(NAMES), 20)
        remote = replace(device_experiment.remote_of(bundle, len(NAMES)), sizes=sizes)
        self.experiment = planned = device_experiment.plan(scenario, remote)
        for half in planned.coordinator.halves:
            half.open(Path.cwd())
        self.enrolment, self.enrolled = (
            Enrolment.of(planned.blueprint, planned.setup, "a" * 32),
            set(),
        )
        self.nodes = Devices(self, planned.setup, planned.coordinator)

    def revoked(self):
        return self.gone

    def exchange(self, exchange, clients, title, *_):
        dropped = {c: Drop(DropReason.OFFLINE) for c in clients if c in self.offline | self.gone}
        for client in (c for c in clients if c not in dropped):
            kind, content = exchange.message_for(client)
            if client not in self.enrolled:
                self.enrolled.add(client)
                content = self.enrolment.for_clients(np.array([client])).attach(content)
            reply = self.devices[client].handle(Message(content, 1, kind))
            if fault := _receive(exchange, client, reply):
                dropped[client] = fault
        self.after_exchange(title)
        return dropped

    def crash_after(self, last_title):
        def crash(title):
            if title == last_title:
                raise Crash

        self.after_exchange = crash
        with pytest.raises(Crash):
            self.run_round()
        self.after_exchange = lambda title: None
        self.restart_server()

    def run_round(self):
        result = self.experiment.coordinator.run_round(self.state, self.nodes)
        assert result.outcome is Outcome.UPDATED
        self.nodes.commit()
        self.state = result.state.committed()
        return result.responses.accepted.tolist()


@pytest.fixture
def sums(monkeypatch):
    """The clients of each sum that the server asked to unmask."""
    asked, honest = [], Aggregator.unmask
    monkeypatch.setattr(Aggregator, "unmask", lambda *a: asked.append(a[-1]) or honest(*a))
    return asked


def test_a_device_answers_nothing_that_goes_past_its_checks():
    federation = Federation()
    federation.run_round()
    for kind in (messages.CLIENT_MODELS, messages.SNAPSHOT, "evaluate.default", "train.default"):
        reply = federation.devices[0].handle(Message(RecordDict(), 1, kind))
        assert "neither its model nor its state" in reply.error.reason


def test_a_round_cut_short_in_unmasking_is_finished_by_any_majority(sums, run):
    federation = Federation()
    federation.crash_after("Round 1 (unmasking)")
    federation.restart_devices()
    federation.offline = {0, 1, 2}
    with pytest.raises(QuorumError):
        federation.run_round()
    federation.offline = {0, 1}
    assert federation.run_round() == [0, 1, 2, 3, 4]
    assert sums == [[0, 1, 2, 3, 4]] * 3
    assert federation.nodes.own_metrics()[1]["participants"] == NAMES

    # The second round shows that the devices' controls are those of the round that counted.
    federation.offline = set()
    federation.run_round()
    plain = run({"server.secure_aggregation": False, "partition.clients": 5}, "study.toml").model
    wanted = torch.nn.utils.parameters_to_vector(plain.parameters())
    torch.testing.assert_close(federation.state.model.float(), wanted)


def test_a_round_cut_short_before_unmasking_is_repeated_with_those_who_are_there(sums):
    federation = Federation()
    federation.crash_after("Round 1")
    federation.offline = {4}
    federation.run_round()
    assert sums == [[0, 1, 2, 3]]

    federation.offline = {2, 3, 4}
    with pytest.raises(QuorumError, match="quorum of 3"):
        federation.run_round()
    federation.gone = {3, 4}
    with pytest.raises(QuorumError, match="no sum of fewer than 3"):
        federation.run_round()
    for terms in Path("out/devices").glob("*/device.toml"):
        terms.write_text(terms.read_text().replace("min_cohort = 3", "min_cohort = 2"))
    federation.restart_devices()
    assert federation.run_round() == [0, 1]


def test_a_round_whose_keys_are_lost_is_repeated_only_with_the_same_devices(sums):
    federation = Federation()
    federation.offline = {4}
    federation.crash_after("Round 1 (unmasking)")
    federation.restart_server(quorum=5)
    with pytest.raises(RunError, match="Resume with a quorum of 4"):
        federation.run_round()

    federation.restart_server()
    for path in Path("out/devices").glob("*/state/runs/*/share-holders/*"):
        path.unlink()
    federation.offline = set()
    with pytest.raises(QuorumError, match="does not have this round's keys"):
        federation.run_round()
    federation.offline = {3}
    with pytest.raises(QuorumError, match="quorum of 4 without d"):
        federation.run_round()
    federation.offline = set()
    federation.run_round()
    assert sums == [[0, 1, 2, 3]] * 3
