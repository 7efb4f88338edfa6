"""Few rows or groups whose loss takes a statistic across a threshold."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import xarray as xr

from bise_ppl._engine.folds import folds_of, is_by_row, rows_of
from bise_ppl._engine.options import Options
from bise_ppl._engine.quantities import Function
from bise_ppl._engine.question import Question
from bise_ppl._errors import BiseError, refuses_loose_settings, warn_unreliable
from bise_ppl._model.settings import Model, show
from bise_ppl._progress import progress
from bise_ppl._result.quantities import Sites
from bise_ppl._runs.pool import Runs
from bise_ppl._studies.arguments import finite_threshold, interval_for, largest_share
from bise_ppl._studies.focus import question_of
from bise_ppl._studies.greedy import Position, Search, Statistic, Step, has_weight
from bise_ppl._targets.block import Block
from bise_ppl._targets.change import Change
from bise_ppl._types import Dims, Names
from bise_ppl._verdict import wording


def _element(question: Question, var_name: str) -> tuple[str, int]:
    """The quantity that holds the one element `var_name`, and the element's position in it."""
    problem = question.request.problem
    program = question.summarizer().program(problem, Block(np.zeros(1, int), question.request.first))
    has_plates = question.request.options.fn is None
    labels = replace(
        question.labels, plates={name: site.plates for name, site in program.sites.items() if has_plates}
    )
    blank = {name: np.zeros((1, *shape), bool) for name, shape in question.shapes.items()}
    dataset = labels.dataset(blank)
    found = Sites(dataset, 0).one(var_name)
    site = list(blank)[list(dataset.data_vars).index(found.site)]
    return site, int(np.ravel_multi_index(found.index, question.shapes[site])) if found.index else 0


@refuses_loose_settings
def tipping_rows(
    runs: Runs,
    var_name: str,
    threshold: float,
    *,
    statistic: str = "mean",
    fn: Function | None = None,
    folds: object = None,
    max_share: float = 0.1,
    likelihood_sites: Names | None = None,
    settings: Mapping[str, object] | None = None,
    priors: Mapping[str, object] | None = None,
    model: Model | None = None,
    powers: Mapping[str, float] | None = None,
    row_weights: Mapping[str, object] | None = None,
    predict: Mapping[str, object] | None = None,
    moment_match: bool = False,
    transport: bool = True,
    probe: bool | int = True,
    seed: int = 0,
    dims: Dims | None = None,
    coords: Mapping[str, object] | None = None,
    progress_bar: bool = True,
) -> xr.Dataset:
    """Few rows or groups whose loss takes a statistic across a threshold.

    It drops the row whose loss moves the statistic most towards the threshold, moves to that posterior, and
    ranks the rest again. The count is an upper bound: some smaller set of rows may do it too. The parameters
    that are not listed here are those of `influence`.

    Parameters
    ----------
    var_name
        One number: a site, or an element such as `"b[1]"`. With `fn` it is `"value"`, or a key that `fn`
        returns.
    threshold
        The level at which the conclusion changes.
    statistic
        `"mean"`, `"sd"`, or any quantile, such as `"q50"` or `"q2.5"`.
    folds
        A label for each row, to drop whole groups. The default is to drop single rows.
    max_share
        The largest share of the rows, or of the groups, to drop. One is always tried.

    Returns
    -------
    xarray.Dataset
        Along `step`: the label `removed`, and `value`, `mcse_value` and the verdict once it and all
        before it are gone. `count` is the number of steps that takes the statistic across the threshold by
        more than 1.96 errors, or NaN if none was found. `attrs["start"]` is the statistic with all the rows.

    Warns
    -----
    UnreliableWarning
        If the search had to stop early, at a posterior that cannot be trusted.

    Examples
    --------
    >>> found = bise.tipping_rows(mcmc, "mu", 3.5, max_share=0.25)
    >>> int(found["count"]), str(found["removed"].values[0])
    (1, 'y[6]')
    """
    threshold, max_share = finite_threshold(threshold), largest_share(max_share)
    if not isinstance(var_name, str):
        raise BiseError(f'var_name must name one quantity, such as "mu" or "b[1]", not {show(var_name)}.')
    ci_prob = interval_for(statistic)
    options = Options(
        "mixture",
        fn=fn,
        predict=predict,
        moment_match=moment_match,
        transport=transport,
        probe=probe,
        seed=seed,
        progress_bar=progress_bar,
    )
    if options.transport == "always":
        raise BiseError(
            'transport="always" would refit at every step. Use True, or update() for the last one.'
        )
    change = Change.of(settings, priors, model, powers, row_weights)
    question = question_of(runs, change, options, None if fn else var_name, dims, coords)
    request = question.request
    rows = rows_of(request, likelihood_sites, option="likelihood_sites")
    units = folds_of(request, rows, folds)
    wanted = Statistic(question.summarizer(), *_element(question, var_name), statistic, ci_prob, threshold)
    # The search shows one progress bar of its own, so the inner bars are off. `fn` is removed because the
    # probe need not check the tails of everything that it returns.
    quiet = replace(request, options=replace(request.options, progress_bar=False, fn=None))
    search = Search(quiet, units, wanted)

    unit = "row" if is_by_row(folds) else "group"
    count = int(np.count_nonzero(has_weight(units)))
    most = min(max(1, int(max_share * count + 1e-9)), count - 1)
    steps = []
    with progress("Dropping", most, unit, options.progress_bar) as bar:
        start = search.move([], None, np.inf)
        for step in search.steps(start, most):
            steps.append(step)
            bar.update()
    attrs = {"var_name": var_name, "max_share": max_share, "units": count, "unit": unit, **rows.attrs()}
    notes = [*rows.notes(request.first, likelihood_sites), *start.fit.notes]
    return _dataset(search, start, steps, most, notes, attrs)


