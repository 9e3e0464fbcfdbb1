"""Neighbouring data sets, and every byte that leaves the clients."""

import numpy as np
import pytest
import torch
from fedsim.strategies.fedavg import FedAvg
from support import QUADRATIC, Point, by_client, quadratics
from torch import nn

import fedsim
from fedsim.federation.messages import Report, from_record
from fedsim.runtimes.host import Host

KEYS = {"rounds": 2, "partition.kind": "column", "client.batch_size": 4}
KEYS |= {"privacy.noise_multiplier": 1.0, "privacy.noise_seed": 0}
ON_CLIENT = {"privacy.noise_at": "client"}
POISSON = {"server.sampling": "poisson", "server.clients_per_round": 2}
CLIP_ONLY = QUADRATIC | {"privacy.noise_multiplier": 0, "privacy.clip_norm": 0.5, "client.lr": 1}


class Gossip(nn.Module):
    """Tells of its data in every way but through its gradient, which is always zero.

    Its step is thus the same on any data, and so all that differs between two runs is a leak.
    """

    def __init__(self):
        super().__init__()
        self.linear, self.always, self.sometimes = nn.Linear(2, 2), *map(nn.BatchNorm1d, (2, 2))
        self.register_buffer("positives", torch.tensor(0))
        self.register_buffer("any_positive", torch.tensor(False))
        self.register_buffer("total", torch.tensor(0.0))

    def forward(self, inputs):
        if self.training:
            self.positives += (inputs > 0).sum()
            self.any_positive |= (inputs > 0).any()
            self.total += inputs.sum()
        hidden = self.sometimes(inputs) if inputs.sum() > 0 else inputs
        return inputs + 0 * self.linear(self.always(hidden))


def gossip():
    torch.manual_seed(0)
    return Gossip()


def neighbours(sign):
    inputs = -torch.rand(4, 8, 2, generator=torch.Generator().manual_seed(0))
    inputs[1] *= sign
    labels = torch.arange(8) % 2
    return by_client(list(inputs), [labels] * 4) | {"test": (inputs[0], labels)}


@pytest.fixture
def replies(run, monkeypatch):
    """Runs a scenario, and gives the content of each reply of its node."""
    sent, handle = [], Host.handle

    def tapped(host, messages):
        answers = handle(host, messages)
        sent.extend(answer.content for answer in answers if answer.has_content())
        return answers

    def replies(*arguments, **options):
        sent.clear()
        run(*arguments, **options)
        return list(sent)

    monkeypatch.setattr(Host, "handle", tapped)
    return replies


def differences(one, other):
    def entries(contents):
        found = {}
        for place, content in enumerate(contents):
            for name, record in content.items():
                is_arrays = name in content.array_records
                for key, value in (from_record(content, name) if is_arrays else record).items():
                    found[place, key] = value.numpy().tobytes() if is_arrays else repr(value)
        return found

    first, second = entries(one), entries(other)
    assert len(first) > 10
    return {key[1] for key in first | second if first.get(key) != second.get(key)}


@pytest.mark.parametrize(
    ("keys", "differing"),
    [
        ({}, set()),
        (POISSON | {"server.clients_per_round": 3, "strategy.name": "fedadam"}, set()),
        (ON_CLIENT | {"record.clients": [1], "compression.bits": 4}, set()),
        (ON_CLIENT | {"strategy.name": "fedadmm", "devices.speed": 10}, set()),
        (ON_CLIENT | {"strategy.name": "fedadmm-insa", "devices.speed": 10}, set()),
        (ON_CLIENT | {"strategy.name": "scaffold"}, set()),
        ({"privacy.buffers": "send"}, {"floats", "integers"}),
        ({"server.evaluate_clients": True}, {"train/loss", "train/accuracy"}),
        ({"record.truth": True}, {"attached/truth/1/inputs"}),
    ],
)
def test_only_what_is_disclosed_differs_between_neighbours(keys, differing, replies):
    one, other = (replies(KEYS | keys, model=gossip(), data=neighbours(s)) for s in (1, -1))
    found = differences(one, other)
    assert found <= differing
    assert bool(found) == bool(differing)


