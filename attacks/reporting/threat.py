"""An attack's threat model, in words."""

from typing import Any, Literal

from fedsim.training.probing.operations import CHECKPOINTING

from ..cases.case import Case
from ..cases.observation import Observation

NO_PROOF = "A failed attack proves nothing about privacy: a better one may succeed."
NOT_TESTED = (
    "This attack leaves out other updates; a server that lies, which `fedsim plant` simulates; and "
    "membership, which `fedsim membership` can show where nothing is recovered."
)


def threat_model(case: Case, labels: Literal["known", "infer"] | None) -> str:
    """`labels` is None if the attack neither has nor gives them."""
    view, rounds = case.view, len(case.views)
    returned = (
        "the model that this client returned"
        if view.clients == 1
        else f"only the mean of the models that {view.clients} clients returned"
    )
    sentences = [
        "An honest but curious server.",
        f"{f'For each of {rounds} rounds it' if rounds > 1 else 'It'} has the model that it sent, "
        f"and {returned}.",
        _settings(view),
    ]
    if view.terms.pull is not None or view.terms.linear is not None:
        sentences.append(
            "It knows the strategy's terms, which follow from the client's earlier messages."
        )
    if view.defence is not None:
        sentences.append(f"It sees the update after {view.defence}.")
    if case.public is not None:
        public = counted(len(case.public), "public sample")
        sentences.append(f"It has {public} from the same distribution, which the client has not.")
    of_labels = {"known": "is told the labels, and ", "infer": "infers the labels, and ", None: ""}
    return " ".join([*sentences, f"It {of_labels[labels]}has neither the samples nor their order."])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def known_settings(view: Observation) -> dict[str, Any]:
    settings = view.settings.model_dump(exclude_none=True, exclude=set(view.assumed))
    steps = {} if {"epochs", "batch_size"} & set(view.assumed) else {"steps": view.steps}
    return settings | {"samples": view.samples} | steps


def assumed_settings(view: Observation) -> dict[str, Any]:
    """Those that nobody gave, and that shape an update."""
    shaping = {"optimizer", "lr", "epochs", "batch_size", "momentum", "weight_decay"}
    return view.settings.model_dump(include=shaping & set(view.assumed))


def general_caveats(view: Observation) -> list[str]:
    traits = view.model.traits
    unmodelled = {
        "The module's random draws are unknown and not modelled.": (
            traits.draws_random_numbers and not view.dropout
        ),
        f"The module {traits.side_effect}, which is not modelled.": traits.side_effect,
        "The module checkpoints its activations, so the gradients that the attack matches may not "
        "be the client's. Attack it with checkpointing off.": CHECKPOINTING in traits.operations,
        "The client stopped within its first epoch, so some samples left no trace.": (
            view.steps < view.steps_per_epoch
        ),
        "Some of the client's settings are assumed, and wrong ones weaken the attack. Give them "
        "under [client].": assumed_settings(view),
        view.rounding or "": view.rounding,
    }
    return [caveat for caveat, applies in unmodelled.items() if applies]


def _settings(view: Observation) -> str:
    settings, samples = view.settings, counted(view.samples, "sample")
    if assumed := assumed_settings(view):
        shown = {"optimizer", "lr", "epochs", "steps", "batch_size", "momentum", "weight_decay"}
        given = settings.model_dump(include=shown - set(view.assumed), exclude_none=True)
        told = ", ".join([samples, *(f"{name} = {value}" for name, value in given.items())])
        defaults = ", ".join(f"{name} = {value}" for name, value in assumed.items())
        return f"It was told of {told}. Nobody gave the other settings, so it assumes {defaults}."
    momentum = "Nesterov momentum" if settings.nesterov else "momentum"
    extras = {momentum: settings.momentum, "weight decay": settings.weight_decay}
    optimizer = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}[settings.optimizer]
    return (
        f"It knows the settings: {samples}{' in all' * (view.clients > 1)}, "
        f"{counted(view.steps, optimizer + ' step')} in batches of {view.batch_size:,}, rate "
        f"{settings.lr:g}{''.join(f', {name} {v:g}' for name, v in extras.items() if v)}."
    )
