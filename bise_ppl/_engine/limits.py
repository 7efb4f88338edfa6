"""What fits the memory budget. A request that cannot is refused before any work is done."""

import math
from collections.abc import Sequence

import numpy as np

from bise_ppl._engine import groups
from bise_ppl._engine.base import SHIFTS
from bise_ppl._engine.options import Options
from bise_ppl._errors import BiseError
from bise_ppl._model.program import Program
from bise_ppl._runs.pooled import SAMPLED, PooledDraws
from bise_ppl.core import summaries

# A target's scalar diagnostics and its words.
_VERDICT_BYTES = 400
RAISE_IT = "raise Pool(runs, memory=)"


def _against(size: float, pooled: PooledDraws) -> str:
    need, have = (f"{float(f'{each / 1e9:.3g}'):,g} GB" for each in (size, pooled.memory))
    return f"needs {need}, and the budget is {have}"


def too_large(pooled: PooledDraws, program: Program, names: Sequence[str]) -> dict[str, str]:
    """Those of the deterministic sites among `names` that do not fit beside the smaller ones, and why."""
    sizes = {
        # Its values, their sorted order, a resample, and room to work.
        name: 4 * pooled.num_draws * math.prod(site.shape) * max(np.dtype(site.dtype).itemsize, 4)
        for name, site in program.sites.items()
        if name in names and site.kind == "deterministic"
    }
    order = sorted(sizes, key=sizes.__getitem__)
    fits = np.cumsum([2 * sizes[name] for name in order]) <= pooled.memory
    return {name: _against(2 * sizes[name], pooled) for name, fit in zip(order, fits, strict=True) if not fit}


def check_result(
    pooled: PooledDraws,
    targets: int,
    options: Options,
    elements: int = 0,
    program: Program | None = None,
    shifts: bool = False,
) -> None:
    """Refuse a result that cannot fit, with `elements` quantities and the groups that `program` gives."""
    draws = math.prod(groups.resample_shape(pooled))
    numbers = len(pooled.runs) * (SAMPLED + 2) + elements * len(summaries.statistic_names(options.ci_prob))
    numbers += elements * len(SHIFTS) if shifts else 0
    numbers += pooled.num_draws if "weights" in options.groups else 0
    target_bytes = _VERDICT_BYTES + 8 * numbers
    # One resample is the size of a run, which the user holds already.
    if "posterior" in options.groups and targets > 1:
        target_bytes += 4 * draws * elements
    if program is not None and (more := [group for group in options.groups if group in groups.AT_EACH_DRAW]):
        outputs = groups.model_graph(program, more).shapes.values()
        target_bytes += draws * sum(output.size * output.dtype.itemsize for output in outputs)
    if targets * target_bytes > pooled.memory:
        count = "1 target" if targets == 1 else f"{targets:,} targets"
        raise BiseError(
            f"The result for {count} {_against(targets * target_bytes, pooled)}. "
            f"Use a coarser grid, fewer var_names or fewer groups, or {RAISE_IT}."
        )
