"""When two rows of a table count as the same, as in Vero et al., "TabLeak", ICML 2023."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsim.data.samples import Samples

from .space import InputSpace

TOLERANCE = 0.319
"""In a column's deviations. A quarter of a normal distribution lies so near to its mean."""


@dataclass(frozen=True)
class RowMeasure:
    sizes: list[int]
    tolerances: Tensor

    @classmethod
    def of(
        cls, space: InputSpace, public: Samples | None, tolerance: float = TOLERANCE
    ) -> "RowMeasure":
        """Without public rows, the model's inputs are taken to be standardised."""
        sizes = space.column_sizes
        deviations = torch.ones(sizes[0], dtype=space.dtype)
        if public is not None and len(public) > 1 and sizes[0]:
            found = public.inputs[:, : sizes[0]].std(dim=0)
            deviations = found.where(found > 0, 1)
        return cls(sizes, tolerance * deviations)

    @property
    def columns(self) -> int:
        return self.sizes[0] + len(self.sizes) - 1

    def right_cells(self, rows: Tensor, candidates: Tensor) -> Tensor:
        """How many cells each row shares with each candidate."""
        counts = torch.zeros(len(rows), len(candidates), dtype=torch.int32)
        for is_right in self.by_column(rows, candidates):
            counts += is_right
        return counts

    def by_column(self, rows: Tensor, candidates: Tensor) -> Iterator[Tensor]:
        """For each column, whether each row shares its cell with each candidate."""
        (numbers, *categories), (other_numbers, *other_categories) = (
            part.split(self.sizes, dim=1) for part in (rows, candidates)
        )
        for own, other, tolerance in zip(numbers.T, other_numbers.T, self.tolerances, strict=True):
            yield (own[:, None] - other).abs() < tolerance
        for own, other in zip(categories, other_categories, strict=True):
            yield _category(own)[:, None] == _category(other)

    def paired(self, rows: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """A distinct candidate for each row, and whether all its cells are right."""
        from scipy.optimize import linear_sum_assignment

        counts = self.right_cells(rows, candidates)
        distances = torch.cdist(rows, candidates).double()
        gains = counts.double().square() - distances / (2 * distances.max() + 1e-30)  # breaks ties
        partners = torch.tensor(linear_sum_assignment(gains.cpu().numpy(), maximize=True)[1])
        return partners, counts[torch.arange(len(rows)), partners] == self.columns


def _category(indicators: Tensor) -> Tensor:
    """The place after the last stands for none."""
    return indicators.argmax(dim=1).where(indicators.sum(dim=1) >= 0.5, indicators.shape[1])
