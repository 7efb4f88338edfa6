"""What leaving out each row or group does to the posterior means."""

from collections.abc import Mapping

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from bise_ppl._engine.base import SHIFTS
from bise_ppl._engine.folds import FullFit, Verdicts, folds_of, is_by_row, rows_of
from bise_ppl._engine.options import Options
from bise_ppl._engine.quantities import Function
from bise_ppl._engine.shifts import ShiftReader, find_shifts
from bise_ppl._errors import refuses_loose_settings
from bise_ppl._model.settings import Model
from bise_ppl._runs.pool import Runs
from bise_ppl._sample import WeightedSample
from bise_ppl._studies.focus import Focus, check_size, question_of
from bise_ppl._targets.change import Change
from bise_ppl._types import Dims, Names
from bise_ppl.core import response
from bise_ppl.core.estimators import Method

STATISTICS = (*response.STATISTICS, *SHIFTS)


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
        The sites whose rows are left out. The default is all that hold data. A likelihood that is one
        number, such as a summed `factor`, is a single row.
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
    change = Change.of(settings, priors, model, powers, row_weights)
    question = question_of(runs, change, options, var_names, dims, coords)
    request = question.request
    rows = rows_of(request, likelihood_sites, option="likelihood_sites", summed=is_by_row(folds))
    targets = folds_of(request, rows, folds)
    dim = "observation" if is_by_row(folds) else "fold"
    check_size(question, targets.size, f"{dim}s")

    fit = FullFit.of(request, question.summarizer())
    focus, without = Focus(question, fit.findings), fit.without(targets)

    def values_at(sample: WeightedSample) -> np.ndarray:
        quantities = focus.quantities_of(sample.block)
        arrays = quantities.at(list(focus.values), sample.draws, focus.memory, {}).values()
        return np.concatenate([each.reshape(len(each), -1) for each in arrays], axis=1)

    reader = ShiftReader(fit.sample, values_at)
    derivatives = reader.blank(targets.size).statistics
    # The derivatives use the weights of the user's `method`. The shifts need the mixture's weights, because
    # those are the weights that the folds use.
    weights = focus.weights if focus.sample.mixture is fit.sample.mixture else fit.sample.weights

    def differentiate(some: np.ndarray, log_ratios: np.ndarray) -> None:
        derivatives[some] = response.responses(weights, -log_ratios.T, reader.full_values, None, focus.memory)

    findings = find_shifts(without, reader, np.arange(targets.size), differentiate)
    shifts = findings.results.statistics
    verdicts = Verdicts.of(fit, findings)
    focus.warn(verdicts.warning("shifts") if verdicts.faults and not fit.faults else "")

    ends = np.cumsum([each.shape[1] for each in focus.values.values()])
    by_quantity = np.split(np.concatenate([derivatives, shifts], axis=1), ends[:-1], axis=2)
    coordinates: dict[str, ArrayLike] = {
        "reliable": not focus.reason,
        "reason": focus.reason,
        "shift_reliable": verdicts.reliable,
        "shift_reason": verdicts.reasons,
        "shift_probed": findings.diagnostics.probed,
        "shift_route": findings.diagnostics.route.astype(str),
    }
    arrays = dict(zip(focus.values, by_quantity, strict=True))
    dataset = focus.ranked(
        arrays, dim, targets.axes[-1].labels, STATISTICS, "standardized_shift", coordinates
    )
    notes = [*focus.notes, *rows.notes(request.first, likelihood_sites), *verdicts.notes]
    return dataset.assign_attrs(rows.attrs(), note="; ".join(dict.fromkeys(notes)))
