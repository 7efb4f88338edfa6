"""`combine`: one posterior from the targets along a dim of a sweep."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import xarray as xr
from scipy.special import logsumexp

from bise_ppl._engine import shared_draws
from bise_ppl._errors import BiseError, unknown_name, warn_unreliable
from bise_ppl._faults import Fault, Faults, describe, from_codes, to_codes
from bise_ppl._result.labels import legal
from bise_ppl._studies.grids import grid_of, is_power
from bise_ppl._verdict import wording
from bise_ppl.core.combination import Combination, Shares, interleave

# Parts with less weight than this, all together, move a 2.5% quantile by under half of its usual error.
NEGLIGIBLE = 1e-3
# The evidence of an unreliable part is mostly too low, so its weight counts this many times over.
EVIDENCE_MARGIN = 10
# A part with less weight than this changes no digit, and is not read.
_NO_WEIGHT = 1e-12
_READ = ("summary", "diagnostics", "posterior", shared_draws.GROUP)

Arrays = dict[str, Any]


def _shares(parts: Arrays, error_terms: np.ndarray, by_evidence: bool) -> Shares:
    if not by_evidence:
        return Shares.equal(len(error_terms))
    possible = parts["faults"] != Fault.IMPOSSIBLE.code
    # Where no overlap links a part to the first run, its Bayes factor may still be known, by a bridge.
    bridged = "log_bayes_factor" in parts and np.isnan(parts["log_evidence_ratio"][possible]).any()
    name = "log_bayes_factor" if bridged else "log_evidence_ratio"
    with np.errstate(invalid="ignore"):
        return Shares.by_evidence(
            np.where(possible, parts[name], -np.inf), parts[f"mcse_{name}"], error_terms
        )


def _matter(weights: np.ndarray) -> np.ndarray:
    """Which parts count. All the others together are negligible."""
    return np.isnan(weights) | (weights >= NEGLIGIBLE / len(weights))


def _verdict(faults: Faults, cause: str, remedy: str, notes: list[str]) -> Arrays:
    return {
        "reliable": not faults,
        "reason": f"{wording.sentence(cause)} {remedy}." if faults else "",
        "note": "; ".join(dict.fromkeys(filter(None, notes))),
        "faults": to_codes(faults),
        "remedy": remedy,
    }


def _judge(parts: Arrays, weights: np.ndarray, labels: list[str], by_evidence: bool) -> Arrays:
    """The mixture's verdict. It has the faults of its parts, unless those have next to no weight."""
    notes = [note for text in parts["note"][_matter(weights)] for note in text.split("; ")]
    failed = np.flatnonzero(~parts["reliable"].astype(bool)).tolist()
    if not failed and np.isnan(weights).any():
        cause = "no overlap puts the parts' evidence on one scale"
        remedy = "Give the sweep a base=, so that bridge sampling links them"
        return _verdict({Fault.SPLIT: ""}, cause, remedy, notes)
    if not failed:
        return _verdict({}, "", "", notes)
    named = ", ".join([labels[at] for at in failed[:3]] + (["..."] if len(failed) > 3 else []))
    if weights[failed].sum() * (EVIDENCE_MARGIN if by_evidence else 1) < NEGLIGIBLE:
        note = f"unreliable parts ({named}) seem to have no weight, which transport=True would check"
        return _verdict({}, "", "", [*notes, note])
    faults = {fault: "" for at in failed for fault in from_codes(parts["faults"][at])}
    verb = "is" if len(failed) == 1 else "are"
    cause = f"{len(failed)} of {len(weights)} parts {verb} unreliable ({named}): {describe(faults)}"
    most_basic = min(failed, key=lambda at: _rank(parts["faults"][at]))
    return _verdict(faults, cause, parts["remedy"][most_basic], notes)


def _rank(codes: str) -> int:
    return wording.rank(dict.fromkeys(from_codes(codes), ""))


