"""Converting a run to plain values, and back.

The model is not stored. Its log densities at a few draws are, to check the model that `load` is given.
"""

import inspect
from collections.abc import Mapping
from dataclasses import fields, replace

import numpy as np

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._model import program, settings
from bise_ppl._model.execute import Spec
from bise_ppl._model.settings import Model, Settings
from bise_ppl._runs.adapters.recording import LastState, Recording
from bise_ppl._runs.run import Run
from bise_ppl._store import params, proposals, upgrade
from bise_ppl._store.values import Stored, is_storable

# A changed model has a different log density at almost every draw, so this many draws are enough to detect
# the change.
_CHECKED_DRAWS = 8
# The tolerances for another machine's rounding of a log density: `_ATOL` in nats, and `_RTOL` relative.
_ATOL, _RTOL = 2e-3, 2e-5
# The fields of a recording that a file holds unchanged. A field that an older file lacks takes its default.
_PLAIN_FIELDS = [
    field.name
    for field in fields(Recording)
    if field.name not in ("spec", "proposal", "last_state", "dims", "coords", "sampler_params", "mcmc")
]


def _log_densities(run: Run, rows: np.ndarray) -> dict[str, np.ndarray]:
    graph = run.program.graph
    terms = evaluate(graph, program.term_keys(graph), {name: value[rows] for name, value in run.flat.items()})
    return {site: value for (_, site), value in terms.items()}


def storable_settings(run: Run) -> tuple[Settings, list[str]]:
    """A run's settings as a file holds them, and the dotted names of those that no file can hold.

    Such a setting becomes None. If it is just the model's default, it is dropped instead, and is not named.
    """
    parameters, kept, absent = inspect.signature(run.model).parameters, dict(run.settings), []
    for name, value in settings.leaves(run.settings):
        if is_storable(value):
            continue
        if name in parameters and value is parameters[name].default:
            del kept[name]
        else:
            kept = settings.assign(kept, name, None)
            absent.append(name)
    return kept, absent


def absent_priors(run: Run) -> dict[str, object]:
    """The priors that replace the model's own and that no file can hold, such as functions."""
    return {name: prior for name, prior in run.recording.spec.priors.items() if not is_storable(prior)}


def _is_changed(spec: Spec) -> bool:
    """Whether a run needs format 3.

    It does if it sets a constant in a prior, such as "tau.scale", or if it has powers or row weights, whose
    meaning was different in format 2.
    """
    has_inline = any(settings.is_inline(spec.settings, name) for name in spec.settings)
    return bool(spec.powers or spec.row_weights or has_inline)


def describe(run: Run) -> Stored:
    """All that a file keeps of a run."""
    recording, spec = run.recording, run.recording.spec
    rows = np.linspace(0, run.size - 1, _CHECKED_DRAWS).astype(int)
    kept, absent = storable_settings(run)
    priors = absent_priors(run)
    return {
        **{name: getattr(recording, name) for name in _PLAIN_FIELDS},
        "version": 3 if _is_changed(spec) else 2,
        "model": settings.show(run.model),
        "settings": kept,
        "absent": absent,
        **params.describe(spec.params),
        "priors": {name: None if name in priors else prior for name, prior in spec.priors.items()},
        "powers": dict(spec.powers),
        "row_weights": dict(spec.row_weights),
        "proposal": proposals.describe(run),
        "last_state": None if recording.last_state is None else vars(recording.last_state),
        "dims": dict(recording.dims),
        "coords": {dim: np.asarray(labels) for dim, labels in recording.coords.items()},
        "rows": rows,
        "log_density": _log_densities(run, rows),
    }


def _look_up(given: Settings, name: str) -> object:
    outer, _, inner = name.partition(".")
    return given[name] if name in given or not inner else _look_up(given[outer], inner)


def _settings(stored: Stored, given: Mapping[str, object]) -> Settings:
    values = stored["settings"]
    for name in stored["absent"]:
        try:
            values = settings.assign(values, name, _look_up(dict(given), name))
        except (KeyError, TypeError):
            raise BiseError(
                f"No file can hold the run's setting {name!r}. "
                f"Give it back with load(path, model, settings={{{name!r}: ...}})."
            ) from None
    return values


def _priors(stored: Stored, given: Mapping[str, object]) -> dict[str, object]:
    priors = {
        name: given.get(name) if prior is None else prior for name, prior in stored.get("priors", {}).items()
    }
    missing = [name for name, prior in priors.items() if prior is None]
    if missing:
        raise BiseError(
            f"No file can hold the run's prior for {missing[0]!r}. "
            f"Give it back with load(path, model, priors={{{missing[0]!r}: ...}})."
        )
    return priors


def _agree(old: np.ndarray | float, new: np.ndarray | float) -> bool:
    return np.allclose(new, old, rtol=_RTOL, atol=_ATOL, equal_nan=True)


def _changed_sites(run: Run, stored: Stored) -> list[str]:
    saved, now = stored["log_density"], _log_densities(run, stored["rows"])
    # Unless the run raises some sites to powers, only the total log density matters. Totals are compared
    # first because releases differ in how they divide the total among the sites.
    if not run.program.spec.powers and _agree(sum(saved.values()), sum(now.values())):
        return []
    pairs: dict[str, tuple[np.ndarray | float, np.ndarray | float]] = {
        repr(site): (saved[site], now[site]) for site in saved if site in now
    }
    # A term may be renamed or split without a change to the density, so the terms that only one side has are
    # compared by their sum.
    others = sorted(saved.keys() ^ now.keys())
    if others:
        totals = [sum(side.get(site, 0.0) for site in others) for side in (saved, now)]
        pairs[", ".join(map(repr, others))] = totals[0], totals[1]
    return [sites for sites, (old, new) in pairs.items() if not _agree(old, new)]


def restore(
    stored: Stored, model: Model, given_settings: Mapping[str, object], given_priors: Mapping[str, object]
) -> Run:
    """Rebuild the run that `describe` stored, and refuse a `model` that does not give its log densities.

    The density of a prior or a guide is attached afterwards, by `proposals.restore`.
    """
    values, priors = _settings(stored, given_settings), _priors(stored, given_priors)
    changes = {name: stored.get(name, {}) for name in ("powers", "row_weights")}
    mismatch = f"The model does not match the one that was saved ({stored['model']})"
    way_out = "Load with the model as it was, then reweight to the new one with model=."
    if given_settings or given_priors:
        way_out += " The settings and priors that you give back must be as they were, too."
    try:
        spec = Spec(model, settings.bind(model, (), values), priors=priors, **changes)
        spec = replace(spec, params=params.restore(stored, spec))
        last_state = None if stored["last_state"] is None else LastState(**stored["last_state"])
        same = {name: stored[name] for name in (*_PLAIN_FIELDS, "dims", "coords") if name in stored}
        run = Run(Recording(spec, last_state=last_state, **same))
        if stored.get("version", 2) < 3 and _is_changed(spec):
            as_meant = upgrade.spec_as_meant(run.program)
            run = run if as_meant is run.program.spec else Run(replace(run.recording, spec=as_meant))
    except BiseError as error:
        raise BiseError(f"{mismatch}. {error} {way_out}") from error
    lost = sorted(stored["draws"].keys() - run.draws.keys())
    if lost:
        raise BiseError(f"{mismatch}: it has no latent site {lost[0]!r}. {way_out}")
    changed = _changed_sites(run, stored)
    if changed:
        raise BiseError(f"{mismatch}: its log density differs at {', '.join(changed)}. {way_out}")
    return run
