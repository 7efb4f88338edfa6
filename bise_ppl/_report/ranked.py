"""Derivatives or influence as a page."""

import numpy as np

from bise_ppl._report import text
from bise_ppl._report.page import Page
from bise_ppl._report.study import Study
from bise_ppl._result.quantities import Names

MOST_ROWS, MOST_REASONS = 10, 3


def _reasons(study: Study) -> list[str]:
    reasons = study.columns["reason"].astype(str)
    kinds = [reason for reason in dict.fromkeys(reasons) if reason]
    lines = [
        f"Unreliable for {text.listed(study.names[reasons == reason].tolist())}. {reason}"
        for reason in kinds[:MOST_REASONS]
    ]
    if rest := kinds[MOST_REASONS:]:
        lines.append(f"table() gives {text.count(len(rest), 'more reason')}.")
    return lines


def _advice(study: Study, row: int, quantity: str, shift: float, error: float) -> str:
    reliable, name = study.columns["reliable"].astype(bool), study.names[row]
    if not reliable.any():
        return text.MEND_FIRST
    if not reliable.all():
        which = text.count(int((~reliable).sum()), "unreliable row")
        return f"Do not use the {which}, whose true rank is unknown."
    if not abs(shift) > 2 * error:
        return "Even the first effect is within its Monte Carlo error, so do not read the order as a ranking."
    size = f"{quantity} by about {text.rounded(abs(shift), max(error, abs(shift) / 5))} posterior sds"
    if study.kind == "observation":
        return f"Check {name} first: leaving it out would {'lower' if shift > 0 else 'raise'} {size}."
    return f"Sweep {name} first: one step up would {'raise' if shift > 0 else 'lower'} {size}."


def page(study: Study, var_names: Names | None) -> Page:
    """The rows that move the chosen quantities most."""
    order, moved, effects = study.ranking(study.sites.pick(var_names))
    top, about = order[:MOST_ROWS], study.columns
    columns = [text.words(study.kind, study.names[top].tolist())]
    columns += [
        text.numbers(name, [f"{each:.4g}" for each in about[name][top]])
        for name in ("at", "step")
        if name in about
    ]
    known = np.isfinite(effects["derivative"])
    columns.append(
        text.words("moves most", [moved[at].name if known[at] else text.MISSING for at in range(len(top))])
    )
    for name, heading in (("derivative", "derivative"), ("standardized", "in posterior sds")):
        columns.append(
            text.estimates(heading, effects[name][:MOST_ROWS], effects[f"mcse_{name}"][:MOST_ROWS])
        )
    table, footnotes = [*columns, text.verdicts(about["reliable"][top])], []
    if len(top) < len(order):
        footnotes.append(f"{len(top)} of {len(order):,} {study.kind}s; table() has them all")
    if left_out := study.data.attrs.get("left_out"):
        footnotes.append(f"not varied: {text.listed(left_out.split(', '))}; choose with wrt=")
    by = "each setting" if study.kind == "setting" else "each observation's weight"
    advice = _advice(
        study, top[0], moved[0].name, effects["standardized"][0], effects["mcse_standardized"][0]
    )
    heading = f"Derivatives of posterior means by {by}, largest first, ± Monte Carlo errors:"
    return Page(heading, [table], [*_reasons(study), *study.remarks], advice, footnotes)
