"""A model's rows, and their partition into folds or steps of time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._jaxpr.graph import Key
from bise_ppl._model.pointwise import rows_key
from bise_ppl._model.program import Program
from bise_ppl._model.settings import show
from bise_ppl._result.labels import Labels
from bise_ppl._targets.change import Change


def row_names(labels: Labels, site: str, shape: tuple[int, ...]) -> list[str]:
    """A name for each of a site's rows, with the user's `coords` where there are any."""
    axes = []
    for dim, size in zip(labels.site_dims(site, len(shape)), shape, strict=True):
        own = [str(label) for label in np.asarray(labels.coords.get(dim, ()))]
        axes.append(own if len(set(own)) == size else list(map(str, range(size))))
    return [f"{site}[{', '.join(index)}]" if index else site for index in product(*axes)]


@dataclass(frozen=True)
class Rows:
    """The rows of the sites that are scored, end to end, with the target's own weight and power for each.

    `keys` are the graph's outputs that hold them. A row is one event, unless `to_event` makes the whole site
    one.
    """

    keys: Sequence[Key]
    shapes: Mapping[str, tuple[int, ...]]
    weights: np.ndarray
    powers: np.ndarray

    @classmethod
    def of(cls, program: Program, site: str | Sequence[str] | None) -> "Rows":
        """The rows of `site`, or of every observed site and every `factor` that has several."""
        keys = {name: rows_key(program.graph, name) for name in program.component("likelihood")}
        known = {name: program.graph.shapes[key].shape for name, key in keys.items()}
        if site is None:
            names = [
                name
                for name, shape in known.items()
                if math.prod(shape) > 1 or program.sites[name].kind == "observed"
            ]
        else:
            names = [site] if isinstance(site, str) else list(dict.fromkeys(site))
        if unknown := [name for name in names if name not in known]:
            raise unknown_name("observed site", unknown[0], known)
        if not known:
            raise BiseError("The model has no observations at these settings. Give it its data in settings.")
        shapes = {name: known[name] for name in names}
        if sum(map(math.prod, shapes.values())) < 2:
            raise BiseError(
                f"The likelihood of {', '.join(map(repr, names or known))} is one number, so it has no rows "
                "to leave out. Give factor() its terms unsummed, write a joint distribution as each row "
                "given the last, or sum a discrete site out with a Mixture distribution."
            )
        powers = program.site_powers()
        weights, row_powers = (
            np.concatenate([np.broadcast_to(given.get(name, 1.0), shapes[name]).ravel() for name in shapes])
            for given in (program.spec.row_weights, powers)
        )
        return cls([keys[name] for name in names], shapes, weights.astype(float), row_powers.astype(float))

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def counts(self) -> np.ndarray:
        """What multiplies each row's plain log likelihood in the target."""
        return self.weights * self.powers

    def names(self, labels: Labels) -> np.ndarray:
        """A name for each row, such as "y[3]"."""
        return np.array(
            [row for name, shape in self.shapes.items() for row in row_names(labels, name, shape)]
        )

    def notes(self, program: Program, site: object) -> list[str]:
        """What to say of any part of the likelihood that the default for `site` passed over."""
        kept = (
            []
            if site is not None
            else [name for name in program.component("likelihood") if name not in self.shapes]
        )
        return [f"{name!r} is one number, so it is not scored, and stays in every fold" for name in kept]

    def plain(self, change: Change) -> Change:
        """`change`, with a weight of 1 on every row."""
        return change if (self.weights == 1).all() else self.weighted(change, np.ones(len(self)))

    def weighted(self, change: Change, weights: np.ndarray) -> Change:
        """`change`, with these weights on the rows."""
        return replace(change, row_weights={**change.row_weights, **self.by_site(weights)})

    def by_site(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """A value for each row, in the shapes of the sites."""
        parts = np.split(values, np.cumsum([math.prod(shape) for shape in self.shapes.values()])[:-1])
        return {
            name: part.reshape(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }

    def spread(self, labels: Any) -> np.ndarray:
        """The user's labels as one for each row. A site's label may stand for all of its later axes."""
        if isinstance(labels, Mapping):
            if labels.keys() != self.shapes.keys():
                raise BiseError(
                    f"folds must have labels for just the sites that are scored, {list(self.shapes)}, not "
                    f"for {list(labels)}. Choose those with site=."
                )
            return np.concatenate([self._for_site(name, np.asarray(labels[name])) for name in self.shapes])
        labels = np.asarray(labels)
        if labels.shape == (len(self),):
            return labels
        return np.concatenate([self._for_site(name, labels) for name in self.shapes])

    def _for_site(self, name: str, labels: np.ndarray) -> np.ndarray:
        shape = self.shapes[name]
        if labels.shape == (math.prod(shape),):
            return labels
        if not labels.ndim or labels.shape != shape[: labels.ndim]:
            raise BiseError(
                f"folds needs a label for each row, but has shape {labels.shape}, and the rows of {name!r} "
                f"have shape {shape}. Give a number of folds, such labels, or a dict of them by site."
            )
        return np.repeat(labels.ravel(), math.prod(shape[labels.ndim :]))


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


@dataclass(frozen=True)
class Partition:
    """A partition of the rows. `of_row` numbers each row's part, in the order of the sorted `labels`."""

    labels: np.ndarray
    of_row: np.ndarray

    @classmethod
    def of(cls, rows: Rows, folds: Any, seed: int) -> "Partition":
        """The folds that the user asks for: each row alone, a number of random ones, or labelled ones."""
        count = len(rows)
        if folds is None:
            return cls(np.arange(count), np.arange(count))
        if _is_count(folds):
            if not 2 <= folds <= count:
                raise BiseError(
                    f"folds={folds} cannot be: one fold would hold every row, or some would hold none. Give "
                    f"a number from 2 to {count}."
                )
            return cls(np.arange(folds), np.random.default_rng([seed, 4]).permutation(count) % folds)
        of_row, labels = pd.factorize(rows.spread(folds), sort=True)
        if (of_row < 0).any():
            raise BiseError(f"folds has no label for {np.sum(of_row < 0)} rows. Give each row one.")
        if len(labels) == 1:
            raise BiseError(
                f"The fold {show(labels[0])} holds every row, so no data would be left to predict it from. "
                "Give at least two labels, or use evidence()."
            )
        return cls(labels, of_row)

    @classmethod
    def in_time(cls, rows: Rows, future: Any, horizon: Any) -> "Partition":
        """The steps of a time series, which are along the first axis of every site."""
        lengths = {name: shape[:1] for name, shape in rows.shapes.items()}
        if len(set(lengths.values())) > 1:
            raise BiseError(
                f"future= takes each site's first axis for time, but their lengths differ: {lengths}. "
                "Choose the series with site=."
            )
        # A Python loop makes a site of each step.
        (steps,) = next(iter(lengths.values())) or (len(rows),)
        if not _is_count(horizon) or not 1 <= horizon < steps:
            raise BiseError(f"horizon must be a whole number from 1 to {steps - 1}, not {show(horizon)}.")
        if not _is_count(future) or not 1 <= future <= steps - horizon:
            raise BiseError(
                f"future is how many of the {steps} steps come before the first prediction: a whole number "
                f"from 1 to {steps - horizon}, not {show(future)}."
            )
        return cls(np.arange(steps), rows.spread(np.arange(steps)))

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def order(self) -> np.ndarray:
        """The rows, part by part."""
        return np.argsort(self.of_row, kind="stable")

    @cached_property
    def edges(self) -> np.ndarray:
        """Where each part starts in `order`, and where the last ends."""
        return np.r_[0, np.cumsum(np.bincount(self.of_row))]

    def rows(self, parts: ArrayLike) -> np.ndarray:
        """The rows of some parts, in the parts' own order."""
        return self.order[np.isin(self.of_row[self.order], parts)]
