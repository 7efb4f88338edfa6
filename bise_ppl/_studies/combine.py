"""`combine`: one posterior from the targets along a dim of a sweep.

In this file a "part" is one of those targets, as a component of the mixture.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import xarray as xr
from scipy.special import logsumexp

from bise_ppl import _thresholds as thresholds
from bise_ppl._engine import shared_draws
from bise_ppl._errors import BiseError, warn_unreliable
from bise_ppl._faults import Fault, Faults, describe, from_codes, to_codes
from bise_ppl._studies.evidence_of_sweep import UNRECORDED, check_comparable
from bise_ppl._studies.grids import axis_of, grid_of
from bise_ppl._targets import comparable
from bise_ppl._verdict import wording
from bise_ppl.core.combination import Combination, Shares, interleave

# A part whose weight is below this changes no digit of the result, so its draws are not read.
_NO_WEIGHT = 1e-12
_NEEDED = ("summary", "diagnostics", "posterior", shared_draws.GROUP)
# The groups of a result that hold resampled draws. If several have a quantity, its summary uses the draws in
# the first.
_RESAMPLES = ("predictions", "posterior", "posterior_predictive")

# The arrays of one group of a result, such as `summary`, by name.
Group = dict[str, np.ndarray]


def _verdict(faults: Faults, cause: str, remedy: str, notes: Mapping[str, str]) -> Group:
    """The fields of a verdict. `notes` maps each note to its code."""
    texts = {
        "reason": f"{wording.sentence(cause)} {remedy}." if faults else "",
        "note": "; ".join(notes),
        "note_codes": "; ".join(notes.values()),
        "faults": to_codes(faults),
        "remedy": remedy,
    }
    return {"reliable": np.array(not faults)} | {name: np.array(text, object) for name, text in texts.items()}


@dataclass(frozen=True)
class _Mixture:
    """One mixture of targets. `groups` hold its parts' arrays, `(part, ...)`, and `labels` name them."""

    groups: Mapping[str, Group]
    labels: Sequence[str]
    statistics: Sequence[str]
    by_evidence: bool

    @property
    def _parts(self) -> Group:
        return self.groups["diagnostics"]

    @cached_property
    def _failed(self) -> np.ndarray:
        return np.flatnonzero(~self._parts["reliable"].astype(bool))

    @property
    def _ignores_failures(self) -> bool:
        """Whether the unreliable parts are few enough to leave out.

        They never are when parts are weighted by evidence, since any of them might have the highest evidence.
        """
        return not self.by_evidence and len(self._failed) / len(self.labels) < thresholds.NEGLIGIBLE_PARTS

    @cached_property
    def shares(self) -> Shares:
        """The parts' weights. When weighting by evidence, they are all NaN if any part's evidence is NaN."""
        parts = self._parts
        if not self.by_evidence:
            counted = np.ones(len(self.labels), bool)
            counted[self._failed] = not self._ignores_failures
            return Shares.equal(counted)
        possible = parts["faults"] != Fault.IMPOSSIBLE.code
        # A part may be too far from the first run to have an evidence ratio to it, and still have a Bayes
        # factor against the sweep's base. The Bayes factors then give the weights.
        is_unlinked = np.isnan(parts["log_evidence_ratio"][possible]).any()
        name = "log_bayes_factor" if is_unlinked and "log_bayes_factor" in parts else "log_evidence_ratio"
        error_terms = self.groups[shared_draws.GROUP]["log_evidence_error"]
        with np.errstate(invalid="ignore"):
            log_evidence = np.where(possible, parts[name], -np.inf)
            return Shares.by_evidence(log_evidence, parts[f"mcse_{name}"], error_terms)

    @cached_property
    def _matter(self) -> np.ndarray:
        """Which parts have enough weight to matter. The other parts together are negligible."""
        weights = self.shares.weights
        return np.isnan(weights) | (weights >= thresholds.NEGLIGIBLE_PARTS / len(weights))

    def verdict(self, more_notes: Sequence[str]) -> Group:
        """The mixture's verdict, which inherits the faults and notes of its parts, and adds `more_notes`."""
        parts, failed = self._parts, self._failed
        notes: dict[str, str] = {}
        for texts, codes in zip(parts["note"][self._matter], parts["note_codes"][self._matter], strict=True):
            notes |= {
                text: code for text, code in zip(texts.split("; "), codes.split("; "), strict=False) if text
            }
        notes |= dict.fromkeys(more_notes, "other")
        named = ", ".join([self.labels[at] for at in failed[:3]] + (["..."] if len(failed) > 3 else []))

        if len(failed) and self._ignores_failures:
            notes[f"the few unreliable parts ({named}) are left out"] = "other"
        elif len(failed):
            by_part = {at: dict.fromkeys(from_codes(str(parts["faults"][at])), "") for at in failed}
            faults = {fault: "" for each in by_part.values() for fault in each}
            verb = "is" if len(failed) == 1 else "are"
            cause = (
                f"{len(failed)} of {len(self.labels)} parts {verb} unreliable ({named}): {describe(faults)}"
            )
            most_basic = min(by_part, key=lambda at: wording.rank(by_part[at]))
            return _verdict(faults, cause, parts["remedy"][most_basic], notes)
        if np.isnan(self.shares.weights).any():
            fault = Fault.NO_EVIDENCE
            return _verdict({fault: ""}, fault.message, fault.remedy, notes)
        if self.by_evidence and comparable.FIELD not in parts:
            return _verdict({Fault.NO_EVIDENCE: ""}, UNRECORDED, "Run the sweep again", notes)
        return _verdict({}, "", "", notes)

    def diagnostics(self) -> Group:
        """The mixture's numeric diagnostics.

        Its `ess`, `pareto_k` and `log_kappa` are the worst values that are consistent with those of its
        parts.
        """
        parts, weights, matter = self._parts, self.shares.weights, self._matter
        with np.errstate(all="ignore"):
            log_ratios = np.where(weights == 0, -np.inf, parts["log_evidence_ratio"])
            log_ratio = logsumexp(log_ratios, b=1 / len(weights)) if self.by_evidence else np.nan
            numbers = {
                "route": np.array(",".join(dict.fromkeys(filter(None, parts["route"][matter]))), object),
                "probed": parts["probed"][matter].all(),
                "moment_matched": parts["moment_matched"][matter].any(),
                "ess": np.nan_to_num((weights[matter] @ parts["ess"][matter] ** -0.5) ** -2),
                "pareto_k": parts["pareto_k"][matter].max(),
                "log_evidence_ratio": log_ratio,
                "mcse_log_evidence_ratio": np.nan if np.isnan(log_ratio) else self.shares.error(weights),
                "log_kappa": 2 * np.log(weights[matter] @ np.exp(parts["log_kappa"][matter] / 2)),
                "share": weights @ parts["share"],
            }
        if comparable.FIELD in parts:
            numbers[comparable.FIELD] = np.array(
                max(parts[comparable.FIELD]) if self.by_evidence else "", object
            )
        return {name: np.asarray(value) for name, value in numbers.items()}

    @cached_property
    def _combination(self) -> Combination | None:
        """The combination of the parts that have weight, or None if any of those has no draws."""
        rows = np.flatnonzero(self.shares.weights > _NO_WEIGHT)
        batch = self.groups[shared_draws.GROUP]["batch"].reshape(len(self.labels), -1)
        if not len(rows) or not np.all(batch[rows, 0] >= 0):
            return None
        return Combination(self.shares.take(rows), rows, batch)

    def summary(self, site: str) -> np.ndarray:
        """A site's summary, `(statistic, ...)`.

        An element is NaN if some part lacks it, or has no finite value of it.
        """
        by_part, combination = self.groups["summary"][site], self._combination
        summary = np.full(by_part.shape[1:], np.nan)
        if not summary.size or combination is None:
            return summary
        levels = {name: float(name[1:]) / 100 for name in self.statistics if name.startswith("q")}
        draws = next(self.groups[group][site] for group in _RESAMPLES if site in self.groups.get(group, ()))
        for element in np.ndindex(summary.shape[1:]):
            parts = dict(zip(self.statistics, by_part[:, :, *element][combination.rows].T, strict=True))
            values = draws[..., *element].reshape(len(draws), -1)
            if np.isfinite(parts["mean"]).all() and np.isfinite(values).all(axis=1)[combination.rows].all():
                combined = combination.summarize(parts, values, levels)
                summary[:, *element] = [combined[name] for name in self.statistics]
        return summary

    def loses(self, site: str, summary: np.ndarray) -> bool:
        """Whether some element of `site` has a mean in one of the parts, but none in the mixture."""
        mean = self.statistics.index("mean")
        has_mean = ~np.isnan(self.groups["summary"][site][self.shares.weights > _NO_WEIGHT, mean])
        return bool(np.any(np.isnan(summary[mean]) & has_mean.any(axis=0)))

    def resample(self, group: str) -> Group:
        """The mixture's draws, `(chain, draw, ...)`.

        Each is taken from the same chain and position in one of the parts, so the chains keep their order.
        """
        weights, arrays = self.shares.weights, self.groups[group]
        if np.isnan(weights).any():
            return {name: np.full(draws.shape[1:], np.nan) for name, draws in arrays.items()}
        chain, draw = np.indices(self.groups[shared_draws.GROUP]["batch"].shape[1:])
        part = interleave(weights, chain.size).reshape(chain.shape)
        return {name: draws[part, chain, draw] for name, draws in arrays.items()}


