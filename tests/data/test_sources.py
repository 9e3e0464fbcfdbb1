import functools
import gzip
import hashlib
import http.server
import socket
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from support import blobs, write_cifar, write_mnist
from torch.utils.data import Dataset, TensorDataset

from fedsim import InputError
from fedsim.data.dataset import load_dataset
from fedsim.data.source import Wanted
from fedsim.data.sources.cifar import Cifar10
from fedsim.data.sources.digits import Digits
from fedsim.data.sources.folder import ImageFolder
from fedsim.data.sources.function import DataFunction
from fedsim.data.sources.mnist import Mnist
from fedsim.data.sources.synthetic import Synthetic


def load(source):
    return load_dataset(source, Wanted())


def test_mnist_has_its_published_size_and_statistics(reference_data):
    data = load(Mnist(path=reference_data / "mnist"))
    assert (len(data.train), len(data.held_out["test"])) == (60_000, 10_000)
    scaling = data.spec.input_scaling
    assert scaling.mean + scaling.std == pytest.approx((0.1307, 0.3081), abs=1e-4)


def test_idx_files_are_found_unzipped_in_torchvisions_layout(tmp_path):
    images, labels = write_mnist(tmp_path / "MNIST/raw")
    for path in list(tmp_path.rglob("*.gz")):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    train = load(Mnist(path=tmp_path, train_size=7)).train
    assert np.array_equal(train.inputs[:, 0], images[:7])
    assert np.array_equal(train.targets, labels[:7])


def test_missing_and_truncated_idx_files_are_named(tmp_path):
    with pytest.raises(InputError, match=r"does not hold train-images-idx3-ubyte\.gz"):
        load(Mnist(path=tmp_path))
    write_mnist(tmp_path)
    path = tmp_path / "t10k-images-idx3-ubyte.gz"
    whole = path.read_bytes()
    for damaged in (whole[:-50], gzip.decompress(whole)[:-1]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=rf"{path.name} is .* fresh copy"):
            load(Mnist(path=tmp_path))


