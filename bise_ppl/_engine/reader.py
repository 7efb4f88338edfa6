"""Readers compute a call's results from each weighted sample."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, Protocol, Self, TypeVar

import numpy as np

from bise_ppl._sample import Failed, Note, WeightedSample


class Results(Protocol):
    """A reader's own table, with a row for each of some targets."""

    def put(self, rows: np.ndarray, other: Self, other_rows: np.ndarray, /) -> None:
        """Replace some rows by those of another table."""


R = TypeVar("R", bound=Results)
T = TypeVar("T")


@dataclass(frozen=True)
class Reading(Generic[R]):
    """What was read from one sample, with a row for each of its targets.

    Attributes
    ----------
    remarks
        Faults and notes that only the quantities show.
    pareto_k
        The Pareto k of the quantities themselves, or None if the verdict does not depend on their tails.
    shortfall
        The factor by which each target's effective size must grow to reach the precision asked for.
    """

    results: R
    remarks: Sequence[Failed | Note] = ()
    pareto_k: np.ndarray | None = None
    shortfall: np.ndarray | None = None


class Reader(ABC, Generic[R]):
    """Turns samples into results. It may run on a worker, so it must return its results, not store them."""

    # Whether the reader can take a whole block of targets that each have their own draws. If not, it is given
    # those targets one by one.
    reads_own_draws: ClassVar[bool] = False
    # The largest effective size that the reader may ask for in order to meet a precision.
    most_ess: float = 0.0

    @property
    def first_goal(self) -> float:
        """The effective size at which a target's first fresh draws should aim, or 0 for the usual size."""
        return 0.0

    @abstractmethod
    def blank(self, count: int) -> R:
        """The table for `count` targets that have no sample."""

    @abstractmethod
    def read(self, sample: WeightedSample) -> Reading[R]:
        """The results for a sample's targets."""


@dataclass(frozen=True)
class PerTarget(Generic[T]):
    """The plainest table: one value for each target, or None where it has no sample."""

    values: list[T | None]

    def put(self, rows: np.ndarray, other: "PerTarget[T]", other_rows: np.ndarray) -> None:
        """Replace some rows by those of another table."""
        for row, other_row in zip(rows.tolist(), other_rows.tolist(), strict=True):
            self.values[row] = other.values[other_row]


class VerdictOnly(Reader[PerTarget[None]]):
    """A reader that computes nothing, for calls that need only the verdicts or `Findings.sample`."""

    reads_own_draws = True

    def blank(self, count: int) -> PerTarget[None]:
        """An empty table."""
        return PerTarget([None] * count)

    def read(self, sample: WeightedSample) -> Reading[PerTarget[None]]:
        """An empty reading, since only the verdict is wanted."""
        return Reading(self.blank(len(sample.index)))
