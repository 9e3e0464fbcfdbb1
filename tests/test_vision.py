"""torchvision's and timm's data, transforms and models, against those libraries' own results."""

import hashlib
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from plain_loops import descended
from safetensors.torch import load_file, save_file
from support import assert_identical, weights, write_mnist
from torch.nn import functional

import fedsim
from fedsim.data.augmentation import Augmentation
from fedsim.data.samples import Collated
from fedsim.data.spec import DataSpec, Scaling
from fedsim.experiments.runs.experiment import split_data
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import check_scenario

pytestmark = pytest.mark.vision

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 3, 32, 32), dtype=np.uint8)
IMAGES, LABELS = torch.from_numpy(PIXELS), torch.arange(12) % 3
ONE_CLIENT = {"partition.clients": 1, "client.batch_size": "full", "rounds": 2, "client.lr": 0.01}
RESNET = "timm:resnet18.a1_in1k"


def loaded(name, **options):
    section = {"name": f"torchvision:{name}", "path": "root", **options}
    return split_data(check_scenario(Draft.read({"data": section}), {}))[0]


def md5(path):
    return hashlib.md5(Path(path).read_bytes()).hexdigest()


def test_cifar100_is_unpickled_only_with_its_published_checksum(monkeypatch):
    from torchvision.datasets import CIFAR100

    (folder := Path("root/cifar-100-python")).mkdir(parents=True)
    batch = {"data": PIXELS.reshape(12, -1), "fine_labels": LABELS.tolist()}
    names = [f"class {number}" for number in range(100)]
    for name, content in {
        "train": batch,
        "test": batch,
        "meta": {"fine_label_names": names},
    }.items():
        (folder / name).write_bytes(pickle.dumps(content))
    with pytest.raises(fedsim.InputError, match="Put the published files there"):
        loaded("CIFAR100")
    for split in ("train", "test"):
        monkeypatch.setattr(CIFAR100, f"{split}_list", [[split, md5(folder / split)]])
    monkeypatch.setitem(CIFAR100.meta, "md5", md5(folder / "meta"))
    data = loaded("CIFAR100")
    torch.testing.assert_close(data.train.tensors, (IMAGES, LABELS))
    assert data.spec.classes == tuple(names)


def test_svhn_calls_its_tenth_class_zero(monkeypatch):
    from scipy.io import savemat
    from torchvision.datasets import SVHN

    Path("root").mkdir()
    for split in ("train", "test"):
        file = f"root/{split}_32x32.mat"
        savemat(file, {"X": PIXELS.transpose(2, 3, 1, 0), "y": np.arange(12)[:, None] % 10 + 1})
        monkeypatch.setitem(SVHN.split_list, split, ["", Path(file).name, md5(file)])
    torch.testing.assert_close(loaded("SVHN").train.tensors, (IMAGES, torch.arange(1, 13) % 10))


def test_emnist_by_its_subset():
    import gzip

    images, _ = write_mnist(raw := Path("root/EMNIST/raw"))
    for file in list(raw.iterdir()):
        name = f"emnist-balanced-{file.stem.replace('t10k', 'test')}"
        (raw / name).write_bytes(gzip.decompress(file.read_bytes()))
    data = loaded("emnist", subset="balanced")
    assert torch.equal(data.train.inputs[:, 0], torch.from_numpy(images))
    assert len(data.spec.classes) == 47


def test_a_torchvision_transform_sees_pixels_and_draws_for_each_image():
    spec = DataSpec(
        kind="image", input_shape=(3, 32, 32), input_scaling=Scaling(mean=(0.5,), std=(0.25,))
    )
    inputs = (IMAGES[:1].repeat(200, 1, 1, 1) / 255 - 0.5) / 0.25
    given = [{"name": "torchvision:RandomInvert", "p": 0.25}]
    augmentation = Augmentation.of(given, spec, Collated(inputs[:2], LABELS[:2]))
    changed = augmentation.of_batch(inputs.clone(), np.uint64(0))
    is_same, is_inverted = (
        (changed - sign * inputs).flatten(1).norm(dim=1) < 1e-3 for sign in (1, -1)
    )
    assert (is_same ^ is_inverted).all()
    assert 30 < is_inverted.sum() < 70


def test_a_dataset_with_torchvisions_random_transforms_resumes_to_the_same_bits(run):
    from torchvision import datasets
    from torchvision.transforms import v2

    write_mnist(Path("root/MNIST/raw"))
    for file in list(Path("root/MNIST/raw").iterdir()):
        datasets.utils.extract_archive(str(file))
    transform = v2.Compose([v2.RandomCrop(28, 2), v2.ToImage(), v2.ToDtype(torch.float32, True)])
    data, keys = datasets.MNIST("root", transform=transform), {"rounds": 2, "partition.clients": 3}
    stopped = run(keys, data=data, stop_after=1)
    assert_identical(
        fedsim.resume(stopped.folder, data=data, quiet=True).folder, run(keys, data=data).folder
    )


