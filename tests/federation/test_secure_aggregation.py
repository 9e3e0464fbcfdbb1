import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_agree, assert_identical, blobs
from torch import nn

import fedsim
from fedsim import InputError, RunError
from fedsim.federation.messages import Report
from fedsim.federation.stages.secure import masks, protocol, shamir
from fedsim.federation.stages.secure.aggregator import Aggregator
from fedsim.federation.stages.secure.fixed_point import Ring
from fedsim.federation.stages.secure.participant import Participants, ProtocolError

SECURE = {"server.secure_aggregation": True}
SMALL = {"rounds": 3, "partition.kind": "quantity", "partition.clients": 7}
SMALL |= {"server.clients_per_round": 5, "server.evaluate_every": 0}
STEPS = ["keys", "shares", "masking", "unmasking", None]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)).double()


class Round:
    """Clients that each leave before a given step. The last two values of each are wide."""

    def __init__(self, leaves_at, values, weights, folder=None):
        self.leaves_at, self.clients, self.asked = leaves_at, Participants(folder), {}
        self.ring, self.threshold = Ring(len(values[0]) - 2, 2), max(2, len(values) // 2 + 1)
        self.aggregator, self.masked = Aggregator(self.ask), self.ring.zeros()
        everyone = list(range(len(values)))
        self.session = self.aggregator.begin(everyone, sum(weights), self.threshold, self.threshold)
        peers, number = list(self.session.sealed), self.session.number
        self.survivors = [c for c in peers if self.is_there(c, "masking")]
        for c in self.survivors:
            masked = self.clients.mask(c, number, self.ring, values[c], weights[c], peers)
            self.ring.add(self.masked, masked)

    def is_there(self, client, step):
        return STEPS.index(step) < STEPS.index(self.leaves_at[client])

    def ask(self, step, questions, quorum, is_sound):
        self.asked[step] = questions
        there = {c: question for c, question in questions.items() if self.is_there(c, step)}
        return {c: self.clients.answer(c, text) for c, text in there.items()}

    def unmask(self):
        return self.aggregator.unmask(self.session, self.ring, self.masked, self.survivors)


def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not():
    assert pow(3, shamir._PRIME - 1, shamir._PRIME) == 1
    secret = os.urandom(32)
    shares = shamir.split(secret, 3, [0, 1, 5, 999_999]).items()
    for count in (2, 3, 4):
        for some in itertools.combinations(shares, count):
            assert (shamir.combine(dict(some)) == secret) == (count >= 3)


def test_masks_are_the_aes_stream_of_the_whole_seed():
    # The known answer for AES-256 with a zero key and a zero block.
    assert masks.expand(bytes(32), 2).tobytes().hex() == "dc95c078a2408989ad48a21492842087"
    assert (masks.expand(bytes(31) + b"1", 9) != masks.expand(bytes(32), 9)).all()


@settings(max_examples=150)
@given(st.lists(st.sampled_from([*STEPS, None, None]), min_size=1, max_size=9), st.integers(0, 999))
def test_the_sum_is_the_survivors_quantised_one_whoever_leaves_when(leaves_at, seed):
    random, count = np.random.default_rng(seed), len(leaves_at)
    narrow = np.c_[random.normal(size=(count, 6)), np.tile([2.0**20, -(2.0**20)], (count, 1))]
    wide = random.normal(size=count) * 10.0 ** random.integers(-15, 18)
    values = np.c_[narrow, wide, np.full(count, random.choice([-1, 1]) * 2.0**64)]
    weights = random.integers(1, 10**6, count).tolist()
    round = Round(leaves_at, values, weights)
    there = [sum(round.is_there(c, step) for c in range(count)) for step in STEPS[:4]]
    assert bool(round.session.sealed) == (there[1] >= round.threshold)
    if there[2] < round.threshold:
        return
    total = round.unmask()
    if there[3] < round.threshold:
        assert total is None
        return
    bits = [42] * 8 + [62] * 2
    plain = [
        sum(int(np.rint(x[c] * (weights[c] / sum(weights) * 2**own))) for c in round.survivors)
        for x, own in zip(values.T, bits, strict=True)
    ]
    pairs = [int.from_bytes(p.tobytes(), "little", signed=True) for p in total[8:].reshape(2, 2)]
    assert total[:8].tolist() + pairs == plain
    wanted = [number / 2**own for number, own in zip(plain, bits, strict=True)]
    assert round.ring.decode(total) == pytest.approx(wanted, rel=1e-15, abs=0)


def test_no_repeated_or_changed_request_reveals_both_secrets(tmp_path):
    round = Round([None] * 5, np.ones((5, 4)), [1] * 5, tmp_path)
    round.unmask()
    question, clients = round.asked["unmasking"][0], round.clients
    first = clients.answer(0, question)
    other = protocol.Unmask.model_validate_json(question).model_copy(
        update={"survivors": frozenset({0, 1, 2, 3})}
    )
    keys = clients.answer(0, round.asked["keys"][0])  # which does not begin the session anew
    assert keys == round.session.keys[0].to_bytes()
    clients.answer(0, round.asked["shares"][0])
    restarted = Participants(tmp_path)
    for own in (clients, restarted):
        with pytest.raises(ProtocolError, match="other survivors"):
            own.answer(0, other.to_bytes())
        with pytest.raises(ProtocolError, match=r"no unused masks|after a restart"):
            own.mask(0, round.session.number, round.ring, np.zeros(4), 1, range(5))
        assert own.answer(0, question) == first
    assert restarted.answer(0, round.asked["keys"][0]) != keys
    with pytest.raises(ProtocolError, match="after a restart"):
        Participants().answer(0, question)


def test_a_client_refuses_a_minority_and_a_wrong_share_is_noticed():
    round = Round([None] * 5, np.ones((5, 4)), [1] * 5)
    request = protocol.Unmask(session=round.session.number, survivors={0, 1}, by_owner={})
    with pytest.raises(ProtocolError, match="too few"):
        round.clients.answer(0, request.to_bytes())
    wrong = protocol.RevealedShares(by_owner=dict.fromkeys(range(5), bytes(33))).to_bytes()
    round.aggregator = Aggregator(lambda *step: round.ask(*step) | {1: wrong})
    with pytest.raises(RunError, match="wrong share"):
        round.unmask()
    with pytest.raises(ProtocolError, match="no majority"):
        Aggregator(round.ask).begin(list(range(5)), 5, threshold=2, least=2)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"strategy.name": "scaffold"},
        {"strategy.name": "fedadmm"},
        {"strategy.name": "fedadmm-insa", "client.epochs": 3},
        {"privacy.noise_multiplier": 0.1, "privacy.noise_seed": 0},
        {
            "privacy.noise_seed": 0,
            "privacy.noise_multiplier": 0.01,
            "privacy.noise_at": "client",
            "strategy.name": "fedadmm-in",
        },
        {
            "devices": {"dropout": 0.1, "speed": [10, 30]},
            "server.deadline": 1.5,
            "server.quorum": 3,
        },
    ],
    ids=str,
)
def test_a_run_gives_the_plain_model_and_metrics(keys, run):
    live = {"model": network(), "data": blobs(200)}
    plain, secure = (run(SMALL | keys | more, **live) for more in ({}, SECURE))
    assert_agree(secure.folder, plain.folder, 1e-9)
    for ours, theirs in zip(secure.metrics, plain.metrics, strict=True):
        assert ours.get("dropped") == theirs.get("dropped")
        same = theirs.keys() - {"seconds", "dropped", "bytes_up", "bytes_down"}
        same -= {"simulated_seconds", "client_seconds"}
        if "void" in theirs:  # no sum is revealed, and the loss is part of it
            assert "local_loss" not in ours
            same -= {"local_loss"}
        assert {n: ours[n] for n in same} == pytest.approx({n: theirs[n] for n in same}, abs=1e-6)
    assert ("devices" in keys) == any("late" in row.get("dropped", {}) for row in secure.metrics)


