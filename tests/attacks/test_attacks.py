import copy
import json
import shutil
import signal
import subprocess
import tarfile
from pathlib import Path

import pytest
import torch
from fedsim.attacks import attack
from fedsim.attacks.cases.cohort_sum import summed
from fedsim.attacks.cases.recorded import RecordedRun
from fedsim.attacks.client.norm_statistics import NormStatistics
from fedsim.attacks.methods import METHODS
from safetensors.torch import load_file, save_file
from support import COMMAND, invoke
from torch import nn

from fedsim import InputError

SMALL = {"rounds": 1, "data.train_size": 8, "partition.clients": 2, "client.batch_size": 2}
SMALL |= {"client.lr": 0.01, "record.clients": [0], "record.truth": True}
QUICK = {"options": {"iterations": 150}, "quiet": True}

NET = """
from torch import nn

def net():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(),
        nn.Flatten(), nn.Linear(1024, 10),
    )
"""


def gain(result):
    return result["psnr"] - result["blind_guess"]["psnr"]


@pytest.mark.parametrize(
    "method",
    [pytest.param(m, marks=pytest.mark.slow if m == "awa" else ()) for m in METHODS.names()],
)
def test_every_attack_beats_the_blind_guess_until_there_is_enough_noise(method, run):
    assert gain(attack(run(SMALL).folder, method=method, **QUICK)) > 6
    noise = {"privacy.noise_multiplier": 1, "privacy.noise_at": "client", "privacy.noise_seed": 0}
    noisy = run(SMALL | noise)
    assert gain(attack(noisy.folder, method=method, **QUICK)) < 0.5


def test_the_command_writes_the_promised_files_and_says_what_it_assumed(run):
    folder = run(SMALL).folder
    arguments = ["attack", folder, "--round=1", "--client=0", "--iterations=100", "--out=out"]
    result = invoke(*arguments)
    assert result.exit_code == 0
    for words in ("honest but curious", "infers the labels", "blind guess", "proves nothing"):
        assert words in " ".join(result.stdout.split())
    tensors = load_file("out/reconstruction.safetensors")
    assert (tensors["inputs"].shape, tensors["labels"].shape) == ((4, 1, 8, 8), (4,))
    assert 0 <= tensors["inputs"].min() <= tensors["inputs"].max() <= 1
    assert {"psnr", "ssim", "mse", "label_accuracy"} <= set(
        json.loads(Path("out/result.json").read_text())
    )
    assert Path("out/reconstruction.png").stat().st_size > 3000
    assert "nothing is overwritten" in invoke(*arguments).stderr


@pytest.mark.parametrize("method", ["auto", "awa"])
def test_deleting_the_truth_changes_no_reconstruction(method, run):
    folder, options = run(SMALL).folder, {"iterations": 30}
    attack(folder, method=method, options=options, out="with", quiet=True)
    shutil.rmtree(folder / "truth")
    assert "psnr" not in attack(folder, method=method, options=options, out="without", quiet=True)
    first, second = (
        Path(name, "reconstruction.safetensors").read_bytes() for name in ("with", "without")
    )
    assert first == second
    with pytest.raises(InputError, match="labels were not kept"):
        attack(folder, labels="known")


@pytest.mark.parametrize(
    "strategy", ["fedprox", "fedadmm-insa", pytest.param("fedadmm-cohort", marks=pytest.mark.slow)]
)
def test_a_later_round_of_a_strategy_with_its_own_terms(strategy, run):
    keys = {"strategy.name": strategy, "rounds": 3, "record.rounds": [3], "client.epochs": 3}
    result = attack(run(SMALL | keys).folder, **QUICK)
    assert (gain(result) > 10, result["label_accuracy"]) == (True, 1)


def test_a_users_model_with_batch_norm_whose_file_has_moved(run):
    Path("net.py").write_text(NET)
    folder = run(SMALL | {"model.name": "net.py:net", "client.batch_size": 4}).folder
    Path("net.py").rename("moved.py")
    with pytest.raises(InputError, match="there is no file"):
        attack(folder)
    assert gain(attack(folder, model="moved.py:net", **QUICK)) > 8


def test_a_model_with_fused_attention_can_be_differentiated_twice(run):
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention, self.head = nn.MultiheadAttention(8, 2), nn.Linear(64, 10)

        def forward(self, images):
            rows = images[:, 0].transpose(0, 1)
            mixed, _ = self.attention(rows, rows, rows, need_weights=False)
            return self.head((rows + mixed).transpose(0, 1).flatten(1))

    torch.manual_seed(0)
    model = Attending()
    folder = run(SMALL, model=model).folder
    assert gain(attack(folder, model=model, method="sme", options={"iterations": 60})) > 0


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer, self.head = kind(8, 32, batch_first=True), nn.Linear(256, 10)

    def forward(self, images):
        return self.head(self.layer(images[:, 0])[0].flatten(1))


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 32, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Flatten(1, 2), layer, nn.Flatten(), nn.Linear(64, 10))


@pytest.mark.slow
@pytest.mark.parametrize("build", [lambda: Recurrent(nn.LSTM), lambda: Recurrent(nn.GRU), encoder])
def test_recurrent_layers_and_attention_under_the_default_attack(build, run):
    torch.manual_seed(0)
    model = build()
    folder = run(SMALL | {"data.train_size": 2}, model=model).folder
    assert gain(attack(folder, model=model, **QUICK)) > 1


