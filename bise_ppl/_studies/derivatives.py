"""Derivatives of posterior means with respect to the model's settings."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from bise_ppl import _thresholds as thresholds
from bise_ppl._engine.options import Options
from bise_ppl._engine.quantities import Function
from bise_ppl._errors import BiseError, refuses_loose_settings
from bise_ppl._model import elements
from bise_ppl._model.settings import Model, is_inline, leaves
from bise_ppl._progress import progress
from bise_ppl._runs.pool import Runs
from bise_ppl._studies import numeric_settings, secants
from bise_ppl._studies.autodiff import Traced
from bise_ppl._studies.focus import Focus, check_size, question_of
from bise_ppl._studies.numeric_settings import DENSITY, NoDerivative, NotContinuous, NumericSetting, Slopes
from bise_ppl._studies.prior_changes import location_sd
from bise_ppl._targets.change import Change
from bise_ppl._types import Dims, Names
from bise_ppl._verdict import rules
from bise_ppl.core import response
from bise_ppl.core.estimators import Method
from bise_ppl.core.psis import pareto_k


@dataclass
class _Attempt:
    """One attempt at a setting's `slopes`, by the method `how`.

    `steps` holds each element's natural change: its prior's sd if it is a location, and else its own size.
    `refuted` marks, for the log density and each quantity, the elements that finite differences contradict.
    """

    how: str
    steps: np.ndarray
    slopes: Slopes = field(default_factory=dict)
    refuted: Slopes = field(default_factory=dict)
    trouble: str = ""

    @property
    def failures(self) -> float:
        return np.inf if DENSITY in self.refuted else sum(int(each.sum()) for each in self.refuted.values())


def _own_size(numeric: NumericSetting) -> np.ndarray:
    return np.where(numeric.value == 0, 1.0, np.abs(numeric.value)).astype(float)


def _prior_sds(focus: Focus, numeric: NumericSetting) -> np.ndarray | None:
    """The prior's sd for each element of a location such as "mu.loc". None for any other setting."""
    values = focus.program.spec.settings
    sd = location_sd(focus.program, numeric.name) if is_inline(values, numeric.name) else None
    if sd is None:
        return None
    # One location may be shared by priors with several scales. The smallest sd then sets the size of a
    # natural change in the location.
    fits = elements.broadcasts(np.shape(sd), numeric.shape)
    return np.broadcast_to(sd if fits else np.min(sd), numeric.shape).ravel()


def _check_room(focus: Focus, name: str, slopes: int) -> None:
    # The check of the slopes holds about four copies of them, in float64.
    size = 4 * 8 * focus.count * slopes
    if size > focus.memory:
        raise BiseError(
            f"The slopes for {name!r} need {size:.2g} bytes, and the budget is {focus.memory:.2g}. "
            "Use fewer settings in wrt or fewer var_names, or raise Pool(runs, memory=)."
        )


def _attempts(focus: Focus, numeric: NumericSetting, together: Traced | None) -> Iterator[_Attempt]:
    """The ways to get a setting's slopes, in the order in which they are tried.

    First comes autodiff with the other settings traced too, then autodiff with this setting alone, and then
    finite differences.
    """
    steps = _own_size(numeric)
    for alone in (False, True):
        traced = Traced.of(focus, [numeric]) if alone else together
        if traced is not None:
            _check_room(focus, numeric.name, traced.size(numeric))
            widths = _prior_sds(focus, numeric)
            widths = traced.widths(numeric) if widths is None else widths
            steps = np.where(np.isfinite(widths), widths, steps)
            yield _Attempt("autodiff", steps, traced.slopes(numeric))
    if numeric.value.size <= numeric_settings.LARGEST:
        if traced is None and numeric_settings.is_size(focus, numeric):
            raise NotContinuous("the model does not run at nearby values, since it is a size")
        yield _Attempt("finite difference", steps, secants.finite_slopes(focus, numeric, steps))


