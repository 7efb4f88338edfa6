"""The log likelihoods of left-out rows, with the effects that their folds free integrated out.

`effects.py` defines an effect, an element and a turn. A row's *position* is its place in `Deletions.order`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

import numpy as np

from bise_ppl._jaxpr.graph import Key
from bise_ppl._model import density
from bise_ppl._model.density import Draws, Term
from bise_ppl._model.program import Program
from bise_ppl._routes.integrate import effects
from bise_ppl._routes.integrate.coordinates import Coordinates
from bise_ppl._routes.integrate.effects import Effects
from bise_ppl._routes.integrate.quadrature import Quadrature
from bise_ppl._targets.folds import Deletions, Folds, FullData
from bise_ppl._targets.row_terms import RowTerms, Terms, Tiles

# Which distribution the effects follow in some weighted draws: "data" for the full-data posterior, or "prior"
# for a fold's posterior, which lacks their data.
Follow = Literal["data", "prior"]


def _by_element(program: Program, key: Key) -> Key:
    """The key of a term's separate elements if the graph has them, and otherwise `key`.

    A prior under `to_event` is summed into one term, which would make all its values look like one effect.
    """
    role, site = key
    has_elements = ("elements", site) in program.graph.ids and not program.sites[site].summed_out
    return ("elements", site) if role == "term" and has_elements else key


@dataclass(frozen=True)
class FreedEffects:
    """The effects that a set of folds frees, split into `turns` of effects that share no element.

    Attributes
    ----------
    row_of
        For each element of the log density, the row that it belongs to, or -1.
    powers
        The power on each element's density. It is used only for elements that belong to no row.
    draws
        The full-data draws. The search for each effect's mode starts from their mean.
    """

    full: FullData
    coordinates: Coordinates
    row_of: np.ndarray
    powers: np.ndarray
    turns: list[Effects]
    draws: Draws

    @classmethod
    def of(cls, folds: Folds, full: FullData, draws: Draws) -> "FreedEffects | None":
        """Find the effects. None if there are none that these folds can integrate out."""
        program, rows = full.plain, full.rows
        if folds.partition is None:
            return None
        site_powers = program.site_powers()
        of_rows = [Term(program.graph, ("term", site), site_powers.get(site, 1.0)) for _, site in rows.keys]
        others = list(density.difference(program.density(), density.total(of_rows)).values())
        coordinates = Coordinates(program, [*rows.keys, *(_by_element(program, term.key) for term in others)])

        row_of = np.full(sum(coordinates.sizes), -1)
        row_of[: len(rows.of_element)] = rows.of_element
        # An element of a site that has rows, but which belongs to no row itself, is masked. It is not data,
        # so it is marked `PRIOR`.
        data = {("term", site) for site in program.parts.likelihood}
        kinds = [effects.PRIOR] * len(of_rows)
        kinds += [effects.KEPT if term.key in data else effects.PRIOR for term in others]
        part_of = np.where(row_of >= 0, folds.partition.of_row[row_of], np.repeat(kinds, coordinates.sizes))
        turns = effects.find(coordinates, part_of, row_of, draws, full.pooled.memory)
        # Effects in different turns depend on each other, so they cannot be integrated out together. Nested
        # folds leave out several groups of rows at once, so they can be served only if there is one turn.
        if not turns or (len(turns) > 1 and folds.deletions.are_nested):
            return None
        powers = np.repeat([term.power for term in [*of_rows, *others]], coordinates.sizes)
        return cls(full, coordinates, row_of, powers, turns, draws)

    def of_row(self, turn: Effects) -> np.ndarray:
        """For each row, the effect in `turn` that it depends on, or -1."""
        effect, is_row = np.full(len(self.full.rows), -1), self.row_of >= 0
        np.maximum.at(effect, self.row_of[is_row], turn.of_element[is_row])
        return effect

    @cached_property
    def has_effect(self) -> np.ndarray:
        """Which rows depend on an effect."""
        return np.any([self.of_row(turn) >= 0 for turn in self.turns], axis=0)

    @property
    def marks(self) -> dict[str, np.ndarray]:
        """Which values of the latent sites belong to an effect."""
        marked = np.zeros(len(self.coordinates.bounds[0]), bool)
        for turn in self.turns:
            marked[turn.values[turn.values >= 0]] = True
        return self.coordinates.split(marked)

    @cached_property
    def quadratures(self) -> list[Quadrature]:
        """One quadrature for each turn of effects."""
        return [
            Quadrature(self.coordinates, turn, self.draws, self.full.pooled.memory, self.row_of)
            for turn in self.turns
        ]

    def element_powers(self, counts: np.ndarray) -> np.ndarray:
        """The power on each element's density, if the likelihood of row `i` has the power `counts[i]`."""
        return np.where(self.row_of >= 0, counts[self.row_of], self.powers)

    def terms(self, deletions: Deletions, draws: Draws, seed: int, *, follow: Follow) -> "IntegratedTerms":
        """The terms of some folds' rows at `draws`, with the effects integrated out."""
        turns = [
            self._turn(number, deletions, draws, [seed, 5, number], follow)
            for number in range(len(self.turns))
        ]
        return IntegratedTerms(self, self.full.terms(deletions, draws), turns)

    def _turn(
        self, number: int, deletions: Deletions, draws: Draws, seed: list[int], follow: Follow
    ) -> "_Turn":
        quadrature, counts = self.quadratures[number].at(draws), self.full.rows.counts
        order, positions = deletions.order, deletions.out.covered
        without_rows = partial(
            quadrature, self.element_powers(0 * counts), [*seed, 0], divides=follow == "prior"
        )
        prior = without_rows(rows=order[positions])

        def log_likelihood(counts: np.ndarray, stream: int, divides: bool) -> np.ndarray:
            integrals = quadrature(self.element_powers(counts), [*seed, stream], divides=divides)
            with np.errstate(invalid="ignore"):
                return (integrals.log_integral - prior.log_integral).T

        def log_means(rows: np.ndarray) -> np.ndarray:
            is_first_tile = len(rows) == len(positions)
            return prior.log_mean if is_first_tile else without_rows(rows=rows).log_mean

        fitted = log_likelihood(counts, 1, follow == "data")
        joint = fitted if (counts == 1).all() else log_likelihood(np.ones_like(counts), 2, False)
        turn = self.turns[number]
        return _Turn(
            turn, self.of_row(turn)[order], fitted, joint, Tiles(log_means, order, positions), prior.picked
        )


