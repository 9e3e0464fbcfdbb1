from pathlib import Path

import pytest
import torch
from support import QUADRATIC, Point, assert_identical, quadratics
from torch.optim import lr_scheduler

import fedsim


def test_a_warm_up_before_a_cosine_is_pytorchs(run):
    model = Point()
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    phases = [
        lr_scheduler.LinearLR(optimizer, start_factor=1 / 3, total_iters=2),
        lr_scheduler.CosineAnnealingLR(optimizer, T_max=5),
    ]
    scheduler = lr_scheduler.SequentialLR(optimizer, phases, milestones=[3])
    for _ in range(8):
        optimizer.zero_grad()
        ((model.x - 2).square() / 2).backward()
        optimizer.step()
        scheduler.step()
    keys = {"rounds": 8, "client.lr": 0.3, "client.warmup_rounds": 3}
    keys |= {"client.lr_schedule": "cosine"}
    result = run(QUADRATIC | keys, model=Point(), data=quadratics([2]))
    assert result.model.x.item() == pytest.approx(model.x.item(), rel=1e-12)


def test_a_function_gives_each_rounds_rate_also_after_a_resume(run):
    Path("rates.py").write_text("def falling(round, rounds):\n    return rounds / round\n")
    keys = {"rounds": 3, "client.lr": 0.01, "client.lr_schedule": "rates.py:falling"}
    keys |= {"client.momentum": 0.5, "client.nesterov": True}
    resumed = fedsim.resume(run(keys, stop_after=1).folder, quiet=True)
    assert [row["lr"] for row in resumed.metrics] == pytest.approx([0.03, 0.015, 0.01])
    assert_identical(resumed.folder, run(keys).folder)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"client.lr_schedule": "rates.py:to_zero"}, "gives 0 in round 30"),
        ({"client.lr_schedule": "rates.py:of_one"}, r"take \(round, rounds\)"),
        ({"client.lr_schedule": "cosin"}, "Did you mean 'cosine'"),
        ({"client.lr_schedule": [1, 0]}, "above 0"),
        ({"client.nesterov": True}, "Set client.momentum"),
        ({"client.betas": [0.9, 1]}, "client.betas"),
    ],
)
def test_mistakes_are_refused(keys, message, run):
    Path("rates.py").write_text("to_zero = lambda r, n: 1 - r / n\nof_one = lambda r: 1\n")
    with pytest.raises(fedsim.InputError, match=message):
        run(keys)
