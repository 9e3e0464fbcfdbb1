from abc import abstractmethod

from pydantic import PositiveInt

from fedsim.core.options import Options

from ..observation import Observation
from ..search import Guess, Search


class Method(Options):
    iterations: PositiveInt = 1000
    """Evaluations of the matching loss."""

    def unused_on(self, view: Observation) -> dict[str, str]:
        """Return `unused_options`, and the options that have no effect on this update."""
        if view.space.spec.kind == "tokens":
            return dict.fromkeys(self.option_names(), "words are read from the embedding's rows")
        priors = () if view.space.is_image else ("total_variation", "prior")
        return self.unused_options() | dict.fromkeys(priors, "the inputs are not images")

    def caveats(self, view: Observation) -> list[str]:
        """List what the attack does not model here. Raise `InputError` if it cannot run."""
        if view.settings.optimizer != "sgd":
            return ["Adam's update is not a sum of gradients, as this attack assumes. Use auto."]
        return []

    @abstractmethod
    def reconstruct(self, search: Search) -> Guess: ...