def _best_attempt(focus: Focus, numeric: NumericSetting, together: Traced | None) -> _Attempt:
    best = None
    # The check moves all of the setting's elements at once. It moves them by unequal amounts, so that errors
    # in the slopes of two elements cannot cancel.
    parts = np.r_[1.0, np.random.default_rng(0).uniform(0.5, 1, numeric.value.size - 1)]
    for attempt in _attempts(focus, numeric, together):
        attempt.refuted = secants.Line(focus, numeric, attempt.steps * parts).refuted(attempt.slopes)
        best = attempt if best is None or attempt.failures < best.failures else best
        if not best.failures:
            break
    if best is None:
        raise NoDerivative("JAX cannot differentiate it, and it has too many elements for finite differences")
    if best.failures == np.inf:
        # If JAX cannot trace a whole-number setting, and finite differences fail for it too, the setting is
        # taken to be a size or a switch.
        kind = NotContinuous if numeric.whole and best.how != "autodiff" else NoDerivative
        raise kind("the log density is not smooth in it")
    if best.refuted:
        best.trouble = f"{', '.join(map(repr, sorted(best.refuted)))} is not smooth in it"
    elif _is_heavy(focus, best.slopes[DENSITY][..., 0]):
        best.trouble = "the slope of the log density has a heavy tail, so the errors mean little"
    return best


def _is_heavy(focus: Focus, scores: np.ndarray) -> bool:
    """Whether the slopes of the log density, `(draw, element)`, have too heavy a tail for an error bar."""
    weights = focus.weights
    scores = np.where(weights.values > 0, scores.T, np.zeros(1))
    scores -= scores @ weights.values.T
    spread = np.abs(scores) @ weights.values.T
    sizes = (weights.ratios * np.hypot(spread, scores))[spread[:, 0] > 0]
    # A Pareto fit is misled by a slope that takes few distinct values. So the tail is fitted only where a
    # single draw dominates the sum of squares.
    lone = np.square(sizes).max(axis=1) > thresholds.DOMINANT_SLOPE_SHARE * np.square(sizes).sum(axis=1)
    shapes = pareto_k(sizes[lone], weights.error_model.r_eff)
    return bool(rules.fails_tail(shapes, weights.ess).any())


def _fill(focus: Focus, arrays: Mapping[str, np.ndarray], rows: slice, attempt: _Attempt) -> None:
    for name, values in focus.values.items() if attempt.slopes else ():
        responses = response.responses(
            focus.weights, attempt.slopes[DENSITY][..., 0], values, attempt.slopes.get(name), focus.memory
        )
        responses[:, response.STATISTICS.index("standardized") :] *= attempt.steps[:, None, None]
        arrays[name][rows] = np.where(attempt.refuted.get(name, False), np.nan, responses)


def _differentiate(
    focus: Focus, chosen: list[NumericSetting], named: bool, shown: bool
) -> Iterator[tuple[NumericSetting, _Attempt]]:
    """Each setting's slopes, or why it has none.

    A setting that turns out to be a count or a size is skipped, unless the user `named` the settings.
    """
    # All the settings are first traced together. If that fails, the whole numbers are left out of the joint
    # trace, since they are the likeliest to be array shapes.
    shared, together = chosen, Traced.of(focus, chosen)
    if together is None:
        shared = [numeric for numeric in chosen if not numeric.whole]
        together = Traced.of(focus, shared) if 0 < len(shared) < len(chosen) else None
    names = {numeric.name for numeric in shared}
    with progress("Differentiating", len(chosen), "setting", shown) as bar:
        for numeric in chosen:
            try:
                with np.errstate(all="ignore"):
                    attempt = _best_attempt(focus, numeric, together if numeric.name in names else None)
            except NoDerivative as error:
                if isinstance(error, NotContinuous) and numeric.whole and not named:
                    continue
                attempt = _Attempt("none", _own_size(numeric), trouble=str(error))
            finally:
                bar.update()
            yield numeric, attempt


