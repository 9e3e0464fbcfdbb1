"""Dropout, whose masks an attacker does not know. Its mean is the model without it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.dropout import _DropoutNd

Rates = dict[tuple[str, str], float]
"""By the module's name and that of its attribute."""

_RATE_NAMES = ("dropout", "attention_dropout", "activation_dropout")


def switch_off(module: nn.Module) -> Rates:
    """Return the rates that it had."""
    rates = {
        (name, attribute): rate
        for name, part in module.named_modules()
        for attribute in (("p",) if isinstance(part, _DropoutNd) else _RATE_NAMES)
        if isinstance(rate := getattr(part, attribute, None), float) and rate > 0
    }
    _set(module, dict.fromkeys(rates, 0.0))
    return rates


@contextmanager
def switched_on(module: nn.Module, rates: Rates) -> Iterator[None]:
    _set(module, rates)
    try:
        yield
    finally:
        _set(module, dict.fromkeys(rates, 0.0))


def _set(module: nn.Module, rates: Rates) -> None:
    for (name, attribute), rate in rates.items():
        setattr(module.get_submodule(name), attribute, rate)