def _parts_of_each(result: xr.DataTree, axis: int, shape: tuple[int, ...]) -> Iterator[dict[str, Group]]:
    """For each combination of the grid's dims other than `axis`, every group's arrays as `(part, ...)`."""
    for place in np.ndindex(shape):
        index = (*place[:axis], slice(None), *place[axis:])
        yield {
            group: {str(name): each.values[index] for name, each in node.data_vars.items()}
            for group, node in result.children.items()
            if group in (*_NEEDED, *_RESAMPLES)
        }


def _undefined_sites(mixtures: Sequence[_Mixture], summaries: Sequence[Group]) -> list[str]:
    """The sites that some parts lack, so that an otherwise reliable mixture has no value for them."""
    pairs = zip(mixtures, summaries, strict=True)
    sound = [(mixture, summary) for mixture, summary in pairs if mixture.verdict(())["reliable"]]
    if not sound:
        return []
    mean = mixtures[0].statistics.index("mean")
    return [
        site
        for site in summaries[0]
        if any(mixture.loses(site, summary[site]) for mixture, summary in sound)
        or all(np.isnan(summary[site][mean]).any() for _, summary in sound)
    ]


def _labelled(like: xr.Dataset, mixtures: Sequence[Group], dim: str, shape: tuple[int, ...]) -> xr.Dataset:
    """Stack one group's arrays from all the `mixtures`, and label them as in `like`, but without `dim`."""
    like = like.isel({dim: 0}, drop=True)
    variables = {}
    for name, first in mixtures[0].items():
        values = np.stack([each[name] for each in mixtures])
        variables[name] = (like[name].dims, values.reshape(shape + first.shape))
    return xr.Dataset(variables, like.drop_vars(f"run_{dim}", errors="ignore").coords)