def _diagnostics(parts: Arrays, shares: Shares, by_evidence: bool) -> Arrays:
    """The mixture's numbers. Its `ess` and distances are the worst that the parts' own allow."""
    weights, matter = shares.weights, _matter(shares.weights)
    with np.errstate(all="ignore"):
        log_evidence = logsumexp(
            np.where(weights == 0, -np.inf, parts["log_evidence_ratio"]), b=1 / len(weights)
        )
        has_evidence = by_evidence and not np.isnan(log_evidence)
        return {
            "route": ",".join(dict.fromkeys(filter(None, parts["route"][matter]))),
            "probed": parts["probed"][matter].all(),
            "moment_matched": parts["moment_matched"][matter].any(),
            "ess": np.nan_to_num((weights[matter] @ parts["ess"][matter] ** -0.5) ** -2),
            "pareto_k": parts["pareto_k"][matter].max(),
            "log_evidence_ratio": log_evidence if has_evidence else np.nan,
            "mcse_log_evidence_ratio": shares.error(weights) if has_evidence else np.nan,
            "log_kappa": 2 * np.log(weights[matter] @ np.exp(parts["log_kappa"][matter] / 2)),
            "share": weights @ parts["share"],
        }


def _summary(
    names: list[str], statistics: np.ndarray, draws: np.ndarray, batch: np.ndarray, shares: Shares
) -> np.ndarray:
    """A site's `(statistic, ...)`, from the parts' `statistics` and `draws` `(part, chain, draw, ...)`."""
    levels = {name: float(name[1:]) / 100 for name in names if name.startswith("q")}
    summary, used = np.full(statistics.shape[1:], np.nan), shares.weights > _NO_WEIGHT
    if not summary.size or not used.any() or np.isnan(batch[used]).any():
        return summary
    combination = Combination(shares.take(used), batch[used].reshape(used.sum(), -1).astype(int))
    statistics = statistics.reshape(len(used), len(names), -1)
    draws, columns = draws.reshape(len(used), batch[0].size, -1), summary.reshape(len(names), -1)
    for column in range(columns.shape[1]):
        parts = dict(zip(names, statistics[used, :, column].T, strict=True))
        values = draws[used, :, column].astype(float)
        if np.isfinite(values).all() and np.isfinite(parts["mean"]).all():
            combined = combination.summarize(parts, values, levels)
            columns[:, column] = [combined[name] for name in names]
    return summary


