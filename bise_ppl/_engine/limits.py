"""What fits the memory budget. A request that cannot is refused before any work is done."""

import math
from collections.abc import Sequence

import numpy as np

from bise_ppl._engine import groups
from bise_ppl._engine.analysis import Analysis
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
        name: 4 * pooled.size * math.prod(site.shape) * max(np.dtype(site.dtype).itemsize, 4)
        for name, site in program.sites.items()
        if name in names and site.kind == "deterministic"
    }
    order = sorted(sizes, key=sizes.__getitem__)
    fits = np.cumsum([2 * sizes[name] for name in order]) <= pooled.memory
    return {name: _against(2 * sizes[name], pooled) for name, fit in zip(order, fits, strict=True) if not fit}


def check_result(
    analysis: Analysis, elements: int = 0, program: Program | None = None, shifts: bool = False
) -> None:
    """Refuse a result that cannot fit, with `elements` quantities and the groups that `program` gives."""
    pooled, targets, wanted = analysis.pooled, analysis.design.size, analysis.options.groups
    draws = math.prod(analysis.resample_shape)
    numbers = len(pooled.runs) * (SAMPLED + 2) + pooled.size * ("weights" in wanted)
    numbers += elements * (len(summaries.STATISTICS) + len(summaries.SHIFTS) * shifts)
    # One resample is the size of a run, which the user holds already.
    size = _VERDICT_BYTES + 8 * numbers + 4 * draws * elements * ("posterior" in wanted and targets > 1)
    if program is not None and (more := [group for group in wanted if group in groups.OF_THE_MODEL[:3]]):
        outputs = groups.model_graph(program, more).shapes.values()
        size += draws * sum(output.size * output.dtype.itemsize for output in outputs)
    if targets * size > pooled.memory:
        raise BiseError(
            f"The result for {targets:,} target{'s' * (targets > 1)} {_against(targets * size, pooled)}. "
            f"Use a coarser grid, fewer var_names or fewer groups, or {RAISE_IT}."
        )
