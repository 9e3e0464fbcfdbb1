"""A specification from all sites' summaries: the one that their pooled data would give."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from fedsim.core.errors import InputError
from fedsim.core.storage.text_files import fold
from fedsim.data.conformance import describe
from fedsim.data.labels import number_labels
from fedsim.data.site_summary import Moments, SiteSummary
from fedsim.data.source import DataSource
from fedsim.data.spec import DataSpec, Scaling
from fedsim.data.vocabulary import commonest

Sites = dict[str, SiteSummary]
_Column = list[tuple[int, Moments]]
"""Each site's number of samples, and its moments."""


def pooled_spec(sites: Sites, source: DataSource) -> DataSpec:
    _require_alike(sites)
    forms, total = [site.form for site in sites.values()], sum(s.samples for s in sites.values())
    first, classes = forms[0], [label for form in forms for label in form.classes]
    changes: dict[str, Any] = {
        "pixel_range": (min(f.pixel_range[0] for f in forms), max(f.pixel_range[1] for f in forms)),
        "decimal_marks": {},  # each site has a notation of its own
        "binary_targets": all(site.has_binary_targets for site in sites.values()),
    }
    if getattr(source, "tokens", None) == "characters":
        changes["classes"] = tuple(sorted(set(classes)))
    elif any(form.classes != first.classes for form in forms):
        changes["classes"] = number_labels(np.arange(len(classes)), classes, "classes", True)[1]
    if words := sum((Counter(site.words) for site in sites.values()), Counter[str]()):
        changes["vocabulary"] = commonest(words, getattr(source, "words", len(words)))
    inputs = _columns(sites, "inputs") if first.kind != "table" else []
    if first.kind == "table":
        table, inputs = _table(sites, total)
        changes |= table
    if source.standardize and (targets := _columns(sites, "targets")):
        changes["target_scaling"] = _scaling(targets, total, 1, 0)
    spec = first.model_copy(update=changes)
    if source.standardize and (inputs or spec.indicators):
        scaling = _scaling(inputs, total, first.input_scaling.divisor, spec.indicators)
        spec = spec.model_copy(update={"input_scaling": scaling})
    return spec


def _require_alike(sites: Sites) -> None:
    def form_of(spec: DataSpec) -> str:
        if spec.text_column is not None:
            return f"{describe(spec)} in {[*map(fold, [spec.text_column, *spec.targets])]}"
        if spec.kind != "table":
            return f"{describe(spec)} on a scale of {spec.input_scaling.divisor:g}"
        names = [*spec.numeric_columns, *spec.categories]
        task = "numbers" if spec.task == "regression" else "classes"
        return f"the columns {sorted(map(fold, names))} and {task} in {[*map(fold, spec.targets)]}"

    (first, wanted), *others = ((name, form_of(site.form)) for name, site in sites.items())
    for name, own in others:
        if own != wanted:
            raise InputError(
                f"--spec: {first} has {wanted}, and {name} has {own}. Settle that in [data], as "
                "with task, ignore or image_size, and summarise again."
            )


def _columns(sites: Sites, part: str) -> list[_Column]:
    each = ([(site.samples, own) for own in getattr(site, part)] for site in sites.values())
    return [list(column) for column in zip(*each, strict=True)]


def _table(sites: Sites, total: int) -> tuple[dict[str, Any], list[_Column]]:
    """Columns are matched by name. One that is empty at a site has no kind there."""
    names: dict[str, str] = {}
    numeric: dict[str, _Column] = defaultdict(list)
    counted: dict[str, list[tuple[str, int]]] = defaultdict(list)
    for site in sites.values():
        for name, moments in zip(site.form.features, site.inputs, strict=False):
            numeric[names.setdefault(fold(name), name)].append((site.samples, moments))
        for name, counts in site.categories.items():
            levels = zip(site.form.categories[name], counts, strict=True)
            counted[names.setdefault(fold(name), name)].extend(levels)
    for name in numeric.keys() & counted.keys():
        raise InputError(
            f"--spec: the column '{name}' holds numbers at one site and text at another. List it "
            "in data.categorical or data.ignore, and summarise again."
        )
    categories, shares = {}, []
    for name, pairs in counted.items():
        spellings, rows = zip(*pairs, strict=True)
        codes, categories[name] = number_labels(np.arange(len(pairs)), spellings, name)
        shares += (np.bincount(codes, rows) / total).tolist()
    features = (*numeric, *(f"{name}={level}" for name in categories for level in categories[name]))
    fill = (*map(_mean, numeric.values()), *shares)
    form = {"features": features, "input_shape": (len(features),), "categories": categories}
    return form | {"fill": fill}, list(numeric.values())


def _mean(column: _Column) -> float:
    weight = sum(size * own.share for size, own in column)
    return sum(size * own.share * own.mean for size, own in column) / (weight or 1)


def _scaling(columns: Iterable[_Column], total: int, divisor: float, indicators: int) -> Scaling:
    """Empty cells take the mean, and so add nothing to the squares."""
    means, deviations = [], []
    for column in columns:
        means.append(mean := _mean(column))
        squares = sum(n * own.share * (own.variance + (own.mean - mean) ** 2) for n, own in column)
        deviation = math.sqrt(squares / total)
        deviations.append(deviation if deviation > 1e-12 * abs(mean) else 1.0)
    return Scaling(
        divisor=divisor, mean=(*means, *[0.0] * indicators), std=(*deviations, *[1.0] * indicators)
    )
