"""What the server writes down before it asks for a round's sum to be unmasked.

Updates follow from the model, so two sums of one round over different clients would give the
updates of those who are in only one. From the moment of asking, the sum counts as revealed.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.core.storage.line_logs import append_entry, whole_lines
from fedsim.core.storage.tensor_files import load_tensors, save_tensors
from fedsim.core.tensor_groups import flatten, group
from fedsim.federation.messages import Report, Scores
from fedsim.federation.rounds import Dropped, Responses
from fedsim.federation.server.device_nodes import Receipts
from fedsim.federation.stages.secure import protocol
from fedsim.federation.stages.secure.aggregator import Session


@dataclass(frozen=True)
class MaskedRound:
    """A round that lacks only its unmasking."""

    round: int
    session: Session
    masked_sum: dict[str, Tensor]
    responses: Responses


class _Terms(protocol.Text):
    """What a `MaskedRound` and its receipts hold beside tensors."""

    round: int
    session: Session
    reports: int
    dropped: Dropped
    scores: list[Scores]
    receipts: Receipts


class Journal:
    def __init__(self, folder: Path) -> None:
        self._sums = folder / "secure-sums.jsonl"
        self._masked = folder / "masked-round.safetensors"
        with whole_lines(self._sums) as lines:
            try:
                entries = map(json.loads, lines)
                self._survivors = {int(entry["round"]): list(entry["clients"]) for entry in entries}
            except (ValueError, TypeError, KeyError) as error:
                raise InputError(f"{self._sums} is damaged. Restore it from a copy.") from error

    def survivors(self, round: int) -> list[int] | None:
        """The only clients that this round may be summed over, if it has been before."""
        return self._survivors.get(round)

    def fix_survivors(self, round: int, clients: list[int]) -> None:
        if round not in self._survivors:
            append_entry(self._sums, {"round": round, "clients": clients})
            self._survivors[round] = clients

    def keep(self, masked: MaskedRound, receipts: Receipts) -> None:
        responses = masked.responses
        terms = _Terms(
            round=masked.round,
            session=masked.session,
            reports=len(responses.reports),
            dropped=responses.dropped,
            scores=responses.scores,
            receipts=receipts,
        )
        reports = {
            f"report {place}": replace(report, means={}).to_tensors()
            for place, report in enumerate(responses.reports)
        }
        text = torch.frombuffer(bytearray(terms.to_bytes()), dtype=torch.uint8)
        save_tensors(self._masked, {"terms": text} | flatten(sum=masked.masked_sum, **reports))

    def kept(self, round: int) -> tuple[MaskedRound, Receipts] | None:
        if not self._masked.exists():
            return None
        tensors = load_tensors(self._masked, "Delete it, and the round will be trained again.")
        terms = _Terms.model_validate_json(tensors["terms"].numpy().tobytes())
        if terms.round != round:
            return None
        parts = (group(tensors, f"report {place}") for place in range(terms.reports))
        responses = Responses(list(map(Report.from_tensors, parts)), terms.dropped, terms.scores)
        return MaskedRound(round, terms.session, group(tensors, "sum"), responses), terms.receipts

    def discard(self) -> None:
        self._masked.unlink(missing_ok=True)
