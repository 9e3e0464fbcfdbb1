"""An attack's threat model, in words."""

from fedsim.training.probing.operations import CHECKPOINTING

from .observation import Observation

NO_PROOF = "A failed attack proves nothing about privacy: a better one may succeed."


def threat_model(view: Observation, labels_known: bool) -> str:
    settings = view.settings
    sentences = [
        "An honest but curious server. It has the model that it sent, the model that this client "
        f"returned, and the client's settings: {view.samples:,} samples, {view.steps:,} "
        f"{settings.optimizer.upper()} step{'s' * (view.steps > 1)} in batches of "
        f"{view.batch_size:,}, rate {settings.lr:g}."
    ]
    if view.terms.pull is not None or view.terms.linear is not None:
        sentences.append(
            "It knows the strategy's terms, which follow from the client's earlier messages."
        )
    if view.defence is not None:
        sentences.append(f"It sees the update after {view.defence}.")
    labels = "It is told the labels" if labels_known else "It infers the labels"
    return " ".join([*sentences, f"{labels}, and has neither the samples nor their order."])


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
