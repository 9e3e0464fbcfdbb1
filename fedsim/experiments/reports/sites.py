"""The report's table of sites, for data whose clients have names."""

from statistics import fmean

from fedsim.experiments.reports.records import Record
from fedsim.experiments.reports.study import Study
from fedsim.experiments.runs.display import device_table

_MOST_SITES = 100
_METRICS = [prefix + name for prefix in ("personal_", "") for name in ("accuracy", "rmse", "loss")]


def site_rows(study: Study) -> list[list[str]]:
    """A heading, and a row for each site with a column for each setting. Empty without sites."""
    if not study.is_sweep and (devices := study.runs[0].summary.get("devices")):
        return device_table(devices)[: 1 + _MOST_SITES]
    settings = [(s, runs) for s in study.compared if (runs := list(filter(_has_sites, s.counted)))]
    if not settings:
        return []
    first = settings[0][1][0].population
    heading, columns = ["Site", "Training samples"], []
    for setting, runs in settings:
        if metric := next((name for name in _METRICS if name in runs[0].population), None):
            samples = "local test set" if metric.startswith("personal_") else "training samples"
            about = f"{study.metric_label(metric.removeprefix('personal_'))} on its {samples}"
            name = ", ".join(filter(None, map(study.label, setting.names)))
            heading.append(f"{name}: {about}" if name else about)
            columns.append([_by_site(run, metric) for run in runs])
    sizes = list(zip(first["site"], first["samples"], strict=True))[:_MOST_SITES]
    rows = [[site, f"{size:,}", *(_mean(own, site) for own in columns)] for site, size in sizes]
    return [heading, *rows]


def _has_sites(run: Record) -> bool:
    return "site" in run.population


def _by_site(run: Record, metric: str) -> dict[str, float | None]:
    return dict(zip(run.population["site"], run.population.get(metric, []), strict=False))


def _mean(by_seed: list[dict[str, float | None]], site: str) -> str:
    known = [value for scores in by_seed if (value := scores.get(site)) is not None]
    return f"{fmean(known):.3g}" if known else ""
