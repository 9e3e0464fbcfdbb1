"""What a lying server read, scored against the truth and beside as many public samples."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from fedsim.core.storage.atomic import write_atomically
from fedsim.core.storage.documents import write_json
from fedsim.core.storage.tensor_files import save_tensors
from fedsim.data.samples import Samples
from fedsim.data.tables.writer import to_csv

from ..assessment.reconstruction import RECOVERED, counts_by_class
from ..assessment.scoring import score_pairs
from ..assessment.table_rows import as_rows, readable
from ..cases.case import Case
from ..cases.whole_rows import RowMeasure
from ..reporting.findings import class_findings, noun_for
from ..reporting.pictures import draw_reconstruction
from ..reporting.threat import NO_PROOF, counted
from ..results import PlantingResult

_VERBATIM = 0.01  # of a column's deviation


@dataclass(frozen=True)
class Outcome:
    case: Case
    truth: Samples
    claims: Tensor
    claimed_in: Tensor
    """The round of each claim."""
    rounds: int

    def result(self, refused: float, seed: int, folder: Path) -> PlantingResult:
        case, space, public = self.case, self.case.view.space, self.case.public
        assert public is not None
        hits, by_chance = self._hits, self._matches(public.inputs[: len(self.claims)]).any(dim=1)
        recovered, right = int(hits.any(dim=1).sum()), int(hits.any(dim=0).sum())
        by_class = counts_by_class(space, self.truth.targets, hits.any(dim=1), by_chance)
        verbatim = " verbatim" * (space.spec.kind == "table")
        first = (
            f"In {counted(self.rounds, 'round')}, a server that plants weights read {recovered:,} "
            f"of {counted(len(self.truth), noun_for(space))}{verbatim} from the secure sums, and "
            f"a blind guess has {int(by_chance.sum()):,}."
        )
        defence = f" Each update has passed {case.view.defence}." if case.view.defence else ""
        return {
            "run": case.origin["run"],
            "method": "planted weights",
            "seed": seed,
            "status": "completed",
            "folder": str(folder),
            "findings": [
                first,
                f"Of its {counted(len(self.claims), 'claim')}, {right:,} are right.",
                *(class_findings(by_class) if recovered else []),
                f"A device's check would refuse {refused:.0%} of the planted models.",
            ],
            "threat_model": (
                "A server that lies. It sends all clients the same weights of its own choice, in "
                "the scenario's architecture, and sees only the sum of their updates. It has "
                f"{counted(len(public), 'public sample')} from the same distribution.{defence}"
            ),
            "samples": len(self.truth),
            "recovered": recovered,
            "recovered_by_round": [
                int(hits[:, self.claimed_in <= round].any(dim=1).sum())
                for round in range(1, self.rounds + 1)
            ],
            "claims": len(self.claims),
            "right_claims": right,
            "by_class": by_class,
            "blind_scores": {"recovered": int(by_chance.sum())},
            "refused_by_devices": refused,
            "caveats": [
                "Noise far too faint for a useful epsilon spoils these readings, so only a proven "
                "epsilon bounds a server that lies. One that averages the noise out, changes the "
                "architecture or invents clients is not simulated.",
                NO_PROOF,
            ],
        }

    def write(self, folder: Path, result: PlantingResult) -> None:
        space = self.case.view.space
        tensors = {"inputs": space.to_original_units(self.claims), "rounds": self.claimed_in}
        save_tensors(folder / "reconstruction.safetensors", tensors)
        if len(self.claims):
            self._draw(folder / "reconstruction.png")
            if space.spec.kind == "table":
                rows = map(readable, as_rows(space, self.claims))
                write_atomically(folder / "reconstruction.csv", to_csv(rows))
        write_json(folder / "result.json", result)

    def _draw(self, path: Path) -> None:
        """The samples that some claim is nearest to, so that no claim is shown twice."""
        space = self.case.view.space
        distances = torch.cdist(self.truth.inputs.flatten(1), self.claims.flatten(1))
        nearest = distances.argmin(dim=0)
        claimed = nearest.unique()
        partners = distances[claimed].where(claimed[:, None] == nearest, torch.inf).argmin(dim=1)
        truth = self.truth[claimed]
        found = Samples(self.claims[partners], truth.targets)
        scores = score_pairs(found.inputs, truth.inputs, space.is_image)
        each = [own | {"guess": n, "exact": False} for n, own in enumerate(scores)]
        draw_reconstruction(found, truth, each, self.case, "Planted weights", path, _VERBATIM)

    @cached_property
    def _hits(self) -> Tensor:
        return self._matches(self.claims)

    def _matches(self, claims: Tensor) -> Tensor:
        """Whether each claim recovers each true sample."""
        space, public, truth = self.case.view.space, self.case.public, self.truth.inputs
        assert public is not None
        if space.spec.kind == "table":
            measure = RowMeasure.of(space, public, _VERBATIM)
            return measure.right_cells(truth, claims) == measure.columns
        blind = (truth - public.inputs.mean(dim=0)).flatten(1).square().sum(dim=1, keepdim=True)
        return torch.cdist(truth.flatten(1), claims.flatten(1)).square() < RECOVERED * blind
