"""Log densities as sums of terms, in which equal terms cancel before anything is evaluated.

In float32, the log joint of a large data set is so large that rounding would hide a change of prior. A
likelihood that cancels is never evaluated, so it adds no rounding error and takes no time.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._jaxpr.graph import Graph, Key

Draws = Mapping[str, np.ndarray]
# The power to which a term is raised: a single number, or an array with a number for each target.
Power = float | np.ndarray


@dataclass(frozen=True)
class Term:
    """One output of a graph, times `power`: a number, or one for each target."""

    graph: Graph
    key: Key
    power: Power = 1.0

    @property
    def is_off(self) -> np.ndarray:
        """Whether a power of 0 removes the term, even where it is -inf.

        That is never so for a latent site, which keeps its support at any power.
        """
        return np.asarray(np.equal(self.power, 0)) & (("lower", self.key[1]) not in self.graph.ids)


# A log density is a sum of terms. Each is stored under its id in the graph, which equal terms share.
Density = dict[str, Term]


def total(terms: Iterable[Term]) -> Density:
    """The sum of some terms, with equal ones merged."""
    density: Density = {}
    for term in terms:
        name = term.graph.ids[term.key]
        density[name] = (
            replace(density[name], power=density[name].power + term.power) if name in density else term
        )
    return density


def of(graph: Graph, powers: Mapping[str, Power] | None = None) -> Density:
    """A graph's log density, with the terms of some sites raised to `powers`."""
    terms = [Term(graph, key) for key in graph.keys("extra")]
    for key in graph.keys("term"):
        power = (powers or {}).get(key[1], 1.0)
        # The other terms already include the prior of a reparameterised site once, so its own term adds only
        # the remaining `power - 1`.
        term = Term(graph, key, power - 1 if ("counted", key[1]) in graph.ids else power)
        terms += [] if np.all(term.is_off) else [term]
    return total(sorted(terms, key=lambda term: term.key))


def shared(densities: list[Density]) -> Density:
    """The terms that all of `densities` have."""
    first, *others = densities
    return {
        name: term
        for name, term in first.items()
        if all(name in other and other[name].power == term.power for other in others)
    }


@dataclass
class Values:
    """A log density `(target, draw)`, and what went wrong in each site's term, with a value for each target.

    A term is `impossible` if it is -inf at every draw. `undefined` is the share of draws at which it is NaN
    or +inf, and `rounding` is about how far rounding moves it.
    """

    log_density: np.ndarray
    impossible: dict[str, np.ndarray] = field(default_factory=dict)
    undefined: dict[str, np.ndarray] = field(default_factory=dict)
    rounding: dict[str, np.ndarray] = field(default_factory=dict)


def term_values(
    density: Density, draws: Draws, memory: float, settings: Mapping[str, np.ndarray] | None = None
) -> dict[str, np.ndarray]:
    """Each term at every draw, by id, without its power."""
    by_id: dict[str, np.ndarray] = {}
    for graph in dict.fromkeys(term.graph for term in density.values()):
        keys = {name: term.key for name, term in density.items() if term.graph is graph}
        values = evaluate(graph, keys.values(), draws, memory, settings)
        by_id |= {name: values[key] for name, key in keys.items()}
    return by_id


def difference(density: Density, minus: Density) -> Density:
    """`density - minus`, without the terms that cancel."""
    both = total([*density.values(), *(replace(term, power=-term.power) for term in minus.values())])
    return {name: term for name, term in both.items() if name not in minus or np.any(term.power != 0)}


def _rounding(term: Term, value: np.ndarray) -> np.ndarray:
    """About how far rounding moves a term's `value` `(target, draw)`, if its elements round independently."""
    output = term.graph.shapes[term.key]
    relative_error = np.finfo(output.dtype).eps / np.sqrt(max(output.size, 1))
    smallest = np.nan_to_num(np.fmin.reduce(np.abs(value), axis=1), posinf=0)
    return np.abs(np.ravel(term.power)) * relative_error * smallest


def add_up(terms: Density, values: Mapping[str, np.ndarray], own: Density, shape: tuple[int, int]) -> Values:
    """The sum of `terms`, from their `values`.

    `shape` is `(target, draw)`. `own` is the target's own density. Where one of its terms is -inf, the sum is
    -inf whatever the other terms are.
    """
    result, impossible = Values(np.zeros(shape)), np.zeros((1, 1), bool)
    with np.errstate(all="ignore"):
        for name, term in terms.items():
            site = term.key[1]
            value, power = np.atleast_2d(values[name]), np.reshape(term.power, (-1, 1))
            if name in own and np.any(own[name].is_off):
                is_off = np.reshape(own[name].is_off, (-1, 1))
                value = np.where(is_off & ~np.isfinite(value), 0.0, value)
            result.log_density += value if np.all(power == 1) else power * value
            if not np.isfinite(value).all():
                zero = (value == -np.inf) & (name in own)
                impossible = impossible | zero
                result.impossible[site] = np.broadcast_to(zero.all(axis=1), shape[:1])
                result.undefined[site] = np.broadcast_to((~(value < np.inf)).mean(axis=1), shape[:1])
            if term.graph.shapes[term.key].dtype.kind == "f":
                result.rounding[site] = np.broadcast_to(_rounding(term, value), shape[:1])
    np.copyto(result.log_density, -np.inf, where=impossible)
    return result


def log_density(density: Density, minus: Density, draws: Draws, memory: float) -> np.ndarray:
    """`density - minus` at every draw. As for a sampler, NaN counts as impossible."""
    terms = difference(density, minus)
    count = len(next(iter(draws.values())))
    values = add_up(terms, term_values(terms, draws, memory), density, (1, count)).log_density[0]
    return np.where(np.isnan(values), -np.inf, values)