def _check_groups(result: xr.DataTree, grid: xr.DataArray) -> None:
    if not set(_NEEDED) <= result.children.keys():
        raise BiseError(
            'combine needs the draws of each target. Run the sweep again with groups="posterior", and give '
            "var_names if there are many sites."
        )
    arrays = [each for name in _NEEDED for each in result[name].data_vars.values()]
    if any(each.shape[: grid.ndim] != grid.shape for each in arrays):
        raise BiseError("combine needs the same targets in each group of the result.")


def _groups_of(mixtures: Sequence[_Mixture], dim: str) -> list[dict[str, Group]]:
    """The result's groups for each mixture.

    A site that some parts lack is left out, so that no mixture is called reliable while its value is NaN.
    """
    sites = list(mixtures[0].groups["summary"])
    summaries = [{site: mixture.summary(site) for site in sites} for mixture in mixtures]
    undefined = _undefined_sites(mixtures, summaries)
    lacking = f"some parts along {dim!r} have no finite value of {', '.join(map(repr, undefined))}"
    if len(undefined) == len(sites):
        raise BiseError(
            f"There is nothing to combine, since {lacking}. Ask for quantities that all parts have."
        )
    notes = [f"{lacking}, so the mixture has none"] if undefined else []
    found = []
    for mixture, summary in zip(mixtures, summaries, strict=True):
        by_site = {"summary": summary} | {
            name: mixture.resample(name) for name in _RESAMPLES if name in mixture.groups
        }
        groups = {
            name: {site: values for site, values in group.items() if site not in undefined}
            for name, group in by_site.items()
        }
        found.append(groups | {"diagnostics": mixture.verdict(notes) | mixture.diagnostics()})
    return found


