"""On a GPU, the same runs as on the CPU. Without one, a stand-in enforces CUDA's rules."""

import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from fedsim.attacks import attack, infer_membership
from stand_in_gpu import stand_in_gpu
from support import (
    assert_agree,
    assert_identical,
    blobs,
    cli,
    sets,
    untimed_metrics,
    write_from_the_manual,
    write_mnist,
)
from torch import nn

import fedsim
from fedsim.data import samples
from fedsim.experiments.scenario.sections import STRATEGY

HAS_GPU = torch.cuda.is_available()
NEEDS_REAL_GPU = pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA device")


def on_the_stand_in_slow(*values, id=None):
    """The stand-in takes seconds for a case, so without a GPU the quick tier has only a few."""
    return pytest.param(*values, id=id, marks=() if HAS_GPU else pytest.mark.slow)


SMALL = {"rounds": 3, "partition.kind": "dirichlet", "partition.clients": 6, "client.epochs": 2}
CUDA, CPU = {"runtime.device": "cuda"}, {"runtime.device": "cpu"}


@pytest.fixture(autouse=True)
def gpu():
    with nullcontext() if HAS_GPU else stand_in_gpu():
        yield


@pytest.fixture
def replays(gpu, monkeypatch):
    """A list that grows with each replay of a graph."""
    replay, seen = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: seen.append(replay(g)))
    return seen


def wide(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(80, 64), *middle, nn.ReLU(), nn.Linear(64, 3)).double()


def assert_as_on_the_cpu(run, keys, **live):
    on_gpu, on_cpu = (run(SMALL | keys | device, **live) for device in (CUDA, CPU))
    assert_agree(on_gpu.folder, on_cpu.folder, 1e-9)
    for loss in on_cpu.summary.keys() & {"test_loss", "personal_loss"}:
        assert on_gpu.summary[loss] == pytest.approx(on_cpu.summary[loss], abs=1e-9)


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("fedavg", "fedadmm-insa", "isgd", "ditto") else on_the_stand_in_slow(name)
        for name in STRATEGY.names()
        if not name.startswith("langevin")
    ],
)
def test_strategies_agree_with_the_cpu(run, name):
    keys = {"strategy.name": name, "partition.test_fraction": 0.2}
    keys |= {"model.lora": {"rank": 2}} if name == "ffa-lora" else {}
    assert_as_on_the_cpu(run, keys, model=wide(), data=blobs(200, 80))


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"runtime.backend": "loop"},
        {"runtime.backend": "vmap"},
        {"strategy.name": "fedadmm-insa", "strategy.convexity": 0.1, "client.epochs": 12},
        {"client.optimizer": "adam", "client.clip_norm": 1.0},
        {"client.momentum": 0.9, "client.weight_decay": 0.01},
        {"adversary.kind": "noise", "adversary.scale": 0.01},
        {"privacy.noise_multiplier": 0.1, "server.sampling": "poisson", "privacy.noise_seed": 0},
        {"record.rounds": [2], "record.truth": True},
        {"strategy.name": "scaffold", "runtime.state_megabytes": 0},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_settings_agree_with_the_cpu(run, keys):
    assert_as_on_the_cpu(run, keys, model=wide(), data=blobs(200, 80))


def test_batch_norm_agrees_with_the_cpu(run):
    assert_as_on_the_cpu(run, {}, model=wide(nn.BatchNorm1d(64)), data=blobs(200, 80))


@pytest.mark.parametrize("backend", ["fused", "vmap", "loop"])
def test_convolutions_agree_with_the_cpu(run, tmp_path, backend):
    write_mnist(tmp_path / "mnist")
    keys = {"data.name": "mnist", "data.path": "mnist", "runtime.backend": backend}
    model = nn.Sequential(
        nn.Conv2d(1, 4, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 2, 5, stride=2), nn.Flatten()
    )
    assert_as_on_the_cpu(run, keys, model=model.append(nn.Linear(32, 10)).double())


@pytest.mark.parametrize("middle", [[], [nn.Dropout()]], ids=["fused", "dropout"])
def test_a_resumed_run_is_the_unbroken_one(run, middle):
    live = {"model": wide(*middle).float(), "data": blobs(200, 80)}
    keys = SMALL | CUDA | {"strategy.name": "fedadmm-insa"}
    whole, part = run(keys, **live), run(keys, stop_after=1, **live)
    fedsim.resume(part.folder, quiet=True, **live)
    assert_identical(whole.folder, part.folder)


@pytest.mark.parametrize("backend", ["fused", "vmap", "loop"])
def test_no_step_waits_for_the_gpu(run, backend):
    def waits_and_steps(batch_size):
        keys = SMALL | CUDA | {"runtime.backend": backend, "client.batch_size": batch_size}
        keys |= {"partition.kind": "iid", "strategy.name": "fedprox"}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = run(keys, model=wide(), data=blobs(900, 80))
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits = sum("called a synchronizing" in str(warning.message) for warning in caught)
        return waits, untimed_metrics(result.folder)[0]["local_steps"]

    waits_and_steps(40)  # the libraries' own first calls
    (few_waits, few), (many_waits, many) = waits_and_steps(40), waits_and_steps(4)
    assert many == 10 * few
    assert 0 < many_waits == few_waits


