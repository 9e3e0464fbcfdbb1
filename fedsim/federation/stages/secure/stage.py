"""The last of the stages: it masks what clients send, and the server gets only their sum."""

from dataclasses import dataclass, replace

import numpy as np

from fedsim.core.errors import InputError, abridge
from fedsim.federation.messages import Broadcast, Report
from fedsim.federation.plan import Plan
from fedsim.federation.schedulers.base import Scheduler
from fedsim.federation.server.evaluator import Evaluator
from fedsim.federation.stages.base import ClientHalf, Outgoing, ServerHalf, Site, Stage, StageTerms
from fedsim.federation.stages.secure import payload, protocol
from fedsim.federation.stages.secure.participant import Participants
from fedsim.federation.stages.secure.payload import Payload
from fedsim.federation.stages.secure.server_half import SecureServer
from fedsim.training.layout import Layout
from fedsim.training.local_training import LocalTraining

_POISSON_MARGIN = 0.8  # of the most clients, which leaves five deviations


@dataclass(frozen=True)
class SecureAggregation(Stage):
    def server_half(self, plan: Plan, scheduler: Scheduler, evaluator: Evaluator) -> ServerHalf:
        federation, server = plan.federation, plan.server
        _require_summable(federation.layout)
        is_poisson = server.sampling == "poisson"
        most = round(protocol.MOST_CLIENTS * (_POISSON_MARGIN if is_poisson else 1))
        if not 2 <= federation.cohort_size <= most:
            raise refusal(
                f"it takes from 2 to {most} clients a round", "Set server.clients_per_round"
            )
        sizes = federation.sizes.numpy()
        varies = is_poisson and server.clients_per_round is not None
        varies = varies or bool(server.cohorts) or not sizes.all()
        return SecureServer(sizes, server.quorum, None if varies else federation.cohort_size)

    def client_half(self, terms: StageTerms, site: Site) -> ClientHalf:
        _require_summable(site.layout)
        return _Masking(Participants(site.device_folder, site.min_cohort))


@dataclass(frozen=True)
class _Masking(ClientHalf):
    participants: Participants

    needs_single_updates = True

    def answer(self, client: int, question: bytes) -> bytes:
        return self.participants.answer(client, question)

    def encode(self, training: LocalTraining, outgoing: Outgoing) -> Outgoing:
        return payload.gathered(outgoing, training.initial_buffers(np.zeros(1, np.int64)).floats)

    def encode_report(self, report: Report, broadcast: Broadcast) -> Report:
        """Without peers, as in a trial round, only the form of the messages goes out."""
        form = Payload({name: rows.shape[1:] for name, rows in report.singles.items()})
        ring, total = form.ring, form.ring.zeros()
        if protocol.PEERS in broadcast.extras:
            peers = broadcast.extras[protocol.PEERS].tolist()
            session = int(broadcast.extras[protocol.SESSION])
            clients, weights = report.clients[report.accepted], report.sizes[report.accepted]
            summed = frozenset(clients.tolist())
            for row, client in enumerate(clients.tolist()):
                values = form.join({name: rows[row] for name, rows in report.singles.items()})
                weight = int(weights[row])
                masked = self.participants.mask(
                    client, session, ring, values, weight, peers, summed
                )
                ring.add(total, masked)
            self.participants.forget_all_but(peers)
        return replace(report, means=form.split_masked(total), singles={})


def _require_summable(layout: Layout) -> None:
    if others := [n for n in layout.integers.names if not n.endswith("num_batches_tracked")]:
        raise refusal(
            f"the integer buffer {abridge(others)} is merged by its maximum, which no sum gives",
            "Make it a float, or register it with persistent=False",
        )


def refusal(cause: str, remedy: str) -> InputError:
    return InputError(f"server.secure_aggregation: {cause}. {remedy}, or turn this off.")
