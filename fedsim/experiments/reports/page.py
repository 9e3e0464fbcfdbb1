"""Writing a report: the page, and beside it the figures and tables."""

import logging
import shutil
from collections import defaultdict
from pathlib import Path

import tomli_w

from fedsim.core.errors import InputError
from fedsim.core.figures import save_figure
from fedsim.core.storage.atomic import write_atomically
from fedsim.core.storage.disk_space import cannot_write
from fedsim.data.tables.writer import to_csv
from fedsim.experiments.reports import paper, summary, tuning
from fedsim.experiments.reports.attack_results import find_attacks
from fedsim.experiments.reports.cautions import cautions
from fedsim.experiments.reports.gallery import draw_figures
from fedsim.experiments.reports.labels import metric_label
from fedsim.experiments.reports.sites import site_rows
from fedsim.experiments.reports.study import Study
from fedsim.experiments.reports.templating import page_environment
from fedsim.experiments.run_folder import NOT_PRIVATE

logger = logging.getLogger(__name__)

_PRIVACY = ("delta", "simulated", "uncovered")


def write_report(study: Study, out: Path, attack_folders: list[Path]) -> dict[str, Path]:
    """Write the report, and return its files by name."""
    attacks = list(find_attacks(study, attack_folders))
    is_own = out.resolve() == study.folder.resolve() or (out / "report.html").exists()
    if not is_own and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out {out}: it holds other things. Name a new or empty folder.")
    if (out / "figures").is_symlink():
        raise InputError(f"{out / 'figures'} is a link to elsewhere. Remove it, or use --out.")
    results, differences = paper.results_table(study), paper.differences_table(study)
    files = {
        "table": (out / "table.tex", results.as_latex()),
        "details": (out / "details.tex", summary.details_table(study, brief=True).as_latex()),
        "summary": (out / "summary.csv", to_csv(summary.summary_rows(study))),
        "metrics": (out / "metrics.csv", to_csv(summary.round_rows(study))),
    }
    if differences is not None:
        files["differences"] = out / "differences.tex", differences.as_latex()
    tables = filter(None, [summary.details_table(study), differences])
    try:
        (out / "figures").mkdir(parents=True, exist_ok=True)
        figures = defaultdict(list)
        for figure in draw_figures(study):
            save_figure(figure.drawn, path := out / "figures" / f"{figure.name}.png", True)
            figures[figure.section].append((path, figure.description))
        page = _page(study, tables=tables, figures=figures, attacks=attacks)
        files["page"] = out / "report.html", page
        for path, text in files.values():
            write_atomically(path, text)
    except OSError as error:
        if not is_own and out.is_dir():  # or a second try would find it taken
            shutil.rmtree(out / "figures", ignore_errors=True)
            for path in [path for path, _ in files.values() if path.exists()]:
                path.unlink()
        raise InputError(f"{cannot_write(out, error)} Or name another with --out.") from error
    if differences is None and (out / "differences.tex").exists():
        logger.warning(
            "%s is from an earlier report. --baseline renews it.", out / "differences.tex"
        )
    return {"figures": out / "figures"} | {name: path for name, (path, _) in files.items()}


def _page(study: Study, **parts: object) -> str:
    environment = page_environment()
    environment.filters |= {"toml": tomli_w.dumps, "metric_label": metric_label}
    pictures = [] if study.is_sweep else sorted(study.folder.glob("*.png"))
    private = [run.summary["privacy"] for run in study.runs if "privacy" in run.summary]
    return environment.get_template("report.html").render(
        study=study,
        warnings=cautions(study),
        not_private=NOT_PRIVATE,
        privacy={repr([t.get(key) for key in _PRIVACY]): t for t in private}.values(),
        sites=site_rows(study),
        tuning=tuning.tuning_lines(study),
        first=next((run for run in study.runs if run.scenario), None),
        unfinished=[run for run in study.runs if run.status != "completed"],
        pictures=[path for path in pictures if path.name != "curves.png"],
        **parts,
    )
