"""Mistakes that spoil a whole request, and are refused before any target is weighed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bise_ppl._errors import BiseError, NeedsFreshDraws, unknown_name
from bise_ppl._model import settings
from bise_ppl._model.program import Program, explain
from bise_ppl._model.settings import Settings
from bise_ppl._runs.adapters import intake
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._targets import inherit
from bise_ppl._targets.block import Block
from bise_ppl._targets.change import Change
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.problem import Problem

# So many targets are tried before a grid is taken to have none at which the model runs.
_MOST_TRIED = 200


def first_program(problem: Problem, grid: Grid, *, fresh_draws: bool = False) -> Program:
    """Refuse what is wrong with the grid as a whole, and give the first program that runs.

    Where the ladder may make `fresh_draws`, a target need not fit the runs' own.
    """
    # Alternatives are the last axis, so the first few targets hold one of each, and so do the last few.
    named = max(len(grid.alternatives), 1)
    for target in range(named):
        inherit.spec_of(problem.origin, grid.change(target))
        _check_spelling(problem, [target, grid.size - named + target])
    for target in [0, *np.random.default_rng(0).permutation(grid.size)[:_MOST_TRIED], 0]:
        if isinstance(block := problem.one(target), Block):
            return block.program
        if fresh_draws and isinstance(block.error, NeedsFreshDraws):
            spec = inherit.spec_of(problem.origin, grid.change(target), fill=True)
            return intake.trace_sites(spec, problem.origin.draws)
    assert not isinstance(block, Block)
    advice = _rows_left_behind(problem.origin, grid.change(0))
    raise BiseError(f"The target is invalid: {explain(block.error)}.{advice}") from block.error


def _check_spelling(problem: Problem, ends: Sequence[int]) -> None:
    blocks = map(problem.one, set(ends))
    idle = [_idle_names(problem.origin, block.program) for block in blocks if isinstance(block, Block)]
    if idle and all(idle):
        known = dict(settings.leaves(problem.origin.program.spec.settings))
        raise BiseError(
            f"{unknown_name('setting', idle[0][0], known)} This one changes nothing in the model."
        )


def _without(values: Settings, names: list[str], prefix: str = "") -> Settings:
    kept = {name: value for name, value in values.items() if f"{prefix}{name}" not in names}
    return {
        name: _without(value, names, f"{prefix}{name}.") if type(value) is dict else value
        for name, value in kept.items()
    }


def _is_idle(pooled: PooledDraws, target: Program, name: str) -> bool:
    """Whether the model is the same without a setting, and with a value that it could not use."""
    values = target.spec.settings
    others = _without(values, [name]), settings.assign(values, name, object())
    return all(
        inherit.is_same_model(pooled.program, replace(target.spec, settings=other), target)
        for other in others
    )


def _idle_names(pooled: PooledDraws, target: Program) -> list[str]:
    """Keys of `**kwargs` or of a dict that the runs lacked and the model ignores: misspellings, likely."""
    known = [name for run in pooled.runs for name, _ in settings.leaves(run.settings)]
    known += settings.names_of(target.spec.model)
    new = [name for name, _ in settings.leaves(target.spec.settings) if name not in known]
    # The fields of a dataclass or a named tuple cannot be misspelt.
    kept = dict(settings.leaves(_without(target.spec.settings, new)))
    return [name for name in new if name not in kept and _is_idle(pooled, target, name)]


def _rows_left_behind(pooled: PooledDraws, change: Change) -> str:
    """Advice where the target gives some arrays a new length and inherits others of the old one."""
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
