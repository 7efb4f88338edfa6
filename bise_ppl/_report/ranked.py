"""Derivatives or influence as a page or a table."""

import numpy as np
import pandas as pd

from bise_ppl._report import columns, frames, text
from bise_ppl._report.columns import Column
from bise_ppl._report.page import Page
from bise_ppl._report.study import Ranking, Study
from bise_ppl._types import Names

MOST_ROWS = 10


def frame(study: Study, var_names: Names | None) -> pd.DataFrame:
    """A table of the statistics and the verdict, for each setting or fold and each quantity."""
    quantities = study.sites.pick(var_names)
    values = study.statistics(quantities) | {name: each[:, None] for name, each in study.columns.items()}
    return frames.tidy({study.kind: study.names}, [each.name for each in quantities], values)


def for_print(study: Study, var_names: Names | None) -> pd.DataFrame:
    """The shifts and the derivatives with their errors, as text, and the verdict."""
    quantities = study.sites.pick(var_names)
    statistics, cells = study.statistics(quantities), {}
    shifts = ("shift", "standardized_shift") if study.has_shifts else ()
    for name in (*shifts, "derivative", "standardized"):
        error = statistics[f"mcse_{name}"]
        cells[name] = frames.rounded(statistics[name], error)
        cells[f"MCSE of {name}"] = frames.rounded(error, error)
    is_heavy = study.reliable[:, None] & study.heavy_tailed(quantities)
    cells["verdict"] = np.where(is_heavy, text.HEAVY_TAIL, study.verdicts[:, None])
    return frames.tidy({study.kind: study.names}, [each.name for each in quantities], cells)


def _advice(study: Study, ranking: Ranking) -> str:
    if not study.reliable.any():
        return text.MEND_FIRST
    if not study.reliable.all():
        which = text.count(int((~study.reliable).sum()), "unreliable row")
        return f"Do not use the {which}, whose true rank is unknown."
    name, quantity = study.names[ranking.order[0]], ranking.moved[0].name
    effect, error = ranking.statistics[study.effect][0], ranking.statistics[f"mcse_{study.effect}"][0]
    if study.heavy_tailed(ranking.moved[:1])[0]:
        return f"The mean of {quantity} has a heavy tail, so rank by a bounded function or a logarithm of it."
    if not abs(effect) > 2 * error:
        return "Even the first effect is within its Monte Carlo error, so do not read the order as a ranking."
    if study.has_shifts:
        size = text.rounded(abs(effect), error)
        verb = "raises" if effect > 0 else "lowers"
        return f"Check {name} first: leaving it out {verb} {quantity} by {size} posterior sds."
    # A derivative only roughly predicts the effect of a finite change in a setting, or of leaving out an
    # observation. So that effect is shown to one or two digits.
    size = f"{quantity} by about {text.rounded(abs(effect), max(error, abs(effect) / 5))} posterior sds"
    if study.kind == "setting":
        return f"Sweep {name} first: one step up would {'raise' if effect > 0 else 'lower'} {size}."
    verb = "lower" if effect > 0 else "raise"
    return f"Check {name} first: leaving it out would {verb} {size}, to first order."


def _effects(study: Study, ranking: Ranking) -> list[Column]:
    headings = {"derivative": "derivative", "standardized": "in posterior sds"}
    if study.has_shifts:
        headings = {"shift": "shift", "standardized_shift": "in posterior sds"}
    top = {name: values[:MOST_ROWS] for name, values in ranking.statistics.items()}
    return [columns.estimates(heading, top[name], top[f"mcse_{name}"]) for name, heading in headings.items()]


def _heading(study: Study) -> str:
    by = "setting" if study.kind == "setting" else "observation's weight"
    what = f"Derivatives of posterior means by each {by}"
    if study.has_shifts:
        what = f"Shifts in posterior means without each {study.kind}"
    return f"{what}, largest first, ± Monte Carlo errors:"


def page(study: Study, var_names: Names | None) -> Page:
    """The settings, observations or folds that move the chosen quantities most."""
    ranking = study.ranking(study.sites.pick(var_names))
    top, about = ranking.order[:MOST_ROWS], study.columns
    table = [columns.words(study.kind, study.names[top])]
    for name in ("at", "step"):
        if name in about:
            table.append(columns.numbers(name, [f"{each:.4g}" for each in about[name][top]]))
    known = np.isfinite(ranking.statistics[study.effect])
    moved = [ranking.moved[at].name if known[at] else text.MISSING for at in range(len(top))]
    table += [columns.words("moves most", moved), *_effects(study, ranking)]
    is_heavy = study.reliable[top] & study.heavy_tailed(ranking.moved[: len(top)])
    table.append(columns.verdicts(np.where(is_heavy, text.HEAVY_TAIL, study.verdicts[top])))
    footnotes = text.left_out(**{f"{study.kind}s": (len(top), len(ranking.order))})
    not_varied = text.names_in(study.data.attrs, "left_out")
    if not_varied:
        footnotes.append(f"not varied: {text.listed(not_varied)}; choose with wrt=")
    reasons = text.reasons(study.names, study.reasons, study.reasons)
    remarks = [*reasons, *study.remarks, *text.parts(study.data.attrs)]
    return Page(_heading(study), [table], remarks, _advice(study, ranking), footnotes)
