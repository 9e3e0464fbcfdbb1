from pathlib import Path

import pytest
import torch
from fedsim.attacks import attack, infer_membership
from safetensors.torch import load_file
from torch import nn

SMALL = {"rounds": 1, "data.train_size": 8, "partition.clients": 2, "client.batch_size": 2}
SMALL |= {"client.lr": 0.01, "record.clients": [0], "record.truth": True}


class Text(nn.Module):
    def __init__(self, padding=None):
        super().__init__()
        self.positions, self.words = nn.Embedding(6, 8), nn.Embedding(300, 8, padding)
        self.head = nn.Linear(8, 2)

    def forward(self, tokens):
        vectors = self.positions(torch.arange(6).to(tokens)) + 3 * self.words(tokens)
        return self.head((vectors / 3).tanh().mean(dim=1))


def true_tokens(folder):
    return load_file(folder / "truth/round-1-client-0.safetensors")["inputs"]


@pytest.mark.parametrize(
    "keys",
    [{}, {"client.weight_decay": 0.01, "strategy.name": "fedprox"}, {"client.optimizer": "adam"}],
)
def test_the_words_that_a_client_used(keys, run):
    torch.manual_seed(0)
    model, data = Text(), (torch.randint(300, (12, 6)), torch.arange(12) % 2)
    folder = run(SMALL | keys, model=model, data=data).folder
    result = attack(folder, model=model, quiet=True)
    assert result["words"] == true_tokens(folder).unique().tolist()
    assert (result["word_precision"], result["word_recall"]) == (1, 1)
    assert "ordered_words" not in result
    assert sum(result["label_counts"].values()) == 4


def test_padding_is_no_word_and_takes_no_place(run):
    torch.manual_seed(0)
    model, data = Text(padding=1), (torch.tensor([[7, 9, 7, 4, 1, 1]] * 12), torch.arange(12) % 2)
    folder = run(SMALL | {"partition.clients": 8}, model=model, data=data).folder
    result = attack(folder, model=model, quiet=True)
    assert (result["words"], result["ordered_words"]) == ([4, 7, 9], [7, 9, 7, 4])
    assert (result["word_recall"], result["word_order"]) == (1, 1)


def test_labels_are_not_claimed_where_none_are_given(run):
    model = nn.Sequential(nn.Embedding(300, 2), nn.AvgPool2d((6, 1)), nn.Flatten())
    data = torch.arange(72).view(12, 6), torch.arange(12) % 2
    result = attack(run(SMALL, model=model, data=data).folder, model=model, quiet=True)
    assert "labels" not in result["threat_model"]
    assert "label_counts" not in result


def reviews(run, keys, vocabulary=60):
    words = torch.randint(vocabulary, (80, 24), generator=torch.Generator().manual_seed(0)).tolist()
    lines = (" ".join(f"w{chr(97 + n % 26)}{chr(97 + n // 26)}" for n in text) for text in words)
    rows = "".join(f"{line},{n % 2}\n" for n, line in enumerate(lines))
    Path("texts.csv").write_text("text,label\n" + rows)
    data = {"name": "text", "path": "texts.csv", "length": 32, "test_fraction": 0.8}
    keys = {"data": data, "model.name": "transformer", "client.optimizer": "sgd"} | keys
    return run(SMALL | keys).folder


def test_one_text_comes_back_in_order(run):
    folder = reviews(run, {"partition.clients": 16, "client.epochs": 2})
    result = attack(folder, quiet=True)
    assert result["ordered_text"] + "," in Path("texts.csv").read_text()
    assert result["ordered_words"] == true_tokens(folder)[0, :24].tolist()
    assert 0 not in result["words"]
    assert (result["word_recall"], result["word_order"], result["label_accuracy"]) == (1, 1, 1)
    assert result["blind_scores"]["word_order"] < 0.3


def test_membership_of_texts(run):
    assert infer_membership(reviews(run, {"partition.clients": 4}, 600), quiet=True)["auc"] > 0.95
