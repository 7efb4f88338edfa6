"""Checks against the memory budget. A request that will not fit is refused before any work is done."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Integral

import jax
import numpy as np

from bise_ppl._engine import groups
from bise_ppl._engine.base import SHIFTS
from bise_ppl._engine.options import Options
from bise_ppl._errors import BiseError
from bise_ppl._model import execute, settings
from bise_ppl._model.execute import Spec
from bise_ppl._model.program import Program
from bise_ppl._runs.pooled import SAMPLED, PooledDraws
from bise_ppl._targets import inherit
from bise_ppl._targets.change import Change
from bise_ppl._targets.grid import Grid
from bise_ppl.core import summaries

# The bytes to allow for one target's scalar diagnostics and messages.
_VERDICT_BYTES = 400
RAISE_IT = "raise Pool(runs, memory=)"
# No target gets a larger effective size than this, however much memory there is. The limit is a judgement: it
# gives a mean an error of a thousandth of the sd, and takes 500 times the work of the usual sample.
MOST_ESS = 1e6
# A value of a fresh draw takes about this many bytes, with its gradient, its sorted order and working copies.
_BYTES_PER_VALUE = 64


def _against(size: float, pooled: PooledDraws) -> str:
    """Words such as "needs 3 GB, and the budget is 2 GB", for a `size` in bytes."""
    need, have = (f"{float(f'{each / 1e9:.3g}'):,g} GB" for each in (size, pooled.memory))
    return f"needs {need}, and the budget is {have}"


def too_large(pooled: PooledDraws, program: Program, names: Sequence[str]) -> dict[str, str]:
    """The sites among `names` that do not fit the budget, each with words for how much it needs.

    The budget goes to the smallest sites first. A site whose values are the draws themselves is not counted,
    because the draws are already in memory.
    """
    sizes = {
        # The factor of 4 allows for the site's values, their sorted order, a resample, and working space.
        name: 4 * pooled.num_draws * math.prod(site.shape) * max(np.dtype(site.dtype).itemsize, 4)
        for name, site in program.sites.items()
        if name in names
        and name in program.quantities
        and program.graph.copied_input(("value", name)) is None
    }
    order = sorted(sizes, key=sizes.__getitem__)
    fits = np.cumsum([2 * sizes[name] for name in order]) <= pooled.memory
    return {name: _against(2 * sizes[name], pooled) for name, fit in zip(order, fits, strict=True) if not fit}


def check_function(pooled: PooledDraws, elements: int) -> None:
    """Refuse a user's function whose `elements` values, at every draw, exceed the budget."""
    size = elements * pooled.num_draws * (8 if pooled.program.graph.x64 else 4)
    if size > pooled.memory:
        raise BiseError(
            f"fn returns {elements:,} values for each draw, which {_against(size, pooled)}. "
            f"Return fewer, or {RAISE_IT}."
        )


def check_result(
    pooled: PooledDraws,
    targets: int,
    options: Options,
    elements: int = 0,
    program: Program | None = None,
    shifts: bool = False,
) -> None:
    """Refuse a result that exceeds the budget.

    It is first checked from the number of targets alone. Once the model is traced, it is checked again with
    the number of `elements` in the quantities, and the groups of draws that `program` would fill.
    """
    draws = math.prod(groups.resample_shape(pooled))
    numbers = len(pooled.runs) * (SAMPLED + 2) + elements * len(summaries.statistic_names(options.ci_prob))
    numbers += elements * len(SHIFTS) if shifts else 0
    numbers += pooled.num_draws if "weights" in options.groups else 0
    target_bytes = _VERDICT_BYTES + 8 * numbers
    # A lone target's resample is not counted, because it is only the size of a run, which the user already
    # holds in memory.
    if "posterior" in options.groups and targets > 1:
        value_bytes = 8 if pooled.program.graph.x64 else 4
        # Each resampled draw also has a byte that names its batch.
        target_bytes += draws * (value_bytes * elements + 1)
    if program is not None and (more := [group for group in options.groups if group in groups.AT_EACH_DRAW]):
        outputs = groups.model_graph(program, more).shapes.values()
        target_bytes += draws * sum(output.size * output.dtype.itemsize for output in outputs)
    if targets * target_bytes > pooled.memory:
        count = "1 target" if targets == 1 else f"{targets:,} targets"
        raise BiseError(
            f"The result for {count} {_against(targets * target_bytes, pooled)}. "
            f"Use a coarser grid, fewer var_names or fewer groups, or {RAISE_IT}."
        )


