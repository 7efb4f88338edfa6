"""The public calls: any result as a short page of text, or as a tidy table."""

import numpy as np
import pandas as pd
import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._report import diagnoses, frames, printed, ranked, readings, validation
from bise_ppl._report import formatted as for_print
from bise_ppl._report.study import Study
from bise_ppl._report.tree import ResultTree
from bise_ppl._result.quantities import Names


def report(result: xr.DataTree | xr.Dataset, var_names: Names | None = None) -> None:
    """Print a result as a short table, and one sentence on what to do.

    Numbers are rounded by their Monte Carlo errors. A long result shows a few targets and quantities, but the
    remarks and the advice cover them all. In a notebook the table is HTML.

    Parameters
    ----------
    result
        From `reweight`, `sweep`, `expect`, `sensitivity`, `derivatives`, `influence`, `tipping_point`,
        `empirical_bayes`, `cross_validate` or `evidence`.
    var_names
        Sites, or elements such as `"theta[0]"`. The default is all of them.

    Examples
    --------
    >>> bise.report(bise.reweight(mcmc, {"tau_scale": 2.0}), var_names=["mu", "tau"])  # doctest: +ELLIPSIS
    Reliable: ... effective draws, Pareto k ...
    (q5 to q95 is the 90% credible interval; mcse is the Monte Carlo error)...
    """
    if not isinstance(result, xr.Dataset):
        printed.page(ResultTree(result), var_names).show()
    elif readings.is_reading(result):
        readings.page(result, var_names).show()
    elif validation.is_validation(result):
        validation.page(result, var_names).show()
    else:
        study = Study(result)
        (diagnoses if study.kind == "component" else ranked).page(study, var_names).show()


def table(
    result: xr.DataTree | xr.Dataset, var_names: Names | None = None, *, formatted: bool = False
) -> pd.DataFrame:
    """A result as a tidy table, with one row for each target and quantity.

    Parameters
    ----------
    result
        From `reweight`, `sweep`, `expect`, `sensitivity`, `derivatives`, `influence`, `tipping_point`,
        `empirical_bayes`, `cross_validate` or `evidence`.
    var_names
        Sites, or elements such as `"theta[0]"`. The default is all of them.
    formatted
        Whether to give only what a paper prints, as text that is rounded by its Monte Carlo error: the mean,
        the sd, the credible interval, the mean's error, any shift, and the verdict. That frame's `to_latex`,
        `to_markdown` and `to_html` keep every label as it is written.

    Returns
    -------
    pandas.DataFrame
        The grid's settings, `quantity`, the statistics, the shifts if there is a base, and the target's
        diagnostics, `reliable` and `reason` among them. Nothing is rounded. For `derivatives` and
        `influence` a setting or an observation stands in the target's place, and `sensitivity` has a row for
        each quantity.

    Examples
    --------
    >>> study = bise.sweep(mcmc, {"tau_scale": [2.0, 4.0]})
    >>> bise.table(study, var_names=["tau", "theta[0]"])[["tau_scale", "quantity", "reliable"]]
       tau_scale  quantity  reliable
    0        2.0       tau      True
    1        2.0  theta[0]      True
    2        4.0       tau      True
    3        4.0  theta[0]      True
    >>> list(bise.table(study, "tau", formatted=True))
    ['tau_scale', 'quantity', 'mean', 'sd', '90% interval', 'MCSE of mean', 'verdict']
    """
    if not isinstance(formatted, int | np.bool_):
        raise BiseError(f"formatted must be True or False, not {formatted!r}.")
    maker = for_print if formatted else frames
    if not isinstance(result, xr.Dataset):
        return maker.of_targets(ResultTree(result), var_names)
    if readings.is_reading(result):
        frame = readings.frame(result, var_names)
        if formatted and "threshold" in result.attrs:
            return for_print.of_tipping_point(frame, result.attrs)
        return for_print.of_reading(frame) if formatted else frame
    if validation.is_validation(result):
        frame = validation.frame(result, var_names)
        return validation.for_print(frame) if formatted else frame
    return maker.of_study(Study(result), var_names)
