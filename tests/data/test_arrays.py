""".npz files and LEAF's JSON give the samples that were saved in them."""

import csv
import gzip
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import invoke

import fedsim
from fedsim import InputError
from fedsim.data.dataset import load_dataset
from fedsim.data.source import Wanted
from fedsim.data.sources.npz import Npz
from fedsim.experiments.runs.experiment import split_data
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import check_scenario

X, Y = np.arange(24.0).reshape(12, 2), np.arange(12) % 3
BY_COLUMN = {"kind": "column"}


def read(name, path, partition=None, **options):
    data = {"name": name, "path": str(path), "test_fraction": 0} | options
    partition = {"clients": 1} if partition is None else partition
    return split_data(check_scenario(Draft.read({"data": data, "partition": partition}), {}))


def lists(samples):
    return [values.tolist() for values in samples.tensors]


def save(path, **arrays):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("wb") as file:
        np.savez(file, **arrays)


def save_leaf(path, users, encoding="utf-8", **style):
    content = {
        "users": list(users),
        "num_samples": [len(y) for _, y in users.values()],
        "user_data": {user: {"x": x, "y": y} for user, (x, y) in users.items()},
    }
    text = json.dumps(content, default=np.ndarray.tolist, **style).encode(encoding)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(gzip.compress(text) if str(path).endswith(".gz") else text)


@pytest.mark.parametrize(
    "names",
    [
        "x_train y_train x_test y_test",
        "train_images train_labels test_images test_labels",
        "Xtrain Ytrain Xtest Ytest",
        "trainX trainY testX testY",
        "data target test-data test-target",
    ],
)
def test_the_usual_names_of_arrays(names):
    save("a.npz", **dict(zip(names.split(), (X[:9], Y[:9], X[9:], Y[9:]), strict=True)))
    data, _, _ = read("npz", "a.npz")
    assert lists(data.train) == [X[:9].tolist(), Y[:9].tolist()]
    assert lists(data.held_out["test"]) == [X[9:].tolist(), Y[9:].tolist()]


@settings(max_examples=40)
@given(
    input_type=st.sampled_from(["f2", "f4", ">f8", "i1", ">i4", "u2", "u8", "i8"]),
    order=st.sampled_from("CF"),
    labels=st.sampled_from(
        [
            Y,
            Y.astype("u1")[:, None],
            Y.astype(">u4"),
            np.eye(3)[Y],
            np.eye(3, dtype=bool)[Y],
            np.array(["a", "b", "c"])[Y],
            np.array([b"a", b"b", b"c"])[Y][:, None],
        ]
    ),
    write=st.sampled_from([np.savez, np.savez_compressed]),
)
def test_the_samples_do_not_depend_on_how_they_were_stored(input_type, order, labels, write):
    write("a.npz", x=np.asarray(X, input_type, order), y=labels)
    data, _, _ = read("npz", "a.npz")
    assert lists(data.train) == [X.tolist(), Y.tolist()]
    assert (data.spec.kind, len(data.spec.classes)) == ("tensor", 3)


IMAGES = np.random.default_rng(0).integers(0, 256, (12, 3, 6, 5), np.uint8)


@pytest.mark.parametrize(
    ("stored", "options", "channels"),
    [
        (IMAGES, {}, 3),
        (IMAGES.transpose(0, 2, 3, 1), {}, 3),
        (IMAGES.transpose(0, 2, 3, 1).astype("f4"), {}, 3),
        (IMAGES[:, 0], {}, 1),
        (IMAGES[:, 0, :, :, None], {}, 1),
        (IMAGES[:, 0].astype("f4"), {"shape": [1, 6, 5]}, 1),
        (IMAGES.reshape(12, -1), {"shape": [3, 6, 5]}, 3),
        (IMAGES.transpose(0, 2, 3, 1).reshape(12, -1), {"shape": [6, 5, 3]}, 3),
    ],
)
def test_images_get_their_channels_first(stored, options, channels):
    save("a.npz", images=stored, labels=Y)
    data, _, _ = read("npz", "a.npz", **options)
    assert (data.spec.kind, lists(data.train)[0]) == ("image", IMAGES[:, :channels].tolist())


