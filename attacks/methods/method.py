from abc import abstractmethod
from typing import ClassVar

from pydantic import PositiveInt

from fedsim.core.options import Options

from ..cases.observation import Observation
from ..optimisation.search import Guess, Search


class Method(Options):
    iterations: PositiveInt = 1000
    """Evaluations of the matching loss."""

    combines_rounds: ClassVar[bool] = False

    def unused_on(self, view: Observation) -> dict[str, str]:
        """Return `unused_options`, and the options that have no effect on this update."""
        if view.space.is_text:
            return dict.fromkeys(self.option_names(), "tokens are read, not searched for")
        priors = () if view.space.is_image else ("total_variation", "prior")
        return self.unused_options() | dict.fromkeys(priors, "the inputs are not images")

    def shortened(self) -> list[str]:
        """A caveat, if the search gets less than its usual budget."""
        usual = type(self).model_fields["iterations"].default
        if self.iterations >= usual:
            return []
        return [
            f"The search was cut to {self.iterations:,} iterations, from the default of {usual:,}. "
            "At full length it may recover far more."
        ]

    def unmodelled(self, view: Observation) -> list[str]:
        """List what the attack does not model here. Raise `InputError` if it cannot run."""
        found = {
            "Adam's update is not a sum of gradients, as this attack assumes. Use auto.": (
                view.settings.optimizer != "sgd"
            ),
            "The client's dropout is not modelled.": bool(view.dropout),
        }
        return [caveat for caveat, applies in found.items() if applies]

    @abstractmethod
    def reconstruct(self, search: Search) -> Guess: ...


def left_to_chance(view: Observation) -> list[str]:
    """What an `UpdateModel` leaves out."""
    found = {
        "Adam is modelled by its mean step over all orders of the batches, not replayed.": (
            view.settings.optimizer != "sgd" and view.steps > 1
        ),
        "Adam's one step is modelled by the signs of the gradient.": (
            view.settings.optimizer != "sgd" and view.steps == 1
        ),
        "Dropout is modelled by its average effect, since the client's masks are unknown.": (
            bool(view.dropout)
        ),
    }
    return [caveat for caveat, applies in found.items() if applies]