@refuses_loose_settings
def derivatives(
    runs: Runs,
    settings: Mapping[str, object] | None = None,
    *,
    wrt: Names | None = None,
    var_names: Names | None = None,
    fn: Function | None = None,
    priors: Mapping[str, object] | None = None,
    model: Model | None = None,
    powers: Mapping[str, float] | None = None,
    row_weights: Mapping[str, object] | None = None,
    predict: Mapping[str, object] | None = None,
    method: Method = "normalized_balanced",
    moment_match: bool = False,
    transport: bool | str = True,
    probe: bool | int = True,
    seed: int = 0,
    dims: Dims | None = None,
    coords: Mapping[str, object] | None = None,
    progress_bar: bool = True,
) -> xr.Dataset:
    """The derivative of every posterior mean with respect to every continuous setting, ranked.

    Each is `Cov(f, d log p) + E[d f]`, with slopes from autodiff that are checked against the concrete model.
    Where autodiff fails, a checked finite difference stands in. Where the model jumps, or a bound of its
    support moves, the result is NaN with a reason. The parameters not listed here are those of `reweight`.

    Parameters
    ----------
    settings
        The target at which to take the derivatives. The default is the runs' own.
    wrt
        The settings to vary. The default is every number and small array among the arguments, except data,
        and the constants in the top-level priors, such as `"tau.scale"`. A site's name brings all of its
        constants.
    fn
        A function of one draw, as for `expect`, whose mean takes the place of the sites'.
    predict
        As for `reweight`. The means are then those of the predicted sites, which `fn` sees too.
    progress_bar
        Whether work that lasts more than two seconds shows its progress.

    Returns
    -------
    xarray.Dataset
        One variable a site, with the dims `setting`, most important first, and `statistic`: `derivative`,
        `standardized` and their `mcse_`. `standardized` is the shift in posterior sds for the natural change
        `step`: one prior sd for an inline location or the mean of a normal prior, and otherwise the setting's
        own size, as if it were doubled. A setting at 0 gets the width of the prior that it locates, or else
        1. The coordinates `at`, `step`, `how`, `reliable` and `reason` are by setting, and the attribute
        `left_out` lists the settings that were not varied.

    Warns
    -----
    UnreliableWarning
        If the target is unreliable, or some derivative is missing or cannot be trusted.

    Examples
    --------
    >>> slopes = bise.derivatives(mcmc, var_names="mu")
    >>> sorted(slopes["setting"].values.tolist())
    ['mu.loc', 'mu_scale', 'tau_scale']
    >>> round(float(slopes["mu"].sel(setting="mu_scale", statistic="derivative")) * 4) / 4
    0.75
    """
    options = Options(
        method,
        fn=fn,
        predict=predict,
        moment_match=moment_match,
        transport=transport,
        probe=probe,
        seed=seed,
        progress_bar=progress_bar,
    )
    change = Change.of(settings, priors, model, powers, row_weights)
    question = question_of(runs, change, options, var_names, dims, coords)
    named = None if wrt is None else numeric_settings.named(question.request.first, wrt)
    focus = Focus(question, question.findings())
    chosen = numeric_settings.by_default(focus) if named is None else named
    size = sum(numeric.value.size for numeric in chosen)
    check_size(question, size, "settings")
    shape = (size, len(response.STATISTICS))
    arrays = {name: np.full((*shape, values.shape[1]), np.nan) for name, values in focus.values.items()}
    names, troubles = list[str](), dict[str, str]()
    columns = defaultdict[str, list[Any]](list)
    for numeric, attempt in _differentiate(focus, chosen, wrt is not None, progress_bar):
        count = numeric.value.size
        _fill(focus, arrays, slice(len(names), len(names) + count), attempt)
        names += numeric.element_names(focus)
        trouble = f"No sound derivative for {numeric.name!r}: {attempt.trouble}." if attempt.trouble else ""
        troubles[numeric.name], reason = trouble, f"{focus.reason} {trouble}".strip()
        columns["at"] += np.ravel(numeric.given).astype(float).tolist()
        columns["step"] += attempt.steps.tolist()
        columns["how"] += [attempt.how] * count
        columns["reliable"] += [not reason] * count
        columns["reason"] += [reason] * count
    if not names:
        raise BiseError(
            "The model has no continuous setting but its data, and no top-level prior with a scale, a shape "
            "or a location. Name data or a parameter such as 'y.scale' in wrt, or use sensitivity()."
        )
    advice = "Take a shift with sweep(..., base=) instead." if any(troubles.values()) else ""
    focus.warn(*troubles.values(), advice)
    left_out = [name for name, _ in leaves(focus.program.spec.settings) if name not in troubles]
    arrays = {name: array[: len(names)] for name, array in arrays.items()}
    dataset = focus.ranked(arrays, "setting", np.array(names), response.STATISTICS, "standardized", columns)
    return dataset.assign_attrs(left_out=", ".join(left_out))