def test_the_place_of_the_channels_can_be_stated():
    save("a.npz", x=IMAGES, y=Y)
    assert read("npz", "a.npz", channels="last")[0].spec.input_shape == (5, 3, 6)
    save("a.npz", x=IMAGES.transpose(0, 2, 3, 1), y=Y)
    assert read("npz", "a.npz", channels="first")[0].spec.input_shape == (6, 5, 3)


@pytest.mark.parametrize(
    "layout",
    ["{split}/{site}.npz", "{site}_{split}.npz", "{split}-{site}.NPZ", "{site}/{split}.npz", None],
)
def test_a_folder_has_a_file_for_each_client_with_its_own_test_samples(layout):
    sites = {"site10": np.arange(4), "site2": np.arange(4, 8), "contest": np.arange(8, 12)}
    for site, (*train, test) in sites.items():
        if layout is None:
            arrays = {"x": X[train], "y": Y[train], "x_test": X[[test]], "y_test": Y[[test]]}
            save(f"all/{site}.npz", **arrays)
        for split, rows in (("train", train), ("Test", [test])) if layout else ():
            save(Path("all", layout.format(split=split, site=site)), x=X[rows], y=Y[rows])
    Path("all/._site2.npz").write_text("as macOS leaves it")
    data, owners, _ = read("npz", "all", BY_COLUMN)
    assert sorted(data.group_names) == sorted(sites)
    for client, site in enumerate(data.group_names):
        own_test = data.by_client["test"].share(np.array([client])).samples
        assert data.train.inputs[owners == client].tolist() == X[sites[site][:3]].tolist()
        assert own_test.inputs.tolist() == X[sites[site][3:]].tolist()


def test_a_test_file_beside_the_clients_files_is_the_servers(caplog):
    for name, rows in {"a": slice(4), "b": slice(4, 8), "global_test": slice(8, 12)}.items():
        save(f"all/{name}.npz", x=X[rows], y=Y[rows])
    data, _, clients = read("npz", "all", BY_COLUMN)
    assert (clients, data.by_client, lists(data.held_out["test"])[0]) == (2, {}, X[8:].tolist())
    read("npz", "all")
    assert "To make 2 clients" in caplog.text


def test_an_array_names_the_clients_and_one_that_is_not_used_is_mentioned(caplog):
    save("a.npz", a=X, b=Y, site=np.array([b"north", b"south"])[Y % 2], age=Y)
    data, owners, _ = read("npz", "a.npz", BY_COLUMN | {"column": "site"}, input="a", target="b")
    assert (data.group_names, owners.tolist()) == (("north", "south"), (Y % 2).tolist())
    assert "not using the array age." in caplog.text


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize(
    ("arrays", "options", "complaint"),
    [
        ({"data": {"x": Trap()}}, {}, "holds Python objects"),
        ({"x": X, "y": np.array([Trap()] * 12)}, {}, "'y' in .* holds Python objects"),
        ({"arr_0": X, "arr_1": Y}, {}, "data.input: .* one of: arr_0, arr_1"),
        ({"x": X, "images": X, "y": Y}, {}, "data.input: .* does not show"),
        ({"x": X, "y": Y}, {"target": "z"}, "data.target: .* has no array 'z'"),
        ({"x": X, "x_train": X, "y": Y}, {}, "both 'x' and 'x_train'"),
        ({"x": X, "y": Y, "x_test": X}, {}, "only inputs or only targets for the split 'test'"),
        ({"x_test": X, "y_test": Y}, {}, "no training samples"),
        ({"x": X.T, "y": Y}, {}, "a row for each sample"),
        ({"x": np.where(X == 7, np.nan, X), "y": Y}, {}, "row 3 of the inputs"),
        ({"x": X * 1j, "y": Y}, {}, "complex128"),
        ({"x": X, "y": Y, "x_val": X.astype("u1"), "y_val": Y}, {}, "Save them alike"),
        ({"x": IMAGES.transpose(0, 2, 3, 1), "y": Y}, {"shape": [3, 6, 5]}, "data.shape"),
        ({"x": X, "y": Y}, {"channels": "last"}, "data.channels"),
        ({"x": X / 2, "y": Y}, {"token_ids": True}, "data.token_ids"),
    ],
)
def test_arrays_that_are_unclear_or_pickled_are_refused(arrays, options, complaint):
    save("a.npz", **arrays)
    with pytest.raises(InputError, match=complaint):
        read("npz", "a.npz", **options)
    assert not Path("sprung").exists()