def _obstacle(start: Position, steps: list[Step], unit: str) -> str:
    """Why the search stopped before its limit without crossing the threshold."""
    if start.fit.faults:
        return wording.warning(start.fit.faults, start.fit.remedy)
    gone = f"{len(steps)} {unit}{'' if len(steps) == 1 else 's'}"
    if steps and steps[-1].reason:
        return f"The search stopped after {gone}, at a posterior that is unreliable. {steps[-1].reason}"
    return (
        f"The search stopped after {gone}: the quantity has one value at every draw, so no draw shows which "
        "rows move it. Ask for a quantile of a continuous quantity, in place of a probability."
    )


def _dataset(
    search: Search,
    start: Position,
    steps: list[Step],
    most: int,
    notes: list[str],
    attrs: Mapping[str, object],
) -> xr.Dataset:
    """The result, with a warning if the search stopped early."""
    statistic, now = search.statistic, start.now
    crossed = bool(steps) and statistic.has_crossed(now, steps[-1])
    stopped = not crossed and (len(steps) < most or any(step.reason for step in steps))
    reason = _obstacle(start, steps, str(attrs["unit"])) if stopped else ""
    if stopped:
        warn_unreliable(reason)
    if statistic.is_in_doubt(now.value, now.mcse):
        notes = [*notes, "with all the data the statistic is already within its error of the threshold"]
    if steps and statistic.is_in_doubt(steps[-1].value, steps[-1].mcse):
        notes = [*notes, "the last step is within its error of the threshold"]
    gone = np.array([step.unit for step in steps], int)
    reasons = np.array([step.reason for step in steps], object)
    return xr.Dataset(
        {
            "removed": ("step", search.units.axes[-1].labels[gone]),
            "value": ("step", np.array([step.value for step in steps], float)),
            "mcse_value": ("step", np.array([step.mcse for step in steps], float)),
            "reliable": ("step", reasons == ""),
            "reason": ("step", reasons),
            "probed": ("step", np.array([step.probed for step in steps], bool)),
            "count": float(len(steps)) if crossed else np.nan,
        },
        coords={"step": np.arange(1, len(steps) + 1)},
        attrs={
            "kind": "tipping_rows",
            "statistic": statistic.name,
            "threshold": statistic.threshold,
            "start": now.value,
            "mcse_start": now.mcse,
            "share_of_rows": float(search.units.deletions.out.sizes[gone].sum() / len(search.units.rows)),
            "stopped": reason,
            "note": "; ".join(notes),
            **attrs,
        },
    )
