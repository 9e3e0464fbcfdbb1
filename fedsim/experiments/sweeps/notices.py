"""Logging once the notices that many runs of a sweep would each log."""

import logging
from collections.abc import Iterable

from fedsim.core.options import dotted
from fedsim.experiments.scenario.scenario import Scenario

logger = logging.getLogger(__name__)


class Notices:
    """An option that has an effect in some of the runs is not reported as unused in others."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._unused: dict[str, set[tuple[str, str]]] = {}
        self._effective: set[tuple[str, str]] = set()

    def add_base(self, scenario: Scenario) -> None:
        """The scenario as it is written need not be among the runs."""
        for key, notice in scenario.unused.items():
            if not key.startswith("sweep."):
                self._unused.setdefault(notice, set())

    def add_run(self, scenario: Scenario) -> None:
        for key, value in dotted(scenario.document).items():
            option = ".".join(key.split(".")[:2])  # its value may be a table
            notice = scenario.unused.get(option)
            settings = self._effective if notice is None else self._unused.setdefault(notice, set())
            settings.add((key, repr(value)))

    def log(self, notices: Iterable[str]) -> None:
        for notice in notices:
            is_obsolete = notice in self._unused and self._unused[notice] <= self._effective
            if notice not in self._logged and not is_obsolete:
                self._logged.add(notice)
                logger.warning("%s", notice)