def test_a_pretrained_resnet_is_timms_own_under_a_plain_loop(run):
    import timm

    keys = ONE_CLIENT | {"model.name": RESNET, "model.freeze": ["*", "!layer4.1", "!fc"]}
    data = ((IMAGES[:6], LABELS[:6]),) * 2
    head, result = run(keys | {"rounds": 0}, data=data).model.fc, run(keys, data=data)
    from fedsim.models.pretrained.hub import model_folder

    start = timm.create_model("resnet18.a1_in1k")
    start.load_state_dict(load_file(model_folder("timm/resnet18.a1_in1k")[0] / "model.safetensors"))
    start.requires_grad_(False).eval().layer4[1].requires_grad_().train()
    start.fc = head
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(start))
    inputs = torch.stack([transform(image / 255) for image in IMAGES[:6]])
    low, high = transform(torch.zeros(3, 32, 32)), transform(torch.ones(3, 32, 32))
    inputs = inputs.clamp(low, high)  # as a picture is, after cubic resizing
    wanted = descended(
        start,
        lambda m: functional.cross_entropy(m(inputs), LABELS[:6]),
        2,
        1,
        lambda p: torch.optim.SGD(p, 0.01),
    )
    torch.testing.assert_close(result.model.state_dict(), wanted.state_dict(), rtol=1e-3, atol=1e-4)
    assert "layer1.0.conv1.weight" not in load_file(result.folder / "model.safetensors")


def test_torchvisions_model_takes_weights_from_a_file_and_its_own_preprocessing(run, caplog):
    from torchvision import models

    published = models.resnet18().eval()
    save_file(published.state_dict(), "weights.safetensors")
    keys = ONE_CLIENT | {"model.name": "torchvision:resnet18", "rounds": 0}
    data = ((IMAGES, LABELS),) * 2
    result = run(keys | {"model.path": "weights.safetensors"}, data=data)
    published.fc = result.model.fc
    loss = functional.cross_entropy(
        published(models.ResNet18_Weights.DEFAULT.transforms()(IMAGES / 255)), LABELS
    )
    assert result.summary["test_loss"] == pytest.approx(loss.item(), rel=1e-4)
    run(keys | {"model.image_size": 32}, data=data)
    assert "starts untrained" in caplog.text


def test_an_image_model_of_transformers_gets_its_own_preprocessing(run):
    import transformers

    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    transformers.ViTModel(transformers.ViTConfig(image_size=48, **sizes)).save_pretrained("vit")
    processor = transformers.ViTImageProcessor(size={"height": 48, "width": 48})
    processor.save_pretrained("vit")
    result = run(
        ONE_CLIENT | {"model.name": "hf:vit", "model.lora": {}}, data=((IMAGES, LABELS),) * 2
    )
    loss = result.model(**processor(list(IMAGES), return_tensors="pt"), labels=LABELS).loss
    assert result.summary["test_loss"] == pytest.approx(loss.item(), rel=1e-3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.name": "timm:resnet18.a1_in1"}, "Did you mean 'resnet18.a1_in1k'"),
        ({"model.name": "torchvision:resnet81"}, "Did you mean 'resnet"),
        ({"model.name": "torchvision:resnet18", "model.weights": "BEST"}, "IMAGENET1K_V1"),
        ({"model.name": "torchvision:resnet18", "data.name": "moons"}, "grey or colour images"),
        ({"data.name": "torchvision:CIFAR1000"}, "Did you mean 'CIFAR100'"),
        ({"data.augment": ["torchvision:RandomRotate"]}, "Did you mean 'RandomRotation'"),
    ],
)
def test_a_mistake_is_named(keys, message, run):
    with pytest.raises(fedsim.InputError, match=message):
        run(keys)


def test_the_bundled_scenario_learns_resumes_and_runs_on_ray(reference_data, run):
    with tarfile.open(reference_data / "cifar10-sample.tar.gz") as archive:
        archive.extractall(filter="data")
    keys = {
        "data.name": "folder",
        "data.path": "cifar10-sample",
        "data.test_size": 300,
        "rounds": 2,
    }
    keys |= {"data.train_size": 1000, "partition.clients": 5, "partition.alpha": 10}
    unbroken = run(keys, "resnet18-cifar")
    assert unbroken.summary["test_accuracy"] > 0.3
    stopped = run(keys, "resnet18-cifar", stop_after=1)
    copy = shutil.copytree(stopped.folder, "copy")
    assert_identical(fedsim.resume(stopped.folder, quiet=True).folder, unbroken.folder)
    # Ray's workers add the updates in another order, and Adam would magnify that rounding in a
    # later round. So one round is compared, from the same start.
    on_ray = fedsim.resume(
        copy, overrides={"runtime.kind": "ray", "runtime.workers": 2}, quiet=True
    )
    torch.testing.assert_close(
        weights(on_ray.folder), weights(unbroken.folder), rtol=1e-6, atol=1e-6
    )
