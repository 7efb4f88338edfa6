"""The numbers that a figure draws."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bise_ppl._errors import BiseError
from bise_ppl._plots import canvas
from bise_ppl._report import text
from bise_ppl._report.tree import Interval, ResultTree, Statistics, is_event
from bise_ppl._result.quantities import Quantity, unknown_statistic

# For each statistic that is not a quantile: the group of the result that holds it, and its name on an axis.
MOMENTS = {
    "mean": ("summary", "posterior mean"),
    "sd": ("summary", "posterior sd"),
    "shift": ("shift", "shift in the mean"),
    "standardized_shift": ("shift", "shift in posterior sds"),
}


class Estimates(NamedTuple):
    """A value for each target, with its verdict, its Monte Carlo band and perhaps a credible interval.

    The last axis of `band` and `interval` holds their two ends. `level` is that of the interval.
    """

    value: np.ndarray
    trusted: np.ndarray
    band: np.ndarray
    interval: np.ndarray
    level: str = ""

    @classmethod
    def bare(cls, value: np.ndarray, error: np.ndarray | float, trusted: np.ndarray) -> "Estimates":
        """Estimates with no credible interval. The arrays are flattened."""
        margin = canvas.ERRORS * np.broadcast_to(error, value.shape).reshape(-1, 1) * [-1, 1]
        value = value.ravel()
        return cls(value, trusted.ravel(), value[:, None] + margin, np.full(margin.shape, np.nan))

    @classmethod
    def joined(cls, parts: Sequence["Estimates"]) -> "Estimates":
        """Several sets of estimates, joined end to end."""
        *arrays, levels = zip(*parts, strict=True)
        return cls._make([*map(np.concatenate, arrays), max(levels)])

    def take(self, targets: np.ndarray) -> "Estimates":
        """The estimates of some targets."""
        value, trusted, band, interval = (np.asarray(each)[targets] for each in self[:-1])
        return Estimates(value, trusted, band, interval, self.level)

    @property
    def interval_label(self) -> str:
        """The credible interval's name in a legend."""
        return canvas.escaped(f"{self.level} posterior interval")

    def unreliable_in_view(self) -> np.ndarray:
        """The unreliable values, clipped near the trusted ones, for setting an axis's limits."""
        trusted = np.c_[self.value, self.interval][self.trusted]
        return canvas.clip_unreliable(self.value[~self.trusted], trusted)


def of(targets: ResultTree, quantity: Quantity, statistic: str, interval: bool = False) -> Estimates:
    """One statistic of one quantity. Under a heavy tail, moments have no error bar and are not trusted."""
    quantiles = [name for name in targets.statistic_names if name.startswith("q")]
    if not isinstance(statistic, str) or statistic not in [*MOMENTS, *quantiles]:
        raise unknown_statistic(statistic, [*MOMENTS, *quantiles])
    group = MOMENTS[statistic][0] if statistic in MOMENTS else "summary"
    if group == "shift" and not targets.has_base:
        raise BiseError(
            f"The result has no {statistic!r}. Pass base= to the call that made it, such as base={{}}."
        )
    statistics = targets.statistics([quantity]) | targets.statistics([quantity], group)
    return _estimates(statistics, statistic, targets.trusted(group), targets.interval if interval else None)


def of_base(targets: ResultTree, quantity: Quantity, statistic: str, interval: bool) -> Estimates:
    """What `of` gives, for the base alone. Its shift is zero."""
    base, reliable = targets.base([quantity]), np.array(targets.base_reliable)
    if statistic not in base:
        return Estimates.bare(np.zeros(1), 0.0, reliable)
    return _estimates(base, statistic, reliable, targets.interval if interval else None)


def _estimates(
    statistics: Statistics, name: str, reliable: np.ndarray, interval: Interval | None
) -> Estimates:
    """Estimates of the statistic `name`.

    A mean or a median also gets the credible `interval`, unless the quantity is an event, which is 0 or 1.
    """
    trusted = reliable[..., None] & (name not in MOMENTS or statistics["heavy_tailed"] != 1)
    estimates = Estimates.bare(statistics[name], statistics[f"mcse_{name}"], trusted)
    event = is_event(statistics).all()
    # The mean of an event, or of any quantity that stays between 0 and 1, is treated as a probability. Its
    # error band is clipped to that range.
    shown = np.c_[estimates.value, statistics["q5"].ravel(), statistics["q95"].ravel()][estimates.trusted]
    within = not ((shown < 0) | (shown > 1)).any()
    if within and (name == "mean" or (event and not name.endswith("shift"))):
        estimates = estimates._replace(band=np.clip(estimates.band, 0, 1))
    if interval is None or name not in ("mean", "q50") or event:
        return estimates
    ends = np.stack([statistics[end].ravel() for end in interval.ends], axis=-1)
    return estimates._replace(interval=ends, level=interval.level)


def title(statistic: str, name: str) -> str:
    """What an axis shows, such as "tau, posterior mean"."""
    words = MOMENTS[statistic][1] if statistic in MOMENTS else text.statistic(statistic)
    if statistic == "q50":
        words = f"posterior {words}"
    return f"{name}, {words}" if name else words
