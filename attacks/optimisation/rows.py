"""A table's rows, matched to the updates of all rounds under a prior from public rows.

Categories are searched as softmaxes that grow sharper. Several searches run from different starts,
and the attacker is sure of the rows on which they agree, after Vero et al., "TabLeak", ICML 2023.
"""

import torch
from torch import Tensor

from ..cases.whole_rows import RowMeasure
from ..client.labels import apportion
from ..client.layers import layers_of
from ..client.soft_gates import SoftGates
from .distances import cosine
from .search import Guess, Search, warm_cosine

_SEARCHES, _RATE = 3, 0.12
_FIRST_GATE_WIDTH, _LAST_GATE_WIDTH = 0.07, 0.02
_PRIOR, _RIDGE = 0.01, 0.02
_SPREAD, _LAST_SHARPNESS = 0.3, 3
_SPARE_DEVIATIONS = 1.5


class RowMatching:
    def __init__(self, search: Search) -> None:
        self._search, self._space = search, search.view.space
        self._layers = layers_of(search.view)[:-1] or layers_of(search.view)
        self._sizes, public = self._space.column_sizes, search.public
        if public is None or len(public) < 2:
            known = self._space.synthetic_inputs(1000, search.generator)
        else:
            known = public.inputs
        self._mean = known.mean(dim=0)
        spread = known.T.cov().view(len(self._mean), -1) + _RIDGE * torch.eye(len(self._mean))
        self._precision = torch.linalg.inv(spread)

    def reconstruct(self, iterations: int) -> Guess:
        search = self._search
        iterations = round(iterations * len(search.views) ** 0.5)  # each sees one round
        search.expect(_SEARCHES * iterations)
        found = [self._one_search(iterations, keep=not n) for n in range(_SEARCHES)]
        best, *others = sorted(found, key=lambda guess: guess.loss)
        measure, rows = RowMeasure.of(self._space, search.public), [best.inputs]
        is_sure = torch.ones(len(best.inputs), dtype=torch.bool)
        for other in others:
            partners, is_same = measure.paired(best.inputs, other.inputs)
            rows.append(other.inputs[partners])
            is_sure &= is_same
        search.diagnostics["sure"] = is_sure.nonzero()[:, 0].tolist()
        return Guess(torch.stack(rows).median(dim=0).values, best.targets, best.loss)

    def _one_search(self, iterations: int, keep: bool) -> Guess:
        search = self._search
        models = [search.update_model(view) for view in search.views]
        targets = [view.split(view.mean_gradient) for view in search.views]

        def objective(rows: Tensor, labels: Tensor, progress: float) -> Tensor:
            width = _FIRST_GATE_WIDTH * (_LAST_GATE_WIDTH / _FIRST_GATE_WIDTH) ** progress
            round = int(torch.randint(len(models), (), generator=search.generator))
            update = models[round](rows, labels, SoftGates(width, exact_gradient=False))
            centred = rows - self._mean
            loss: Tensor = _PRIOR * (centred @ self._precision * centred).mean()
            for places in (layer.parts.values() for layer in self._layers):
                loss = loss + cosine(
                    [update[p] for p in places], [targets[round][p] for p in places]
                )
            return loss + models[round].penalty()

        return search.minimise(
            objective,
            self._start(),
            iterations,
            _RATE,
            warm_cosine,
            [variable for model in models for variable in model.variables],
            keep=keep,
            is_noisy=True,
            render=self._rows,
        )

    def _start(self) -> Guess:
        """Each categorical column has one logit more than it has indicators, for an empty cell."""
        numbers, *columns = self._mean.split(self._sizes)
        logits = [
            torch.cat([column + _RIDGE, (1 - column.sum()).clamp(min=1e-6)[None]]).log()
            for column in columns
        ]
        mean, search = torch.cat([numbers, *logits]), self._search
        noise = torch.randn(search.view.samples, len(mean), generator=search.generator)
        return Guess(mean + _SPREAD * noise, self._labels())

    def _rows(self, variables: Tensor, progress: float) -> Tensor:
        sizes = [self._sizes[0], *(size + 1 for size in self._sizes[1:])]
        numbers, *columns = variables.split(sizes, dim=1)
        sharpness = 1 + (_LAST_SHARPNESS - 1) * progress
        shares = [(sharpness * logits).softmax(dim=1)[:, :-1] for logits in columns]
        return torch.cat([numbers, *shares], dim=1)

    def _labels(self) -> Tensor:
        """Adam hides how many each class has, so the rare ones get rows to spare."""
        search, view = self._search, self._search.view
        is_inferred = search.known_targets is None and self._space.has_classes
        if not is_inferred or search.public is None:
            return search.initial_guess(0).targets
        if view.settings.optimizer == "sgd":
            return search.targets(search.public.inputs)
        expected = search.public.targets.bincount() * view.samples / len(search.public)
        is_rare = expected < expected.max() / 2
        wanted = expected + is_rare * _SPARE_DEVIATIONS * expected.sqrt()
        return torch.repeat_interleave(apportion(wanted, view.samples))
