"""Making the attacks on one of an audit's runs, or finding those that were made."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fedsim.core.errors import InputError
from fedsim.core.progress import announce
from fedsim.core.storage.documents import read_document
from fedsim.core.storage.folders import unused_path
from fedsim.core.storage.tensor_files import load_tensors
from fedsim.experiments.run_folder import RunFolder

from ..api import attack, choose_method
from ..canaries.experiment import empirical_epsilon
from ..cases.case import UnattackableError, rounds_in_words
from ..cases.choice import Series, chosen_series, is_secure
from ..membership.api import infer_membership
from ..planting.api import plant
from .level import Level, Result

_MOST_SUMMED_SAMPLES = 2000


@dataclass
class Measurement:
    run: RunFolder
    noise: float
    method: str
    options: dict[str, Any]
    device: str
    untested: list[str] = field(default_factory=list)

    def level(self) -> Level:
        run, path = self.run, self.run.path
        sums = is_secure(run)
        every_series = chosen_series(path, cohort_sum=sums)
        if sums and len(every_series) > 2:  # each round had another cohort
            every_series = [every_series[0], every_series[-1]]
        attacks = [result for series in every_series for result in self._attacks_on(series)]
        test = partial(infer_membership, path, cohort_sum=sums, device=self.device)
        membership = self._made("membership", "Testing membership and canaries", test, InputError)
        lie = partial(plant, path)
        planting = self._made("plant", "Simulating a lying server", lie) if sums else None
        shown = membership.get("empirical_epsilon") if membership else empirical_epsilon(run, 0)
        summary = run.read_summary()
        return Level(
            run, self.noise, summary, sums, attacks, membership, planting, shown, self.untested
        )

    def _attacks_on(self, series: Series) -> Iterator[Result]:
        """A new model leaks otherwise than a trained one, and one round may beat them all."""
        first, last = series.rounds[0], series.rounds[-1]
        is_sum = len(series.clients) > 1
        if is_sum and self._samples_in(series) > _MOST_SUMMED_SAMPLES:
            self.untested.append(
                f"A sum of more than {_MOST_SUMMED_SAMPLES:,} samples was not reconstructed."
            )
            return
        choices = {f"round-{round}": [round] for round in (first, last)}
        if first != last and choose_method(self.method, {}).combines_rounds:
            choices[f"rounds-{first}-{last}"] = series.rounds
        client = None if is_sum else series.clients[0]
        whose = "sum" if is_sum else f"client {client}"
        for name, rounds in choices.items():
            make = partial(attack, self.run.path, rounds=rounds, client=client, cohort_sum=is_sum)
            make = partial(make, method=self.method, options=self.options, device=self.device)
            stem = f"{name}-{whose.replace(' ', '-')}-{self.method}"
            if result := self._made(stem, f"Attacking {rounds_in_words(rounds)}, {whose}", make):
                yield result

    def _samples_in(self, series: Series) -> int:
        paths = (self.run.update(series.rounds[0], client) for client in series.clients)
        return sum(int(load_tensors(path, "Remove the audit.")["samples"]) for path in paths)

    def _made(
        self,
        name: str,
        activity: str,
        make: Callable[..., Result],
        excused: type[InputError] = UnattackableError,
    ) -> Result | None:
        stem = self.run.attacks / name
        if (result := self._earlier(stem)) is not None:
            return result
        announce(f"{activity} at noise {self.noise:g}.")
        try:
            return make(out=unused_path(stem), quiet=True)
        except excused as error:
            self.untested.append(f"{activity} failed. {error}")
            return None

    def _earlier(self, stem: Path) -> Result | None:
        """A completed result with these options, that was scored as it would be now."""
        for path in sorted(stem.parent.glob(f"{stem.name}*/result.json")):
            result = read_document(path)
            is_current = {"unmodelled", "combined", "claims"} & result.keys()
            is_default = (result["seed"], result.get("labels", "infer")) == (0, "infer")
            has_options = result.get("options", {}) in (self.options, {})
            if result["status"] == "completed" and is_current and is_default and has_options:
                return result | {"folder": str(path.parent)}
        return None
