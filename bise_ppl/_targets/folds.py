"""Cross-validation's targets: the model with some of its rows left out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bise_ppl._targets.change import Change
from bise_ppl._targets.partition import Rows
from bise_ppl._targets.problem import Targets


class Fold(NamedTuple):
    """The rows that a target leaves `out`, and those of them that it puts `back` with a weight of 1."""

    out: np.ndarray
    back: np.ndarray = np.zeros(0, int)

    def powers(self, rows: Rows) -> np.ndarray:
        """What multiplies each row's plain log likelihood."""
        powers = rows.counts
        powers[self.out] = 0.0
        powers[self.back] = 1.0
        return powers


@dataclass(frozen=True)
class Folds(Targets):
    """The target `whole`, without the rows of each fold in turn. No fold vouches for another."""

    whole: Change
    rows: Rows
    folds: Sequence[Fold]

    @property
    def size(self) -> int:
        """The number of folds."""
        return len(self.folds)

    def change(self, target: int) -> Change:
        """A fold as row weights."""
        weights = self.folds[target].powers(self.rows) / np.where(self.rows.powers > 0, self.rows.powers, 1.0)
        return self.rows.weighted(self.whole, weights)

    def where(self, index: np.ndarray) -> str:
        """Folds have no place on an axis."""
        return ""