def combine(result: xr.DataTree, dim: str, *, weights: Literal["equal", "evidence"] = "equal") -> xr.DataTree:
    """One posterior from the targets along a dim of a sweep: their mixture.

    Its errors allow for the draws that the parts share, and for the error in their weights. With equal
    weights it is unreliable if over 0.1% of the parts are, and by evidence if any is. A quantity that some
    parts lack is left out.

    Parameters
    ----------
    result
        What `sweep`, `expect` or `explore` gave, with `groups="posterior"`.
    dim
        The grid dim to mix along, such as "alternative", "tau_prior" or "replicate". The other dims stay.
    weights
        "equal", for multiple imputations or bootstrap replicates. "evidence", for priors or models of the
        same data, each of which is equally likely beforehand. It is refused where evidence does not compare.

    Returns
    -------
    xarray.DataTree
        The groups `summary`, `diagnostics` and `posterior`, and any groups of predictions.
        The group `parts` holds each part's `weight` and `mcse_weight`.

    Examples
    --------
    >>> study = bise.sweep(mcmc, {"tau_scale": [1.0, 2.5, 5.0]}, groups="posterior")
    >>> averaged = bise.combine(study, "tau_scale", weights="evidence")
    >>> averaged["parts"]["weight"].values.round(1)
    array([0.4, 0.3, 0.3])
    """
    grid = grid_of(result, "combine")
    axis = axis_of(grid, dim, list(map(str, grid.dims)), "grid dim")
    if not isinstance(weights, str) or weights not in ("equal", "evidence"):
        raise BiseError(f'weights must be "equal" or "evidence", not {weights!r}.')
    _check_groups(result, grid)
    own, by_evidence = str(grid.dims[axis]), weights == "evidence"
    if by_evidence:
        check_comparable(result["diagnostics"].to_dataset(), [own], 'combine(weights="evidence")')

    site = next(iter(result["summary"].data_vars.values()))
    statistics = list(map(str, site[site.dims[grid.ndim]].values))
    labels = [f"{own}={label}" for label in grid[own].values]
    shape = tuple(size for at, size in enumerate(grid.shape) if at != axis)
    mixtures = [
        _Mixture(groups, labels, statistics, by_evidence) for groups in _parts_of_each(result, axis, shape)
    ]
    found = _groups_of(mixtures, own)

    groups = {}
    for name in (name for name in result.children if name in found[0] and result[name].data_vars):
        like = result[name].to_dataset()
        # The dim has a trailing underscore in a group where a site has its name.
        own_here = str(next(iter(like.data_vars.values())).dims[axis])
        groups[name] = _labelled(like, [each[name] for each in found], own_here, shape)
    by_part = grid.transpose(..., own)
    shares = {
        "weight": [mixture.shares.weights for mixture in mixtures],
        "mcse_weight": [mixture.shares.mcse for mixture in mixtures],
    }
    groups["parts"] = xr.Dataset(
        {name: by_part.copy(data=np.reshape(values, by_part.shape)) for name, values in shares.items()}
    )
    reasons = [reason for reason in np.ravel(groups["diagnostics"]["reason"]) if reason]
    if reasons:
        which = f"{len(reasons)} of {len(mixtures)} mixtures are" if shape else "The mixture is"
        warn_unreliable(f"{which} unreliable. {reasons[0]}")
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=result.attrs), **groups})
