"""Relabellings of draws, and tests of whether one keeps the density and whether the chains have made it."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._model import density
from bise_ppl._model.density import Draws
from bise_ppl._model.program import Program

# A relabelling is tried on the density at `TRIAL_DRAWS` draws. `SIDE_DRAWS` draws tell whether the chains
# have already switched those labels.
TRIAL_DRAWS, SIDE_DRAWS = 4, 512
# A mode whose log density is this many nats below the visited mode's is ignored. It holds 0.03% of the
# evidence, which is a tenth of the smallest error that an estimate of the evidence usually has.
NEGLIGIBLE_DROP = 8.0
# Relabelling changes the order of floating-point operations. So two log densities count as equal if they
# differ by at most `SLACK` nats plus `LAST_PLACES` times their own rounding error.
SLACK, LAST_PLACES = 1e-3, 32
# With a million rows of data, `LAST_PLACES` rounding errors come to several nats, and changing the sign of a
# small coefficient would pass for a symmetry. So that allowance is capped at `SMALL_CHANGE` nats, or at
# `_FEW_PLACES` rounding errors if that is more.
SMALL_CHANGE, _FEW_PLACES = 0.1, 4
# A mode is located by the mean of this many draws. That mean has an error of a quarter of an sd, which is
# small enough to tell one mode from another.
_MEAN_DRAWS = 16

Pair = tuple[int, int]


class Move(NamedTuple):
    """What a relabelling does to one site, or to a group of sites such as `mu1` and `mu2`.

    By its `kind`, a move permutes the site's `axes`, or the `sites` themselves, or the values of a site that
    holds labels. Or it reflects the elements `where` about `centre`, as a loading changes sign or a weight
    `p` becomes `1 - p`.
    """

    kind: Literal["axes", "sites", "values", "reflect"]
    sites: tuple[str, ...]
    axes: tuple[int, ...] = ()
    centre: float = 0.0
    where: np.ndarray | bool = True

    def apply(self, draws: Draws, order: np.ndarray) -> dict[str, np.ndarray]:
        """The new draws of this move's sites, when label `i` goes to the component that had `order[i]`."""
        if self.kind == "sites":
            return {name: draws[self.sites[source]] for name, source in zip(self.sites, order, strict=True)}
        (name,) = self.sites
        values = draws[name]
        if self.kind == "reflect":
            return {name: np.where(self.where, 2 * self.centre - values, values) if order[0] else values}
        if self.kind == "values":
            return {name: np.argsort(order)[values.astype(int)].astype(values.dtype)}
        for axis in self.axes:
            values = values.take(order, axis=axis + 1)
        return {name: values}


@dataclass(frozen=True)
class Relabelling:
    """The `moves` that together relabel `count` components. A change of sign is a swap of two labels."""

    count: int
    moves: tuple[Move, ...]

    @property
    def sites(self) -> list[str]:
        """The sites that it changes."""
        return [name for move in self.moves for name in move.sites]

    @property
    def pairs(self) -> list[Pair]:
        """Every pair of its labels."""
        return list(itertools.combinations(range(self.count), 2))

    def apply(self, draws: Draws, order: Sequence[int]) -> dict[str, np.ndarray]:
        """`draws` under another `order` of the labels."""
        moved = dict(draws)
        for move in self.moves:
            moved |= move.apply(draws, np.array(order))
        return moved

    def swap(self, draws: Draws, pair: Pair = (0, 1)) -> dict[str, np.ndarray]:
        """`draws` with two labels exchanged."""
        order = list(range(self.count))
        order[pair[0]], order[pair[1]] = pair[1], pair[0]
        return self.apply(draws, order)


def centre_of(program: Program, name: str) -> float | None:
    """The point about which a site's support is symmetric, if it has one."""
    span = program.sites[name].span
    if span is None or span.kind != "interval" or (span.lower is None) != (span.upper is None):
        return None
    return 0.0 if span.lower is None or span.upper is None else float(span.lower + span.upper) / 2


def spaced(draws: Draws, count: int) -> dict[str, np.ndarray]:
    """Up to `count` of the draws, evenly spaced."""
    size = len(next(iter(draws.values())))
    rows = np.linspace(0, size - 1, min(count, size)).astype(int)
    return {name: values[rows] for name, values in draws.items()}