def test_a_nodes_report_shows_nothing_but_noise_and_counts(run, monkeypatch):
    reports, honest = [], Report.to_content
    monkeypatch.setattr(Report, "to_content", lambda r: reports.append(r) or honest(r))
    run(SMALL | SECURE, model=network(), data=blobs(200))
    for report in reports:
        assert (report.singles, report.attachments, report.buffers.floats.any()) == ({}, {}, False)
        assert report.work["local_loss"].isnan().all()
        assert 0.15 < (report.means["delta"].abs() > 2**62).float().mean() < 0.85


def test_too_few_survivors_void_the_round(run):
    keys = {"rounds": 2, "partition.clients": 5, "partition.kind": "iid", "server.deadline": 5}
    Path("speeds.csv").write_text("speed\n1e6\n1e6\n1\n1\n1\n")
    result = run(keys | SECURE | {"devices.path": "speeds.csv"}, model=network(), data=blobs(200))
    assert result.summary["void_rounds"] == 2
    torch.testing.assert_close(result.model.state_dict(), network().state_dict())


def with_online(count, clients=20):
    Path("online.csv").write_text("dropout\n" + "0\n" * count + "0.999999\n" * (clients - count))
    keys = {"rounds": 1, "partition.kind": "iid", "partition.clients": clients}
    return keys | SECURE | {"devices.path": "online.csv"}


@pytest.mark.parametrize(
    ("online", "quorum", "is_summed"),
    [(5, 1, False), (10, 1, False), (11, 1, True), (12, 13, False), (13, 13, True)],
)
def test_a_sum_needs_a_majority_of_the_whole_cohort(online, quorum, is_summed, run, monkeypatch):
    unmasked, honest = [], Aggregator.unmask
    monkeypatch.setattr(Aggregator, "unmask", lambda *a: unmasked.append(a[-1]) or honest(*a))
    result = run(with_online(online) | {"server.quorum": quorum}, data=blobs(200))
    assert ("void" not in result.metrics[0]) == is_summed
    assert unmasked == [list(range(online))] * is_summed


