"""Whether a conclusion, that a statistic lies on one side of a threshold, survives at some targets."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import xarray as xr

from bise_ppl import _thresholds as thresholds
from bise_ppl._result.quantities import Quantity, Sites, stacked


class Outcome(IntEnum):
    """What became of a conclusion at one target, from the best to the worst."""

    STAYS = 0
    TOO_CLOSE = 1
    UNRELIABLE = 2
    CROSSES = 3


@dataclass(frozen=True)
class Values:
    """One statistic's `value`, Monte Carlo `error` and mask `trusted`, each `(target, quantity)`."""

    value: np.ndarray
    error: np.ndarray
    trusted: np.ndarray

    @classmethod
    def of(cls, result: xr.DataTree, quantities: list[Quantity], statistic: str) -> "Values":
        """Read the values from a result of `sweep`. A mean or sd is not trusted under a heavy tail."""
        summary, reliable = result["summary"].to_dataset(), result["diagnostics"].dataset["reliable"]
        names = summary[summary[quantities[0].site].dims[reliable.ndim]].values.tolist()
        every = stacked(summary, quantities).reshape(reliable.size, len(names), len(quantities))
        value, error, heavy = (
            every[:, names.index(name)] for name in (statistic, f"mcse_{statistic}", "heavy_tailed")
        )
        trusted = reliable.values.reshape(-1, 1) & np.isfinite(value + error)
        return cls(value, error, trusted if statistic.startswith("q") else trusted & (heavy != 1))


@dataclass(frozen=True)
class Conclusion:
    """The claim that each quantity's `statistic` stays on the same side of `threshold` as in the `fit`."""

    fit: xr.DataTree
    quantities: list[Quantity]
    statistic: str
    threshold: float

    @property
    def fitted(self) -> Values:
        """The statistic in the fit."""
        return Values.of(self.fit, self.quantities, self.statistic)

    @property
    def side(self) -> np.ndarray:
        """For each quantity, 1 if it lies above the threshold, and -1 if below."""
        return np.where(self.fitted.value[0] < self.threshold, -1, 1)

    def outcomes(self, result: xr.DataTree) -> np.ndarray:
        """The outcome at each target of a result, `(target, quantity)`."""
        found = Values.of(result, self.quantities, self.statistic)
        clearance, margin = self.side * (found.value - self.threshold), thresholds.CROSSING * found.error
        cases = [~found.trusted, clearance < -margin, clearance <= margin]
        return np.select(cases, [Outcome.UNRELIABLE, Outcome.CROSSES, Outcome.TOO_CLOSE], Outcome.STAYS)

    def survives(self, result: xr.DataTree) -> bool:
        """Whether every quantity stays on its side at every target of a result."""
        return bool((self.outcomes(result) == Outcome.STAYS).all())

    def most_fragile(self) -> Quantity:
        """The quantity whose statistic is fewest posterior sds from the threshold. Constants come last."""
        sd = Values.of(self.fit, self.quantities, "sd").value[0]
        distance = np.abs(self.fitted.value[0] - self.threshold) / np.where(sd > 0, sd, np.nan)
        return self.quantities[int(np.argmin(np.nan_to_num(distance, nan=np.inf)))]


def quantities_of(fit: xr.DataTree, var_names: list[str] | None) -> list[Quantity]:
    """The quantities of `fit` that `var_names` selects. The default is all that have a posterior."""
    named = Sites(fit["summary"].to_dataset(), 1).pick(var_names)
    if var_names is not None:
        return named
    # A partly observed site is NaN at the elements that were observed, so those elements are left out.
    medians = Values.of(fit, named, "q50").value[0]
    return [each for each, median in zip(named, medians, strict=True) if not np.isnan(median)] or named


def was_made(check: xr.DataTree) -> bool:
    """Whether a check of `robustness` gave a result, and so was neither skipped nor failed."""
    return not {"skipped", "failed"} & check.attrs.keys()


def changes_in(checks: xr.DataTree) -> list[xr.DataTree]:
    """The checks of `robustness` that change a prior or the data, including any that gave no result."""
    priors, folds = checks.children["priors"], checks.children["folds"]
    return [*(priors.children.values() if was_made(priors) else [priors]), folds]


def holds(checks: xr.DataTree, conclusion: Conclusion) -> bool:
    """Whether a conclusion survived every change.

    It does not hold if a check failed with an error, since that check might have overturned it.
    """
    made = [check for check in changes_in(checks) if was_made(check)]
    if not made or any("failed" in check.attrs for check in changes_in(checks)):
        return False
    return all(map(conclusion.survives, [conclusion.fit, *made]))
