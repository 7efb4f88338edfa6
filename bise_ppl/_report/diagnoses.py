"""Power-scaling sensitivities as a page."""

import numpy as np

from bise_ppl._report import text
from bise_ppl._report.page import Page
from bise_ppl._report.study import Study
from bise_ppl._result.quantities import Names, shortlist

MOST_QUANTITIES = 20
# For each diagnosis that calls for action, the gravest first: the advice.
ADVICE = {
    "prior-data conflict": "Prior and data both pull on {}: sweep the prior to see what changes.",
    "weak likelihood": "The data say little about {}: justify the prior, or report a sweep of it.",
    "undefined": "The sensitivity of {} is undefined: look for values that are constant or not finite.",
}


def _advice(names: np.ndarray, diagnoses: np.ndarray, reliable: bool) -> str:
    if not reliable:
        return text.MEND_FIRST
    for diagnosis, sentence in ADVICE.items():
        if (diagnoses == diagnosis).any():
            return sentence.format(text.listed(names[diagnoses == diagnosis].tolist()))
    return "No quantity is sensitive to small changes in the prior."


def _non_centred(study: Study) -> str:
    """A caution where the prior mixes arrays of standard normals with other sites."""
    prior, standard = (
        study.data.attrs.get(f"{part}_sites", "").split(", ") for part in ("prior", "standard")
    )
    arrays = [site for site in prior if site in standard]
    if not 0 < len(arrays) < len(prior):
        return ""
    rest = [site for site in prior if site not in arrays]
    return (
        "The standard normals of a non-centred model raise false alarms. If that describes "
        f"{text.listed(arrays)}, pass prior_sites={rest}."
    )


def page(study: Study, var_names: Names | None) -> Page:
    """Each quantity's sensitivities. Where there are too many, those with a diagnosis come first."""
    quantities = study.sites.pick(var_names)
    sensitivities, diagnoses = study.sensitivities(quantities)
    names, flagged = np.array([each.name for each in quantities]), diagnoses != "ok"
    few = shortlist([each for each, flag in zip(quantities, flagged, strict=True) if flag], MOST_QUANTITIES)
    few += shortlist(
        [each for each, flag in zip(quantities, flagged, strict=True) if not flag], MOST_QUANTITIES - len(few)
    )
    shown = np.isin(names, [each.name for each in few])
    columns = [
        text.numbers(name, [text.rounded(each, text.SENSITIVITY_PRECISION) for each in row[shown]])
        for name, row in sensitivities.items()
    ]
    table = [
        text.words("", names[shown].tolist()),
        *columns,
        text.words("diagnosis", diagnoses[shown].tolist()),
    ]
    left_out = f"{len(few)} of {len(names):,} quantities, {flagged.sum():,} not ok; table() has them all"
    footnotes = [] if shown.all() else [left_out]
    reliable, reason = bool(study.columns["reliable"][0]), str(study.columns["reason"][0])
    scaled = [
        f"The {part} is {text.listed(sites.split(', '), 8)}." if sites else f"No site is in the {part}."
        for part in sensitivities
        if (sites := study.data.attrs.get(f"{part}_sites")) is not None
    ]
    title = "Sensitivity to raising the prior, or the likelihood, to a power:"
    heading = title if reliable else f"UNRELIABLE. {title}"
    caution = _non_centred(study) if flagged.any() else ""
    remarks = [*filter(None, [" ".join(scaled), caution, reason]), *study.remarks]
    return Page(heading, [table], remarks, _advice(names, diagnoses, reliable), footnotes)
