"""audit.html, and findings.html, which is the same without any sample."""

from functools import partial
from pathlib import Path

from fedsim.core.storage.atomic import write_atomically
from fedsim.experiments.reports.attack_results import Attack
from fedsim.experiments.reports.templating import page_environment

from ..cases.case import client_in_words, rounds_in_words
from . import tables
from .level import Level, Result, rounds_of


def write_page(name: str, levels: list[Level], findings: list[str], out: Path) -> None:
    template = page_environment("fedsim.attacks.audit").get_template("audit.html")
    render = partial(
        template.render,
        name=name,
        findings=findings,
        terms=levels[-1].summary["privacy"],
        defence=levels[0].defence,
        overview=out / "audit.png",
        examples=out / "examples.png",
        runs=tables.run_table(levels),
        phases=tables.phase_table(levels),
        classes=tables.class_table(levels),
        updates=tables.update_table(levels),
    )
    for file, shows_samples in (("audit.html", True), ("findings.html", False)):
        evidence = [(level.noise, _evidence(level, shows_samples)) for level in levels]
        write_atomically(out / file, render(evidence=evidence, shows_samples=shows_samples))


def _evidence(level: Level, shows_samples: bool) -> list[Attack]:
    def shown(title: str, result: Result, picture: str) -> Attack:
        return Attack(title, result, Path(result["folder"], picture), shows_samples)

    test = [shown("Membership", level.membership, "roc.png")] if level.membership else []
    lie = [shown("A lying server", level.planting, "reconstruction.png")] if level.planting else []
    return [*test, *lie, *(shown(_title(r), r, "reconstruction.png") for r in level.attacks)]


def _title(result: Result) -> str:
    rounds = rounds_in_words(rounds_of(result)).capitalize()
    return f"{rounds}, {client_in_words(result)}" if "client" in result else f"{rounds}, the sum"
