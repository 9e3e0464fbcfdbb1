import math
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import NonNegativeFloat, PositiveInt, model_validator
from torch import nn

from fedsim.data.samples import Samples

from ..cases.observation import Observation
from ..client.layers import layers_of
from ..optimisation.decoder import LEAST_PUBLIC_IMAGES
from ..optimisation.matching import Matching
from ..optimisation.rows import RowMatching
from ..optimisation.search import Guess, Search
from ..span.features import Features, recover_features
from ..span.first_layer import FirstLayer
from ..span.inversion import decode, invert
from ..span.row_space import RowSpace, row_spaces
from ..span.targets import with_targets
from .awa import points_along
from .method import Method, left_to_chance

_WITHIN_SPAN_SHARE, _INVERSION_SHARE = 1.25, 0.375
_CLOSE_FOR_FEATURES, _CLOSE_FOR_ROWS = 0.05, 0.001  # mismatches below which matching is trusted


class Auto(Method):
    """The strongest attack here that the model's structure and the update allow.

    A layer's update is a sum of products of its errors and its inputs, so its rows span those
    inputs if it has enough live outputs.

    1. If a dense first layer gives that span, the samples are sought inside it.
    2. If a hidden layer does, each sample's features are unmixed from it, and inverted. Where
       they are fewer than the pixels, a decoder that is fitted to public images does that.
    3. Otherwise a model u of the client's SGD or Adam is matched to the whitened update g, in
       every round. Images have a prior of total variation, and rows that of the public ones:

        minimise sum_l q_l sqrt(1 - cos(W_l u_l(x), W_l g_l)) + prior(x)

    The span follows Dimitrov et al., "SPEAR", NeurIPS 2024; its unmixing follows Kariyappa et al.,
    "Cocktail Party Attack", ICML 2023. Neither paper's algorithm is used as published.
    """

    iterations: PositiveInt = 800
    """The length of the first cycle of matching. The other stages are in proportion."""
    converge: bool = True
    """Repeat cycles until they gain little. Where `iterations` is given, the default is false."""
    prior: NonNegativeFloat = 0.15
    """The weight of the total variation."""
    use_span: bool = True
    """False matches gradients even where a layer gives its inputs' span away."""

    combines_rounds: ClassVar[bool] = True

    @model_validator(mode="before")
    @classmethod
    def _given_iterations_are_the_budget(cls, given: Any) -> Any:
        has_budget = isinstance(given, dict) and "iterations" in given
        return {"converge": False} | given if has_budget else given

    def unused_on(self, view: Observation) -> dict[str, str]:
        unused = super().unused_on(view)
        return {name: why for name, why in unused.items() if name != "converge"}  # it is implied

    def unmodelled(self, view: Observation) -> list[str]:
        return left_to_chance(view)

    def reconstruct(self, search: Search) -> Guess:
        view = search.view
        spans = row_spaces(search.views, search.generator) if self.use_span else []
        if first := next((span for span in spans if span.sees_inputs and span.is_affine), None):
            return self._within_span(search, first)
        if view.space.spec.kind == "table":
            search.diagnostics["approach"] = "matching rows"
            return RowMatching(search).reconstruct(self.iterations)
        if features := recover_features(view, spans, search.generator, search.public):
            return self._from_features(search, features, spans)
        search.diagnostics["approach"] = "gradient matching"
        return self._matching(search).reconstruct(self.converge)

    def _matching(self, search: Search) -> Matching:
        return Matching(search, self.iterations, self.prior, points_along(search.view))

    def _within_span(self, search: Search, span: RowSpace) -> Guess:
        search.diagnostics["approach"] = "the first layer's span"
        layer, iterations = FirstLayer(search, span), _WITHIN_SPAN_SHARE * self.iterations
        found = with_targets(search, layer.reconstruct(math.ceil(iterations), self.converge))
        if search.view.space.is_image:
            return found
        return self._unless_matched(search, found, _CLOSE_FOR_ROWS)

    def _from_features(self, search: Search, features: Features, spans: list[RowSpace]) -> Guess:
        search.diagnostics["approach"] = "a hidden layer's span"
        iterations = math.ceil(_INVERSION_SHARE * self.iterations)
        if (public := search.public) is not None and _needs_decoder(search, features, public):
            search.diagnostics["approach"] = "a hidden layer's span, and a decoder"
            inverted = decode(search, features, public.inputs, iterations)
            if (
                inverted.inputs.shape[1] > 1
            ):  # on photographs both are rough, and their errors differ
                smooth = invert(search, features, spans, iterations, self.prior, converge=False)
                inverted = replace(inverted, inputs=(inverted.inputs + smooth.inputs) / 2)
        else:
            inverted = invert(search, features, spans, iterations, self.prior, self.converge)
        found = with_targets(search, inverted)
        if not _gradients_say_more(search.view, features):
            return found
        return self._unless_matched(search, found, _CLOSE_FOR_FEATURES)

    def _unless_matched(self, search: Search, found: Guess, close: float) -> Guess:
        """A loose match says little about the samples, so only a close one counts."""
        matching = self._matching(search)
        try:
            matched = matching.reconstruct(self.converge)
        finally:
            search.best = found  # a search that was cut short has not shown itself better
        if matching.mismatch(matched) > min(close, matching.mismatch(found)):
            return found
        search.diagnostics["approach"] = "gradient matching"
        search.diagnostics.pop("sure", None)
        return matched


def _needs_decoder(search: Search, features: Features, public: Samples) -> bool:
    is_ambiguous = features.values.shape[1] < public.inputs[0].numel()
    can_fit = search.view.space.is_image and len(public) >= LEAST_PUBLIC_IMAGES
    return is_ambiguous and can_fit and features.span.is_affine


def _gradients_say_more(view: Observation, features: Features) -> bool:
    """Whether the layers before a dense one have more equations than there are unknown inputs."""
    anchor, equations = features.span.layer, 0
    for layer in layers_of(view):
        if layer.module is anchor.module:
            break
        equations += sum(parameter.numel() for parameter in layer.module.parameters(False))
    unknowns = view.samples * math.prod(view.space.spec.input_shape)
    return isinstance(anchor.module, nn.Linear) and equations > unknowns
