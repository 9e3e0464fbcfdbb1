"""What a private run's specification takes from the server's own samples, and not the clients'."""

import torch

from fedsim.core.errors import InputError
from fedsim.data.samples import Samples, SampleStore
from fedsim.data.spec import DataSpec
from fedsim.data.statistics import spread

_STANDARDISED_RANGE = (-3.0, 3.0)


def public_samples(held_out: dict[str, SampleStore]) -> SampleStore | None:
    return held_out.get("validation", held_out.get("test"))


def no_public_samples(what: str, or_else: str = "") -> InputError:
    return InputError(
        f"privacy: {what} would show the clients' samples, and the server has none of its own to "
        f"take it from. Set data.test_fraction above 0{or_else}."
    )


def with_pixel_range_of(public: SampleStore | None, spec: DataSpec) -> DataSpec:
    """A function's images are as dark and as bright as its darkest and brightest pixel."""
    if spec.pixel_range == (0, 1) or spec.input_scaling.divisor != 1:
        return spec
    low, high = _STANDARDISED_RANGE if public is None else spread(public).inputs.aminmax()
    return spec.model_copy(update={"pixel_range": (min(0.0, float(low)), max(1.0, float(high)))})


def with_categories_of(
    public: SampleStore, spec: DataSpec, splits: dict[str, SampleStore]
) -> tuple[DataSpec, dict[str, SampleStore]]:
    """A category that only clients have counts as an empty cell, and gets no name and no input."""
    numeric = len(spec.features) - spec.indicators
    inputs = {split: store.in_memory().inputs.clone() for split, store in splits.items()}
    columns = [name for name, levels in spec.categories.items() if levels]
    categories, kept_columns = dict(spec.categories), list(range(numeric))
    for place, name in enumerate(columns, start=numeric):
        seen = public.in_memory().inputs[:, place].long().unique()
        seen = seen[seen > 0]
        renumbered = torch.zeros(len(categories[name]) + 1, dtype=torch.float64)
        renumbered[seen] = torch.arange(1, len(seen) + 1, dtype=torch.float64)
        categories[name] = tuple(categories[name][code - 1] for code in seen.tolist())
        kept_columns += [place] if len(seen) else []
        for values in inputs.values():
            values[:, place] = renumbered[values[:, place].long()]
    indicators = [f"{name}={level}" for name, levels in categories.items() for level in levels]
    features = (*spec.features[:numeric], *indicators)
    changes = {"categories": categories, "features": features, "input_shape": (len(features),)}
    return spec.model_copy(update=changes), {
        split: Samples(inputs[split][:, kept_columns], store.in_memory().targets)
        for split, store in splits.items()
    }
