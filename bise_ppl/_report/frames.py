"""Results as tidy tables."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from bise_ppl._report.study import Study
from bise_ppl._report.tree import ResultTree
from bise_ppl._result.quantities import Names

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


def of_study(study: Study, var_names: Names | None) -> pd.DataFrame:
    """The statistics, and all that is known about each row."""
    quantities = study.sites.pick(var_names)
    names = [each.name for each in quantities]
    if study.kind == "component":
        values, diagnoses = study.sensitivities(quantities)
        verdict = {name: each[0] for name, each in study.columns.items()}
        return tidy({}, names, values | {"diagnosis": diagnoses} | verdict)
    values = study.statistics(quantities) | {name: each[:, None] for name, each in study.columns.items()}
    return tidy({study.kind: study.names}, names, values)
