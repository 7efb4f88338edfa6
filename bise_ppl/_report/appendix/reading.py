"""A result of `robustness`, read for the quantities that a report is about."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._report import text
from bise_ppl._report.tree import ResultTree
from bise_ppl._result.quantities import Quantity
from bise_ppl._studies.conclusion import Conclusion, Outcome, Values, quantities_of, was_made
from bise_ppl._types import Names

CHECKS = ("fit", "powers", "priors", "folds", "tipping")


def why_not(check: xr.DataTree) -> str:
    """Why a check has no result."""
    return str(check.attrs.get("skipped") or check.attrs["failed"])


class Checks:
    """A result of `robustness`. `conclusion` is None unless it was made with a threshold.

    `own` is the unchanged fit, as a sweep of one target. `priors` and `folds` are the sweeps that were made.
    """

    def __init__(self, result: xr.DataTree, var_names: Names | None) -> None:
        if not set(CHECKS) <= result.children.keys():
            raise BiseError("Expected a whole result of robustness(), with all its checks.")
        self.tree, self.nodes, self.attrs = result, result.children, result.attrs
        fit, priors, folds = self.nodes["fit"], self.nodes["priors"], self.nodes["folds"]
        self.fit, self.statistic = ResultTree(fit), str(result.attrs["statistic"])
        checked = result.attrs.get("var_names")
        self.quantities = quantities_of(fit, checked)
        if var_names is not None:
            self.quantities = self.fit.sites.pick(var_names)
        self.conclusion: Conclusion | None = None
        if "threshold" in result.attrs:
            self.conclusion = Conclusion(fit, self.quantities, self.statistic, result.attrs["threshold"])
        self.own = Sweep(self, fit)
        self.priors = [Sweep(self, each) for each in priors.children.values() if was_made(each)]
        self.folds = Sweep(self, folds) if was_made(folds) else None

    @property
    def tipping_rows(self) -> xr.DataTree:
        """The result of `tipping_rows`, which exists only if there is a `conclusion`."""
        return self.nodes["tipping"].children["rows"]

    @property
    def unit(self) -> str:
        """What a fold is: a "row" or a "group"."""
        return str(self.tree["folds"].attrs["unit"])

    @property
    def sweeps(self) -> list["Sweep"]:
        """The sweeps of the priors, and then the sweep that leaves out data."""
        return [*self.priors, *filter(None, [self.folds])]

    @property
    def several(self) -> bool:
        """Whether there is more than one quantity, so that tables must name each."""
        return len(self.quantities) > 1

    @property
    def unprobed(self) -> list[str]:
        """A sentence on how many of the posteriors were not probed, if any were not."""
        verdicts = np.concatenate([each.targets.verdicts.ravel() for each in [self.own, *self.sweeps]])
        number = int(np.sum(verdicts == text.NOT_PROBED))
        return [f"Not probed in {number:,} of {len(verdicts):,} posteriors: {text.UNPROBED}."] * bool(number)

    @property
    def threshold(self) -> str:
        """The threshold as text."""
        return text.threshold(self.attrs)

    def subject(self, quantity: Quantity) -> str:
        """Such as "mean of effect"."""
        return f"{text.statistic(self.statistic)} of {quantity.name}"


@dataclass(frozen=True, eq=False)
class Sweep:
    """One check's targets. Arrays are `(target, quantity)`, and a "place" is an index into them."""

    checks: Checks
    tree: xr.DataTree

    @cached_property
    def targets(self) -> ResultTree:
        """The check's result, read like that of any other sweep."""
        return ResultTree(self.tree)

    @cached_property
    def values(self) -> Values:
        """The statistic that is checked."""
        return Values.of(self.tree, self.checks.quantities, self.checks.statistic)

    @cached_property
    def outcomes(self) -> np.ndarray:
        """What became of the conclusion. With no threshold, a target can only be unreliable or not."""
        if self.checks.conclusion is not None:
            return self.checks.conclusion.outcomes(self.tree)
        return np.where(self.values.trusted, Outcome.STAYS, Outcome.UNRELIABLE)

    @cached_property
    def distance(self) -> np.ndarray:
        """How far the statistic moved, in posterior sds of the fit. It is -1 where that is not known."""
        sd = Values.of(self.checks.fit.tree, self.checks.quantities, "sd").value
        moved = np.abs(self.values.value - self.checks.own.values.value) / np.where(sd > 0, sd, np.inf)
        return np.where(self.values.trusted & np.isfinite(moved), moved, -1.0)

    def farthest(self, among: np.ndarray | bool = True) -> tuple[int, int]:
        """The place at which the statistic moved most, among those in the mask `among`."""
        target, quantity = np.unravel_index(
            np.argmax(np.where(among, self.distance, -2.0)), self.distance.shape
        )
        return int(target), int(quantity)

    @cached_property
    def telling(self) -> tuple[int, int]:
        """The `(target, quantity)` that the report describes.

        It is the largest move that crosses the threshold. Failing that it is the largest that is too close to
        call, and failing that the largest of all.
        """
        for outcome in (Outcome.CROSSES, Outcome.TOO_CLOSE):
            if (self.outcomes == outcome).any():
                return self.farthest(self.outcomes == outcome)
        return self.farthest()

    def value(self, target: int, quantity: int) -> str:
        """The statistic at one place, rounded by its error."""
        return text.rounded(self.values.value[target, quantity], self.values.error[target, quantity])

    def in_sds(self, target: int, quantity: int) -> str:
        """How far the statistic moved at one place, in posterior sds, rounded by its error."""
        if self.distance[target, quantity] < 0:
            return text.MISSING
        checks = self.checks
        sd = Values.of(checks.fit.tree, [checks.quantities[quantity]], "sd").value.item()
        # Only the shift of a mean has a stored error that allows for the draws shared with the fit. For other
        # statistics, the two errors are combined as if they were independent.
        if checks.statistic == "mean":
            error = self.targets.shifts([checks.quantities[quantity]])["mcse_shift"].flat[target]
        else:
            own, of_fit = self.values.error[target, quantity], checks.own.values.error[0, quantity]
            error = np.hypot(own, of_fit)
        # The error is at least 0.02 here, so that no shift is printed to finer than a hundredth of an sd.
        return text.rounded(self.distance[target, quantity], max(error / sd if sd > 0 else 0.0, 0.02))

    def label(self, target: int) -> str:
        """A target's label along the sweep's one dim."""
        return self.targets.axes[0].labels[target]

    @property
    def change(self) -> str:
        """What a sweep of a prior changes, such as "the scale of the prior on tau"."""
        return f"the {self.tree.attrs['change']} of the prior on {self.tree.attrs['site']}"


def extremes(sweeps: list[Sweep], quantity: int) -> tuple[str, str]:
    """The lowest and the highest trusted value of a quantity's statistic in some sweeps, as text."""
    value, error, trusted = (
        np.concatenate([getattr(each.values, name)[:, quantity] for each in sweeps])
        for name in ("value", "error", "trusted")
    )
    if not trusted.any():
        return text.MISSING, text.MISSING
    value, error = value[trusted], error[trusted]
    low, high = (text.rounded(value[at], error[at]) for at in (value.argmin(), value.argmax()))
    return low, high
