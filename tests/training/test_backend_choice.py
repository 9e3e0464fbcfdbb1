import random

import pytest
import torch
from support import assert_agree, assert_identical, blobs
from torch import nn

import fedsim


class Branching(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs if inputs.sum() > 0 else -inputs)


class Jittering(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs * random.uniform(0.5, 1.5))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 3, batch_first=True)
        self.unused = nn.Linear(2, 2)

    def forward(self, inputs):
        return self.lstm(inputs[:, :, None])[0][:, -1]


def hooked():
    layer = nn.Linear(5, 3)
    layer.register_forward_hook(lambda _, __, output: 2 * output)
    return layer


def partly_frozen():
    return nn.Sequential(nn.Linear(5, 5).requires_grad_(False), nn.Linear(5, 3))


def repeated():
    layer = nn.Linear(5, 5)
    return nn.Sequential(layer, nn.ReLU(), layer)


@pytest.mark.parametrize(
    ("build", "backend"),
    [
        (lambda: nn.Sequential(nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 3)), "compiled"),
        (lambda: nn.LazyLinear(3), "compiled"),
        (lambda: nn.Sequential(nn.Linear(5, 4), nn.Mish(), nn.Linear(4, 3)), "compiled"),
        (lambda: nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3)), "compiled"),
        (hooked, "compiled"),
        (partly_frozen, "compiled"),
        (repeated, "compiled"),
        (lambda: nn.Sequential(nn.BatchNorm1d(5, momentum=None), nn.Linear(5, 3)), "loop"),
        (lambda: nn.Sequential(nn.Dropout(0.2), nn.Linear(5, 3)), "compiled"),
        (lambda: nn.Sequential(nn.AlphaDropout(0.2), nn.Linear(5, 3)), "loop"),
        (lambda: Jittering(5, 3), "loop"),
        (lambda: Branching(5, 3), "loop"),
        (Recurrent, "compiled"),
    ],
)
@pytest.mark.cpu
def test_the_chosen_back_end_is_named_and_equals_the_loop(build, backend, run, capsys):
    scenario = {"rounds": 2, "partition": {"kind": "quantity", "clients": 4}}
    live = {"model": build(), "data": blobs()}
    chosen = fedsim.run(scenario, out="chosen", **live)
    assert f"training    {backend} on " in capsys.readouterr().err
    assert_agree(chosen.folder, run({"runtime.backend": "loop"}, scenario, **live).folder)


def test_a_back_end_that_cannot_work_is_refused_with_the_reason(run):
    with pytest.raises(fedsim.InputError, match="draws random numbers"):
        run({"runtime.backend": "vmap"}, model=Jittering(5, 3), data=blobs())
    for backend in ("fused", "compiled"):
        with pytest.raises(fedsim.InputError, match="may branch on its data"):
            run({"runtime.backend": backend}, model=Branching(5, 3), data=blobs())


def test_dropout_is_seeded_for_each_client(run):
    class Spread(fedsim.Strategy):
        def train(self, cohort, z):
            return fedsim.Update({"u": (u := cohort.descend(z))}, log={"sum": u.sum(dim=1)})

        def aggregate(self, server, replies):
            return fedsim.Aggregate(replies.mean("u"))

    live = {
        "model": nn.Sequential(nn.Dropout(0.5), nn.Linear(40, 1)),
        "data": (torch.ones(3, 40), torch.ones(3)),
        "strategy": Spread(),
    }
    keys = {
        "rounds": 1,
        "partition.clients": 3,
        "data.test_fraction": 0,
        "server.log_clients": True,
    }
    everyone = run(keys, **live)
    sums = everyone.metrics[0]["clients"]["sum"]
    assert len(set(sums)) == 3
    assert run(keys | {"server.cohorts": [[2]]}, **live).metrics[0]["clients"]["sum"] == sums[2:]
    assert_identical(everyone.folder, run(keys, **live).folder)


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["batch", "group"])
def test_a_resnet_trains_alike_on_every_back_end(norm, run):
    from fedsim.data.spec import DataSpec
    from fedsim.models.resnet import ResNet

    spec = DataSpec(kind="image", input_shape=(1, 8, 8), classes=tuple("0123456789"))
    model = ResNet(norm=norm).build(spec).double()
    keys = {"rounds": 1, "data.train_size": 23, "partition.clients": 3, "client.batch_size": 4}
    loop = run(keys | {"runtime.backend": "loop"}, model=model)
    for backend in ("vmap", "fused", "compiled"):
        assert_agree(
            loop.folder, run(keys | {"runtime.backend": backend}, model=model).folder, 1e-9
        )