@pytest.mark.parametrize(
    "middle",
    [pytest.param(nn.Tanh(), id="tanh"), on_the_stand_in_slow(nn.LayerNorm(64), id="layer norm")],
)
@pytest.mark.parametrize(
    "keys",
    [
        {"client.lr_decay": 0.5},
        {"client.optimizer": "adamw", "client.weight_decay": 0.1, "client.lr": 0.01},
        {"strategy.name": "ditto", "partition.test_fraction": 0.2},
        {"strategy.name": "fedrep", "partition.test_fraction": 0.2, "client.momentum": 0.5},
        {"server.sampling": "poisson", "server.clients_per_round": 3, "rounds": 8},
    ],
    ids=["decaying rate", "adamw", "two objectives", "two parts", "cohorts of any size"],
)
def test_replayed_steps_agree_with_the_cpu(run, replays, keys, middle):
    model = wide(middle, nn.Dropout(0.3))
    assert_as_on_the_cpu(run, keys | {"client.batch_size": 8}, model=model, data=blobs(200, 80))
    assert len(replays) > 10


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FedDF", "FedProto"])
def test_the_servers_samples_and_a_forward_pass_agree_with_the_cpu(run, name):
    write_from_the_manual(name.lower())
    keys = {"strategy.name": f"{name.lower()}.py:{name}", "data.server_fraction": 0.2}
    keys |= {"client.momentum": 0.5, "client.nesterov": True, "partition.test_fraction": 0.2}
    keys |= {"data.validation_fraction": 0.1, "server.keep_best": name == "FedDF"}
    assert_as_on_the_cpu(run, keys, model=wide(nn.LayerNorm(64)), data=blobs(200, 80))


class Tempered(nn.Module):
    def __init__(self, temperature):
        super().__init__()
        self.temperature = temperature

    def forward(self, x):
        return x / self.temperature(x)


def test_a_replay_follows_a_number_that_a_callback_changes(run, replays):
    def annealed(device):
        state = {"temperature": 1.0}

        def anneal(metrics):
            state["temperature"] = 1.0 + metrics["round"] // 2

        model = wide(Tempered(lambda _: state["temperature"]))
        keys = SMALL | device | {"rounds": 8, "partition.kind": "iid", "client.batch_size": 9}
        return run(keys, model=model, data=blobs(200, 80), callback=anneal).folder

    assert_agree(annealed(CUDA), annealed(CPU), 1e-9)
    assert len(replays) > 10


def test_a_step_that_cannot_be_captured_runs_as_usual(run, replays, monkeypatch):
    monkeypatch.setattr(torch, "_assert_async", lambda holds, _: bool(holds))
    live = {"model": wide(), "data": blobs(200, 80)}
    fused = run(SMALL | CUDA | {"runtime.backend": "fused"}, **live)
    assert_agree(fused.folder, run(SMALL | CPU, **live).folder, 1e-9)
    assert not replays


def test_a_path_that_is_wrong_only_on_the_gpu_is_not_taken(run, monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda _: None)
    assert_as_on_the_cpu(run, {}, model=wide(), data=blobs(200, 80))


class Recurrent(nn.Module):
    def __init__(self, kind, packs):
        super().__init__()
        self.first, self.packs = nn.Linear(4, 4), packs
        self.layers, self.head = kind(4, 6, 2, batch_first=True), nn.Linear(6, 3)

    def forward(self, x):
        steps = self.first(x.view(len(x), 5, 4))
        if self.packs:
            steps = nn.utils.rnn.pack_padded_sequence(steps, [5] * len(x), batch_first=True)
        _, state = self.layers(steps)
        return self.head((state[0] if isinstance(state, tuple) else state)[-1])


@pytest.mark.parametrize(
    ("kind", "packs"),
    [on_the_stand_in_slow(nn.LSTM, False), (nn.GRU, True), on_the_stand_in_slow(nn.RNN, False)],
)
def test_recurrent_layers_train_and_take_a_stopping_test(run, kind, packs):
    torch.manual_seed(0)
    keys, model = {"strategy.name": "fedadmm-insa"}, Recurrent(kind, packs).double()
    assert_as_on_the_cpu(run, keys, model=model, data=blobs(60, 20))


@pytest.mark.parametrize("backend", ["fused", "loop"])
def test_samples_that_would_crowd_the_gpu_stay_on_the_host(run, backend, monkeypatch):
    monkeypatch.setattr(samples, "memory_of", lambda _: 2**16)
    inputs, labels = blobs(200, 80)
    assert samples.Samples(inputs, labels).to(torch.device("cuda")).inputs.is_cpu
    assert_as_on_the_cpu(run, {"runtime.backend": backend}, model=wide(), data=(inputs, labels))


def test_frozen_weights_are_on_the_gpu_once(run):
    addresses = set()

    def note(layer, inputs):
        if layer.weight.is_cuda:
            addresses.add(layer.weight.data_ptr())

    model = wide()
    model[0].requires_grad_(False).register_forward_pre_hook(note)
    run(SMALL | CUDA | {"runtime.backend": "loop"}, model=model, data=blobs(200, 80))
    assert len(addresses) == 1


