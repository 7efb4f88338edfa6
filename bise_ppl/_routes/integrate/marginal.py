"""One target that drops all the data of some latent values, weighed with those integrated out."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import jax.numpy as jnp
import numpy as np

from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._jaxpr.graph import Graph, Outputs
from bise_ppl._model import density
from bise_ppl._model.density import Density, Draws
from bise_ppl._model.program import Program
from bise_ppl._routes.integrate import effects
from bise_ppl._routes.integrate.coordinates import Coordinates
from bise_ppl._routes.integrate.effects import Effects
from bise_ppl._routes.integrate.quadrature import Quadrature
from bise_ppl._runs.pooled import take
from bise_ppl._sample import WeightedSample, of_one_run
from bise_ppl._targets.block import Block
from bise_ppl._targets.problem import Problem
from bise_ppl._types import Arrays

_REST = ("extra", "")


def _data_terms(program: Program, terms: Density) -> set[str]:
    sites = {("term", name) for name in program.parts.likelihood}
    return {name for name, term in terms.items() if term.key in sites and term.power != 0}


def may_drop_rows(run: Program, target: Program) -> bool:
    """Whether a target may lack some of a run's rows, as far as can be told without compiling."""
    powers = target.site_powers()

    def may_drop(name: str) -> bool:
        site = target.sites.get(name)
        if site is None or site.masked or site.kind != "observed" or name in target.spec.row_weights:
            return True
        return bool(powers.get(name) == 0) or math.prod(site.shape) < math.prod(run.sites[name].shape)

    return any(map(may_drop, run.parts.likelihood))


@dataclass(frozen=True)
class _Marginal:
    """A target against a run, with `freed` integrated out of both. The powers are those of each element.

    The `quadrature` has only the terms that `freed` moves, whose elements are the `integrated` ones.
    """

    coordinates: Coordinates
    freed: Effects
    quadrature: Quadrature
    integrated: np.ndarray
    run_powers: np.ndarray
    target_powers: np.ndarray
    seed: int
    memory: float

    @classmethod
    def of(cls, run: Program, target: Program, draws: Draws, seed: int, memory: float) -> "_Marginal | None":
        """The target against the run with its freed values integrated out, or None if it frees no values."""
        old, new = run.density(), target.density()
        kept, terms = _data_terms(target, new), old | new
        dropped = _data_terms(run, old) - kept
        if not dropped or not may_drop_rows(run, target):
            return None
        coordinates = Coordinates(run, [(term.graph, term.key) for term in terms.values()])
        kinds = [effects.KEPT if name in kept else 0 if name in dropped else effects.PRIOR for name in terms]
        turns = effects.find(coordinates, np.repeat(kinds, coordinates.sizes), draws, memory)
        run_powers, target_powers = (
            np.repeat([side[name].power if name in side else 0.0 for name in terms], coordinates.sizes)
            for side in (old, new)
        )
        if not turns:
            return None
        freed, owner = turns[0], np.repeat(np.arange(len(terms)), coordinates.sizes)
        moved = np.unique(owner[freed.of_element >= 0])
        integrated, own = (
            np.isin(owner, moved),
            Coordinates(run, [coordinates.terms[at] for at in moved.tolist()]),
        )
        quadrature = Quadrature(own, replace(freed, of_element=freed.of_element[integrated]), draws, memory)
        return cls(coordinates, freed, quadrature, integrated, run_powers, target_powers, seed, memory)

    @cached_property
    def _rest_graph(self) -> Graph:
        return self.coordinates.graph(self._rest, {})

    def _rest(self, draw: Arrays) -> Outputs:
        powers = np.where(self.freed.of_element < 0, self.target_powers - self.run_powers, 0.0)
        return {_REST: jnp.where(powers != 0, powers * jnp.concatenate(self.coordinates.elements(draw)), 0.0)}

    def weigh(self, draws: Draws, *, of_run: bool) -> tuple[np.ndarray, Draws]:
        """The log ratio at `draws`, which may be those `of_run`, and the draws with their new values."""
        quadrature = self.quadrature.at(draws)
        old = quadrature(self.run_powers[self.integrated], [self.seed, 6], divides=of_run)
        new = quadrature(self.target_powers[self.integrated], [self.seed, 7], divides=False)
        rest = evaluate(self._rest_graph, [_REST], draws, self.memory)[_REST]
        values, used = self.coordinates.join(draws), self.freed.values >= 0
        values[:, self.freed.values[used]] = new.picked[:, used]
        with np.errstate(invalid="ignore"):
            log_ratio = rest + np.sum(new.log_integral - old.log_integral, axis=1, dtype=float)
        return log_ratio, {**draws, **self.coordinates.split(values)}


def marginal_sample(problem: Problem, block: Block, number: int, route: str) -> WeightedSample | None:
    """The draws of the run `number`, with new values for what the target frees. None if it frees nothing."""
    pooled, run = problem.pooled, problem.pooled.runs[number]
    draws = take(problem.draws, pooled.rows_by_batch(number))
    marginal = _Marginal.of(run.program, block.program, draws, problem.seed, pooled.memory)
    if marginal is None:
        return None
    log_ratio, renewed = marginal.weigh(draws, of_run=True)
    if not np.isfinite(log_ratio.max()):
        return None
    log_scale = np.log(len(log_ratio)) - pooled.log_constant(number).value

    def log_source(ends: Draws, *_: np.ndarray) -> np.ndarray:
        log_target = density.log_density(block.density, pooled.common, ends, pooled.memory)
        return log_scale + log_target - marginal.weigh(ends, of_run=False)[0]

    return of_one_run(problem, block, route, number, renewed, log_ratio[None], log_source)
