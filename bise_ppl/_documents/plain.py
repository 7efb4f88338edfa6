"""The document for a result of one call: its page, and the figures that suit it."""

from collections.abc import Callable
from functools import partial

import xarray as xr

from bise_ppl._documents.document import Document, Figure, Panel, Section
from bise_ppl._plots import curves, forest, studies
from bise_ppl._plots.folds import plot_folds
from bise_ppl._plots.maps import plot_map
from bise_ppl._plots.ranking import draw as draw_ranking
from bise_ppl._plots.sweep import plot_sweep
from bise_ppl._report import diagnoses, printed, ranked, rates, readings, selection, steps, validation
from bise_ppl._report.kinds import Kind
from bise_ppl._report.page import Page
from bise_ppl._report.study import Study
from bise_ppl._report.tree import ResultTree
from bise_ppl._result.quantities import Quantity, shortlist
from bise_ppl._types import Names

# These limits keep a report to a few pages.
MOST_FIGURES, MOST_ROWS = 4, 25


def figure(caption: str, draw: Callable[..., object], rows: int = 0) -> Figure:
    """A figure of one panel, which `draw(ax=...)` draws."""
    return Figure(caption, [Panel(lambda ax: draw(ax=ax), caption, rows=rows)])


def of_sensitivities(study: Study, quantities: list[Quantity]) -> Figure:
    """The figure of power scaling."""
    few = diagnoses.shown(study, quantities)
    draw = partial(studies.draw_sensitivities, study=study, quantities=few)
    return figure("Sensitivity to a power of the prior, and of the likelihood.", draw, len(few))


def of_steps(result: xr.Dataset) -> list[Figure]:
    """The figure of `tipping_rows`, if it took a step."""
    caption = f"The {steps.subject(result)} as {result.attrs['unit']}s are left out, one after another."
    return [figure(caption, partial(plot_sweep, result))] if result.sizes["step"] else []


def _of_quantity(targets: ResultTree, quantity: Quantity) -> Figure:
    """A quantity's figure: a curve or a map over a numeric grid, and else a forest plot of some targets."""
    ordered = [targets.axes[dim].ordered for dim in targets.varied]
    if any(ordered) and len(curves.Curves.of(targets.axes).members) <= curves.MOST_CURVES:
        caption = f"The posterior mean of {quantity.name} along the sweep."
        return figure(caption, partial(plot_sweep, targets.tree, quantity.name))
    if ordered == [True, True]:
        caption = f"The posterior mean of {quantity.name} over the grid."
        return figure(caption, partial(plot_map, targets.tree, quantity.name))
    shown = selection.that_matter(targets, [quantity], MOST_ROWS)
    which = "each target" if len(shown) == targets.size else f"{len(shown)} of {targets.size:,} targets"
    draw = partial(forest.draw, targets=targets, quantities=[quantity], shown=shown)
    return figure(f"The posterior mean of {quantity.name} at {which}.", draw, len(shown))


def of_targets(targets: ResultTree, quantities: list[Quantity]) -> list[Figure]:
    """One figure for one target, and else one for each of a few quantities."""
    if targets.size > 1:
        return [_of_quantity(targets, each) for each in shortlist(quantities, MOST_FIGURES)]
    few = shortlist(quantities, printed.MOST_QUANTITIES)
    draw = partial(forest.draw, targets=targets, quantities=few, shown=targets.order)
    return [figure("Posterior means and credible intervals.", draw, len(few))]


def _document(title: str, page: Page, figures: list[Figure]) -> Document:
    return Document(title, [Section("", page, figures)])


def of_tree(result: xr.DataTree, var_names: Names | None) -> Document:
    """The document for `reweight`, `sweep` and their like."""
    targets = ResultTree(result)
    title = "Posterior estimates" if targets.size == 1 else "Posterior estimates along a sweep"
    return _document(
        title, printed.page(targets, var_names), of_targets(targets, targets.sites.pick(var_names))
    )


def _of_study(study: Study, var_names: Names | None) -> Document:
    quantities = study.sites.pick(var_names)
    if study.kind == "component":
        return _document(
            "Power scaling", diagnoses.page(study, var_names), [of_sensitivities(study, quantities)]
        )
    rows = min(len(study.names), MOST_ROWS)
    draw = partial(draw_ranking, study=study, quantities=quantities, top=rows)
    ranking = figure(f"The {study.kind}s that move a posterior mean most.", draw, rows)
    return _document(f"The influence of each {study.kind}", ranked.page(study, var_names), [ranking])


def of_dataset(kind: Kind, result: xr.Dataset, var_names: Names | None) -> Document:
    """The document for a study, a reading or a validation."""
    match kind:
        case Kind.READING:
            return _document("A reading of a sweep", readings.page(result), [])
        case Kind.VALIDATION if "elpd_i" in result:
            scores = figure("How well each row is predicted without its fold.", partial(plot_folds, result))
            return _document("Cross-validation", validation.page(result), [scores])
        case Kind.VALIDATION:
            return _document("Model evidence", validation.page(result), [])
        case Kind.RATES:
            curve = figure(
                f"The share of targets in which {rates.success(result)}.", partial(plot_sweep, result)
            )
            is_several = result["rate"].size > 1
            fits = is_several and len(studies.layout_of_rates(result).members) <= curves.MOST_CURVES
            return _document("Success rate", rates.page(result), [curve] if fits else [])
        case Kind.STEPS:
            return _document("The data on which a conclusion rests", steps.page(result), of_steps(result))
    return _of_study(Study(result), var_names)
