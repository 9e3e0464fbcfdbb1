"""Numbering the data's classes as a trained head or a fitted specification numbers them."""

import numpy as np

from fedsim.core.errors import InputError, abridge
from fedsim.core.randomness import Integers
from fedsim.core.storage.text_files import fold
from fedsim.data.labels import find_labels
from fedsim.data.spec import DataSpec


def renumbering(classes: tuple[str, ...], order: tuple[str, ...], present: Integers) -> Integers:
    """Each class's place in `order`, which must have those whose numbers are `present`."""
    exact = {name: number for number, name in enumerate(order)}  # characters differ by case
    alike = find_labels(classes, order, "data")
    places = np.array([exact.get(name, near) for name, near in zip(classes, alike, strict=True)])
    if unknown := [classes[number] for number in present[places[present] < 0]]:
        raise InputError(
            f"data: the run has no class {abridge(map(repr, unknown))}, only "
            f"{abridge(order, 20)}. Rename or remove those samples."
        )
    return places


def with_order_of(outputs: tuple[str, ...], spec: DataSpec) -> DataSpec:
    return spec.model_copy(update={"classes": in_order_of(outputs, spec.classes)})


def in_order_of(outputs: tuple[str, ...], classes: tuple[str, ...]) -> tuple[str, ...]:
    """The classes, so that each one which the head knows by name keeps its output.

    If the head knows them all, those of its own that the data lacks stay too. Classes that it
    does not know take the outputs that are left, or if the sizes differ, need a new head anyway.
    """
    places = {fold(name): place for place, name in enumerate(outputs)}
    places |= {name: place for place, name in enumerate(outputs)}
    known = {places.get(name, places.get(fold(name))): name for name in classes}
    known.pop(None, None)
    placed = set(known.values())
    unknown = [name for name in classes if name not in placed]
    are_numbered = classes == tuple(map(str, range(len(classes))))
    if not known or (unknown and (are_numbered or len(classes) != len(outputs))):
        return classes
    others = iter(unknown)
    return tuple(
        known[place] if place in known else next(others, name) for place, name in enumerate(outputs)
    )
