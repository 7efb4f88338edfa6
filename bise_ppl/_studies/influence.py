"""What leaving out each row or group does to the posterior means."""

import math
from collections.abc import Mapping
from itertools import islice

import numpy as np
import xarray as xr

from bise_ppl._engine.folds import FullFit, Verdicts, folds_of, is_by_row, rows_of
from bise_ppl._engine.options import Options
from bise_ppl._engine.quantities import Function
from bise_ppl._engine.question import Question
from bise_ppl._engine.request import Request
from bise_ppl._engine.shifts import ShiftReader, Shifts
from bise_ppl._errors import BiseError, refuses_loose_settings
from bise_ppl._model.settings import Model
from bise_ppl._runs.pool import Runs, as_pool
from bise_ppl._sample import WeightedSample
from bise_ppl._studies.focus import Dims, Focus, Names, labelled
from bise_ppl._targets.change import Change
from bise_ppl._targets.folds import Folds, FullData
from bise_ppl._targets.grid import Grid
from bise_ppl.core import response
from bise_ppl.core.estimators import Method

SHIFTS = ("shift", "mcse_shift", "standardized_shift", "mcse_standardized_shift")
STATISTICS = (*response.STATISTICS, *SHIFTS)
# Each call for derivatives centres all the quantities, so it gets up to this many chunks of folds at once.
_CHUNKS = 8


def _check_size(question: Question, folds: int, what: str) -> None:
    """Refuse a result that does not fit the memory budget, beside a copy for its ranking."""
    elements, memory = sum(map(math.prod, question.shapes.values())), question.request.problem.pooled.memory
    size = 2 * 8 * len(STATISTICS) * folds * elements
    if size > memory:
        raise BiseError(
            f"The result for {folds:,} {what} and {elements:,} quantities needs {size:.2g} bytes, and the "
            f"budget is {memory:.2g}. Use fewer var_names, or raise Pool(runs, memory=)."
        )


def _derivatives(focus: Focus, full: FullData, folds: Folds, values: np.ndarray) -> np.ndarray:
    """`response.STATISTICS` as `(fold, statistic, element)`, for a weight on all the rows of each fold."""
    chunks, parts = full.log_ratios(folds.deletions, focus.draws), []
    while some := list(islice(chunks, _CHUNKS)):
        parts.append(response.responses(focus.weights, -np.concatenate(some).T, values, None, focus.memory))
    return np.concatenate(parts)


def _in_sds(focus: Focus, values: np.ndarray, shifts: Shifts) -> np.ndarray:
    """`SHIFTS` as `(fold, statistic, element)`. The sd is an estimate too, which shows in a large shift."""
    weights = focus.weights
    with np.errstate(all="ignore"):
        values = np.where(weights.values.T > 0, values, np.zeros((1, 1)))
        # Taking off one draw first leaves a constant at exactly zero.
        values = values - values[weights.values.argmax()]
        variance = weights.means(np.square(values - weights.values @ values))
        sd = np.sqrt(np.where(variance.value > 0, variance.value, np.nan))
        relative_error = weights.error(variance.error_terms) / (2 * variance.value)
        error = np.hypot(shifts.mcse, shifts.value * relative_error)
        return np.stack([shifts.value, shifts.mcse, shifts.value / sd, error / sd], axis=1)


