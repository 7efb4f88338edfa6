"""Requests that are well formed, and probably not what was meant. The result warns of them."""

import math
from collections.abc import Iterator
from dataclasses import replace

from bise_ppl._model import settings
from bise_ppl._model.program import Program
from bise_ppl._targets import inherit
from bise_ppl._targets.block import Block
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.problem import Problem


def cautions(problem: Problem, grid: Grid, first: Program) -> list[str]:
    """Each is a clause."""
    return list(dict.fromkeys([*_powers_by_row(grid, first), *_overridden_settings(problem, grid)]))


def _powers_by_row(grid: Grid, first: Program) -> Iterator[str]:
    for axis in grid.axes:
        sites = first.component(axis.key) if axis.scales_terms and axis.numeric else []
        for site in set(sites) & set(first.parts.likelihood):
            if len(axis.values) == math.prod(first.sites[site].shape) > 1:
                yield (
                    f"the {len(axis.values)} powers of {axis.key!r} make a grid, though {site!r} has "
                    "as many rows: to give each row its own power, use row_weights="
                )


def _overridden_settings(problem: Problem, grid: Grid) -> Iterator[str]:
    """Settings that would change the model, but for a prior that replaces the one that reads them."""
    source, named = problem.origin.program, max(len(grid.alternatives), 1)
    for target in sorted({*range(named), *range(grid.size - named, grid.size)}):
        change = grid.change(target)
        if not change.priors or not change.settings or not isinstance(block := problem.one(target), Block):
            continue
        spec = block.program.spec
        for name, value in change.settings.items():
            old = [settings.look_up(run.settings, name) for run in problem.origin.runs]
            # Where the runs differ in a setting, the target must name one of their values, idle or not.
            if old[0] is None or any(settings.same(value, each) for each in old):
                continue
            unchanged = replace(spec, settings=settings.assign(spec.settings, name, old[0]))
            if inherit.is_same_model(source, unchanged, block.program) and _matters(source, name, value):
                replaced = ", ".join(map(repr, change.priors))
                yield f"the setting {name!r} has no effect where priors= replaces the prior of {replaced}"


def _matters(source: Program, name: str, value: object) -> bool:
    changed = replace(source.spec, settings=settings.assign(source.spec.settings, name, value))
    return inherit.is_same_model(source, changed, source) is False