def test_frozen_batch_norm_gets_no_prior_for_withheld_statistics(run):
    namespace = {}
    exec(NET, namespace)
    distances = []
    for training in (True, False):
        model = namespace["net"]()
        model[1].train(training)
        keys = SMALL | {"privacy.noise_at": "client", "privacy.noise_multiplier": 0}
        view = RecordedRun(run(keys, model=model).folder, {"model": model}).case(1, 0).view
        distances.append(NormStatistics(view).distance(torch.zeros(4, 1, 8, 8)))
    assert distances[0] > 0 == distances[1]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedavg", "scaffold"])
def test_a_cohorts_sum_gives_all_its_images_away(strategy, run):
    keys = {"rounds": 2, "data.train_size": 9, "partition.clients": 3, "strategy.name": strategy}
    folder = run(keys | {"record": {"rounds": [2], "truth": True}}).folder
    assert invoke("attack", folder, "--sum", "--iterations=300", "--out=out").exit_code == 0
    result = json.loads(Path("out/result.json").read_text())
    assert (result["clients"], result["settings"]["samples"]) == ([0, 1, 2], 9)
    assert result["recovered"] >= 7
    assert "only the mean of the models that 3 clients returned" in result["threat_model"]
    assert gain(attack(folder, cohort_sum=True, method="awa", **QUICK)) > 3


def test_the_summed_update_is_the_servers_step(run):
    keys = {"rounds": 1, "partition": {"kind": "quantity", "clients": 3}, "record": {}}
    result = run(keys | {"data.train_size": 90})
    view = summed([RecordedRun(result.folder, {}).case(1, client) for client in range(3)]).view
    torch.testing.assert_close(view.end, nn.utils.parameters_to_vector(result.model.parameters()))


def test_adam_is_modelled_except_by_the_papers_replay(run):
    folder = run(SMALL | {"client.optimizer": "adam", "client.batch_size": 4}).folder
    with pytest.raises(InputError, match="not Adam or a sum"):
        attack(folder, method="awa", options={"plain": True})
    assert not (folder / "attacks").exists()
    for method in ("auto", "awa"):
        result = attack(folder, method=method, **QUICK)
        assert "Adam's one step is modelled by the signs" in result["unmodelled"][0]
        assert gain(result) > 2


ELSEWHERE = """
before = "before.pt"
after = "after.safetensors"
input_shape = [1, 8, 8]
classes = 10
samples = 2
mean = [0.3]
std = [0.4]
truth = "truth.safetensors"

[model]
name = "net.py:net"

[client]
epochs = 2
batch_size = 2
lr = 0.001
"""


def test_an_update_from_a_plain_pytorch_loop():
    from sklearn.datasets import load_digits

    namespace = {}
    exec(NET, namespace)
    torch.manual_seed(0)
    model = namespace["net"]()
    images, labels = torch.tensor(load_digits().images[:2, None] / 16).float(), torch.arange(2)
    torch.save({"state_dict": copy.deepcopy(model.state_dict())}, "before.pt")
    optimiser = torch.optim.SGD(model.parameters(), lr=0.001)
    for _ in range(2):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model((images - 0.3) / 0.4), labels).backward()
        optimiser.step()
    save_file(model.state_dict(), "after.safetensors")
    save_file({"inputs": images, "labels": labels}, "truth.safetensors")
    Path("net.py").write_text(NET)
    Path("update.toml").write_text(ELSEWHERE)
    result = attack("update.toml", **QUICK)
    assert result["psnr"] > 25
    assert result["label_accuracy"] == 1
    torch.save(model, "before.pt")
    with pytest.raises(InputError, match="not a file of weights only"):
        attack("update.toml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--client=1"], "no such recorded update. Choose from: --round 1 --client 0"),
        (["--method=dgl"], "Did you mean 'dlg'"),
        (["--labels=know"], "Did you mean 'known'"),
        (["--sum"], "has one recorded update"),
        (["--sum", "--client=0"], "Leave --client out"),
        (["--rounds=3-1"], "names no rounds"),
        (["--rounds=1", "--round=1"], "exclude each other"),
        (["--iterations=0"], "greater than 0"),
        (["--set=priors=1"], "Did you mean 'prior'"),
    ],
)
def test_mistakes_exit_2(arguments, message, run):
    result = invoke("attack", run(SMALL).folder, *arguments)
    assert (result.exit_code, message in result.stderr) == (2, True)


@pytest.mark.slow
def test_ctrl_c_keeps_the_best_so_far(run):
    command = [
        *COMMAND,
        "attack",
        run(SMALL).folder,
        "--iterations=3000",
        "--method=sme",
        "--out=out",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert "matching loss" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    result = json.loads(Path("out/result.json").read_text())
    assert (process.returncode, result["status"], gain(result) > 3) == (130, "stopped", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("images", "epochs", "batch_size", "lr", "least"), [(4, 2, 2, 0.001, 22), (10, 10, 5, 0.01, 18)]
)
def test_auto_recovers_cifar_images(images, epochs, batch_size, lr, least, run, reference_data):
    with tarfile.open(reference_data / "cifar10-sample.tar.gz") as archive:
        archive.extractall("sample", filter="data")
    data = {
        "name": "folder",
        "path": next(Path("sample").rglob("train")).parent,
        "train_size": 2 * images,
    }
    keys = {
        "data": data,
        "model.name": "cnn",
        "client": {"epochs": epochs, "batch_size": batch_size, "lr": lr},
    }
    result = attack(run(SMALL | keys).folder, quiet=True)
    assert result["psnr"] >= least
    assert result["label_accuracy"] >= 0.9