def test_a_file_that_is_no_archive_of_arrays_is_refused():
    save("whole.npz", x=X, y=Y)
    whole = Path("whole.npz").read_bytes()
    with zipfile.ZipFile("whole.npz") as source, zipfile.ZipFile("lying.npz", "w") as lying:
        lying.writestr(
            "x.npy", source.read("x.npy").replace(b"(12, 2), }         ", b"(9999999999, 9999)}")
        )
        lying.writestr("y.npy", source.read("y.npy"))
    flipped = whole[:200] + b"\xff" + whole[201:]
    for content in (
        b"",
        whole[:300],
        flipped,
        pickle.dumps(Trap()),
        Path("lying.npz").read_bytes(),
    ):
        Path("a.npz").write_bytes(content)
        with pytest.raises(InputError, match=r"a\.npz cannot be read"):
            read("npz", "a.npz")
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("suffix", "style"),
    [("", {}), (".gz", {"indent": 2}), ("", {"encoding": "utf-16", "ensure_ascii": False})],
)
def test_leafs_folders_give_each_user_its_samples(suffix, style):
    def name(split, number):
        return f"femnist/data/{split}/all_data_{number}_niid_0_keep_0_{split}_9.json{suffix}"

    save_leaf(name("train", 0), {"Zoë": (X[:4], Y[:4]), "idle": ([], [])}, **style)
    save_leaf(name("train", 1), {"Al": (X[4:9].astype(int), Y[4:9])}, **style)
    save_leaf(name("test", 0), {"Al": (X[9:11], Y[9:11]), "Zoë": (X[11:], Y[11:])}, **style)
    save_leaf("femnist/data/all_data/all_data_0.json", {"Al": (X, Y)})
    data, owners, _ = read("leaf", "femnist", {})
    assert (data.group_names, owners.tolist()) == (("Al", "Zoë"), [0] * 5 + [1] * 4)
    assert lists(data.train) == [np.roll(v[:9], 5, axis=0).tolist() for v in (X, Y)]
    assert lists(data.by_client["test"].share(np.array([1])).samples) == [[[22, 23]], [2]]


def test_leafs_windows_of_characters_keep_their_spaces():
    line = "to be or not to be " * 3
    windows = [line[start : start + 5] for start in range(50)], list(line[5:55])
    save_leaf("plays.json", {"HAMLET": windows})
    data, _, _ = read("leaf", "plays.json", {})
    texts = ["".join(data.spec.vocabulary[i] for i in row) for row in data.train.inputs.tolist()]
    assert (texts, [data.spec.classes[k] for k in data.train.targets]) == windows


def test_of_a_tweet_only_the_text_is_read():
    def tweet(text):
        return ["1467810369", "Mon Apr 06 22:19:45 PDT 2009", "NO_QUERY", "kim", text, "training"]

    save_leaf("tweets.json", {"kim": ([tweet("Lovely day"), tweet("awful day")], [1, 0])})
    data, _, _ = read("leaf", "tweets.json", {}, length=3)
    assert (data.spec.vocabulary, data.spec.classes) == (("", "day", "awful", "lovely"), ("0", "1"))
    assert lists(data.train) == [[[3, 1, 0], [2, 1, 0]], [1, 0]]


