import itertools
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
from fedsim.federation.stages.secure import masks, participant, protocol, shamir
from fedsim.federation.stages.secure.aggregator import Aggregator
from fedsim.federation.stages.secure.participant import ProtocolError

SECURE = {"server.secure_aggregation": True}
SMALL = {"rounds": 3, "partition.kind": "quantity", "partition.clients": 7}
SMALL |= {"server.clients_per_round": 5, "server.evaluate_every": 0}
STEPS = ["keys", "shares", "masking", "unmasking", None]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)).double()


class Round:
    """Clients that each leave before a given step."""

    def __init__(self, leaves_at, values, weights):
        self.leaves_at, self.participants, self.asked = leaves_at, {}, {}
        self.aggregator = Aggregator(self.ask, 1)
        peers = self.aggregator.begin(list(range(len(values))), sum(weights))
        self.survivors = [c for c in peers if self.is_there(c, "masking")]
        self.masked = [
            self.participants[c].mask(values[c], weights[c], peers) for c in self.survivors
        ]

    def is_there(self, client, step):
        return STEPS.index(step) < STEPS.index(self.leaves_at[client])

    def ask(self, step, questions, quorum, is_sound):
        self.asked[step] = questions
        there = {c: question for c, question in questions.items() if self.is_there(c, step)}
        return {c: participant.answer(self.participants, c, text) for c, text in there.items()}

    def unmask(self):
        return self.aggregator.unmask(np.sum(self.masked, axis=0), self.survivors)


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
    values = np.c_[random.normal(size=(count, 6)), np.tile([2.0**20, -(2.0**20)], (count, 1))]
    weights = random.integers(1, 10**6, count).tolist()
    round = Round(leaves_at, values, weights)
    total, there = (
        round.unmask(),
        [sum(round.is_there(c, s) for c in range(count)) for s in STEPS[:4]],
    )
    if there[3] < max(2, there[0] // 2 + 1):
        assert total is None
        assert ("unmasking" in round.asked) == (there[2] >= max(2, there[0] // 2 + 1))
        return
    plain = [
        sum(int(np.rint(x[c] * (weights[c] / sum(weights) * 2**42))) for c in round.survivors)
        for x in values.T
    ]
    assert total.tolist() == plain


def test_no_repeated_or_changed_request_reveals_both_secrets():
    round = Round([None] * 5, np.ones((5, 4)), [1] * 5)
    round.unmask()
    question, own = round.asked["unmasking"][0], round.participants[0]
    first, again = (participant.answer(round.participants, 0, question) for _ in range(2))
    assert first == again
    request = protocol.Unmask.model_validate_json(question)
    with pytest.raises(ProtocolError, match="other survivors"):
        own.unmask(request.model_copy(update={"survivors": frozenset({0, 1, 2, 3})}))
    with pytest.raises(ProtocolError, match="no unused masks"):
        own.mask(np.zeros(4), 1, range(5))
    for step in ("keys", "shares"):  # they do not begin the session anew
        participant.answer(round.participants, 0, round.asked[step][0])
    assert round.participants[0] is own
    with pytest.raises(ProtocolError, match="after a restart"):
        participant.answer({}, 0, question)
    restarted = participant.answer({}, 0, round.asked["keys"][0])
    assert restarted != own.keys.to_bytes()


def test_a_client_refuses_to_unmask_a_minority_and_a_wrong_share_is_noticed():
    round = Round([None] * 5, np.ones((5, 4)), [1] * 5)
    request = protocol.Unmask(session=round.aggregator.session, survivors={0, 1}, by_owner={})
    with pytest.raises(ProtocolError, match="too few"):
        round.participants[0].unmask(request)
    round.participants[1].unmask = lambda _: protocol.RevealedShares(
        by_owner=dict.fromkeys(range(5), bytes(33))
    )
    with pytest.raises(RunError, match="wrong share"):
        round.unmask()


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"strategy.name": "scaffold"},
        {"strategy.name": "fedadmm"},
        {"strategy.name": "fedadmm-insa", "client.epochs": 3},
        {"privacy.noise_multiplier": 0.1},
        {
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


def test_a_value_out_of_range_is_rejected_and_not_wrapped(run):
    class Loud(fedsim.Strategy):
        def train(self, cohort, z):
            step = torch.where(cohort.clients == 0, 2.0**21, 1.0)[:, None]
            return fedsim.Update({"delta": step.expand(-1, len(z))})

        def aggregate(self, server, replies):
            return fedsim.Aggregate(0 * server.model + replies.mean("delta"))

    result = run({"rounds": 1, "partition.clients": 4} | SECURE, strategy=Loud())
    assert result.metrics[0]["rejected"] == [0]
    assert all((weights == 1).all() for weights in result.model.parameters())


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
