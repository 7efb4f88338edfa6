"""The document for `robustness`: its findings, and then a table and a figure for each check."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from bise_ppl._documents import plain
from bise_ppl._documents.document import Document, Figure, Panel, Section
from bise_ppl._plots import forest
from bise_ppl._plots.sweep import plot_sweep
from bise_ppl._report import printed, text
from bise_ppl._report.appendix import methods, pages, summary
from bise_ppl._report.appendix.reading import Checks, Sweep
from bise_ppl._report.study import Study
from bise_ppl._report.tree import ResultTree
from bise_ppl._result.quantities import Quantity, shortlist
from bise_ppl._studies.conclusion import was_made

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# These limits keep each figure within one page.
MOST_PANELS, MOST_FOLDS = 6, 25


def _forest(checks: Checks, targets: ResultTree, quantities: list[Quantity], shown: np.ndarray) -> partial:
    """A function that draws a forest plot.

    If the checked statistic is an end of the credible interval, it draws the median with the whole interval.
    """
    statistic = "q50" if checks.statistic in targets.interval.ends else checks.statistic
    draw = partial(forest.draw, targets=targets, quantities=quantities, shown=shown)
    return partial(draw, statistic=statistic, threshold=checks.attrs.get("threshold"))


def _of_fit(checks: Checks) -> Figure:
    few = shortlist(checks.quantities, printed.MOST_QUANTITIES)
    draw = _forest(checks, checks.fit, few, checks.fit.order)
    return plain.figure("The estimates of the fit.", draw, len(few))


def _draw_prior(sweep: Sweep, ax: "Axes") -> None:
    """Draw one prior's sweep. Its legend is removed, since one caption explains all the panels."""
    checks = sweep.checks
    name, threshold = checks.quantities[sweep.telling[1]].name, checks.attrs.get("threshold")
    plot_sweep(sweep.tree, name, statistic=checks.statistic, threshold=threshold, ax=ax)
    legend = ax.get_legend()
    if legend is not None:
        ax.set_title(legend.get_title().get_text(), loc="right", fontsize="small")
        legend.remove()


def _of_priors(checks: Checks) -> list[Figure]:
    if not checks.priors:
        return []
    ranked = sorted(checks.priors, key=lambda each: (each.outcomes.max(), each.distance.max()), reverse=True)
    chosen = [each for each in checks.priors if each in ranked[:MOST_PANELS]]
    subject = text.statistic(checks.statistic) if checks.several else checks.subject(checks.quantities[0])
    panels = [
        Panel(partial(_draw_prior, each), f"The {subject} along {each.change}.", small=True)
        for each in chosen
    ]
    caption = (
        f"The posterior {subject} as each prior changes. The dark band is two Monte Carlo errors either way"
    )
    if checks.statistic in ("mean", "q50"):
        caption += f", and any light band the {checks.fit.interval.level} credible interval"
    caption += ". A triangle marks the prior as fitted."
    if checks.conclusion is not None:
        caption += " The dashed line is the threshold, and a ring marks any crossing."
    if not all(each.values.trusted[:, each.telling[1]].all() for each in chosen):
        caption += " What is unreliable is dotted and hatched."
    if len(chosen) < len(checks.priors):
        caption += f" These are the {len(chosen)} of {len(checks.priors)} changes that matter most."
    return [Figure(caption, panels)]


def _of_folds(checks: Checks) -> list[Figure]:
    sweep = checks.folds
    if sweep is None:
        return []
    at, shown = sweep.telling[1], pages.telling_folds(sweep, MOST_FOLDS)
    shown = shown[np.argsort(sweep.values.value[shown, at], kind="stable")]
    draw = _forest(checks, sweep.targets, [checks.quantities[at]], shown)
    which = f"each {checks.unit}"
    if len(shown) < sweep.targets.size:
        which = f"each of the {len(shown)} {checks.unit}s that matter most"
    caption = f"The posterior of {checks.quantities[at].name} without {which}. The base has all the data."
    return [plain.figure(caption, draw, len(shown))]


def document(checks: Checks) -> Document:
    """The whole appendix."""
    powers, tipping = checks.nodes["powers"], checks.nodes["tipping"]
    of_powers, of_steps = [], []
    if was_made(powers):
        of_powers = [plain.of_sensitivities(Study(powers.to_dataset()), checks.quantities)]
    if was_made(tipping) and was_made(checks.tipping_rows):
        of_steps = plain.of_steps(checks.tipping_rows.to_dataset())
    sections = [
        Section("The fit", pages.fit(checks), [_of_fit(checks)]),
        Section("Prior and data", pages.powers(checks), of_powers),
        Section("Other priors", pages.priors(checks), _of_priors(checks)),
        Section(f"Without each {checks.unit}", pages.folds(checks), _of_folds(checks)),
        Section("Tipping points", pages.tipping(checks), of_steps),
    ]
    names = [each.name for each in checks.quantities]
    if len(names) > summary.MOST_ESTIMATES:
        names = list(dict.fromkeys(each.site for each in checks.quantities))
    return Document(
        f"Sensitivity analysis of {text.listed(names)}",
        sections,
        summary.opening(checks),
        summary.findings(checks),
        summary.CAVEAT,
        methods.closing(checks),
    )