def _latent_values(program: Program) -> int:
    return sum(math.prod(program.sites[name].shape) for name in program.named("latent"))


def most_ess(pooled: PooledDraws, program: Program, elements: int) -> float:
    """The most fresh draws of `program` that fit in memory, if each has `elements` values to summarise."""
    values = max(_latent_values(program), elements, 1)
    return min(MOST_ESS, pooled.memory / (_BYTES_PER_VALUE * values))


def _may_grow(pooled: PooledDraws, change: Change) -> bool:
    """Whether a change could make a site larger: it sets a new model, an integer, or a new shape of array."""
    old = dict(settings.leaves(pooled.program.spec.settings))
    return change.model is not None or any(
        isinstance(value, Integral) or getattr(value, "shape", ()) != getattr(old.get(name), "shape", ())
        for name, value in settings.leaves(dict(change.settings))
    )


def _site_sizes(spec: Spec) -> dict[str, tuple[int, bool]]:
    """Each site's number of values, and whether it is latent. Nothing is computed or allocated."""
    sizes = {}

    def trace() -> None:
        for name, site in execute.execute(spec, execute.any_value).items():
            if site["type"] == "sample":
                sizes[name] = math.prod(site["fn"].shape()), not site["is_observed"]

    # A model that cannot run on shapes alone is left to the real trace, which explains its errors.
    with suppress(Exception):
        jax.eval_shape(trace)
    return sizes


def _check_sites(pooled: PooledDraws, sizes: Mapping[str, tuple[int, bool]]) -> None:
    for name, (size, _) in sizes.items():
        if 4 * size > pooled.memory:
            raise BiseError(
                f"The site {name!r} has {size:,} values at these settings. One evaluation of the model "
                f"{_against(4 * size, pooled)}. Check the settings, or {RAISE_IT}."
            )


def check_predictions(pooled: PooledDraws, grid: Grid, predict: Mapping[str, object]) -> None:
    """Refuse a count in `predict`, such as a number of steps, that makes a site too large for the budget."""
    if any(isinstance(value, Integral) for value in predict.values()):
        spec = inherit.spec_of(pooled, grid.change(0), fill=True)
        given = {name: value for name, value in predict.items() if name in spec.settings}
        _check_sites(pooled, _site_sizes(inherit.with_settings(spec, pooled.program, given)))


def _largest_targets(grid: Grid) -> set[int]:
    """The targets likeliest to have the largest sites: first, last, and at the largest integer settings."""
    largest = 0
    for axis in grid.axes:
        counts = [int(value) if isinstance(value, Integral) else 0 for value in axis.values]
        position = counts.index(max(counts)) if axis.kind == "setting" else 0
        largest = largest * len(counts) + position
    # A sweep's `alternatives` are the grid's last axis, so their targets have consecutive numbers. Each
    # may have sites of its own, so all of them are checked at the largest settings.
    return {0, grid.size - 1, *range(largest, largest + max(len(grid.alternatives), 1))}


def check_growth(pooled: PooledDraws, grid: Grid, fresh_draws: int = 0) -> None:
    """Refuse a grid with a target whose sites are too large for the budget, before it is traced.

    Each latent value that the target adds needs memory at every draw of the pool. If the call is sure to make
    some `fresh_draws`, all the target's latent values need memory at each of those.
    """
    had = _latent_values(pooled.program)
    for target in _largest_targets(grid):
        change = grid.change(target)
        may_grow = _may_grow(pooled, change)
        sizes = _site_sizes(inherit.spec_of(pooled, change, fill=True)) if may_grow else {}
        values = sum(size for size, is_latent in sizes.values() if is_latent) if sizes else had
        _check_sites(pooled, sizes)
        need = max(_BYTES_PER_VALUE * values * fresh_draws, 4 * (values - had) * pooled.num_draws)
        if need > pooled.memory:
            raise BiseError(
                f"Making draws of {values:,} latent values {_against(need, pooled)}. "
                f"Check the settings and any num_draws, or {RAISE_IT}."
            )
