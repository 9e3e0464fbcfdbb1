"""Checks on what a strategy's hooks return, so that a mistake is named where it is made."""

from collections.abc import Mapping

from torch import Tensor

from fedsim.federation.messages import ENGINE_PREFIX
from fedsim.federation.strategy import Update


def named_tensors(found: object, what: str, rows: int | None = None) -> dict[str, Tensor]:
    """`found`, if it maps names of the strategy's own to tensors, each with so many `rows`."""
    if not isinstance(found, Mapping):
        raise TypeError(f"{what} must be a dictionary of tensors, and is {_described(found)}")
    for name, value in found.items():
        if not isinstance(name, str) or name.startswith(ENGINE_PREFIX):
            raise ValueError(
                f"{what} has the name {name!r}. A name is a text, and one that starts with "
                f"'{ENGINE_PREFIX}' is the engine's"
            )
        if not isinstance(value, Tensor) or (rows is not None and value.shape[:1] != (rows,)):
            wanted = "" if rows is None else f" with a row a client, here {rows:,}"
            raise ValueError(
                f"{what}['{name}'] must be a tensor{wanted}, and is {_described(value)}"
            )
    return dict(found)


def require_kind(found: object, kind: type, hook: str) -> None:
    if not isinstance(found, kind):
        raise TypeError(
            f"{hook} must return a fedsim.{kind.__name__}, and returned {_described(found)}"
        )


def require_storable(values: Tensor, declared: Tensor, what: str) -> None:
    """Storing converts to the declared type, which must not cut fractions off."""
    if values.is_floating_point() and not declared.is_floating_point():
        kept = values.to(declared.dtype) == values
        if not kept.all():
            raise ValueError(
                f"{what} has values that its declared type, {declared.dtype}, cannot hold. "
                "Declare it as floating point"
            )


def _described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return "None" if value is None else f"of type {type(value).__name__}"


def checked_update(update: Update, clients: int) -> Update:
    require_kind(update, Update, "train")
    parts = {part: named_tensors(v, f"Update.{part}", clients) for part, v in vars(update).items()}
    for name, values in parts["log"].items():
        if values.shape.numel() != clients:
            raise ValueError(
                f"Update.log['{name}'] must hold one number a client, and has the shape "
                f"{list(values.shape)}"
            )
    return Update(**parts)
