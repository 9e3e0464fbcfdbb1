"""What cannot be combined: one table over a strategy's requirements and a scenario's sections."""

from collections.abc import Iterator

from fedsim.core.errors import InputError
from fedsim.federation.plan import Plan
from fedsim.federation.schedulers.efforts import EffortRule
from fedsim.federation.stages.adversary.colluding import Colluding
from fedsim.federation.stages.privacy.plan import is_amplified
from fedsim.federation.stages.privacy.settings import PrivacySettings

Rows = Iterator[tuple[object, str]]
"""Each is a condition, and the message for when it holds."""


def refuse_conflicts(plan: Plan) -> None:
    for rows in (_of_strategy, _of_efforts, _of_privacy, _of_secure_aggregation, _of_colluders):
        for holds, message in rows(plan):
            if holds:
                raise InputError(message)


def _of_strategy(plan: Plan) -> Rows:
    needs = plan.requirements
    yield (
        needs.is_asynchronous and (needs.selects_cohort or not needs.single_updates),
        "strategy.name: an AsyncStrategy gets single updates, from clients that the engine "
        "chooses. Leave single_updates as it is, and do not derive from SelectingStrategy.",
    )
    yield (
        needs.own_models and (needs.is_asynchronous or needs.divides_model),
        "strategy.name: own_models needs whole models and synchronous rounds. Keep each client's "
        "model in client_state instead.",
    )
    yield (
        not needs.sends_buffers and (needs.divides_model or not needs.has_personal_models),
        "strategy.name: with shares_model = False the metrics are those of the clients' own "
        "models, which needs own_models = True, or a PersonalStrategy that keeps whole models. Set "
        "that, or remove shares_model.",
    )
    yield (
        needs.buffer_rule not in ("mean", "median"),
        f'strategy.name: its buffer_rule is {needs.buffer_rule!r}. Use "mean" or "median".',
    )
    remedy = (
        "Make the bundles from" if plan.on_devices else "Set data.server_fraction = 0.1, or use"
    )
    yield (
        needs.uses_server_samples and plan.server_samples is None,
        "strategy.name: it uses the server's own samples, and the server has none; its test and "
        f'validation samples do not count. {remedy} a data function that returns them as "server".',
    )
    yield (
        needs.uses_server_samples and plan.sharing.keeps,
        "strategy.name: the server cannot run a model of which the clients keep a part. Remove "
        "uses_server_samples, or keep no part.",
    )


def _of_efforts(plan: Plan) -> Rows:
    privacy = _privacy(plan)
    for name in (name for name, own in plan.sections.items() if isinstance(own, EffortRule)):
        yield (
            plan.requirements.is_asynchronous,
            f"{name}: its efforts and payments are those of a cohort, and asynchronous rounds have "
            f"none. Remove [{name}], or choose a synchronous strategy.",
        )
        yield (
            privacy and privacy.unit == "sample",
            f'{name}: under privacy.unit = "sample", epsilon is for the steps that [client] gives, '
            f"which efforts would change. Remove [{name}].",
        )
        yield (
            not plan.requirements.takes_efforts,
            f"{name}: under this strategy clients do not train for the epochs that they are given. "
            f'Remove [{name}], or choose another, such as "fedavg" or "fedadmm".',
        )


def _of_privacy(plan: Plan) -> Rows:
    if (privacy := _privacy(plan)) is None:
        return
    needs, at_server = plan.requirements, privacy.noise_at == "server"
    yield (
        at_server and plan.server.quorum > 1,
        "server.quorum: with noise at the server every round must count, however few took part. "
        "Leave server.quorum out.",
    )
    yield (
        at_server and "compression" in plan.sections,
        "compression: it would undo the bound on each update that noise at the server relies on. "
        'Set privacy.noise_at = "client", or remove [compression].',
    )
    yield (
        needs.pools_data,
        "privacy: pooled data has no clients to protect. Remove [privacy], or choose another "
        "strategy.",
    )
    yield (
        needs.polls,
        "privacy: the strategy polls its clients, and no noise covers their answers or the choice "
        "that follows from them. Remove [privacy], or choose another strategy.",
    )
    yield (
        at_server and needs.selects_cohort,
        "privacy.noise_at: noise on the sum does not cover a cohort that the strategy chooses. Set "
        'privacy.noise_at = "client".',
    )
    yield (
        at_server and (needs.single_updates or plan.strategy.client_state(plan.federation.start)),
        "privacy.noise_at: noise on the sum does not cover a strategy that reads single updates, "
        "and would part the server's sums from its clients' state. Set "
        'privacy.noise_at = "client".',
    )
    yield (
        is_amplified(privacy, plan) and plan.server.log_clients,
        "server.log_clients: amplification by sampling needs secret cohorts. Turn this off, or set "
        'server.sampling = "uniform".',
    )


def _of_secure_aggregation(plan: Plan) -> Rows:
    if not plan.server.secure_aggregation:
        return
    needs = plan.requirements
    yield (
        needs.single_updates or needs.single_buffers or needs.polls,
        "server.secure_aggregation: this strategy needs single clients' messages, and the server "
        'would get only their sum. Choose another, such as "fedavg", "scaffold" or "fedadmm", or '
        "turn this off.",
    )
    yield (
        "compression" in plan.sections,
        "server.secure_aggregation: masked updates cannot be compressed. Remove [compression], or "
        "turn this off.",
    )
    yield (
        plan.server.log_clients,
        "server.secure_aggregation: it hides each client's own figures. Leave server.log_clients "
        "out, or turn this off.",
    )


def _of_colluders(plan: Plan) -> Rows:
    adversary, privacy = plan.sections.get("adversary"), _privacy(plan)
    if not (isinstance(adversary, Colluding) and adversary.clients):
        return
    yield (
        (plan.requirements.buffer_size or plan.federation.cohort_size) == 1,
        "adversary.kind: these clients need the honest updates of their round, and a round has one "
        'update. Give it more, or use "sign-flip".',
    )
    needing_true_updates = {
        "privacy noise at the server": privacy and privacy.noise_at == "server",
        "[record]": "record" in plan.sections,
        "server.secure_aggregation": plan.server.secure_aggregation,
    }
    for feature, is_on in needing_true_updates.items():
        yield (
            is_on,
            f"adversary.kind: these clients replace their updates after they are sent, which "
            f'{feature} does not allow for. Remove that, or use "sign-flip".',
        )


def _privacy(plan: Plan) -> PrivacySettings | None:
    section = plan.sections.get("privacy")
    return section if isinstance(section, PrivacySettings) else None
