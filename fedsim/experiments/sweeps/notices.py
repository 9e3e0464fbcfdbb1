"""Saying once what many runs of a sweep would each say."""

import logging
from collections.abc import Iterable

from fedsim.core.options import dotted
from fedsim.experiments.scenario.scenario import Scenario

logger = logging.getLogger(__name__)


class Notices:
    """An option that has an effect in some of the runs is not called idle for the others."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._idle: dict[str, set[tuple[str, str]]] = {}
        self._effective: set[tuple[str, str]] = set()

    def note_base(self, scenario: Scenario) -> None:
        """The scenario as it is written need not be among the runs."""
        for key, notice in scenario.unused.items():
            if not key.startswith("sweep."):
                self._idle.setdefault(notice, set())

    def note_run(self, scenario: Scenario) -> None:
        for key, value in dotted(scenario.document).items():
            option = ".".join(key.split(".")[:2])  # its value may be a table
            notice = scenario.unused.get(option)
            settings = self._effective if notice is None else self._idle.setdefault(notice, set())
            settings.add((key, repr(value)))

    def say(self, notices: Iterable[str]) -> None:
        for notice in notices:
            is_moot = notice in self._idle and self._idle[notice] <= self._effective
            if notice not in self._said and not is_moot:
                self._said.add(notice)
                logger.warning("%s", notice)
