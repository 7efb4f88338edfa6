"""How a quantity behaves where no draw reached: a function that `expect` is given, or a site of the model."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._jaxpr.graph import Graph, Key
from bise_ppl._jaxpr.poles import Growth, Poles
from bise_ppl._model.density import Draws
from bise_ppl._model.program import KEY, Program
from bise_ppl._runs.pooled import take
from bise_ppl._sample import WeightedSample
from bise_ppl._verdict import scan
from bise_ppl._verdict.particles import Particles
from bise_ppl._verdict.walk import Walk, least_bias
from bise_ppl.core import lines as quadrature

# A callable that evaluates a quantity at some draws, under the target of a sample. It returns an array
# `(draw, element)`.
Quantity = Callable[[WeightedSample, Draws], np.ndarray]

# A sweep is first checked at the ends of `_STRETCHES` equal intervals. An interval whose two ends disagree is
# bisected, until it is no longer than the sweep's length divided by `_RESOLUTION`.
_STRETCHES, _RESOLUTION = 4, 64
# A site with more than `_MOST_ELEMENTS` elements is not checked beyond the draws. The range of the checked
# sites is estimated from at most `_MOST_VALUES` values.
_MOST_ELEMENTS, _MOST_VALUES = 10_000, 4_000_000
# A pole is a point where the quantity is infinite, as when a denominator is 0. Poles are looked for up to
# this many posterior sds from a draw.
_FARTHEST_POLE = 20.0


@dataclass(frozen=True)
class Sites:
    """The outputs `keys` of a model's `graph`, side by side, as one `Quantity`.

    `causes` are the latent sites in whose tails the outputs may grow without limit.
    """

    graph: Graph
    keys: list[Key]
    causes: frozenset[str]

    @classmethod
    def doubtful(cls, program: Program, names: Sequence[str], with_priors: bool) -> "Sites":
        """Those of the sites `names` that could lack a variance although their draws show no heavy tail.

        These are the sites that divide by a latent value. `with_priors` adds the sites that depend on a prior
        with a power-law tail, because the posterior keeps that tail if the likelihood levels off.
        """
        graph, keys = program.graph, [("value", name) for name in names]
        heavy = {name for name, site in program.sites.items() if with_priors and site.power_tail}
        # A site that draws random numbers of its own is not a function of the latent values alone.
        keys = [
            key for key in keys if KEY not in graph.reads(key) and graph.shapes[key].size <= _MOST_ELEMENTS
        ]
        growth: dict[Key, Growth] = {}
        if not all(map(graph.copied_input, keys)):
            latents = dict.fromkeys(program.latents, Growth.VARIES)
            growth = graph.follow(Poles(), dict.fromkeys(graph.inputs, Growth.CONSTANT) | latents)
        causes = {
            key: graph.reads(key) if growth.get(key) is Growth.POLE else graph.reads(key) & heavy
            for key in keys
        }
        return cls(graph, [key for key in keys if causes[key]], frozenset().union(*causes.values()))

    @property
    def size(self) -> int:
        """The number of elements."""
        return sum(self.graph.shapes[key].size for key in self.keys)

    def __call__(self, sample: WeightedSample, draws: Draws) -> np.ndarray:
        """The elements at some draws, `(draw, element)`."""
        values = evaluate(self.graph, self.keys, draws, sample.problem.pooled.memory, sample.block.inputs)
        return np.hstack([values[key].reshape(-1, self.graph.shapes[key].size) for key in self.keys])

    def by_name(self, table: np.ndarray) -> dict[str, np.ndarray]:
        """A table `(target, element)` as an array `(target, ...)` for each site."""
        ends = np.cumsum([self.graph.shapes[key].size for key in self.keys])
        parts = zip(self.keys, np.split(table, ends[:-1], axis=1), strict=True)
        return {key[1]: part.reshape(-1, *self.graph.shapes[key].shape) for key, part in parts}


def are_events(values: np.ndarray) -> np.ndarray:
    """Which columns of `values` `(draw, element)` hold only 0 and 1."""
    return ((values == 0) | (values == 1)).all(axis=0)


@dataclass(frozen=True)
class Tails:
    """A `quantity` under the target of some `particles`, with its elements' range, median and sd."""

    particles: Particles
    quantity: Quantity
    low: np.ndarray
    high: np.ndarray
    median: np.ndarray
    sd: np.ndarray

    @classmethod
    def of(cls, particles: Particles, quantity: Quantity) -> "Tails":
        """Evaluate the quantity at the sample's draws, or for large sites at a few of the particles."""
        sample = particles.sample
        draws, weights = sample.draws, sample.weights.values[0]
        if isinstance(quantity, Sites) and quantity.size * len(weights) > _MOST_VALUES:
            rows = particles.rows[:: math.ceil(quantity.size * len(particles.rows) / _MOST_VALUES)]
            draws, weights = take(draws, rows), np.full(len(rows), 1 / len(rows))
        values = np.nan_to_num(quantity(sample, draws).astype(float))
        # A quantity that is 0 at every draw, or 1 at every draw, may be the indicator of an event whose other
        # outcome no draw saw. Its error bar already allows for that outcome, so its range is taken as 0 to 1.
        is_event = are_events(values)
        low, high = np.where(is_event, 0, values.min(axis=0)), np.where(is_event, 1, values.max(axis=0))
        sd = np.sqrt(weights @ np.square(values - weights @ values))
        return cls(particles, quantity, low, high, np.median(values, axis=0), sd)

    def _values(self, points: np.ndarray, which: np.ndarray) -> np.ndarray:
        """The quantity at the particles `which`, moved to `points`. A NaN is replaced by `low`."""
        try:
            values = self.quantity(self.particles.sample, self.particles.draws_at(points, which))
        except BiseError:
            # A function in plain Python, such as `math.log`, may refuse values that no draw has.
            values = np.full((len(points), 1), np.nan)
        return np.clip(np.where(np.isnan(values), self.low, values), -1e100, 1e100)

    def _overshoot(self, values: np.ndarray) -> np.ndarray:
        return values - np.clip(values, self.low, self.high)

    def leaves_its_range(self, walked: Walk) -> bool:
        """Whether the walk found values further outside the quantity's range than its error bar allows."""
        overshoot = self._overshoot(self._values(walked.points, np.arange(len(walked.points))))
        allowed = self.particles.sample.weights.unseen[0] * (self.high - self.low)
        return bool((least_bias(overshoot * walked.beyond[:, None]) > allowed).any())

    def infinite_variance(self, most_lines: int, rng: np.random.Generator) -> np.ndarray:
        """Which elements have nearly all of their variance where no draw lies, as at the pole of a ratio.

        The scan integrates the target's density times `1 + z²`, where `z` is how far an element lies outside
        its range, in sds.
        """
        particles, none = self.particles, np.zeros(len(self.sd), bool)
        varies = self.sd > 1e-12 * np.abs(self.high)
        names = self.quantity.causes if isinstance(self.quantity, Sites) else None
        lines = scan.marginal_lines(particles.space, particles.points, most_lines, rng, names)
        if lines is None or not varies.any():
            return none
        unit = np.where(varies, self.sd, np.inf)

        def values_at(line: np.ndarray, position: np.ndarray) -> np.ndarray:
            return self._values(lines.points(line, position), lines.start[line])

        def squares(distance: np.ndarray) -> np.ndarray:
            return np.square(np.minimum(np.abs(distance) / unit, thresholds.FARTHEST_VALUE))

        def log_size(line: np.ndarray, position: np.ndarray) -> np.ndarray:
            near = values_at(line, np.clip(position, -_FARTHEST_POLE, _FARTHEST_POLE))
            # This is about the log of the quantity's fourth power, which makes a simple pole sharp enough to
            # be refined wherever it falls between nodes. The unit is a tenth of the sd, because a single draw
            # near the pole may have inflated the sd.
            return 2 * np.log1p(squares(10 * (near - self.median))).T

        def log_tilted(line: np.ndarray, position: np.ndarray) -> np.ndarray:
            log_density = particles.log_density(lines.points(line, position), lines.start[line])
            return log_density + np.log1p(squares(self._overshoot(values_at(line, position))).max(axis=1))

        # The density falls so fast that it would hide a pole between two nodes. So nodes are first put round
        # the peaks of the quantity by itself. If the quantity then stays within an sd of its range, as a
        # bounded function does, the density is never evaluated.
        nodes = quadrature.refine(lines.first_nodes(rng), log_size)[0]
        if squares(self._overshoot(values_at(*nodes))).max() < 1:
            return none
        nodes, tilted = quadrature.refine(nodes, log_tilted)
        z_squared = squares(self._overshoot(values_at(*nodes))).T
        log_mass = tilted - np.log1p(z_squared.max(axis=0)) + np.log(nodes.widths)
        is_far = z_squared > 1
        variance = lines.typical(nodes, quadrature.shares(nodes, log_mass + np.log1p(z_squared)) * is_far)
        # Much mass beyond the range is a second mode, such as the mirror image of a sign, and not a tail.
        mass = lines.typical(nodes, quadrature.shares(nodes, log_mass) * is_far)
        return ((variance > thresholds.MOST_UNSEEN_VARIANCE) & (mass < thresholds.MOST_TAIL_MASS)).any(axis=1)


