"""The labellings of a mixture that its draws never visited, and how much evidence those hold.

Exchanging two components of a mixture gives another mode of the posterior, and so does changing the sign of a
factor together with its loadings. Chains seldom cross between such modes, and a normalising constant that is
found from their draws then counts only the modes that they saw (Frühwirth-Schnatter, 2004).

A model does not say which of its values belong to components. So this tries the relabellings that the sites'
shapes and names suggest, and asks the density which of them leave it about as high.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy.sparse import csgraph
from scipy.special import gammaln, logsumexp

from bise_ppl import _thresholds as thresholds
from bise_ppl._faults import Fault, Faults
from bise_ppl._model import coverage, density
from bise_ppl._model.density import Draws
from bise_ppl._model.program import Program

# These limits bound the cost of the search, at the price of missing some rarer ways to write a mixture. For
# each number of components, the density is evaluated at no more points than one round of bridge sampling
# takes.
_MOST_COMPONENTS, _MOST_TRIAL_POINTS, _MOST_PURSUED = 64, 2048, 64
# A relabelling is tried at `_TRIAL_DRAWS` draws. `_SIDE_DRAWS` draws are used to tell whether the chains have
# already switched those labels.
_TRIAL_DRAWS, _SIDE_DRAWS = 4, 512
# A mode whose log density is this many nats below the visited mode's is ignored. It holds 0.03% of the
# evidence, which is a tenth of the smallest error that an estimate of the evidence usually has.
_NEGLIGIBLE_DROP = 8.0
# Labellings of unequal mass must be summed one by one. That is done for up to `_MOST_SUMMED` components (5!
# labellings), with the density evaluated at no more than `_SUMMED_POINTS` points in all.
_MOST_SUMMED, _SUMMED_POINTS = 5, 32768
# Relabelling changes the order of floating-point operations. So two log densities count as equal if they
# differ by at most `_SLACK` nats plus `_LAST_PLACES` times their own rounding error.
_SLACK, _LAST_PLACES = 1e-3, 32

Pair = tuple[int, int]


class Move(NamedTuple):
    """What a relabelling does to one site, or to sites such as `mu1` and `mu2` that are one for each label.

    It permutes the site's `axes`, or the `sites` themselves, or the values of a site that holds labels. Or it
    reflects a site about `centre`, as a weight `p` becomes `1 - p`.
    """

    kind: Literal["axes", "sites", "values", "reflect"]
    sites: tuple[str, ...]
    axes: tuple[int, ...] = ()
    centre: float = 0.0

    def apply(self, draws: Draws, order: np.ndarray) -> dict[str, np.ndarray]:
        """The sites that change when label `i` is given to the component that had label `order[i]`."""
        if self.kind == "sites":
            return {name: draws[self.sites[source]] for name, source in zip(self.sites, order, strict=True)}
        (name,) = self.sites
        values = draws[name]
        if self.kind == "reflect":
            return {name: 2 * self.centre - values if order[0] else values}
        if self.kind == "values":
            return {name: np.argsort(order)[values.astype(int)].astype(values.dtype)}
        for axis in self.axes:
            values = values.take(order, axis=axis + 1)
        return {name: values}


@dataclass(frozen=True)
class Relabelling:
    """The `moves` that together relabel `count` components."""

    count: int
    moves: tuple[Move, ...]

    @property
    def sites(self) -> list[str]:
        """The sites that it changes."""
        return [name for move in self.moves for name in move.sites]

    def apply(self, draws: Draws, order: Sequence[int]) -> dict[str, np.ndarray]:
        """`draws` under another `order` of the labels."""
        moved = dict(draws)
        for move in self.moves:
            moved |= move.apply(draws, np.array(order))
        return moved

    def swap(self, draws: Draws, pair: Pair) -> dict[str, np.ndarray]:
        """`draws` with two labels exchanged."""
        order = list(range(self.count))
        order[pair[0]], order[pair[1]] = pair[1], pair[0]
        return self.apply(draws, order)


class Unvisited(NamedTuple):
    """The evidence of all labellings over that of the visited ones, which is the mean of `exp(log_factor)`.

    `log_factor` has one entry if it is known exactly, and else one for each of some evenly spaced draws.
    """

    relabelling: Relabelling
    log_factor: np.ndarray
    faults: Faults


def _centre(program: Program, name: str) -> float | None:
    """The point about which a site's support is symmetric, if it has one."""
    span = program.sites[name].span
    if span is None or span.kind != "interval" or (span.lower is None) != (span.upper is None):
        return None
    return 0.0 if span.lower is None or span.upper is None else float(span.lower + span.upper) / 2


