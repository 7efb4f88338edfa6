"""Any result as a tidy table."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import xarray as xr
from numpyro.infer import MCMC

from bise_ppl._errors import BiseError
from bise_ppl._report import diagnoses, frames, kinds, ranked, rates, readings, steps, text, validation
from bise_ppl._report.appendix.reading import Checks
from bise_ppl._report.exports import Frame, TextFrame
from bise_ppl._report.kinds import Kind, Result
from bise_ppl._report.study import Study
from bise_ppl._report.tree import ResultTree
from bise_ppl._runs.run import Run
from bise_ppl._types import Names


def _of_dataset(kind: Kind, result: xr.Dataset, var_names: Names | None, formatted: bool) -> pd.DataFrame:
    if kind is Kind.STUDY:
        study = Study(result)
        module = diagnoses if study.kind == "component" else ranked
        return (module.for_print if formatted else module.frame)(study, var_names)
    module = {Kind.READING: readings, Kind.VALIDATION: validation, Kind.RATES: rates, Kind.STEPS: steps}[kind]
    return (module.for_print if formatted else module.frame)(result)


def _of_checks(checks: Checks, of_targets: Callable[[ResultTree, Names], pd.DataFrame]) -> pd.DataFrame:
    """The tables of the fit and of each sweep of `robustness`, under the columns `check` and `change`."""
    names, parts = [each.name for each in checks.quantities], []
    for sweep in [checks.own, *checks.sweeps]:
        targets = sweep.targets
        part = of_targets(targets, names).iloc[:, len(targets.axes) :]
        check = "fit" if sweep is checks.own else "folds" if sweep is checks.folds else "priors"
        changes = [targets.name(target) for target in range(targets.size) for _ in names]
        parts.append(pd.concat([pd.DataFrame({"check": check, "change": changes}), part], axis=1))
    # The column order is taken from the last table first, because the fit's table has no shift columns.
    order = dict.fromkeys(name for part in parts[::-1] for name in part)
    return pd.concat(parts, ignore_index=True)[list(order)]


def table(
    result: Result | Run | MCMC, var_names: Names | None = None, *, formatted: bool = False
) -> pd.DataFrame:
    """A result as a tidy table, with one row for each target and quantity.

    Parameters
    ----------
    result
        Any result, or a run, which stands for its own posterior.
    var_names
        Sites, or elements such as `"theta[0]"`. The default is all of them.
    formatted
        Whether to give only what a paper prints, as text that is rounded by its Monte Carlo error: the mean,
        the sd, the credible interval, the mean's error, any shift, and the verdict.

    Returns
    -------
    pandas.DataFrame
        The grid's settings, `quantity`, the statistics, the shifts if there is a base, and the target's
        diagnostics, `reliable` and `reason` among them. Nothing is rounded. For `derivatives` and
        `influence` a setting or an observation stands in the target's place, and `sensitivity` has a row for
        each quantity. `to_latex`, `to_markdown` and `to_html` keep every label as it is written. In `to_csv`
        and `to_excel`, a label such as `=1+1` gains an apostrophe, so that a spreadsheet does not run it.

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
    result = kinds.as_result(result)
    kind = kinds.kind_of(result)
    kinds.check_names(kind, var_names)
    of_targets = frames.for_print if formatted else frames.of_targets
    if isinstance(result, xr.Dataset):
        frame = _of_dataset(kind, result, var_names, formatted)
    elif kind is Kind.ROBUSTNESS:
        frame = _of_checks(Checks(result, var_names), of_targets)
        frame = frame.fillna(text.MISSING) if formatted else frame
    else:
        frame = of_targets(ResultTree(result), var_names)
    return TextFrame(frame) if formatted else Frame(frame)