@dataclass(frozen=True)
class Trials:
    """Tries relabellings on one posterior, whose `draws` are equally weighted."""

    program: Program
    draws: Draws
    memory: float

    @property
    def size(self) -> int:
        """The number of draws."""
        return len(next(iter(self.draws.values())))

    @property
    def few(self) -> dict[str, np.ndarray]:
        """The few draws at which the density is evaluated to test a relabelling."""
        return spaced(self.draws, TRIAL_DRAWS)

    def log_density(self, variants: Iterable[Draws], size: int) -> np.ndarray:
        """The log density `(variant, draw)` at `variants`, each a relabelled copy of `size` draws."""
        draw_bytes = sum(values[0].nbytes for values in self.draws.values())
        at_once = max(1, int(self.memory / 16 / (size * draw_bytes)))
        remaining, levels = iter(variants), []
        while batch := list(itertools.islice(remaining, at_once)):
            joined = {name: np.concatenate([each[name] for each in batch]) for name in self.draws}
            levels.append(density.log_density(self.program.density(), {}, joined, self.memory))
        return np.concatenate(levels).reshape(-1, size)

    def gains(self, variants: Iterable[Draws]) -> np.ndarray:
        """The change in log density `(variant, draw)` from the `few` draws to each relabelled copy of them.

        A change that rounding could explain is returned as exactly 0.
        """
        levels = self.log_density(itertools.chain([self.few], variants), min(TRIAL_DRAWS, self.size))
        epsilon = np.finfo(np.float64 if self.program.graph.x64 else np.float32).eps
        with np.errstate(invalid="ignore"):
            gains = np.nan_to_num(levels[1:] - levels[0], nan=-np.inf, neginf=-np.inf)
        rounding = epsilon * np.abs(levels[0])
        allowed = SLACK + np.clip(SMALL_CHANGE, _FEW_PLACES * rounding, LAST_PLACES * rounding)
        return np.where(np.abs(gains) <= allowed, 0.0, gains)

    def columns(self, draws: Draws, names: Sequence[str]) -> np.ndarray:
        """The continuous sites in `names` as a matrix `(draw, element)`. Angles give a sine and a cosine."""
        columns = [np.zeros((len(draws[names[0]]), 0))]
        for name in (name for name in names if not self.program.sites[name].discrete):
            values = draws[name].reshape(len(draws[name]), -1)
            columns += [np.sin(values), np.cos(values)] if name in self.program.angles else [values]
        return np.concatenate(columns, axis=1, dtype=float)

    def nearest(self, draws: Draws, goal: Draws, exchanges: Sequence[tuple[Relabelling, Pair]]) -> Draws:
        """`draws` after the `exchanges` that bring their mean nearest to that of `goal`.

        Two exchanges are tried at a time as well, since a factor may have to change both its place and its
        sign before it comes any nearer.
        """
        names = [name for name in draws if any(name in each.sites for each, _ in exchanges)]
        some: Draws = spaced(draws, _MEAN_DRAWS)
        wanted = self.columns(goal, names).mean(axis=0)

        def after(start: Draws, steps: Iterable[tuple[Relabelling, Pair]]) -> Draws:
            return functools.reduce(lambda moved, step: step[0].swap(moved, step[1]), steps, start)

        def distance(steps: Iterable[tuple[Relabelling, Pair]]) -> float:
            return float(np.square(self.columns(after(some, steps), names).mean(axis=0) - wanted).sum())

        flips = [step for step in exchanges if step[0].count == 2]
        options = [(), *zip(exchanges), *itertools.product(exchanges, flips)]
        while best := min(options, key=distance):
            some, draws = after(some, best), after(draws, best)
        return draws

    def share_apart(self, draws: Draws, moved: Draws, names: Sequence[str]) -> float:
        """How well `draws` can be told from their relabelled copy `moved`: 0.5 if not at all, 1 if always.

        It is the share of draws that moved along the mean direction of movement, in the sites `names`. Each
        half of the draws is compared with the other half's mean direction, because in many dimensions any set
        of draws seems to follow its own mean.
        """
        before, after = self.columns(draws, names), self.columns(moved, names)
        steps = (before - after) / np.maximum(np.hypot(before.std(axis=0), after.std(axis=0)), 1e-300)
        halves = [(steps[::2], steps[1::2]), (steps[1::2], steps[::2])]
        return float(np.mean(np.concatenate([own @ other.mean(axis=0) > 0 for own, other in halves])))

    def one_sidedness(self, relabelling: Relabelling, pair: Pair = (0, 1), count: int = SIDE_DRAWS) -> float:
        """The share of draws that have the labels `pair` in their more common order.

        It is about 0.5 if the chains exchange the two labels freely, and 1 if they never do.
        """
        some = spaced({name: self.draws[name] for name in relabelling.sites}, count)
        return self.share_apart(some, relabelling.swap(some, pair), relabelling.sites)

    def is_unvisited(self, relabelling: Relabelling, pair: Pair, gains: np.ndarray) -> bool:
        """Whether an exchange of labels leads to a mode that has real mass but too few of the draws."""
        if gains.mean() < -NEGLIGIBLE_DROP or self.one_sidedness(relabelling, pair) < thresholds.LABELS_MIXED:
            return False
        # If the exchange changes the density, the two labellings have unequal mass, and even chains that mix
        # well keep mostly to the heavier. The exchanged labelling then counts as unvisited only if no draw at
        # all lies in it.
        return not gains.any() or self.one_sidedness(relabelling, pair, self.size) == 1