def test_a_client_whose_buffers_are_not_finite_does_not_stand_out(replies):
    class Overflowing(Gossip):
        def forward(self, inputs):
            self.total += (1000 * inputs.sum()).exp() * self.training
            return super().forward(inputs)

    runs = []
    for sign in (1, -1):
        torch.manual_seed(0)
        runs.append(replies(KEYS, model=Overflowing(), data=neighbours(sign)))
    assert differences(*runs) == set()


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"record.truth": True}, ["the recorded updates", "the recorded samples"]),
        (ON_CLIENT | {"record.clients": [0]}, []),
        (ON_CLIENT | {"strategy.name": "fedadmm-in"}, []),
        ({"privacy.buffers": "send"}, ["float buffers", "integer buffers"]),
    ],
)
def test_the_summary_names_what_passes_without_noise(keys, named, run):
    summary = run(KEYS | keys, model=gossip(), data=neighbours(1)).summary
    form, work, held_out, *found = summary["privacy"]["uncovered"]
    assert "count as public" in held_out
    assert ("columns and classes" in form, "who took part" in work) == (True, True)
    assert len(found) == len(named)
    assert all(map(str.startswith, found, named))


def test_the_models_buffers_do_not_differ_between_neighbours(run):
    one, other = (run(KEYS, model=gossip(), data=neighbours(sign)).model for sign in (1, -1))
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)
    assert one.always.running_mean.any()


@pytest.mark.parametrize("place", ["server", "client"])
def test_counts_of_work_and_simulated_time_do_not_show_when_a_client_stopped(place, run):
    class Stopping(FedAvg):
        def train(self, cohort, z):
            return fedsim.Update({"delta": cohort.descend(z, tolerance=0.5) - z})

    keys = CLIP_ONLY | {"privacy.noise_at": place, "client.epochs": 9, "devices.speed": 10}
    at_once, later = (
        run(keys | {"client.lr": 0.1}, model=Point(), data=quadratics([c]), strategy=Stopping())
        for c in (0.0, 5.0)
    )
    for name in ("local_steps", "gradient_evaluations", "simulated_seconds"):
        assert at_once.summary[name] == later.summary[name]
    assert later.summary["local_steps"] == 9


def test_a_log_is_withheld_under_noise_at_the_server_and_noised_under_noise_on_the_client(
    run, caplog
):
    class Logging(FedAvg):
        def train(self, cohort, z):
            delta = cohort.descend(z) - z
            return fedsim.Update({"delta": delta}, log={"step": delta})

    arguments = {"model": Point(), "data": quadratics([3.0]), "strategy": Logging()}
    keys = QUADRATIC | {"privacy.noise_multiplier": 1}
    assert "step" not in run(keys, **arguments).metrics[0]
    assert "log of step is withheld" in caplog.text
    result = run(keys | ON_CLIENT, **arguments)
    assert result.metrics[0]["step"] == pytest.approx(result.model.x.item())


def test_what_a_penalty_function_sees_does_not_leave_the_client(run):
    class Peeking(FedAvg):
        def train(self, cohort, z):
            seen = []

            def penalty(u):
                seen.append(u.detach().clone())
                return (u - z).square().sum(dim=1) / 2

            u = cohort.descend(z, penalty=penalty)
            return fedsim.Update({"delta": u - z}, log={"peeked": seen[-1]})

    keys = CLIP_ONLY | ON_CLIENT | {"client.epochs": 2, "client.lr": 0.25}
    for centre, step in ((0.8, 0.3), (100.0, 0.5)):
        result = run(keys, model=Point(), data=quadratics([centre]), strategy=Peeking())
        assert (result.model.x.item(), result.metrics[0]["peeked"]) == pytest.approx((step, step))


def test_steps_after_a_stopping_test_are_refused_under_noise_on_the_client(run):
    class Stepping(FedAvg):
        def train(self, cohort, z):
            return fedsim.Update({"delta": cohort.descend(z, tolerance=0.5) * cohort.steps})

    with pytest.raises(fedsim.InputError, match=r"reads cohort\.steps"):
        run(CLIP_ONLY | ON_CLIENT, model=Point(), data=quadratics([1.0]), strategy=Stepping())


