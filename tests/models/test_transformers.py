from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from fedsim.attacks import attack
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from scipy.spatial import ConvexHull
from support import REPOSITORY, assert_agree, checkpoint, invoke, weights, write_reviews
from torch import nn

import fedsim
from fedsim import InputError
from fedsim.experimental import hardmax_dynamics, leaders


def test_three_tokens_with_a_late_leader():
    states = hardmax_dynamics([[-1, 1], [0, 3], [12, 4]], 0.5, 120)
    np.testing.assert_allclose(states[1], [[-2 / 3, 5 / 3], [4, 10 / 3], [12, 4]])
    np.testing.assert_allclose(states[-1], [[-2 / 3, 5 / 3], [12, 4], [12, 4]])
    assert leaders(states) == {2: 0, 0: 1}


def test_tokens_may_end_on_a_face_between_leaders():
    corners = [[1, 1], [1, -1], [-1, 1], [-1, -1]]
    states = hardmax_dynamics([*corners, [0.5, 0], [-0.5, 0]], 0.5, 60)
    np.testing.assert_allclose(states[-1], [*corners, [1, 0], [-1, 0]], atol=1e-9)
    assert sorted(leaders(states)) == [0, 1, 2, 3]


def test_equal_tokens_are_one_leader_but_weigh_twice():
    states = hardmax_dynamics([[1, 1], [1, 1], [1, -1], [0.5, 0]], 1.0, 1)
    np.testing.assert_allclose(states[1, 3], [0.75, 1 / 6])
    assert leaders(states[:1]) == {0: 0, 2: 0}


@settings(max_examples=20)
@given(st.integers(4, 20), st.integers(2, 3), st.floats(0.3, 5), st.integers(0, 2**31))
def test_invariants_of_the_dynamics(count, dimension, alpha, seed):
    random = np.random.default_rng(seed)
    root = random.normal(size=(dimension, dimension))
    metric = root @ root.T + np.eye(dimension)
    states = hardmax_dynamics(random.normal(size=(count, dimension)), alpha, 150, metric)
    found, z = leaders(states, metric), states.numpy()
    assert np.diff(np.einsum("tnd,de,tne->tn", z, metric, z), axis=0).min() > -1e-9
    for before, after in pairwise(z[:4]):
        faces = ConvexHull(before, qhull_options="QJ").equations
        assert (after @ faces[:, :-1].T + faces[:, -1]).max() < 1e-7
    assert all(np.allclose(z[layer:, token], z[layer, token]) for token, layer in found.items())
    assert np.linalg.norm(z[-1][:, None] - z[-1, list(found)], axis=2).min(axis=1).max() < 1e-6


def test_a_metric_that_is_not_positive_definite_is_refused():
    with pytest.raises(InputError, match="positive definite"):
        hardmax_dynamics([[1, 0]], 1, 1, [[1, 0], [0, -1]])


@pytest.fixture
def texts():
    write_reviews(Path("reviews.csv"))
    data = {"name": "text", "path": "reviews.csv", "length": 12}
    return {"data": data, "partition.kind": "quantity", "partition.clients": 3, "rounds": 3}


@pytest.mark.parametrize("strategy", ["fedavg", "fedadmm-insa", "isgd"])
@pytest.mark.parametrize(
    "model", [{"name": "transformer"}, {"name": "hardmax-transformer"}], ids=str
)
def test_both_learn_under_each_method_and_batched_equals_the_loop(model, strategy, texts, run):
    keys = texts | {"strategy.name": strategy, "client": {"batch_size": 10, "lr": 0.1, "epochs": 2}}
    keys |= {
        "model": model | ({"layers": 2, "temperature": 0.1} if "hardmax" in model["name"] else {})
    }
    batched, loop = (run(keys | {"runtime.backend": name}) for name in ("vmap", "loop"))
    assert_agree(batched.folder, loop.folder, 1e-4)
    assert batched.metrics[-1]["test_loss"] < batched.metrics[0]["test_loss"]