@refuses_loose_settings
def influence(
    runs: Runs,
    settings: Mapping[str, object] | None = None,
    *,
    folds: object = None,
    likelihood_sites: Names | None = None,
    var_names: Names | None = None,
    fn: Function | None = None,
    priors: Mapping[str, object] | None = None,
    model: Model | None = None,
    powers: Mapping[str, float] | None = None,
    row_weights: Mapping[str, object] | None = None,
    predict: Mapping[str, object] | None = None,
    method: Method = "normalized_balanced",
    moment_match: bool = False,
    transport: bool | str = True,
    probe: bool | int = True,
    seed: int = 0,
    dims: Dims | None = None,
    coords: Mapping[str, object] | None = None,
    progress_bar: bool = True,
) -> xr.Dataset:
    """How far each posterior mean moves when one row or group is left out, the most influential first.

    The shift comes from the posterior without that row, by the cheapest route that passes. The derivative in
    the row's weight, `Cov(f, log likelihood of the row)`, is given too. Minus that is the shift to first
    order, which can be far off for a row that matters. The parameters that are not listed here are those of
    `derivatives`.

    Parameters
    ----------
    folds
        A label for each row, to leave out whole groups, as in `cross_validate`. The default is single rows.
    likelihood_sites
        The sites whose rows are left out. The default is all that hold data.
    transport
        Whether a target or a row that weights cannot reach gets fresh draws.

    Returns
    -------
    xarray.Dataset
        A variable for each quantity, along `observation`, or along `fold` with labels. `statistic` has
        `shift`, which is the mean without the row less the mean with it, `standardized_shift` in posterior
        sds, `derivative`, its `standardized` form, and the `mcse_` of each. The coordinates `shift_reliable`,
        `shift_reason` and `shift_route` are each shift's verdict. `reliable` and `reason` are the target's.

    Warns
    -----
    UnreliableWarning
        If the target or any shift is unreliable.

    Examples
    --------
    >>> found = bise.influence(mcmc, var_names="mu")
    >>> found["mu"].dims
    ('observation', 'statistic')
    >>> str(found["observation"].values[0])
    'y[6]'
    """
    options = Options(
        method,
        fn=fn,
        predict=predict,
        moment_match=moment_match,
        transport=transport,
        probe=probe,
        seed=seed,
        progress_bar=progress_bar,
    )
    target = Grid(Change.of(settings, priors, model, powers, row_weights))
    request = Request.of(as_pool(runs).pooled, target, options, dims=dims, coords=coords)
    question, rows = (
        Question.of(request, var_names),
        rows_of(request, likelihood_sites, option="likelihood_sites"),
    )
    targets, dim = folds_of(request, rows, folds), "observation" if is_by_row(folds) else "fold"
    _check_size(question, targets.size, f"{dim}s")

    fit = FullFit.of(question.request, question.summarizer())
    focus, without = Focus(question, fit.findings), fit.without(targets)

    def values_at(sample: WeightedSample) -> np.ndarray:
        quantities = focus.quantities_of(sample.block)
        arrays = quantities.at(list(focus.values), sample.draws, focus.memory, {}).values()
        return np.concatenate([each.reshape(len(each), -1) for each in arrays], axis=1)

    findings = without.climb(ShiftReader(fit.sample, values_at))
    full, values = targets.full_data(without.problem, 0), np.concatenate(list(focus.values.values()), axis=1)
    assert isinstance(full, FullData), "it has a sample"
    derivatives, shifts = _derivatives(focus, full, targets, values), _in_sds(focus, values, findings.results)
    verdicts = Verdicts.of(fit, findings)
    focus.warn(verdicts.warning("shifts") if verdicts.faults and not fit.faults else "")

    largest = np.fmax.reduce(np.abs(shifts[:, SHIFTS.index("standardized_shift")]), axis=1)
    order = np.argsort(-largest, kind="stable")
    ends = np.cumsum([each.shape[1] for each in focus.values.values()])
    by_quantity = np.split(np.concatenate([derivatives, shifts], axis=1)[order], ends[:-1], axis=2)
    leading = {dim: targets.axes[-1].labels[order], "statistic": STATISTICS}
    dataset = focus.dataset(dict(zip(focus.values, by_quantity, strict=True)), leading)
    notes = [dataset.attrs["note"], *rows.notes(request.first, likelihood_sites), *verdicts.notes]
    dataset.attrs |= {**rows.attrs(), "note": "; ".join(dict.fromkeys(filter(None, notes)))}
    # The dim has gained an underscore if a quantity has its name.
    dim = str(next(iter(dataset.values())).dims[0])
    by_fold = {
        "shift_reliable": verdicts.reliable,
        "shift_reason": verdicts.reasons,
        "shift_probed": findings.diagnostics.probed,
        "shift_route": findings.diagnostics.route.astype(str),
    }
    coordinates = {name: (dim, each[order]) for name, each in by_fold.items()}
    return labelled(dataset, {"reliable": not focus.reason, "reason": focus.reason, **coordinates})