@dataclass(frozen=True)
class _Turn:
    """The integrated log likelihoods of one turn's effects.

    Attributes
    ----------
    effect_at
        The effect of the row at each position, or -1.
    fitted, joint
        `(effect, draw)`: the log likelihood of all of an effect's rows, with the target's row weights and
        powers, and without them.
    alone
        The log likelihood of each row by itself.
    picked
        `(draw, effect, slot)`: a random value of each effect, from its distribution with its rows left out.
    """

    effects: Effects
    effect_at: np.ndarray
    fitted: np.ndarray
    joint: np.ndarray
    alone: Tiles
    picked: np.ndarray

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        """For each position: whether its row is its effect's first, and whether the effect has more rows."""
        _, first, effect, sizes = np.unique(
            self.effect_at, return_index=True, return_inverse=True, return_counts=True
        )
        return first[effect] == np.arange(len(effect)), sizes[effect] > 1

    def put_in(self, terms: Terms, start: int, stop: int) -> None:
        """Write the integrated terms into `terms`, which covers the positions from `start` to `stop`.

        An effect's first row gets the joint term of all its rows, and the others get 0, so that sums are
        right.
        """
        at = np.flatnonzero(self.effect_at[start:stop] >= 0)
        effect = self.effect_at[start + at]
        is_first, has_others = (flags[start + at] for flags in self._places)
        counts, fitted, joint = is_first[:, None], self.fitted[effect], self.joint[effect]
        terms.fitted[at] = np.where(counts, fitted, 0.0)
        terms.joint[at] = np.where(counts, joint, 0.0)
        terms.alone[at] = joint
        if has_others.any():
            shared = at[has_others]
            terms.alone[shared] = self.alone.read(start, stop)[shared]


class IntegratedTerms(RowTerms):
    """The `plain` terms, except that the rows that have an effect get their integrated terms."""

    def __init__(self, freed: FreedEffects, plain: RowTerms, turns: list[_Turn]) -> None:
        super().__init__(plain.count, freed.full.pooled.memory)
        self._coordinates, self._plain, self._turns = freed.coordinates, plain, turns

    def read(self, start: int, stop: int) -> Terms:
        """The terms of the rows at the positions from `start` to `stop`."""
        terms = Terms(*map(np.copy, self._plain.read(start, stop)))
        for turn in self._turns:
            turn.put_in(terms, start, stop)
        return terms

    def redrawn(self, draws: Draws, rows: np.ndarray, span: slice) -> Draws:
        """`draws`, with new values for the effects of the rows of data at the positions `span`.

        `rows` holds the index of each draw among the draws at which the integrals were computed.
        """
        places, values = [], []
        for turn in self._turns:
            freed = np.setdiff1d(turn.effect_at[span], [-1])
            slots = turn.effects.values[freed]
            places.append(slots[slots >= 0])
            values.append(turn.picked[:, freed][rows][:, slots >= 0])
        return _Redrawn(
            draws, self._coordinates.spans, np.concatenate(places), np.concatenate(values, axis=1)
        )


class _Redrawn(Mapping[str, np.ndarray]):
    """`draws`, with new `values` `(draw, place)` at some `places` of the flat vector of latent values.

    A site is copied only when it is read, because a site with an effect for each row is large and seldom
    wanted.
    """

    def __init__(
        self, draws: Draws, spans: Mapping[str, range], places: np.ndarray, values: np.ndarray
    ) -> None:
        self._draws, self._spans, self._places, self._values = dict(draws), spans, places, values
        self._stale = {name for name, span in spans.items() if self._within(span).any()}

    def _within(self, span: range) -> np.ndarray:
        return (span.start <= self._places) & (self._places < span.stop)

    def __getitem__(self, name: str) -> np.ndarray:
        if name in self._stale:
            site, own = self._draws[name].copy(), self._within(self._spans[name])
            site.reshape(len(site), -1)[:, self._places[own] - self._spans[name].start] = self._values[:, own]
            self._draws[name] = site
            self._stale.remove(name)
        return self._draws[name]

    def __contains__(self, name: object) -> bool:
        return name in self._draws

    def __iter__(self) -> Iterator[str]:
        # Callers count the draws by reading the first site, so sites that need no copy are listed first.
        return iter(sorted(self._draws, key=self._stale.__contains__))

    def __len__(self) -> int:
        return len(self._draws)