class Textbook(nn.Module):
    """Its mean takes in the padding, which PyTorch's evaluation sets to zero."""

    def __init__(self, rows=100, masks_mean=False):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
        self.embedding, self.encoder = nn.Embedding(rows, 4), nn.TransformerEncoder(layer, 1)
        self.head, self.masks_mean = nn.Linear(4, 2), masks_mean

    def forward(self, ids):
        states = self.encoder(self.embedding(ids), src_key_padding_mask=ids == 0)
        count = (ids != 0).sum(dim=1, keepdim=True) if self.masks_mean else ids.shape[1]
        return self.head(states.sum(dim=1) / count)


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_with_a_padding_mask_is_compiled_and_scored_as_in_pytorch(texts, run):
    keys, model = texts | {"rounds": 1}, Textbook()
    fast, loop = (run(keys | {"runtime.backend": n}, model=model) for n in ("compiled", "loop"))
    assert_agree(fast.folder, loop.folder, 1e-5)
    assert fast.summary["test_loss"] == pytest.approx(loop.summary["test_loss"], abs=1e-5)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_module_that_fails_on_some_text_is_refused_before_round_1(texts, run):
    with pytest.raises(InputError, match="give its embedding 6 rows"):
        run(texts | {"data.words": 5}, model=Textbook(rows=5))
    with Path("reviews.csv").open("a") as file:
        file.write(f"\nIt is what it is,{Path('reviews.csv').read_text().split(',')[-1]}")
    with pytest.raises(InputError, match="all padding"):
        run(texts, model=Textbook(masks_mean=True))


def test_a_verdict_is_explained_by_the_words_that_carry_it(texts, run):
    client = {"optimizer": "adam", "lr": 0.05, "batch_size": 10}
    result = run(texts | {"model.name": "hardmax-transformer", "client": client})
    assert result.summary["test_accuracy"] > 0.95
    assert {"great", "awful"} <= set(list(result.summary["model"]["leaders"])[:5])
    for picture in ("explanation.png", "explanation-2.png"):
        shown = invoke("explain", result.folder, "The plot was AWFUL, Zorro!").stdout
        assert (result.folder / picture).exists()
    for words in ("verdict negative", "tokens 2", "the, was, zorro", "awful 0 negative"):
        assert words in " ".join(shown.split())
    assert "No word of the text" in invoke("explain", result.folder, "Zorro").stderr


@pytest.mark.parametrize("name", ["transformer", "hardmax-transformer"])
def test_padding_changes_nothing(name, texts, run):
    model = run(texts | {"model.name": name, "rounds": 0}).model
    ids = torch.tensor([[3, 1, 4, *[0] * 9]])
    before = model(ids)
    model.embedding.weight.data[0] += 5
    torch.testing.assert_close(model(ids), before)


def test_a_recorded_update_gives_its_words_away(texts, run):
    result = attack(run(texts | {"rounds": 1, "record.clients": [0]}).folder, quiet=True)
    assert {"great", "awful"} <= set(result["text"])


@pytest.mark.xdist_group("transformers")
def test_only_the_head_of_a_pretrained_model_travels_or_is_stored(run, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    from huggingface_hub import try_to_load_from_cache

    if not try_to_load_from_cache("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"):
        pytest.skip("run `hf download sentence-transformers/all-MiniLM-L6-v2` first")
    Path("data").mkdir()
    for split in ("train", "test"):
        write_reviews(Path(f"data/{split}.csv"), 40, ("0", "1"))
    keys = {"data.path": "data", "data.tokens": 12, "partition.clients": 2, "client.lr": 0.1}
    result = run(keys, REPOSITORY / "examples/frozen_body.toml")
    assert result.summary["test_accuracy"] > 0.9
    stored = checkpoint(result.folder)
    assert max(tensor.numel() for tensor in stored.values()) == 2 * 770
    start, end = load_file(result.folder / "start.safetensors"), weights(result.folder)
    assert {n for n in end if not torch.equal(start[n], end[n])} == {"head.weight", "head.bias"}
    assert fedsim.load_model(result.folder).head.weight.equal(end["head.weight"])


@pytest.mark.slow
@pytest.mark.parametrize(("scenario", "least"), [("hardmax-imdb", 0.79), ("hardmax-imdb-16", 0.85)])
def test_the_hardmax_transformer_learns_imdb(scenario, least, run, reference_data):
    keys = {"data.path": reference_data / "imdb", "server.evaluate_every": 0}
    summary = run(keys, scenario).summary
    assert summary["test_accuracy"] >= least
    assert len({"bad", "great", "worst", "excellent", "best"} & {*summary["model"]["leaders"]}) >= 3
