"""The few rounded columns that a paper prints."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
import xarray as xr

from bise_ppl._report import frames, readings, text
from bise_ppl._report.study import Study
from bise_ppl._report.tree import ResultTree, is_event
from bise_ppl._result.quantities import Names


def _rounded(values: np.ndarray, errors: np.ndarray | float) -> np.ndarray:
    return np.vectorize(text.rounded, otypes=[object])(values, errors)


def of_targets(targets: ResultTree, var_names: Names | None) -> pd.DataFrame:
    """The mean with its Monte Carlo error, the sd, the credible interval, any shift, and the verdict."""
    quantities = targets.sites.pick(var_names)
    statistics = targets.statistics(quantities)
    heavy = statistics["heavy_tailed"] == 1

    def moment(values: np.ndarray, errors: np.ndarray) -> np.ndarray:
        return _rounded(np.where(heavy, np.nan, values), errors)

    columns = {name: moment(statistics[name], statistics[f"mcse_{name}"]) for name in ("mean", "sd")}
    if heavy.any():
        columns["median"] = _rounded(statistics["q50"], statistics["mcse_q50"])
    events = is_event(statistics)
    if events.all():
        del columns["sd"]
    else:
        columns["sd"] = np.where(events, text.MISSING, columns["sd"])
        intervals = np.reshape(text.intervals(statistics, targets.interval.ends), heavy.shape)
        columns[f"{targets.interval.level} interval"] = np.where(events, text.MISSING, intervals)
    columns["MCSE of mean"] = moment(statistics["mcse_mean"], statistics["mcse_mean"])
    verdicts = np.where(heavy, "heavy tail", targets.verdicts[..., None])
    if targets.has_base:
        shifts = targets.shifts(quantities)
        columns["shift"] = moment(shifts["shift"], shifts["mcse_shift"])
        columns["MCSE of shift"] = moment(shifts["mcse_shift"], shifts["mcse_shift"])
        verdicts = np.where(targets.trusted("shift")[..., None], verdicts, "unreliable base")
    columns["verdict"] = np.where(targets.reliable[..., None], verdicts, text.UNRELIABLE)
    keys = {axis.name: np.array(axis.labels, object) for axis in targets.axes}
    return frames.tidy(keys, [each.name for each in quantities], columns)


def of_study(study: Study, var_names: Names | None) -> pd.DataFrame:
    """The sensitivities and their diagnosis, or the derivatives, shifts and errors, with the verdict."""
    quantities = study.sites.pick(var_names)
    names, verdicts = [each.name for each in quantities], study.verdicts
    if study.kind == "component":
        values, diagnoses = study.sensitivities(quantities)
        columns = {name: _rounded(each, text.SENSITIVITY_PRECISION) for name, each in values.items()}
        return frames.tidy({}, names, columns | {"diagnosis": diagnoses, "verdict": verdicts[:1]})
    statistics, columns = study.statistics(quantities), {}
    shifts = ("shift", "standardized_shift") if study.has_shifts else ()
    for name in (*shifts, "derivative", "standardized"):
        error = statistics[f"mcse_{name}"]
        columns |= {name: _rounded(statistics[name], error), f"MCSE of {name}": _rounded(error, error)}
    return frames.tidy({study.kind: study.names}, names, columns | {"verdict": verdicts[:, None]})


def _rounded_reading(frame: pd.DataFrame) -> pd.DataFrame:
    """A reading's frame without its message. A number is rounded by its error or its interval, if any."""
    columns: dict[str, Iterable[str]] = {}
    for name in frame.columns.drop("message"):
        values, stem = frame[name].to_numpy(), re.sub("(^|_)(value|lower|upper)$", "", name)
        lower, upper = (f"{stem}_{end}".lstrip("_") for end in ("lower", "upper"))
        error = f"mcse_{name.removeprefix('mcse_')}"
        if values.dtype.kind != "f":
            columns[name] = list(map(str, values))
        elif error in frame:
            columns[name] = _rounded(values, frame[error].to_numpy())
        elif lower in frame and upper in frame:
            # A bound lies about two standard errors from its estimate. The nearer bound is used, since the
            # other may be infinite.
            estimate = frame[stem or "value"]
            reach = np.fmin(estimate - frame[lower], frame[upper] - estimate)
            columns[name] = _rounded(values, reach.to_numpy() / 2)
        else:
            columns[name] = _rounded(values, 0.0)
    return pd.DataFrame(columns)


def of_reading(result: xr.Dataset) -> pd.DataFrame:
    """A reading's numbers. For a tipping point: what crosses which threshold, and where."""
    rounded, attrs = _rounded_reading(readings.frame(result)), result.attrs
    if "threshold" not in attrs:
        return rounded
    interval = "[" + rounded["lower"] + ", " + rounded["upper"] + "]"
    labels = rounded.iloc[:, : list(rounded).index("value")].rename(columns=lambda name: f"at {name}")
    return pd.DataFrame(
        {
            "quantity": f"{attrs['statistic']} of {attrs['var_name']}",
            "threshold": f"{attrs['threshold']:g}",
            **labels,
            f"{attrs['dim']} at crossing": rounded["value"],
            f"{100 * attrs['prob']:g}% Monte Carlo interval": interval,
            "crossings": rounded["crossings"],
        }
    )
