"""A partition of a model's rows into folds, or into steps of time."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bise_ppl._errors import BiseError
from bise_ppl._model.settings import show
from bise_ppl._targets.change import is_count
from bise_ppl._targets.naming import label_texts
from bise_ppl._targets.rows import Rows


def _storable(labels: np.ndarray) -> np.ndarray:
    """Labels that a file can hold: numbers, truth values and dates as they are, and others as text."""
    index = pd.Index(labels, tupleize_cols=False).infer_objects()
    if isinstance(index.dtype, np.dtype) and index.dtype != object:
        return index.to_numpy()
    return np.array(label_texts(index))


@dataclass(frozen=True)
class Partition:
    """A partition of the rows into groups, with sorted `labels`. `of_row` is each row's index in `labels`."""

    labels: np.ndarray
    of_row: np.ndarray

    @classmethod
    def of(cls, rows: Rows, folds: object, seed: int) -> "Partition":
        """The folds that the user asks for: each row alone, a number of random ones, or labelled ones."""
        count = len(rows)
        if folds is None or (isinstance(folds, str) and folds == "rows"):
            return cls(np.arange(count), np.arange(count))
        if is_count(folds):
            if not 2 <= int(folds) <= count:
                raise BiseError(
                    f"folds={folds} cannot be: one fold would hold every row, or some would hold none. Give "
                    f"a number from 2 to {count}."
                )
            order = np.random.default_rng([seed, 4]).permutation(count)
            return cls(np.arange(int(folds)), order % int(folds))
        if isinstance(folds, str) or not np.iterable(folds):
            raise BiseError(
                f'folds must be "rows", a whole number or a label for each row, not {show(folds)}.'
            )
        of_row, labels = pd.factorize(rows.spread(folds), sort=True)
        if (of_row < 0).any():
            raise BiseError(f"folds has no label for {np.sum(of_row < 0)} rows. Give each row one.")
        if len(labels) == 1:
            raise BiseError(
                f"The fold {show(labels[0])} holds every row, so no data would be left to predict it from. "
                "Give at least two labels, or use evidence()."
            )
        labels = _storable(labels)
        if len(np.unique(labels)) < len(labels):
            raise BiseError('Some labels in folds differ only in their type, as 1 and "1" do. Give one type.')
        return cls(labels, of_row)

    @classmethod
    def in_time(cls, rows: Rows, future: int, horizon: int) -> "Partition":
        """The rows grouped by step of time, up to the last step with data. Earlier steps may be empty."""
        step_of_row = _steps(rows)
        steps = int(step_of_row.max()) + 1
        if not is_count(horizon) or not 1 <= horizon < steps:
            raise BiseError(f"horizon must be a whole number from 1 to {steps - 1}, not {show(horizon)}.")
        if not is_count(future) or not 1 <= future <= steps - horizon:
            raise BiseError(
                f"future is how many of the {steps} steps come before the first prediction: a whole number "
                f"from 1 to {steps - horizon}, not {show(future)}."
            )
        return cls(np.arange(steps), step_of_row)

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def order(self) -> np.ndarray:
        """The rows, group by group."""
        return np.argsort(self.of_row, kind="stable")

    @cached_property
    def edges(self) -> np.ndarray:
        """Where each group starts in `order`, and where the last ends."""
        return np.r_[0, np.cumsum(np.bincount(self.of_row, minlength=len(self)))]

    def rows(self, parts: ArrayLike) -> np.ndarray:
        """The rows of the groups numbered `parts`, in rising order of group."""
        parts = np.unique(np.asarray(parts, int))
        starts, sizes = self.edges[parts], self.edges[parts + 1] - self.edges[parts]
        offsets = starts - (np.cumsum(sizes) - sizes)
        return self.order[np.repeat(offsets, sizes) + np.arange(sizes.sum())]


def _steps(rows: Rows) -> np.ndarray:
    """Each row's step of time."""
    # If every site is a scalar, as when a Python loop makes a site for each step, then each site is one step.
    if not any(group.shape for group in rows.groups):
        return np.flatnonzero([group.is_row for group in rows.groups])
    lengths, steps = {}, []
    for group in rows.groups:
        if group.time_axis is None:
            remedy = "Name one with time=" if group.shape else "Choose the series with site="
            raise BiseError(
                f"future= cannot tell which axis of {group.name!r} is time: {group.axes}. {remedy}."
            )
        lengths[group.name] = group.shape[group.time_axis]
        steps.append(np.nonzero(group.is_row)[group.time_axis])
    if len(set(lengths.values())) > 1:
        raise BiseError(
            f"future= needs the same steps of time in every site, but their lengths differ: {lengths}. "
            "Choose the series with site=."
        )
    return np.concatenate(steps)
