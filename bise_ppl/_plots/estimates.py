"""The numbers that a figure draws."""

from dataclasses import dataclass

import numpy as np

from bise_ppl._errors import BiseError
from bise_ppl._report.tree import ResultTree
from bise_ppl._result.quantities import Quantity, unknown_statistic

# For each statistic: its group, and its name on an axis.
STATISTICS = {
    "mean": ("summary", "posterior mean"),
    "sd": ("summary", "posterior sd"),
    "q5": ("summary", "5% quantile"),
    "q50": ("summary", "posterior median"),
    "q95": ("summary", "95% quantile"),
    "shift": ("shift", "shift in the mean"),
    "standardized_shift": ("shift", "shift in posterior sds"),
}


@dataclass(frozen=True)
class Estimates:
    """A value for each target, with its error and its verdict, and perhaps a posterior interval."""

    value: np.ndarray
    error: np.ndarray
    trusted: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def bare(cls, value: np.ndarray, error: np.ndarray | float, trusted: np.ndarray) -> "Estimates":
        """Estimates with no posterior interval."""
        missing = np.full(value.shape, np.nan)
        return cls(value, np.broadcast_to(error, value.shape), trusted, missing, missing)

    def take(self, targets: np.ndarray) -> "Estimates":
        """Those of some targets, which are numbered in C order."""
        return Estimates(*(np.ravel(each)[targets] for each in vars(self).values()))


def _is_event(statistics: dict[str, np.ndarray]) -> bool:
    """Whether a quantity is 0 or 1. Its mean is then a probability, and its quantiles say nothing."""
    ends = np.stack([statistics["q5"], statistics["q95"]])
    return bool(np.isin(ends[np.isfinite(ends)], (0, 1)).all())


def of(targets: ResultTree, quantity: Quantity, statistic: str, interval: bool = False) -> Estimates:
    """One statistic of one quantity. Under a heavy tail, moments have no error bar and are not trusted."""
    if not isinstance(statistic, str) or statistic not in STATISTICS:
        raise unknown_statistic(statistic, STATISTICS)
    group = STATISTICS[statistic][0]
    if group == "shift" and not targets.has_base:
        raise BiseError(
            f"The result has no {statistic!r}. Pass base= to the call that made it, such as base={{}}."
        )
    every = targets.statistics([quantity]) | targets.statistics([quantity], group)
    statistics = {name: values[..., 0] for name, values in every.items()}
    value, error = statistics[statistic], statistics[f"mcse_{statistic}"]
    trusted = targets.trusted(group) & (statistic.startswith("q") | (statistics["heavy_tailed"] != 1))
    if interval and statistic in ("mean", "q50") and not _is_event(statistics):
        return Estimates(value, error, trusted, statistics["q5"], statistics["q95"])
    return Estimates.bare(value, error, trusted)


def title(statistic: str, name: str) -> str:
    """What an axis shows, such as "tau, posterior mean"."""
    return f"{name}, {STATISTICS[statistic][1]}" if name else STATISTICS[statistic][1]
