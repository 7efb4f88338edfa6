"""The closing paragraphs of an appendix: what was done, by what, and whose methods they are."""

from collections import Counter

from bise_ppl import _thresholds as thresholds
from bise_ppl._report import text
from bise_ppl._report.appendix.reading import Checks
from bise_ppl._studies.conclusion import was_made

# These are the references for each method.
_OF_DELETION = [
    "Broderick, T., Giordano, R. and Meager, R. (2020). An automatic finite-sample robustness metric: "
    "when can dropping a little data make a big difference? arXiv:2011.14999.",
    "Huang, J. Y., Burt, D. R., Nguyen, T. D., Shen, Y. and Broderick, T. (2024). Approximations to "
    "worst-case data dropping: unmasking failure modes. arXiv:2408.09008.",
]
_OF_POWERS = [
    "Kallioinen, N., Paananen, T., Bürkner, P.-C. and Vehtari, A. (2024). Detecting and diagnosing prior "
    "and likelihood sensitivity with power-scaling. Statistics and Computing 34, 57."
]
_OF_WEIGHTS = [
    "Vehtari, A., Simpson, D., Gelman, A., Yao, Y. and Gabry, J. (2024). Pareto smoothed importance "
    "sampling. Journal of Machine Learning Research 25(72).",
    "Wawrzyński, P. and Pacut, A. Balanced importance sampling estimation.",
]
_WEIGHTS = "importance weights on the draws of the fit"
_ROUTES = {
    "weights": _WEIGHTS,
    "mixture": _WEIGHTS,
    "integrate": "weights after integrating out the latent values that lost their data",
    "moment_match": "importance sampling from a Student-t distribution that was fitted to each",
    "transport": "fresh draws by Hamiltonian Monte Carlo, started from those of the fit",
}


def _routes(checks: Checks) -> str:
    routes = Counter(
        _ROUTES.get(route, route) for each in checks.sweeps for route in each.targets.texts("route") if route
    )
    if not routes:
        return ""
    (commonest, most), *others = routes.most_common()
    if not others:
        return f"All {most:,} changed posteriors came from {commonest}."
    rest = "".join(f"; {number:,} from {words}" for words, number in others)
    return f"Of the {routes.total():,} changed posteriors, {most:,} came from {commonest}{rest}."


def _method(checks: Checks) -> tuple[str, list[str]]:
    """What was done, and the references that this cites."""
    references = list(_OF_WEIGHTS)
    sentences = [
        _routes(checks),
        "The weights follow Wawrzyński and Pacut.",
        "A posterior counts as reliable if the fit has converged, the weights have a light tail by their "
        "Pareto k (Vehtari et al., 2024), enough effective draws remain, and a probe finds no mass that "
        "the draws missed.",
        "Monte Carlo errors allow for the weights and for autocorrelation, and numbers are rounded by them.",
    ]
    if checks.conclusion is not None:
        sentences.append(
            "A statistic stays on its side of the threshold, or crosses it, only by more than "
            f"{thresholds.CROSSING:.3g} such errors."
        )
    if was_made(checks.nodes["powers"]):
        references += _OF_POWERS
        sentences.append(
            "Conflict between prior and data was diagnosed by power scaling (Kallioinen et al., 2024)."
        )
    if checks.conclusion is not None and was_made(checks.tipping_rows):
        references += _OF_DELETION
        sentences.append(
            f"The search for a few {checks.unit}s that change the conclusion (Broderick et al., 2020) ranks "
            "them afresh as they are left out (Huang et al., 2024). It is greedy, so any count is an upper "
            "bound."
        )
    return " ".join(filter(None, sentences)), sorted(references)


def closing(checks: Checks) -> dict[str, list[str]]:
    """The methods, the record of the model, seed and software, and the references that are cited."""
    attrs, (method, references) = checks.attrs, _method(checks)
    record = [f"The NumPyro model is the function named {attrs['model']}.", *text.parts(attrs)]
    if "predict" in attrs:
        record.append(f"The quantities come from running it forward with {attrs['predict']}.")
    record.append(f"The seed was {attrs['seed']}, and the software was {attrs['versions']}.")
    return {"Methods": [method, " ".join(record)], "References": references}
