"""The checks of `robustness`. Each runs a public call, or its equivalent, on the same pool."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from bise_ppl._engine.folds import is_by_row, with_folds
from bise_ppl._engine.options import Options
from bise_ppl._engine.question import Question
from bise_ppl._engine.request import Request
from bise_ppl._errors import BiseError
from bise_ppl._model import elements
from bise_ppl._model.parts import Role
from bise_ppl._progress import progress
from bise_ppl._result.labels import legal
from bise_ppl._runs.pool import Pool
from bise_ppl._studies.conclusion import Conclusion, Outcome, Values, quantities_of, was_made
from bise_ppl._studies.prior_changes import PriorChange, prior_changes
from bise_ppl._studies.sensitivity import sensitivity
from bise_ppl._studies.tipping import tipping_point
from bise_ppl._studies.tipping_rows import tipping_rows
from bise_ppl._targets.change import Change
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.rows import Rows
from bise_ppl._types import Dims, Given
from bise_ppl._verdict import wording

# These are the factors on a prior's scale, and the shifts of its location in prior sds. The ranges are a
# convention, which the report states. Nine points show a curve's shape, and a far point may cost fresh draws.
AMOUNTS = {"scale": np.geomspace(0.25, 4, 9), "location": np.linspace(-2, 2, 9)}
# A sweep is too close to call if its statistic lies within Monte Carlo error of the threshold. If it has at
# most `_MOST_REPEATED` targets, it is then run once more with more draws. For a quantile or an sd, the repeat
# asks for a largest error that is `_SHARPER` times smaller. Both numbers are judgements, which trade time
# against the number of checks that stay undecided.
_MOST_REPEATED, _SHARPER = 50, 4


def without_result(**reason: str) -> xr.DataTree:
    """A check that was `skipped`, since it does not apply, or that `failed`."""
    attrs = {key: wording.sentence(why.rstrip(".")) for key, why in reason.items()}
    return xr.DataTree(xr.Dataset(attrs=attrs))


def _attempt(check: Callable[[], xr.DataTree]) -> xr.DataTree:
    """A check's result, or why it was refused. One refusal must not stop the other checks."""
    try:
        return check()
    except BiseError as error:
        return without_result(failed=str(error))