def test_cifar_is_read_unpacked_or_from_its_archive_but_never_from_pickles(tmp_path):
    records = write_cifar(tmp_path / "a/cifar-10-batches-bin")
    Path("b").mkdir()
    with tarfile.open("b/cifar-10-binary.tar.gz", "w:gz") as archive:
        archive.add("a/cifar-10-batches-bin", "cifar-10-batches-bin")
    for folder in "ab":
        data = load(Cifar10(path=folder))
        assert data.train.inputs.shape == (40, 3, 32, 32)
        assert data.held_out["test"].inputs[3, 2, 1, 5] == records[3, 1 + 2 * 1024 + 32 + 5]
    Path("c/cifar-10-batches-py").mkdir(parents=True)
    with pytest.raises(InputError, match="opens no pickles"):
        load(Cifar10(path="c"))


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """MNIST's address and checksums, pointed at a server on loopback."""
    write_mnist(served := tmp_path / "served")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        checksums = {
            path.name: hashlib.md5(path.read_bytes()).hexdigest() for path in served.iterdir()
        }
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(Mnist, "url", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(Mnist, "checksums", checksums)
        monkeypatch.setenv("FEDSIM_CACHE", str(tmp_path / "cache"))
        yield served
        server.shutdown()


def test_a_data_set_is_downloaded_once(mirror, capsys):
    assert len(load(Mnist()).train) == 40
    assert "100%" in capsys.readouterr().err
    Path("cache/mnist/plain").touch()
    assert len({path.stat().st_mode for path in Path("cache/mnist").iterdir()}) == 1
    for path in mirror.iterdir():
        path.unlink()
    assert len(load(Mnist()).train) == 40


def test_a_download_with_the_wrong_checksum_is_not_kept(mirror):
    (mirror / "train-images-idx3-ubyte.gz").write_text("<html>Please log in</html>")
    with pytest.raises(InputError, match="checksum"):
        load(Mnist())
    kept = {path.name for path in Path("cache/mnist").iterdir()}
    assert kept <= Mnist.checksums.keys() - {"train-images-idx3-ubyte.gz"}


def test_offline_the_error_says_where_to_put_the_files(tmp_path, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(Mnist, "url", f"http://127.0.0.1:{unused.getsockname()[1]}/")
        monkeypatch.setenv("FEDSIM_CACHE", str(tmp_path / "cache"))
        with pytest.raises(InputError, match=f"put them in {tmp_path}/cache/mnist, or set data"):
            load(Mnist())


def picture(path, colour, size=(8, 6), mode="RGB"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path)


def test_an_untidy_image_folder(caplog):
    picture("set/Train/cat/1.png", (10, 20, 30))
    picture("set/Train/cat/more/2.PNG", 40, mode="L")
    picture("set/Train/dog/1.png", (50, 60, 70), size=(30, 30))
    picture("set/Train/dog/2.png", 80 * 256, mode="I;16")
    picture("set/Train/emu/1.png", (0, 0, 0, 0), mode="RGBA")
    picture("set/test/Dog/1.bmp", (1, 2, 3))
    for stray in ("set/Train/cat/notes.txt", "set/Train/cat/._1.png", "set/Train/.DS_Store"):
        Path(stray).write_text("no image")
    data = load(ImageFolder(path="set"))
    assert data.spec.classes == ("cat", "dog", "emu")
    assert data.train.inputs.shape == (5, 3, 6, 8)
    assert data.train.targets.tolist() == [0, 1, 2, 0, 1]
    assert data.train.inputs[:, 0, 0, 0].tolist() == [10, 50, 255, 40, 80]
    assert data.held_out["test"].targets.tolist() == [1]
    assert "notes.txt" in caplog.text
    assert "differ in size" in caplog.text


def test_a_folder_without_splits_is_held_out_and_a_broken_image_is_named():
    for number in range(10):
        picture(f"set/{('train', 'car')[number % 2]}/{number}.png", number, mode="L")
    data = load(ImageFolder(path="set", image_size=4))
    assert (data.spec.classes, data.train.inputs.shape) == (("car", "train"), (8, 1, 4, 4))
    Path("set/car/torn.jpg").write_text("no image")
    with pytest.raises(InputError, match=r"torn\.jpg cannot be read"):
        load(ImageFolder(path="set"))


@pytest.mark.slow
def test_the_cifar_sample_trains_from_a_folder(reference_data, run):
    with tarfile.open(reference_data / "cifar10-sample.tar.gz") as archive:
        archive.extractall("sample", filter="data")
    root = next(Path("sample").rglob("train")).parent
    keys = {"data.name": "folder", "data.path": root, "data.train_size": 2000, "rounds": 5}
    assert run(keys | {"client.lr": 0.01}).summary["test_accuracy"] > 0.25


def test_synthetic_rows_follow_their_three_distributions():
    inputs = load(Synthetic(samples=3000, features=10, test_fraction=0)).train.inputs
    for third, law in enumerate([stats.norm(), stats.t(5), stats.uniform(-5, 10)]):
        assert stats.kstest(inputs[third::3].flatten(), law.cdf).pvalue > 0.01


def test_a_linear_model_reaches_the_noise_of_the_synthetic_data(run):
    summary = run({"data.name": "synthetic", "model.name": "linear", "rounds": 5}).summary
    assert summary["test_rmse"] == pytest.approx(0.1, rel=0.15)


def test_splits_are_disjoint_and_scaled_by_the_training_samples_alone():
    values = torch.arange(100.0)[:, None] + 1e6
    source = DataFunction.wrapping(lambda: (values, values))
    data = load(source(validation_fraction=0.25, standardize=True))
    parts = [data.train, data.held_out["validation"], data.held_out["test"]]
    assert [len(part) for part in parts] == [60, 20, 20]
    assert torch.equal(torch.cat([part.inputs for part in parts]).sort(dim=0).values, values)
    for scaled in data.spec.prepare(data.train, torch.float64).tensors:
        assert (scaled.mean(), scaled.std(correction=0)) == pytest.approx((0, 1), abs=1e-9)


def test_unscaled_images_lie_between_0_and_1():
    data = load(Digits(standardize=False))
    inputs = data.spec.prepare(data.train, torch.float32).inputs
    assert (inputs.min(), inputs.max()) == (0, 1)


class Pairs(Dataset):
    def __len__(self):
        return 90

    def __getitem__(self, index):
        inputs, labels = blobs()
        return inputs[index].numpy(), int(labels[index])


@pytest.mark.parametrize(
    ("result", "test_size"),
    [
        (blobs(), 0),
        (tuple(tensor.numpy() for tensor in blobs()), 0),
        (tuple(tensor.tolist() for tensor in blobs()), 0),
        (TensorDataset(*blobs()), 0),
        (Pairs(), 0),
        ((blobs(), blobs(9)), 9),
        ((*blobs(), *blobs(9)), 9),
        ((Pairs(), TensorDataset(*blobs(9))), 9),
        ({"train": Pairs(), "test": blobs(9)}, 9),
    ],
)
def test_every_form_of_a_functions_result_is_read(result, test_size):
    data = load(DataFunction.wrapping(lambda: result)(test_fraction=0))
    torch.testing.assert_close(data.spec.prepare(data.train, torch.float32).tensors, blobs())
    assert len(data.held_out.get("test", ())) == test_size


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "returned a NoneType"),
        ((torch.ones(3, 2), torch.ones(4)), "3 inputs and 4 targets"),
        ((torch.tensor([0, torch.nan]), torch.ones(2)), "input 1 is not finite"),
        ((torch.ones(2), torch.tensor([-1, 1])), "from 0 up"),
    ],
)
def test_a_functions_bad_result_is_refused(result, message):
    with pytest.raises(InputError, match=message):
        load(DataFunction.wrapping(lambda: result)())


@pytest.mark.parametrize("key", ["validation", "val"])
def test_a_functions_validation_set_is_used_and_other_keys_are_mentioned(key, caplog):
    result = {"train": blobs(), key: blobs(6), "ward": [0, 1] * 45, "notes": "from May"}
    data = load(DataFunction.wrapping(lambda: result)(test_fraction=0, validation_fraction=0.5))
    assert len(data.train) == 90
    assert torch.equal(data.held_out["validation"].inputs, blobs(6)[0])
    assert "not using the data's 'ward', 'notes'" in caplog.text
    assert 'partition.column = "ward"' in caplog.text
    assert "data.validation_fraction has no effect" in caplog.text


@pytest.mark.parametrize(
    "clients",
    [
        ["3.1", "3.10", "4"],
        ["Ab", "aB", "b"],
        [-1, 2**63, 2**63 + 1],
        list(torch.tensor([2, 9, 10])),
    ],
)
def test_a_functions_different_clients_stay_apart(clients):
    source = DataFunction.wrapping(lambda: {"train": blobs(), "ward": clients * 30})
    data = load_dataset(source(test_fraction=0), Wanted(column="ward"))
    assert data.groups.tolist() == [0, 1, 2] * 30


def test_test_inputs_in_other_units_than_the_training_inputs_are_refused():
    pixels, labels = torch.ones(4, 3, dtype=torch.uint8), torch.arange(4) % 2
    with pytest.raises(InputError, match="only uint8 is divided by 255"):
        load(DataFunction.wrapping(lambda: (pixels, labels, pixels / 255, labels))())
