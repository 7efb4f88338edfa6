"""Power-scaling sensitivities as a page or a table."""

from itertools import compress

import numpy as np
import pandas as pd

from bise_ppl._report import columns, frames, text
from bise_ppl._report.columns import Table
from bise_ppl._report.page import Page
from bise_ppl._report.study import Study
from bise_ppl._result.quantities import Quantity, shortlist
from bise_ppl._types import Names

MOST_QUANTITIES = 20
# Sensitivities have no Monte Carlo error to round by. They are rounded to this precision instead, which is
# enough to compare them with the threshold of 0.05.
_PRECISION = 0.005
# The advice for each diagnosis that calls for action, with the most serious diagnosis first.
ADVICE = {
    "prior-data conflict": "Prior and data both pull on {}: sweep the prior to see what changes.",
    "weak likelihood": "The data say little about {}: justify the prior, or report a sweep of it.",
    "undefined": "The sensitivity of {} is undefined: look for values that are constant or not finite.",
}


def frame(study: Study, var_names: Names | None) -> pd.DataFrame:
    """Each quantity's sensitivities and diagnosis, and the target's verdict."""
    quantities = study.sites.pick(var_names)
    values, diagnoses = study.sensitivities(quantities)
    verdict = {name: each[0] for name, each in study.columns.items()}
    return frames.tidy({}, [each.name for each in quantities], values | {"diagnosis": diagnoses} | verdict)


def for_print(study: Study, var_names: Names | None) -> pd.DataFrame:
    """The table that `frame` gives, as text."""
    rows = frame(study, var_names)
    rounded = {name: frames.rounded(rows[name], _PRECISION) for name in study.names.tolist()}
    return rows[["quantity", *rounded, "diagnosis"]].assign(**rounded, verdict=study.verdicts[0])


def _advice(names: np.ndarray, diagnoses: np.ndarray, reliable: bool) -> str:
    if not reliable:
        return text.MEND_FIRST
    for diagnosis, sentence in ADVICE.items():
        if (diagnoses == diagnosis).any():
            return sentence.format(text.listed(names[diagnoses == diagnosis].tolist()))
    return "No quantity is sensitive to small changes in the prior."


def shown(study: Study, quantities: list[Quantity]) -> list[Quantity]:
    """At most `MOST_QUANTITIES` quantities to show. Those whose diagnosis is not "ok" have priority."""
    _, diagnoses = study.sensitivities(quantities)
    few = shortlist(list(compress(quantities, diagnoses != "ok")), MOST_QUANTITIES)
    few += shortlist(list(compress(quantities, diagnoses == "ok")), MOST_QUANTITIES - len(few))
    return [each for each in quantities if each in few]


def table(study: Study, quantities: list[Quantity]) -> Table:
    """A row for each quantity."""
    sensitivities, diagnoses = study.sensitivities(quantities)
    precision = [_PRECISION] * len(quantities)
    return [
        columns.words("", [each.name for each in quantities]),
        *(columns.rounded(part, values, precision) for part, values in sensitivities.items()),
        columns.words("diagnosis", diagnoses),
    ]


def page(study: Study, var_names: Names | None) -> Page:
    """Each quantity's sensitivities and diagnosis."""
    quantities = study.sites.pick(var_names)
    sensitivities, diagnoses = study.sensitivities(quantities)
    few, footnotes = shown(study, quantities), []
    if len(few) < len(quantities):
        flagged = np.sum(diagnoses != "ok")
        footnotes.append(
            f"{len(few)} of {len(quantities):,} quantities, {flagged:,} not ok; table() has them all"
        )
    scaled = []
    for part in sensitivities:
        if f"{part}_sites" in study.data.attrs:
            sites = text.names_in(study.data.attrs, f"{part}_sites")
            scaled.append(
                f"The {part} is {text.listed(sites, 8)}." if sites else f"No site is in the {part}."
            )
    heading = "Sensitivity to raising the prior, or the likelihood, to a power:"
    if study.verdicts[0] != text.RELIABLE:
        heading = f"{text.as_heading(study.verdicts[0])}. {heading}"
    remarks = [*filter(None, [" ".join(scaled), str(study.reasons[0])]), *study.remarks]
    advice = _advice(np.array([each.name for each in quantities]), diagnoses, bool(study.reliable[0]))
    return Page(heading, [table(study, few)], remarks, advice, footnotes)
