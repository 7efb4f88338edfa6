"""Tidy tables: helpers for every kind of result, and the tables of `reweight` and `sweep`."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from bise_ppl._report import text
from bise_ppl._report.tree import ResultTree, is_event
from bise_ppl._types import Names

# These diagnostics are codes meant for programs, so the table of results leaves them out.
FOR_PROGRAMS = ("note_codes", "evidence_key")


def tidy(keys: Mapping[str, np.ndarray], names: list[str], values: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """One row for each combination of `keys` and quantity. `values` broadcast to `(*keys, quantity)`.

    A key that is called like another column gains a trailing underscore, as a dim does.
    """
    shape, columns = (*map(len, keys.values()), len(names)), {}
    *places, which = np.indices(shape).reshape(len(shape), -1)
    for (name, labels), at in zip(keys.items(), places, strict=True):
        while name in columns or name in values or name == "quantity":
            name += "_"
        columns[name] = labels[at]
    columns["quantity"] = np.array(names, object)[which]
    return pd.DataFrame(
        columns | {name: np.broadcast_to(each, shape).flatten() for name, each in values.items()}
    )


def rounded(values: np.ndarray | pd.Series, errors: np.ndarray | pd.Series | float) -> np.ndarray:
    """An array of numbers as text, each rounded by its error."""
    return np.vectorize(text.rounded, otypes=[object])(values, errors)


def one_estimate(labels: Mapping[str, Iterable[str]], rows: pd.DataFrame, name: str) -> pd.DataFrame:
    """A table of text from `rows`: the `labels`, the estimate in the column `name`, its MCSE and verdict."""
    errors = rows[f"mcse_{name}"]
    numbers = {name: rounded(rows[name], errors), "MCSE": rounded(errors, errors)}
    return pd.DataFrame({**labels, **numbers, "verdict": text.verdicts_of(rows)})


def of_targets(targets: ResultTree, var_names: Names | None) -> pd.DataFrame:
    """The statistics, any shifts, and every diagnostic that has a single value for each target."""
    quantities = targets.sites.pick(var_names)
    values = targets.statistics(quantities)
    values["heavy_tailed"] = values["heavy_tailed"] == 1
    if targets.has_base:
        values |= targets.statistics(quantities, "shift")
    for name, diagnostic in targets.diagnostics.data_vars.items():
        if diagnostic.ndim == len(targets.shape) and name not in FOR_PROGRAMS:
            values[str(name)] = diagnostic.values[..., None]
    return tidy({axis.name: axis.values for axis in targets.axes}, [each.name for each in quantities], values)


def for_print(targets: ResultTree, var_names: Names | None) -> pd.DataFrame:
    """The mean with its Monte Carlo error, the sd, the credible interval, any shift, and the verdict."""
    quantities = targets.sites.pick(var_names)
    statistics = targets.statistics(quantities)
    heavy = statistics["heavy_tailed"] == 1

    def moment(values: np.ndarray, errors: np.ndarray) -> np.ndarray:
        return rounded(np.where(heavy, np.nan, values), errors)

    columns = {name: moment(statistics[name], statistics[f"mcse_{name}"]) for name in ("mean", "sd")}
    if heavy.any():
        columns["median"] = rounded(statistics["q50"], statistics["mcse_q50"])
    events = is_event(statistics)
    if events.all():
        del columns["sd"]
    else:
        columns["sd"] = np.where(events, text.MISSING, columns["sd"])
        intervals = np.reshape(text.intervals(statistics, targets.interval.ends), heavy.shape)
        columns[f"{targets.interval.level} interval"] = np.where(events, text.MISSING, intervals)
    columns["MCSE of mean"] = moment(statistics["mcse_mean"], statistics["mcse_mean"])
    verdicts = np.where(heavy, text.HEAVY_TAIL, targets.verdicts[..., None])
    if targets.has_base:
        shifts = targets.shifts(quantities)
        columns["shift"] = moment(shifts["shift"], shifts["mcse_shift"])
        columns["MCSE of shift"] = moment(shifts["mcse_shift"], shifts["mcse_shift"])
        verdicts = np.where(targets.trusted("shift")[..., None], verdicts, "unreliable base")
    columns["verdict"] = np.where(targets.reliable[..., None], verdicts, text.UNRELIABLE)
    keys = {axis.name: np.array(axis.labels, object) for axis in targets.axes}
    return tidy(keys, [each.name for each in quantities], columns)