def _moves_of_site(program: Program, draws: Draws, name: str, count: int) -> list[Move]:
    """The ways in which one site could take part in a relabelling, the likeliest first."""
    site = program.sites[name]
    # The last axes of a matrix such as a Cholesky factor cannot be permuted within its support.
    is_plain = site.support in ("interval", "integer", "simplex", "ZeroSum")
    sizes = site.shape if is_plain else site.shape[: len(site.shape) - site.joint_axes]
    axes = [axis for axis, size in enumerate(sizes) if size == count]
    moves = [Move("axes", (name,), (axis,)) for axis in axes]
    if len(axes) > 1:
        # A hidden Markov model has a label on both axes of its transition matrix.
        moves.append(Move("axes", (name,), tuple(axes)))
    if site.discrete and draws[name].min() >= 0 and draws[name].max() < count:
        moves.insert(0, Move("values", (name,)))
    centre = _centre(program, name)
    if count == 2 and centre is not None:
        moves.append(Move("reflect", (name,), centre=centre))
    return moves


def _families(program: Program, names: Sequence[str]) -> list[tuple[str, ...]]:
    """Sites that are alike but for a number in their names or a last word, such as `mu_a` and `mu_b`."""
    families = defaultdict(list)
    for name in names:
        site, stem = program.sites[name], re.sub(r"\d+|(?<=_)[^\W_]+$", "#", name)
        families[stem, site.shape, site.support].append(name)
    return [tuple(family) for family in families.values() if len(family) > 1]


def _relabellings(count: int, choices: Sequence[Sequence[Move]]) -> Iterator[Relabelling]:
    """Candidate relabellings, from each site's `choices` of moves.

    The candidates start from moving all the sites or none, and then change the move of up to two sites.
    """
    usual = [None if moves[0].kind == "reflect" else moves[0] for moves in choices]
    seen: set[tuple[Move, ...]] = {()}
    starts: list[list[Move | None]] = [usual, [None] * len(choices)]
    for departures, start in itertools.product(range(3), starts):
        for places in itertools.combinations(range(len(choices)), departures):
            for picks in itertools.product(*([None, *choices[place]] for place in places)):
                chosen = dict(enumerate(start)) | dict(zip(places, picks, strict=True))
                relabelling = Relabelling(count, tuple(filter(None, chosen.values())))
                if relabelling.moves not in seen and len(set(relabelling.sites)) == len(relabelling.sites):
                    seen.add(relabelling.moves)
                    yield relabelling