@pytest.mark.parametrize(
    ("keys", "promise"),
    [
        ({}, "at least 11 of a round's 20 clients, and no single update unless 10 of them collude"),
        (
            {"server.quorum": 20},
            "at least 20 of a round's 20 clients, and no single update unless 11",
        ),
        (
            {"server.clients_per_round": 3},
            "at least 2 of a round's 3 clients, and no single update unless 1 ",
        ),
        ({"server.clients_per_round": 9, "server.sampling": "poisson"}, "a majority of each"),
    ],
)
def test_the_summary_states_the_least_sum_and_the_collusion_that_breaks_it(keys, promise, capsys):
    keys = keys | SECURE | {"rounds": 0, "partition.kind": "iid", "partition.clients": 20}
    fedsim.run({}, overrides=keys, data=blobs(200), out="out")
    assert promise in " ".join("".join(capsys.readouterr()).split())


def test_a_replayed_round_is_summed_over_the_same_clients_or_not_at_all(run):
    keys = with_online(4, 5) | {"rounds": 2, "client.batch_size": "full", "data.train_size": 50}
    whole, crashed = run(keys), run(keys, stop_after=1).folder
    journal = (whole.folder / "secure-sums.jsonl").read_text()
    assert [json.loads(line)["clients"] for line in journal.splitlines()] == [[0, 1, 2, 3]] * 2

    # As if it had died with round 2 summed over a client more.
    (crashed / "secure-sums.jsonl").write_text(journal.removesuffix("]}\n") + ", 4]}\n")
    with pytest.raises(RunError, match="would reveal single updates"):
        fedsim.resume(crashed, quiet=True)
    (crashed / "secure-sums.jsonl").write_text(journal + '{"round": 3, "cli')
    assert_identical(fedsim.resume(crashed, quiet=True).folder, whole.folder)


class Loud(fedsim.Strategy):
    loud: int

    def train(self, cohort, z):
        step = torch.where(cohort.clients < self.loud, 2.0**21, 1.0)[:, None]
        return fedsim.Update({"delta": step.expand(-1, len(z))})

    def aggregate(self, server, replies):
        return fedsim.Aggregate(0 * server.model + replies.mean("delta"))


def test_a_value_out_of_range_is_named_and_not_wrapped(run, caplog):
    keys = {"rounds": 1, "partition.clients": 4} | SECURE
    result = run(keys, strategy=Loud(loud=1))
    assert result.metrics[0]["rejected"] == result.metrics[0]["out_of_range"] == [0]
    assert "client 0, whose update has a value beyond the range of secure" in caplog.text
    assert all((weights == 1).all() for weights in result.model.parameters())
    for loud in (2, 4):
        with pytest.raises(RunError, match="is finite, but has a value beyond the range of secure"):
            run(keys, strategy=Loud(loud=loud))


@pytest.mark.parametrize("unit", [1e-6, 1e7])
def test_buffers_and_losses_in_the_datas_own_units_are_summed(unit, run):
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(5, eps=1e-20, momentum=1), nn.Linear(5, 3)).double()
    inputs, labels = blobs(200)
    live = {"model": model, "data": (unit * inputs.double(), labels)}
    live["loss"] = lambda outputs, targets: nn.functional.cross_entropy(outputs, targets) + 1e9
    keys = SMALL | {"data.standardize": False, "partition.kind": "iid"}
    plain, secure = (run(keys | more, **live) for more in ({}, SECURE))
    variances = [result.model[0].running_var for result in (secure, plain)]
    assert unit**2 / 10 < variances[0].mean() < 10 * unit**2
    torch.testing.assert_close(*variances, rtol=1e-5, atol=0)
    assert secure.metrics[-1]["local_loss"] == pytest.approx(
        plain.metrics[-1]["local_loss"], abs=1e-4
    )


def test_a_resumed_run_is_the_same_although_its_masks_are_not(run):
    keys = SMALL | SECURE | {"strategy.name": "scaffold"}
    assert_identical(
        fedsim.resume(run(keys, stop_after=1).folder, quiet=True).folder, run(keys).folder
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        *(
            ({"strategy.name": name}, "needs single clients")
            for name in ("geometric-median", "isgd", "fedbuff", "power-of-choice", "flwr:Krum")
        ),
        ({"server.clients_per_round": 1}, "from 2 to 500"),
        (
            {"partition": {"kind": "iid", "clients": 600}, "server.clients_per_round": 501},
            "from 2 to 500",
        ),
        ({"compression.kind": "top-k"}, "cannot be compressed"),
        ({"privacy": {"noise_at": "client", "noise_multiplier": 1e6}}, "could overflow"),
        ({"adversary.kind": "ipm"}, "secure_aggregation"),
    ],
)
def test_what_cannot_be_summed_safely_is_refused(keys, message, run):
    with pytest.raises(InputError, match=message):
        run(SMALL | SECURE | keys, out="out")
    assert not Path("out").exists()