def _resample(draws: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Draws `(chain, draw, ...)` of the mixture. Each is a part's own at that place, so chains keep order."""
    if np.isnan(weights).any():
        return np.full(draws.shape[1:], np.nan)
    chain, draw = np.indices(draws.shape[1:3])
    return draws[interleave(weights, chain.size).reshape(chain.shape), chain, draw]


def _one_mixture(
    arrays: Mapping[str, Arrays], statistics: list[str], labels: list[str], by_evidence: bool
) -> dict[str, Arrays]:
    """The groups of one combined target, from the `arrays` `(part, ...)` of its parts' groups."""
    parts, batches = arrays["diagnostics"], arrays[shared_draws.GROUP]
    shares = _shares(parts, batches["log_evidence_error"], by_evidence)
    weights, verdict = shares.weights, _judge(parts, shares.weights, labels, by_evidence)
    groups = {
        "summary": {
            name: _summary(statistics, values, arrays["posterior"][name], batches["batch"], shares)
            for name, values in arrays["summary"].items()
        },
        "diagnostics": verdict | _diagnostics(parts, shares, by_evidence),
        "parts": {"weight": weights, "mcse_weight": shares.mcse},
    }
    for group in {"posterior", "posterior_predictive"} & arrays.keys():
        groups[group] = {name: _resample(values, weights) for name, values in arrays[group].items()}
    return groups


def _parts_of_each(result: xr.DataTree, axis: int, shape: tuple[int, ...]) -> Iterator[dict[str, Arrays]]:
    """For each place on the other dims of the grid, every group's arrays with the parts first."""
    for place in np.ndindex(shape):
        index = (*place[:axis], slice(None), *place[axis:])
        yield {
            group: {str(name): each.values[index] for name, each in node.data_vars.items()}
            for group, node in result.children.items()
            if group in (*_READ, "posterior_predictive")
        }


def _labelled(like: xr.Dataset, mixtures: list[Arrays], axis: int, shape: tuple[int, ...]) -> xr.Dataset:
    """The `mixtures`' arrays with the labels of the group that they came from, less the combined dim."""
    dim = next(iter(like.data_vars.values())).dims[axis]
    like = like.isel({dim: 0}, drop=True)
    variables = {}
    for name, first in mixtures[0].items():
        values = np.array([each[name] for each in mixtures], object if isinstance(first, str) else None)
        variables[name] = (like[name].dims, values.reshape(shape + values.shape[1:]))
    return xr.Dataset(variables, like.drop_vars(f"run_{dim}", errors="ignore").coords)


def _axis(grid: xr.DataArray, dim: Any) -> int:
    dims = list(map(str, grid.dims))
    for name in (legal(str(dim)), legal(str(dim)) + "_"):
        if name in dims:
            return dims.index(name)
    raise unknown_name("grid dim", str(dim), dims)


def combine(result: xr.DataTree, dim: str, *, weights: Literal["equal", "evidence"] = "equal") -> xr.DataTree:
    """One posterior from the targets along a dim of a sweep: their mixture.

    Its errors allow for the draws that the parts share, and for the error in their weights. It is unreliable
    if unreliable parts have over 0.1% of the weight.

    Parameters
    ----------
    result
        What `sweep`, `expect` or `explore` gave, with `groups="posterior"`.
    dim
        The grid dim to mix along, such as "alternative" or "replicate". The other dims stay.
    weights
        "equal", for multiple imputations or bootstrap replicates. "evidence", for priors or models of the
        same data, each of which is equally likely beforehand.

    Returns
    -------
    xarray.DataTree
        The groups `summary`, `diagnostics` and `posterior`, and `posterior_predictive` if `result` has it.
        The group `parts` holds each part's `weight` and `mcse_weight`.

    Examples
    --------
    >>> study = bise.sweep(mcmc, {"tau_scale": [1.0, 2.5, 5.0]}, groups="posterior")
    >>> averaged = bise.combine(study, "tau_scale", weights="evidence")
    >>> averaged["parts"]["weight"].values.round(1)
    array([0.4, 0.3, 0.3])
    """
    grid = grid_of(result, "combine")
    axis = _axis(grid, dim)
    if not isinstance(weights, str) or weights not in ("equal", "evidence"):
        raise BiseError(f'weights must be "equal" or "evidence", not {weights!r}.')
    if not set(_READ) <= result.children.keys():
        raise BiseError(
            'combine needs the draws of each target. Run the sweep again with groups="posterior", and give '
            "var_names if there are many sites."
        )
    if any(
        site.shape[: grid.ndim] != grid.shape for name in _READ for site in result[name].data_vars.values()
    ):
        raise BiseError("combine needs the same targets in each group of the result.")
    site = next(iter(result["summary"].data_vars.values()))
    statistics = list(map(str, site[site.dims[grid.ndim]].values))
    own = grid[grid.dims[axis]]
    unnormalised = dim == "replicate" or is_power(result["diagnostics"].to_dataset(), str(dim))
    if weights == "evidence" and unnormalised:
        raise BiseError(
            f"A density with a power or with row weights is not normalised, so the parts along {dim!r} have "
            'no evidence to compare. Use weights="equal".'
        )
    labels = [f"{own.name}={label}" for label in own.values]
    shape = tuple(size for at, size in enumerate(grid.shape) if at != axis)
    mixtures = [
        _one_mixture(arrays, statistics, labels, weights == "evidence")
        for arrays in _parts_of_each(result, axis, shape)
    ]
    groups = {
        name: _labelled(result[name].to_dataset(), [each[name] for each in mixtures], axis, shape)
        for name in result.children
        if name in mixtures[0]
    }
    by_part = grid.transpose(..., own.name)
    groups["parts"] = xr.Dataset(
        {
            name: by_part.copy(data=np.reshape([each["parts"][name] for each in mixtures], by_part.shape))
            for name in mixtures[0]["parts"]
        }
    )
    if reasons := [each["diagnostics"]["reason"] for each in mixtures if each["diagnostics"]["reason"]]:
        which = f"{len(reasons)} of {len(mixtures)} mixtures are" if shape else "The mixture is"
        warn_unreliable(f"{which} unreliable. {reasons[0]}")
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=result.attrs), **groups})