def _trials(program: Program, draws: Draws, names: Sequence[str]) -> Iterator[tuple[Relabelling, Pair]]:
    """The exchanges of two labels that are worth trying on the sites `names`."""
    families = _families(program, names)
    sizes = {2, *map(len, families), *(size for name in names for size in program.sites[name].shape)}
    for count in sorted(size for size in sizes if 2 <= size <= _MOST_COMPONENTS):
        choices = [[Move("sites", family)] for family in families if len(family) == count]
        choices += filter(None, (_moves_of_site(program, draws, name, count) for name in names))
        # Not every pair needs a trial: if the chains never exchange some two components, then there is also a
        # component that they never exchange with the first.
        pairs = [(0, other) for other in range(1, count)] + ([(1, 2)] if count > 2 else [])
        trials = ((each, pair) for each in _relabellings(count, choices) for pair in pairs)
        yield from itertools.islice(trials, _MOST_TRIAL_POINTS // _TRIAL_DRAWS)


def _spread(draws: Draws, count: int) -> dict[str, np.ndarray]:
    """Up to `count` of the draws, evenly spaced."""
    size = len(next(iter(draws.values())))
    rows = np.linspace(0, size - 1, min(count, size)).astype(int)
    return {name: values[rows] for name, values in draws.items()}


@dataclass(frozen=True)
class _Search:
    """The search for unvisited labellings in one posterior, from its equally weighted `draws`."""

    program: Program
    draws: Draws
    memory: float

    def _log_density(self, variants: Iterator[Draws], size: int) -> np.ndarray:
        """The log density `(variant, draw)` at many variants of the same `size` draws."""
        draw_bytes = sum(values[0].nbytes for values in self.draws.values())
        at_once = max(1, int(self.memory / 16 / (size * draw_bytes)))
        levels = []
        while batch := list(itertools.islice(variants, at_once)):
            joined = {name: np.concatenate([each[name] for each in batch]) for name in self.draws}
            levels.append(density.log_density(self.program.density(), {}, joined, self.memory))
        return np.concatenate(levels).reshape(-1, size)

    def gains(self, trials: Sequence[tuple[Relabelling, Pair]]) -> np.ndarray:
        """What each exchange adds to the log density at a few draws. It is 0 where that is only rounding."""
        few = _spread(self.draws, _TRIAL_DRAWS)
        swapped = (relabelling.swap(few, pair) for relabelling, pair in trials)
        levels = self._log_density(itertools.chain([few], swapped), _TRIAL_DRAWS)
        epsilon = np.finfo(np.float64 if self.program.graph.x64 else np.float32).eps
        with np.errstate(invalid="ignore"):
            gains = np.nan_to_num(levels[1:] - levels[0], nan=-np.inf, neginf=-np.inf)
        return np.where(np.abs(gains) <= _SLACK + _LAST_PLACES * epsilon * np.abs(levels[0]), 0.0, gains)

    def _columns(self, draws: Draws, names: Sequence[str]) -> np.ndarray:
        columns = [np.zeros((len(draws[names[0]]), 0))]
        for name in (name for name in names if not self.program.sites[name].discrete):
            values = draws[name].reshape(len(draws[name]), -1)
            columns += [np.sin(values), np.cos(values)] if name in self.program.angles else [values]
        return np.concatenate(columns, axis=1, dtype=float)

    def one_sidedness(self, relabelling: Relabelling, pair: Pair, count: int = _SIDE_DRAWS) -> float:
        """The share of draws on one side of an exchange: a half if the chains make it freely, and 1 if never.

        Sides are told by the direction in which the exchange moves a draw. Half of the draws give the usual
        direction, and the other half are counted, since with many coordinates any draws seem to share one.
        """
        some = _spread({name: self.draws[name] for name in relabelling.sites}, count)
        before = self._columns(some, relabelling.sites)
        after = self._columns(relabelling.swap(some, pair), relabelling.sites)
        sd_before, sd_after = before.std(axis=0), after.std(axis=0)
        spread = np.hypot(sd_before, sd_after)
        steps = (before - after) / np.maximum(spread, 1e-300)
        halves = [(steps[::2], steps[1::2]), (steps[1::2], steps[::2])]
        return float(np.mean(np.concatenate([own @ other.mean(axis=0) > 0 for own, other in halves])))

    def is_unvisited(self, relabelling: Relabelling, pair: Pair, gains: np.ndarray) -> bool:
        """Whether an exchange of labels leads to a mode that has real mass but too few of the draws."""
        if gains.max() < -_NEGLIGIBLE_DROP or self.one_sidedness(relabelling, pair) < thresholds.LABELS_MIXED:
            return False
        # If the exchange changes the density, the two labellings have unequal mass, and even chains that mix
        # well keep mostly to the heavier. The exchanged labelling then counts as unvisited only if no draw at
        # all lies in it.
        size = len(self.draws[relabelling.sites[0]])
        return not gains.any() or self.one_sidedness(relabelling, pair, size) == 1

    def find(self, names: Sequence[str]) -> Relabelling | None:
        """The relabelling of some of `names` that best fits the density, of those left unvisited."""
        trials = list(_trials(self.program, self.draws, names))
        if not trials:
            return None
        gains = self.gains(trials)
        # An exchange that maps one mode exactly onto another changes the log density by the same amount at
        # every draw. So the exchanges whose change varies least are tried first.
        heavy = np.flatnonzero(gains.max(axis=1) >= -_NEGLIGIBLE_DROP)
        unevenness = np.ptp(gains[heavy], axis=1)
        # Ties go to the relabelling with the fewest sites, so that two mixtures in one model are found and
        # counted separately.
        ranked = heavy[
            np.lexsort([[len(trials[at][0].sites) for at in heavy], gains[heavy].any(axis=1), unevenness])
        ]
        for at in ranked[:_MOST_PURSUED]:
            relabelling, pair = trials[int(at)]
            if self.is_unvisited(relabelling, pair, gains[at]):
                return relabelling
        return None

    def _summed(self, relabelling: Relabelling) -> np.ndarray:
        """At some draws, the log of the density summed over all labellings, minus the draw's log density."""
        orders = list(itertools.permutations(range(relabelling.count)))
        size = min(_SUMMED_POINTS // len(orders), len(self.draws[relabelling.sites[0]]))
        some = _spread(self.draws, size)
        levels = self._log_density((relabelling.apply(some, order) for order in orders), size)
        return logsumexp(levels, axis=0) - levels[0]

    def measure(self, relabelling: Relabelling) -> Unvisited:
        """How much the labellings that were not visited add."""
        count, sites = relabelling.count, relabelling.sites
        pairs = list(itertools.combinations(range(count), 2))
        gains = self.gains([(relabelling, pair) for pair in pairs])
        symmetric = ~gains.any(axis=1)
        unknown = Unvisited(relabelling, np.zeros(1), {Fault.UNKNOWN_LABELLINGS: ", ".join(map(repr, sites))})

        inexact = [at for at in range(len(pairs)) if not symmetric[at]]
        if any(self.is_unvisited(relabelling, pairs[at], gains[at]) for at in inexact):
            size = len(self.draws[sites[0]])
            if count > _MOST_SUMMED or any(self.one_sidedness(relabelling, pair, size) < 1 for pair in pairs):
                return unknown
            return Unvisited(relabelling, self._summed(relabelling), {})

        exchangeable = list(itertools.compress(pairs, symmetric))
        shares = np.array([self.one_sidedness(relabelling, pair) for pair in exchangeable])
        mixed = shares < thresholds.LABELS_MIXED
        if np.any(~mixed & (shares < thresholds.LABELS_APART)):
            return unknown
        visited = list(itertools.compress(exchangeable, mixed))
        log_factor = _log_orders(count, exchangeable) - _log_orders(count, visited)
        return Unvisited(relabelling, np.array([log_factor]), {})


def _log_orders(count: int, pairs: Sequence[Pair]) -> float:
    """The log of the number of orders of `count` labels that exchanges of these `pairs` can reach."""
    linked = np.zeros((count, count), bool)
    for pair in pairs:
        linked[pair] = True
    _, group = csgraph.connected_components(linked, directed=False)
    return math.fsum(gammaln(np.bincount(group) + 1))


def looks_like_a_mixture(program: Program) -> bool:
    """Whether a model has a mixture distribution, a discrete latent site, or a likelihood written by hand."""
    sites = program.sites.values()
    return any(site.mixture or site.discrete or site.kind in ("enumerated", "factor") for site in sites)


def are_invariant(
    log_ratio: Callable[[Draws], np.ndarray], relabellings: Sequence[Relabelling], draws: Draws
) -> np.ndarray:
    """For each row of `log_ratio(draws)`, whether no exchange of labels changes it."""
    few = _spread(draws, _TRIAL_DRAWS)
    variants = [few, *(each.swap(few, (0, label)) for each in relabellings for label in range(1, each.count))]
    levels = log_ratio({name: np.concatenate([each[name] for each in variants]) for name in few})
    levels = levels.reshape(len(levels), len(variants), -1)
    return np.isclose(levels, levels[:, :1], _LAST_PLACES * np.finfo(np.float32).eps, _SLACK).all(axis=(1, 2))


def unvisited(program: Program, draws: Draws, memory: float) -> Iterator[Unvisited]:
    """For each mixture in a posterior, the labellings that its equally weighted `draws` never took."""
    # The placeholders of `obs_mask` and of fixed elements are no part of the integral.
    placeholders = coverage.used_values(program)
    names = [
        name
        for name in program.named("latent")
        if name in draws and name not in placeholders and name not in program.resized
        if not program.sites[name].fixed and draws[name].size
    ]
    search = _Search(program, draws, memory)
    while (relabelling := search.find(names)) is not None:
        yield search.measure(relabelling)
        names = [name for name in names if name not in relabelling.sites]