def in_order(sample: WeightedSample, quantity: Quantity) -> np.ndarray:
    """The positions of a sample's reliable targets, ordered so that neighbours have similar tails.

    Targets that share their draws keep their order, since they are alike or lie along a grid. Targets with
    their own draws may be unrelated data sets, so they are sorted by the quantity's kurtosis, which grows as
    a pole comes nearer.
    """
    rows = np.flatnonzero(sample.reliable)
    if not sample.own_draws or len(rows) <= _STRETCHES + 1:
        return rows
    kurtosis: list[float] = []
    for row in rows.tolist():
        one = sample.one(row)
        values, weights = quantity(one, one.draws).astype(float), one.weights.values[0]
        if not kurtosis and are_events(values).all():
            return rows
        with np.errstate(all="ignore"):
            squares = np.square(values - weights @ values)
            kurtosis.append(np.fmax.reduce(weights @ np.square(squares) / np.square(weights @ squares)))
    return rows[np.argsort(kurtosis)]


def by_bisection(count: int, total: int, failures: Callable[[int], np.ndarray]) -> np.ndarray:
    """`failures(position)` for `count` consecutive targets of a sweep of `total`, calling it for only a few.

    An unchecked target gets the failures of the nearest checked target on each side.
    """
    picks = np.linspace(0, count - 1, math.ceil(_STRETCHES * count / total) + 1).round().astype(int)
    known = {pick: failures(pick) for pick in np.unique(picks).tolist()}
    gaps = list(itertools.pairwise(known))
    while gaps:
        low, high = gaps.pop()
        if high - low > max(1, total // _RESOLUTION) and not np.array_equal(known[low], known[high]):
            middle = (low + high) // 2
            known[middle] = failures(middle)
            gaps += [(low, middle), (middle, high)]
    checked, every = np.array(sorted(known)), np.arange(count)
    table = np.array([known[position] for position in checked])
    return table[np.searchsorted(checked, every)] | table[np.searchsorted(checked, every, "right") - 1]