@dataclass(frozen=True)
class Checker:
    """Makes each check on the `pool`, for the same quantities and with the same `options`."""

    pool: Pool
    options: Options
    var_names: list[str] | None
    folds: object
    prior_sites: list[str] | None
    likelihood_sites: list[str] | None
    dims: Dims | None
    coords: Given | None

    def _request(self, grid: Grid) -> Request:
        return Request.of(self.pool.pooled, grid, self.options, dims=self.dims, coords=self.coords)

    @property
    def _keywords(self) -> dict[str, Any]:
        """The keywords that `sensitivity` and `tipping_rows` both take."""
        names = ("fn", "predict", "transport", "probe", "seed", "progress_bar")
        shared = {name: getattr(self.options, name) for name in names}
        return shared | {"likelihood_sites": self.likelihood_sites, "dims": self.dims, "coords": self.coords}

    def fit(self) -> xr.DataTree:
        """The runs' own posterior."""
        return Question.of(self._request(Grid(Change())), self.var_names).answer()

    def powers(self) -> xr.DataTree:
        """Power scaling."""
        study = partial(sensitivity, self.pool, var_names=self.var_names, prior_sites=self.prior_sites)
        return _attempt(lambda: xr.DataTree(study(**self._keywords)))

    def _settled(
        self, sweep: Callable[["Checker"], xr.DataTree], conclusion: Conclusion | None
    ) -> xr.DataTree:
        """Run `sweep`, and repeat it with more draws if only Monte Carlo noise leaves the conclusion open."""
        result = _attempt(partial(sweep, self))
        if conclusion is None or not was_made(result) or not conclusion.survives(conclusion.fit):
            return result
        outcomes = conclusion.outcomes(result)
        if outcomes.max() != Outcome.TOO_CLOSE or len(outcomes) > _MOST_REPEATED:
            return result
        again = _attempt(lambda: sweep(self._more_precise(result, conclusion)))
        is_sound = was_made(again) and not (conclusion.outcomes(again) == Outcome.UNRELIABLE).any()
        return again if is_sound else result

    def _more_precise(self, result: xr.DataTree, conclusion: Conclusion) -> "Checker":
        """A checker that asks for more draws for the sites that are too close to call in `result`."""
        is_close = (conclusion.outcomes(result) == Outcome.TOO_CLOSE).any(axis=0)
        sites = {each.site for each, close in zip(conclusion.quantities, is_close, strict=True) if close}
        if conclusion.statistic == "mean":
            thresholds = dict.fromkeys(sites, conclusion.threshold)
            return replace(self, options=replace(self.options, threshold=thresholds))
        # `mcse=` controls only the error of a mean, but the errors of quantiles and sds shrink along with it.
        mcse = {}
        for site in sites:
            errors = Values.of(result, quantities_of(conclusion.fit, [site]), "mean").error
            mcse[site] = float(np.nanmax(errors)) / _SHARPER
        return replace(self, options=replace(self.options, mcse=mcse))

    def _sweep_prior(self, change: PriorChange) -> xr.DataTree:
        """A sweep of one prior's scale or location.

        Its axis is the setting that changes, if that is one number. Otherwise it is the factor or the shift.
        """
        amounts, pooled = AMOUNTS[change.kind], self.pool.pooled
        values = [change.settings(amount) for amount in amounts]
        if change.setting is not None:
            grid = Grid.of(pooled, {change.setting: [each[change.setting] for each in values]})
            return Question.of(self._request(grid), self.var_names, base={}).answer()
        grid = Grid.of(pooled, alternatives=dict(zip(map(str, amounts), values, strict=True)))
        result = Question.of(self._request(grid), self.var_names, base={}).answer()
        old = result["diagnostics"]["reliable"].dims[0]
        new = f"{legal(change.site)}_{'scale_factor' if change.kind == 'scale' else 'shift_in_sds'}"
        return result.map_over_datasets(
            lambda group: (
                group.assign_coords({old: amounts}).rename({old: new}) if old in group.dims else group
            )
        )

    def priors(self, conclusion: Conclusion | None) -> xr.DataTree:
        """A tree with a sweep of each prior's scale and location, and a skipped check if it has neither."""
        changes, skipped = prior_changes(self.pool[0].program)
        if self.prior_sites is not None and "prior" not in self.prior_sites:
            named = [elements.whole(name) for name in self.prior_sites]
            changes = [change for change in changes if change.site in named]
            others = [site for site in named if site not in {change.site for change in changes}]
            skipped = {site: skipped.get(site, "it is not a top-level prior") for site in others}
        children = {}
        with progress("priors", len(changes), "prior", self.options.progress_bar) as bar:
            for change in changes:
                child = self._settled(partial(Checker._sweep_prior, change=change), conclusion)
                child.attrs.update(site=change.site, change=change.kind, prior=change.family)
                children[f"{legal(change.site)}_{change.kind}"] = child
                bar.update()
        for site, reason in skipped.items():
            child = children[f"{legal(site)}_prior"] = without_result(skipped=reason)
            child.attrs["site"] = site
        if not children:
            return without_result(skipped="The model has no top-level prior")
        return xr.DataTree(children=children)

    def request_for_folds(self) -> Request:
        """The request for the posterior without each row or group. It refuses labels that do not fit."""
        folds = "rows" if self.folds is None else self.folds
        return with_folds(self._request(Grid(Change())), folds, self.likelihood_sites)

    def _sweep_folds(self) -> xr.DataTree:
        return Question.of(self.request_for_folds(), self.var_names, base={}).answer()

    def deletions(self, conclusion: Conclusion | None) -> xr.DataTree:
        """The posterior without each row or group, if the model has rows."""
        program = self.pool[0].program
        try:
            Rows.of(program, self.likelihood_sites, option="likelihood_sites")
        except BiseError as error:
            # If a factor's role is ambiguous, the model may still have rows whose loss could overturn the
            # conclusion. The check then counts as failed, and not as skipped.
            is_unclear = program.parts.named(Role.AMBIGUOUS) and program.parts.named(Role.ROWS)
            result = without_result(**{"failed" if is_unclear else "skipped": str(error)})
        else:
            result = self._settled(Checker._sweep_folds, conclusion)
        result.attrs["unit"] = "row" if is_by_row(self.folds) else "group"
        return result

    def tipping(
        self, priors: xr.DataTree, deletions: xr.DataTree, conclusion: Conclusion, max_share: float
    ) -> xr.DataTree:
        """Tipping points in the `priors` and in the rows, for the quantity nearest the threshold."""
        name, threshold, statistic = (
            conclusion.most_fragile().name,
            conclusion.threshold,
            conclusion.statistic,
        )
        points = {
            key: xr.DataTree(tipping_point(result, name, threshold, statistic=statistic))
            for key, result in priors.children.items()
            if was_made(result)
        }

        def search() -> xr.DataTree:
            # `tipping_rows` refuses transport="always", which would refit at every step.
            options: dict[str, Any] = self._keywords | {"transport": bool(self.options.transport)}
            options |= {"statistic": statistic, "folds": self.folds, "max_share": max_share}
            return xr.DataTree(tipping_rows(self.pool, name, threshold, **options))

        rows = deletions.copy() if "skipped" in deletions.attrs else _attempt(search)
        children = {"priors": xr.DataTree(children=points), "rows": rows}
        return xr.DataTree(xr.Dataset(attrs={"var_name": name}), children)
