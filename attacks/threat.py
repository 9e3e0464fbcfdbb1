"""An attack's threat model, in words."""

from typing import Literal

from fedsim.training.probing.operations import CHECKPOINTING

from .observation import Observation

NO_PROOF = "A failed attack proves nothing about privacy: a better one may succeed."
NOT_TESTED = (
    "Not tested: other updates, a server that tampers with the model, and membership, which "
    "`fedsim membership` can show where nothing is recovered."
)


def threat_model(view: Observation, labels: Literal["known", "infer"] | None) -> str:
    """`labels` is None if the attack neither has nor gives them."""
    settings = view.settings
    returned = (
        "the model that this client returned, and the client's settings"
        if view.clients == 1
        else f"only the mean of the models that {view.clients} clients returned, and their settings"
    )
    sentences = [
        f"An honest but curious server. It has the model that it sent, {returned}: "
        f"{counted(view.samples, 'sample')}{' in all' * (view.clients > 1)}, "
        f"{counted(view.steps, settings.optimizer.upper() + ' step')} in batches of "
        f"{view.batch_size:,}, rate {settings.lr:g}."
    ]
    if view.terms.pull is not None or view.terms.linear is not None:
        sentences.append(
            "It knows the strategy's terms, which follow from the client's earlier messages."
        )
    if view.defence is not None:
        sentences.append(f"It sees the update after {view.defence}.")
    of_labels = {"known": "is told the labels, and ", "infer": "infers the labels, and ", None: ""}
    return " ".join([*sentences, f"It {of_labels[labels]}has neither the samples nor their order."])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def general_caveats(view: Observation) -> list[str]:
    traits = view.model.traits
    unmodelled = {
        "The client's random draws, such as dropout masks, are unknown and not modelled.": (
            traits.draws_random_numbers
        ),
        f"The module {traits.side_effect}, which is not modelled.": traits.side_effect,
        "The module checkpoints its activations, so the gradients that the attack matches may not "
        "be the client's. Attack it with checkpointing off.": CHECKPOINTING in traits.operations,
        "The client stopped within its first epoch, so some samples left no trace.": (
            view.steps < view.steps_per_epoch
        ),
    }
    return [caveat for caveat, applies in unmodelled.items() if applies]
