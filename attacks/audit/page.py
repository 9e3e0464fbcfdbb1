"""audit.html."""

from pathlib import Path
from typing import Any

from fedsim.core.storage.atomic import write_atomically
from fedsim.experiments.reports.attack_results import Attack
from fedsim.experiments.reports.templating import page_environment

from . import tables
from .level import Level


def write_page(name: str, levels: list[Level], findings: list[str], out: Path) -> None:
    template = page_environment("fedsim.attacks.audit").get_template("audit.html")
    page = template.render(
        name=name,
        findings=findings,
        terms=levels[-1].summary["privacy"],
        defence=levels[0].defence,
        overview=out / "audit.png",
        runs=tables.run_table(levels),
        phases=tables.phase_table(levels),
        updates=tables.update_table(levels),
        evidence=[(level.noise, _evidence(level)) for level in levels],
    )
    write_atomically(out / "audit.html", page)


def _evidence(level: Level) -> list[Attack]:
    def shown(title: str, result: dict[str, Any], picture: str) -> Attack:
        return Attack(title, result, Path(result["folder"], picture))

    test = [shown("Membership", level.membership, "roc.png")] if level.membership else []
    return test + [
        shown(f"Round {result['round']}, client {result['client']}", result, "reconstruction.png")
        for result in level.attacks
    ]
