"""The rows' terms, with the effects that their folds free integrated out."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

import numpy as np

from bise_ppl._engine.validation.terms import Likelihood, Stream, Terms, Windows
from bise_ppl._jaxpr.graph import Key
from bise_ppl._model import density
from bise_ppl._model.density import Term
from bise_ppl._model.program import Program
from bise_ppl._routes.integrate import effects
from bise_ppl._routes.integrate.coordinates import Coordinates
from bise_ppl._routes.integrate.effects import Effects
from bise_ppl._routes.integrate.quadrature import Quadrature
from bise_ppl._targets.partition import Partition


def _data_terms(program: Program) -> set[Key]:
    """The likelihood's terms, but for those that observe a latent value, and so are its prior."""
    graph, sites = program.graph, program.parts.likelihood
    observed = {site: graph.reads(("observed", site)) for site in program.named("observed")}
    return {("term", site) for site in sites if program.latents.keys().isdisjoint(observed.get(site, ()))}


@dataclass(frozen=True)
class _Turn:
    """The log likelihoods `(effect, draw)` of some effects, and those `alone` of each row in some order."""

    of_row: np.ndarray
    fitted: np.ndarray
    joint: np.ndarray
    alone: Windows

    def put_in(self, terms: Terms, span: slice) -> None:
        """Replace the terms of the rows that have an effect here. Its first row stands for all the others."""
        at = np.flatnonzero(self.of_row[span] >= 0)
        effect = self.of_row[span][at]
        is_first, several = (flags[span][at] for flags in self._places)
        terms.fitted[at] = np.where(is_first[:, None], self.fitted[effect], 0.0)
        terms.joint[at] = np.where(is_first[:, None], self.joint[effect], 0.0)
        terms.alone[at] = self.joint[effect]
        if several.any():
            terms.alone[at[several]] = self.alone[span][at[several]]

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        """Whether each row is its effect's first, and whether that has several."""
        _, first, effect, sizes = np.unique(self.of_row, True, True, True)
        return first[effect] == np.arange(len(effect)), sizes[effect] > 1


@dataclass(frozen=True)
class Integrated:
    """The effects that folds free. `powers` are those of the elements that are not rows."""

    likelihood: Likelihood
    coordinates: Coordinates
    powers: np.ndarray
    turns: list[Effects]

    @classmethod
    def of(cls, likelihood: Likelihood, parts: Partition) -> "Integrated":
        """Find the effects."""
        program, scored, by_site = likelihood.program, likelihood.rows.keys, likelihood.program.site_powers()
        own = density.total(Term(program.graph, ("term", site), by_site.get(site, 1.0)) for _, site in scored)
        others = density.difference(program.density(), own).values()
        coordinates = Coordinates(
            program, [(program.graph, key) for key in [*scored, *(term.key for term in others)]]
        )
        data, sizes = _data_terms(program), coordinates.sizes[len(scored) :]
        kinds = np.repeat([effects.KEPT if term.key in data else effects.PRIOR for term in others], sizes)
        powers = np.repeat([term.power for term in others], sizes)
        turns = effects.find(coordinates, np.r_[parts.of_row, kinds], likelihood.draws, likelihood.memory)
        return cls(likelihood, coordinates, powers, turns)

    @property
    def has_effect(self) -> np.ndarray:
        """Which rows have an effect."""
        count = len(self.likelihood.rows)
        return np.any([np.zeros(count, bool), *(turn.of_element[:count] >= 0 for turn in self.turns)], axis=0)

    def others(self) -> Likelihood:
        """The likelihood in which only the rows without an effect count."""
        rows = self.likelihood.rows
        return replace(self.likelihood, rows=replace(rows, weights=rows.weights * ~self.has_effect))

    def in_order(self, order: np.ndarray, seed: int, *, left_out: bool = False) -> Stream:
        """The terms of the rows `order`, at draws of the whole, or of a target that has them `left_out`."""
        plain = self.likelihood.in_order(order)
        turns = [
            self._turn(turn, order, [seed, 5, number], left_out) for number, turn in enumerate(self.turns)
        ]

        @lru_cache(maxsize=1)
        def read(start: int, stop: int) -> Terms:
            terms = Terms(*map(np.copy, plain.read(start, stop)))
            for turn in turns:
                turn.put_in(terms, slice(start, stop))
            return terms

        return Stream(read, plain.chunk)

    def _turn(self, turn: Effects, order: np.ndarray, seed: list[int], left_out: bool) -> _Turn:
        likelihood, counts = self.likelihood, self.likelihood.rows.counts
        quadrature = Quadrature(self.coordinates, turn, likelihood.draws, likelihood.memory)
        none = partial(quadrature, np.r_[np.zeros_like(counts), self.powers], [*seed, 0], divides=left_out)
        first = none(window=order)

        def log_likelihood(counts: np.ndarray, number: int, divides: bool) -> np.ndarray:
            integrals = quadrature(np.r_[counts, self.powers], [*seed, number], divides=divides)
            with np.errstate(invalid="ignore"):
                return (integrals.log_integral - first.log_integral).T

        fitted = log_likelihood(counts, 1, not left_out)
        joint = fitted if (counts == 1).all() else log_likelihood(np.ones_like(counts), 2, False)
        alone = Windows(lambda rows: none(window=rows).log_mean, order, first.log_mean)
        return _Turn(turn.of_element[order], fitted, joint, alone)
