"""Mistakes that spoil a whole request, and are refused before any target is weighed."""

import math

import numpy as np

from bise_ppl._errors import BiseError, NeedsFreshDraws
from bise_ppl._model import elements, settings, written
from bise_ppl._model.program import Program, explain
from bise_ppl._runs.adapters import intake
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._targets import effects, inherit
from bise_ppl._targets.block import Block, Invalid
from bise_ppl._targets.change import Change
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.problem import Problem

# We try this many targets before concluding that the model runs nowhere on a grid. The number is a judgement:
# if 2% of a grid is valid, a valid target is found 98 times in 100, and each try costs one failed trace.
_MOST_TRIED = 200


def first_program(problem: Problem, grid: Grid, *, fresh_draws: bool = False) -> Program:
    """Refuse what is wrong with the grid as a whole, and give the first program that runs.

    If `fresh_draws` are allowed, a target is accepted even if it cannot be evaluated at the runs' draws.
    """
    source = problem.origin.program
    _check_axes_of_data(grid, source)
    # Alternatives are the grid's last axis, so the first few targets include each alternative once.
    for target in range(max(len(grid.alternatives), 1)):
        change = grid.change(target)
        for name in change.settings:
            check_unambiguous(source, name)
        effects.check_model(source, change, inherit.spec_of(problem.origin, change))
        if change.priors or change.powers or change.row_weights:
            # The target is traced only so that names of sites that do not exist are refused. Targets that
            # change only settings are traced later, in `effects`.
            problem.one(target)
    first = _first_that_runs(problem, grid, fresh_draws)
    _check_powers(grid, first)
    if problem.predict:
        problem.forward(first).check_predicts()
    effects.check_settings(problem, grid)
    return first


def check_unambiguous(source: Program, name: str) -> None:
    """Refuse a name such as "tau.scale" if it could be an argument's key or a site's parameter."""
    whole, holder = elements.whole(name), name.partition(".")[0]
    if whole == holder or settings.is_inline(source.spec.settings, name):
        return
    if any(site.partition(".")[0] == holder for site in source.sites) and whole in written.of(source):
        raise BiseError(
            f"{name!r} could be a part of the argument {holder!r}, or a parameter of the site "
            f"{written.of(source)[whole].site!r}. Give the argument whole, as {{{holder!r}: ...}}, or give "
            "the site a distribution with priors=."
        )


def _check_axes_of_data(grid: Grid, source: Program) -> None:
    """Refuse single numbers in place of an observed site's data. Powers of the site were likely meant."""
    for axis in grid.axes:
        if axis.kind == "setting" and axis.numeric and axis.key in source.observed:
            shape = getattr(source.spec.settings.get(axis.key), "shape", ())
            if math.prod(shape) > 1:
                raise BiseError(
                    f"The grid gives {axis.key!r} single numbers, but its data have shape {shape}. To "
                    f"discount those data, use powers={{{axis.key!r}: [...]}}. For other data, use datasets=."
                )


def _first_that_runs(problem: Problem, grid: Grid, fresh_draws: bool) -> Program:
    failures: list[Invalid] = []
    others = np.random.default_rng(0).choice(grid.size, min(grid.size, _MOST_TRIED), replace=False)
    for target in dict.fromkeys([0, *others.tolist()]):
        block = problem.one(target)
        if isinstance(block, Block):
            return block.program
        if fresh_draws and isinstance(block.error, NeedsFreshDraws):
            spec = inherit.spec_of(problem.origin, grid.change(target), fill=True)
            return intake.trace_sites(spec, problem.origin.draws)
        failures.append(block)
        if (
            grid.datasets.stacks
            and isinstance(block.error, TypeError)
            and len(grid.axes) == len(grid.datasets.shape)
        ):
            # JAX raises a TypeError for shapes that do not fit. All the data sets have the same shape, so
            # trying the others would not help.
            break
    error = failures[0].error
    raise BiseError(
        f"The target is invalid: {explain(error)}.{_advice(problem.origin, grid.change(0))}"
    ) from error


def _advice(pooled: PooledDraws, change: Change) -> str:
    """Advice for a model that fails, if data were set to None or some arrays kept their old length."""
    emptied = inherit.emptied(pooled.program, change)
    if emptied:
        return f" For predictions from the posterior, use predict={{{emptied[0]!r}: None}}."
    old, new = (
        {
            name: value.shape[0]
            for name, value in settings.leaves(spec.settings)
            if getattr(value, "shape", ())
        }
        for spec in (pooled.program.spec, inherit.spec_of(pooled, change))
    )
    resized = {old[name] for name in old if new.get(name, old[name]) != old[name]}
    stale = [name for name in old if new.get(name) == old[name] and old[name] in resized]
    return f" Give the new rows of {', '.join(map(repr, stale))} too." if stale else ""


def _check_powers(grid: Grid, first: Program) -> None:
    """Refuse a list of powers with one for each row of its site. It would be read as a grid."""
    for axis in grid.axes:
        if not axis.scales_terms or not axis.numeric or len(axis.values) == 1 or axis.key == "prior":
            continue
        for site in first.component(axis.key):
            sizes = math.prod(first.sites[site].shape), math.prod(first.graph.shapes["term", site].shape)
            if len(axis.values) not in sizes:
                continue
            is_data = first.sites[site].kind in ("observed", "factor")
            way = f"row_weights={{{site!r}: ...}}" if is_data else f"powers={{'{site}[0]': ...}}"
            raise BiseError(
                f"There are {len(axis.values)} powers of {axis.key!r}, one for each row of {site!r}, but a "
                f"list of powers makes a grid. To give each row its own, use {way}. For a grid, add or drop "
                "one value."
            )