class Crowded(nn.Module):
    """The backward passes of attention and of `index_select` add from many threads."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Parameter(torch.randn(4, 64)), nn.Linear(64, 3)

    def forward(self, x):
        tokens = self.table.index_select(0, x.flatten()).view(len(x), 1, -1, 64)
        return self.head(nn.functional.scaled_dot_product_attention(*[tokens] * 3).mean((1, 2)))


@NEEDS_REAL_GPU
@pytest.mark.filterwarnings("error:.*deterministic")
@pytest.mark.parametrize("backend", ["fused", "vmap", "loop"])
def test_the_same_settings_give_the_same_bits(run, backend):
    torch.manual_seed(0)
    live = {"model": Crowded(), "data": (torch.randint(4, (60, 1024)), torch.arange(60) % 3)}
    keys = SMALL | CUDA | {"runtime.backend": backend}
    assert_identical(run(keys, **live).folder, run(keys, **live).folder)


@NEEDS_REAL_GPU
@pytest.mark.parametrize("kind", ["ray", "processes"])
def test_workers_train_on_the_gpu(kind, tmp_path):
    pytest.importorskip({"ray": "ray", "processes": "flwr"}[kind])
    keys = {"rounds": 2, "runtime.kind": kind} | CUDA
    result = cli("run", "demo", *sets(keys), "--out", tmp_path / "run")
    assert (result.returncode, "fused on cuda" in result.stderr) == (0, True), result.stderr


def test_a_model_that_works_only_on_the_cpu_is_refused_before_the_run(run, tmp_path):
    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x + torch.arange(5))

    with pytest.raises(fedsim.InputError, match=r'fails on the GPU.*runtime.device = "cpu"'):
        run(SMALL, model=Shifted(5, 3), data=blobs(), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_dp_sgd_agrees_with_the_cpu(run):
    keys = {"privacy.unit": "sample", "privacy.noise_multiplier": 1, "privacy.noise_seed": 0}
    assert_as_on_the_cpu(run, keys, model=wide(), data=blobs(200, 80))


@pytest.mark.parametrize(
    ("model", "method"),
    [
        ("mlp", "auto"),
        *(
            on_the_stand_in_slow(*case)
            for case in [("mlp", "awa"), ("mlp", "sme"), ("cnn", "auto")]
        ),
    ],
)
def test_attacks_run_on_the_gpu(model, method, run):
    keys = {"rounds": 1, "data.train_size": 8, "partition.clients": 2, "model.name": model}
    folder = run(keys | {"client.lr": 0.01, "record": {"clients": [0], "truth": True}}).folder
    result = attack(folder, method=method, options={"iterations": 150}, quiet=True)
    assert result["device"] == "cuda"
    assert result["psnr"] > result["blind_guess"]["psnr"]
    assert infer_membership(folder, quiet=True)["auc"] > 0.9


def test_rounds_of_adam_on_a_table_are_attacked_on_the_gpu(run):
    rows = (f"{n * 7 % 31},{n * 3 % 11},{'xyz'[n % 3]},{'ab'[n % 2]}\n" for n in range(200))
    Path("t.csv").write_text("age,dose,ward,label\n" + "".join(rows))
    keys = {"rounds": 2, "data": {"name": "table", "path": "t.csv", "train_size": 4}}
    keys |= {"partition.clients": 2, "client": {"optimizer": "adam", "lr": 0.001, "batch_size": 1}}
    folder = run(keys | {"record": {"clients": [0], "last": True, "truth": True}}).folder
    result = attack(folder, rounds="all", options={"iterations": 40}, quiet=True)
    assert (result["device"], result["approach"]) == ("cuda", "matching rows")
    assert result["mse"] < result["blind_guesses"]["the data's mean"]["mse"]
    assert infer_membership(folder, quiet=True)["members"] == 2


def test_the_decoder_is_fitted_on_the_gpu(run):
    torch.manual_seed(0)
    features = nn.Conv2d(1, 3, 3, stride=2, padding=1), nn.ReLU(), nn.Flatten()
    model = nn.Sequential(*features, nn.Linear(48, 64), nn.ReLU(), nn.Linear(64, 10))
    keys = {"rounds": 1, "data.train_size": 18, "partition.clients": 2, "client.batch_size": 5}
    folder = run(keys | {"record": {"clients": [0], "truth": True}}, model=model).folder
    result = attack(folder, model=model, options={"iterations": 100}, quiet=True)
    assert (result["device"], result["approach"][-9:]) == ("cuda", "a decoder")
    assert result["psnr"] > result["blind_guess"]["psnr"]


def test_an_attack_can_be_kept_on_the_cpu(run):
    keys = {"rounds": 1, "data.train_size": 8, "partition.clients": 2, "record.clients": [0]}
    result = attack(run(keys).folder, options={"iterations": 2}, device="cpu", quiet=True)
    assert result["device"] == "cpu"
