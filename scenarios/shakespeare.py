"""The data of shakespeare.toml: speeches as windows of characters, each with the one after it."""

import math
import string
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedsim import InputError
from fedsim.data.samples import IGNORE_INDEX
from fedsim.data.tables.reading import read_table

_WINDOW, _TEST_SHARE = 80, 0.2
_PADDING, _UNKNOWN, _BEGIN, _END = 0, 87, 88, 89
_CHARACTERS = string.ascii_letters + string.digits + " \n\r!\"#$%&'()*,-./:;?@[]_"
_SYMBOLS = {character: symbol for symbol, character in enumerate(_CHARACTERS, 1)}


def speeches(path: str | None = None) -> dict[str, Any]:
    """The last fifth of each role's speeches are test samples. A role with only one is left out."""
    if path is None:
        raise InputError("data.path: name a table of speeches, with the columns client and text.")
    table, by_role = read_table(Path(path)), defaultdict(list)
    roles, texts = (table.columns[table.find(name, "data.path")] for name in ("client", "text"))
    for role, text in zip(roles, texts, strict=True):
        by_role[role].append(text)
    train, test, clients = [], [], []
    for role, own in by_role.items():
        if len(own) > 1:
            held = math.ceil(_TEST_SHARE * len(own))
            train.append(_windows(own[:-held]))
            test.append(_windows(own[-held:]))
            clients += [role] * len(train[-1])
    if not train:
        raise InputError(f"data.path: no client in {path} has two speeches. Give one a row.")
    return {
        "train": _shifted(torch.cat(train)),
        "test": _shifted(torch.cat(test)),
        "client": clients,
    }


def _windows(texts: list[str]) -> Tensor:
    """Each speech begins a window, and is padded to fill its last."""
    symbols: list[int] = []
    for text in texts:
        symbols += [_BEGIN, *(_SYMBOLS.get(character, _UNKNOWN) for character in text), _END]
        symbols += [_PADDING] * (-len(symbols) % (_WINDOW + 1))
    windows = torch.tensor(symbols).view(-1, _WINDOW + 1)
    return windows[windows[:, 1] != _PADDING]  # a lone last symbol has nothing to predict


def _shifted(windows: Tensor) -> tuple[Tensor, Tensor]:
    following = windows[:, 1:]
    return windows[:, :-1], following.masked_fill(following == _PADDING, IGNORE_INDEX)
