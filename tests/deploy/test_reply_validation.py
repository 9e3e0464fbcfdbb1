import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from fedsim.deploy.reply_validation import fault_in_report, fault_in_scores
from fedsim.federation.messages import SUMMED, Report
from fedsim.training.layout import Buffers
from fedsim.training.noise import FRESH_NOISE

LOGS = dict.fromkeys(SUMMED, torch.ones(1))
BUFFERS = Buffers(torch.zeros(2), torch.zeros(1, dtype=torch.int64))
GOOD = Report(
    *(np.array([value]) for value in (4, 9, True, False)),
    LOGS,
    {},
    {"delta": torch.ones(3)},
    {},
    BUFFERS,
    {},
)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"clients": np.array([5])}, "misshapen"),
        ({"sizes": np.array([9000])}, "misshapen"),
        ({"means": {"delta": torch.ones(1)}}, "misshapen"),
        ({"means": {"delta": torch.ones(3, dtype=torch.int64)}}, "misshapen"),
        ({"means": {}}, "misshapen"),
        ({"logs": {"round": torch.ones(1)}}, "misshapen"),
        ({"work": LOGS | {"round": torch.ones(1)}}, "misshapen"),
        ({"late": np.array([True])}, "misshapen"),
        ({"own_floats": torch.ones(1, 2)}, "misshapen"),
        ({"attachments": {"update/5/end": torch.ones(3)}}, "misshapen"),
        ({"means": {"delta": torch.tensor([1, math.nan, 1])}}, "not finite"),
        ({"buffers": BUFFERS._replace(floats=torch.tensor([0, math.inf]))}, "not finite"),
        ({"work": LOGS | {"local_epochs": torch.tensor([math.inf])}}, "not finite"),
    ],
)
def test_reports(change, fault):
    assert fault_in_report(replace(GOOD, **change), GOOD, 4, 9, may_record=True) == fault


def test_scores():
    form = {"count": 2, "loss": 1.0}
    cases = [
        {"test": form},
        {"test": {"count": 2}},
        {"test": form | {"count": 0}},
        {"test": form | {"loss": math.nan}},
    ]
    assert [fault_in_scores(c, form) for c in cases] == [
        None,
        "misshapen",
        "misshapen",
        "not finite",
    ]


def test_secret_noise_is_normal_and_follows_no_seed():
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append(FRESH_NOISE.normal(np.zeros(1, np.uint64), torch.empty(1, 200_000), True))
    assert not torch.equal(*draws)
    moments = [float(draws[0].pow(power).mean()) for power in (1, 2, 4)]
    assert moments == pytest.approx([0, 1, 3], rel=0.06, abs=0.02)
