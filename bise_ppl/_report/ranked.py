"""Derivatives or influence as a page."""

import numpy as np

from bise_ppl._report import columns, text
from bise_ppl._report.columns import Column
from bise_ppl._report.page import Page
from bise_ppl._report.study import Ranking, Study
from bise_ppl._result.quantities import Names

MOST_ROWS, MOST_REASONS = 10, 3


def _reasons(study: Study) -> list[str]:
    reasons = study.reasons
    kinds = [reason for reason in dict.fromkeys(reasons) if reason]
    lines = [
        f"Unreliable for {text.listed(study.names[reasons == reason].tolist())}. {reason}"
        for reason in kinds[:MOST_REASONS]
    ]
    if len(kinds) > MOST_REASONS:
        lines.append(f"table() gives {text.count(len(kinds) - MOST_REASONS, 'more reason')}.")
    return lines


def _advice(study: Study, ranking: Ranking) -> str:
    if not study.reliable.any():
        return text.MEND_FIRST
    if not study.reliable.all():
        which = text.count(int((~study.reliable).sum()), "unreliable row")
        return f"Do not use the {which}, whose true rank is unknown."
    name, quantity = study.names[ranking.order[0]], ranking.moved[0].name
    effect, error = ranking.statistics[study.effect][0], ranking.statistics[f"mcse_{study.effect}"][0]
    if not abs(effect) > 2 * error:
        return "Even the first effect is within its Monte Carlo error, so do not read the order as a ranking."
    if study.has_shifts:
        size = text.rounded(abs(effect), error)
        verb = "raises" if effect > 0 else "lowers"
        return f"Check {name} first: leaving it out {verb} {quantity} by {size} posterior sds."
    # A derivative predicts the effect of a whole step only roughly, so that effect is shown to one or two
    # digits.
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
    if study.has_shifts:
        what = f"Shifts in posterior means without each {study.kind}"
    elif study.kind == "setting":
        what = "Derivatives of posterior means by each setting"
    else:
        what = "Derivatives of posterior means by each observation's weight"
    return f"{what}, largest first, ± Monte Carlo errors:"


def page(study: Study, var_names: Names | None) -> Page:
    """The rows that move the chosen quantities most."""
    ranking = study.ranking(study.sites.pick(var_names))
    top, about = ranking.order[:MOST_ROWS], study.columns
    table = [columns.words(study.kind, study.names[top])]
    for name in ("at", "step"):
        if name in about:
            table.append(columns.numbers(name, [f"{each:.4g}" for each in about[name][top]]))
    known = np.isfinite(ranking.statistics[study.effect])
    moved = [ranking.moved[at].name if known[at] else text.MISSING for at in range(len(top))]
    table += [columns.words("moves most", moved), *_effects(study, ranking)]
    table.append(columns.verdicts(study.verdicts[top]))
    footnotes = []
    if len(top) < len(ranking.order):
        footnotes.append(f"{len(top)} of {len(ranking.order):,} {study.kind}s; table() has them all")
    left_out = study.data.attrs.get("left_out")
    if left_out:
        footnotes.append(f"not varied: {text.listed(left_out.split(', '))}; choose with wrt=")
    remarks = [*_reasons(study), *study.remarks, *text.parts(study.data.attrs)]
    return Page(_heading(study), [table], remarks, _advice(study, ranking), footnotes)