@pytest.mark.parametrize(
    ("other", "options", "complaint"),
    [
        ({"a": (X, Y)}, {}, "'a' is in both"),
        ({"b": (X, Y[1:])}, {}, r"\(user 'b'\) has inputs of shape \[12, 2\]"),
        ({"b": ([[1, 2], [3]], [0, 1])}, {}, "differ in length"),
        ({"b": ([[1, None]], [0])}, {}, "hold null"),
        ({"b": ([[1, 1e300]], [0])}, {}, "not finite"),
        ({"b": (["000001.jpg"], [0])}, {}, "names of images"),
        ({"b": (["some words"], [0])}, {}, "real numbers"),
        ({"b": (X, Y)}, {"length": 5}, "data.length"),
        ('{"users": ["b"], "user_da', {}, "not JSON"),
        ("[" * 10**5, {}, "not JSON"),
        ('{"user_data": {"b": [1]}}', {}, "not in LEAF's layout"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_faulty_leaf_file_is_named(other, options, complaint):
    save_leaf("all/0.json", {"a": (X, Y)})
    if isinstance(other, str):
        Path("all/1.json").write_text(other)
    else:
        save_leaf("all/1.json", other)
    with pytest.raises(InputError, match=complaint):
        read("leaf", "all", {}, **options)


def test_a_run_on_arrays_resumes_to_the_same_model(run):
    save("a.npz", x=IMAGES.transpose(0, 2, 3, 1), y=np.array(["cat", "dog", "eel"])[Y])
    keys = {"rounds": 2, "data.name": "npz", "data.path": "a.npz", "partition.clients": 2}
    resumed = fedsim.resume(run(keys, stop_after=1).folder, quiet=True)
    assert resumed.summary["test_loss"] == run(keys).summary["test_loss"]


def test_a_device_with_one_class_gets_the_federations_number_for_it():
    save("all.npz", x=IMAGES, y=np.array(["cat", "dog", "eel"])[Y])
    save("own.npz", x=IMAGES.transpose(0, 2, 3, 1), y=["Eel"] * 12)
    wanted = Wanted(spec=read("npz", "all.npz")[0].spec)
    own = load_dataset(Npz(path="own.npz", test_fraction=0), wanted)
    assert lists(own.train) == [IMAGES.tolist(), [2] * 12]


def predicted(folder, path):
    result = invoke("predict", folder, path)
    assert result.exit_code == 0, result.stderr
    return list(csv.DictReader(result.stdout.splitlines()))


@pytest.mark.parametrize("name", ["npz", "leaf"])
def test_predict_reads_the_training_file_as_training_did(name, run):
    flat = IMAGES.transpose(0, 2, 3, 1).reshape(12, -1) / 255
    keys = {"data.name": name, "data.shape": [6, 5, 3], "data.standardize": False}
    if name == "npz":
        save(
            path := "a.npz", scans_train=flat[:9], y_train=Y[:9], scans_test=flat[9:], y_test=Y[9:]
        )
        keys |= {"data.input": "scans", "partition.clients": 2}
    else:
        save_leaf(path := "a.json", {"b": (flat[:9], Y[:9]), "a": (flat[9:], Y[9:])})
    result = run(keys | {"data.path": path, "rounds": 1})
    wanted = result.model(torch.tensor(IMAGES / 255).float()).softmax(dim=1).amax(dim=1).tolist()
    np.save("last.npy", flat.reshape(12, 6, 5, 3))
    for file in ("last.npy", path):
        rows = predicted(result.folder, file)
        assert [float(row["probability"]) for row in rows] == pytest.approx(wanted, abs=1e-5)
    assert list(rows[-1].values())[:2] == [{"npz": "scans_test", "leaf": "a"}[name], "2"]


@pytest.mark.parametrize("exports", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_leafs_characters_stay_characters_when_the_model_is_used(exports, run):
    windows = ["aab", "b  ", "ccc"] * 9, ["a", "b", " "] * 9
    save_leaf("a.json", {"u": windows})
    keys = {"data.name": "leaf", "data.path": "a.json", "model.name": "transformer", "rounds": 30}
    result = run(keys)
    folder = result.folder
    assert result.summary["test_accuracy"] == 1
    assert [row["prediction"] for row in predicted(folder, "a.json")] == windows[1]
    if exports:
        assert invoke("export", folder, "--out=out").exit_code == 0
        printed = subprocess.check_output([sys.executable, "out/predict.py", "a.json"], text=True)
        assert [cell for (cell,) in csv.reader(printed.splitlines())] == windows[1]
