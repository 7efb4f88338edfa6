"""The precision that a user asks for, and how far each target is from it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bise_ppl._engine import quantities
from bise_ppl._engine.options import ByName, Options
from bise_ppl.core.summaries import STATISTICS

# A mean counts as clear of its threshold at this many standard errors. It is then on the wrong side of the
# threshold about once in 700 times.
CLEAR = 3.0
# A mean that is not clear of its threshold gets more draws. If no `mcse` is given, they stop at this
# effective size, where a probability of 0.975 has an error under 0.001. `benchmarks.design` counts the wrong
# decisions that remain.
DECISION_ESS = 40_000


def _by_quantity(given: ByName | None, names: list[str]) -> dict[str, float]:
    if given is None:
        return {}
    if isinstance(given, Mapping):
        return {quantities.chosen(names, name)[0]: value for name, value in given.items()}
    return dict.fromkeys(names, given)


def _rounded(number: float) -> str:
    """Two significant digits, with no exponent."""
    return f"{float(f'{number:.2g}'):,.15g}"


@dataclass(frozen=True)
class Precision:
    """For each quantity, the largest `mcse` to accept for its mean, and any `threshold` to compare it with.

    A mean that is clear of its threshold needs no more precision, whatever its `mcse`.
    """

    mcse: Mapping[str, float]
    threshold: Mapping[str, float]

    @classmethod
    def of(cls, options: Options, names: list[str]) -> "Precision":
        """What the options ask of the quantities `names`. Any other name is refused."""
        return cls(_by_quantity(options.mcse, names), _by_quantity(options.threshold, names))

    def _shortfall(self, name: str, statistics: np.ndarray) -> np.ndarray:
        """The squared ratio of each mean's error to the error wanted, `(target, element)`, or 0 for NaN."""
        mean, error = (statistics[:, STATISTICS.index(each)] for each in ("mean", "mcse_mean"))
        wanted = np.full(mean.shape, self.mcse.get(name, 0.0))
        if name in self.threshold:
            wanted = np.maximum(wanted, np.abs(mean - self.threshold[name]) / CLEAR)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            ratio = np.square(error / wanted)
        return np.where(np.isnan(ratio), 0.0, ratio).reshape(len(statistics), -1)

    def shortfall(self, statistics: Mapping[str, np.ndarray], ess: np.ndarray, most_ess: float) -> np.ndarray:
        """The factor by which each target's effective size `ess` must grow, for its least precise quantity.

        `most_ess` is the largest sample that fits in memory. A quantity with a threshold and no `mcse` asks
        for at most half of that, and for at most `DECISION_ESS`.
        """
        worst = np.zeros(len(ess))
        for name in statistics.keys() & {*self.mcse, *self.threshold}:
            own = self._shortfall(name, statistics[name]).max(axis=1, initial=0.0)
            if name not in self.mcse:
                own = np.minimum(own, min(DECISION_ESS, most_ess / 2) / np.maximum(ess, 1.0))
            worst = np.maximum(worst, own)
        return worst

    def miss(self, statistics: Mapping[str, np.ndarray], ess: float) -> str:
        """Describe the standard error of one target that most exceeds its `mcse`, and the draws it needs.

        The text is empty if every `mcse` is met.
        """
        misses = []
        for name in statistics.keys() & self.mcse.keys():
            shortfall = self._shortfall(name, statistics[name][None])[0]
            if shortfall.size and shortfall.max() > 1:
                error = statistics[name][STATISTICS.index("mcse_mean")].ravel()[shortfall.argmax()]
                misses.append((shortfall.max(), name, error))
        if not misses:
            return ""
        factor, name, error = max(misses)
        return (
            f"{error:.3g} for {name!r}, where {self.mcse[name]:g} would take about "
            f"{_rounded(factor * ess)} effective draws, {_rounded(factor)} times as many"
        )