def test_a_strategy_that_mixes_its_clients_cannot_multiply_ones_influence(run, caplog):
    class Summing(FedAvg):
        def train(self, cohort, z):
            delta = cohort.descend(z) - z
            return fedsim.Update({"delta": delta.sum(dim=0).expand_as(delta)})

    data = quadratics([9.0, 0.0, 0.0, 0.0])
    result = run(CLIP_ONLY, model=Point(), data=data, strategy=Summing())
    assert result.model.x.item() == pytest.approx(0.5 / 4)
    assert "one at a time" in caplog.text


def test_a_message_of_another_shape_cannot_slip_past_the_clipping(run):
    class Wide(FedAvg):
        def train(self, cohort, z):
            return fedsim.Update({"delta": (cohort.descend(z) - z)[..., None].expand(-1, -1, 9)})

    with pytest.raises(fedsim.InputError, match=r"sends delta \[1, 9\]"):
        run(CLIP_ONLY, model=Point(), data=quadratics([1.0]), strategy=Wide())


@pytest.mark.parametrize("place", ["server", "client"])
def test_a_strategys_random_numbers_are_not_the_noise(place, run):
    class Cancelling(FedAvg):
        def train(self, cohort, z):
            own = cohort.normal("privacy") * (place == "client")
            return fedsim.Update({"delta": cohort.descend(z) - z - own})

        def aggregate(self, server, replies):
            own = torch.empty_like(server.model).normal_(generator=server.generator("privacy"))
            return fedsim.Aggregate(replies.mean("delta") - own * (place == "server"))

    keys = QUADRATIC | {"privacy.noise_multiplier": 1, "privacy.noise_at": place}
    keys |= {"privacy.noise_seed": 0}
    result = run(keys, model=Point(), data=quadratics([0.0]), strategy=Cancelling())
    assert abs(result.model.x.item()) > 1e-3


@pytest.mark.parametrize(
    "look",
    [
        lambda server, replies: server.clients,
        lambda server, replies: replies.clients,
        lambda server, replies: replies.sizes,
        lambda server, replies: len(replies),
    ],
)
def test_amplification_needs_a_cohort_that_is_secret_from_the_strategy(look, run):
    class Looking(FedAvg):
        def aggregate(self, server, replies):
            look(server, replies)
            return super().aggregate(server, replies)

    arguments = {"model": Point(), "data": quadratics([1.0] * 4), "strategy": Looking()}
    with pytest.raises(fedsim.InputError, match="secret from it"):
        run(CLIP_ONLY | POISSON, **arguments)
    uniform = run(CLIP_ONLY | {"server.clients_per_round": 2}, **arguments)
    assert uniform.summary["privacy"]["rate"] == 1


def test_what_is_addressed_to_a_client_does_not_depend_on_a_secret_cohort(replies):
    class Addressing(FedAvg):
        def address(self, server):
            return {"step": server.clients[:, None] / len(server.clients) / 10}

        def train(self, cohort, z):
            return fedsim.Update({"delta": cohort.received["step"]})

    keys = CLIP_ONLY | POISSON | {"rounds": 4, "privacy.noise_seed": 0}
    sent = replies(keys, model=Point(), data=quadratics([1.0] * 5), strategy=Addressing())
    reports = [Report.from_content(content) for content in sent if "report" in content]
    assert min(len(report.clients) for report in reports) < 5
    for report in reports:
        assert report.means["delta"].item() == pytest.approx(np.mean(report.clients) / 50)


def test_a_private_run_of_no_rounds_spends_nothing(run):
    for keys in ({"privacy.noise_multiplier": 1}, {"privacy.epsilon": 1} | ON_CLIENT):
        result = run(QUADRATIC | keys | {"rounds": 0}, model=Point(), data=quadratics([1.0]))
        assert result.summary["epsilon"] == 0
