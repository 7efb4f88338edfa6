"""A run as plain values, and back. The model is not stored, but a few log densities are, to check it."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._model import program, settings
from bise_ppl._model.execute import Spec
from bise_ppl._model.settings import Model, Settings
from bise_ppl._runs.adapters.recording import LastState, Recording
from bise_ppl._runs.run import Run
from bise_ppl._store import proposals
from bise_ppl._store.values import is_storable

_CHECKED_DRAWS = 8
# Room for another machine's rounding, in nats and as a share of the log density.
_ATOL, _RTOL = 2e-3, 2e-5


def _log_densities(run: Run, rows: np.ndarray) -> dict[str, np.ndarray]:
    graph = run.program.graph
    terms = evaluate(graph, program.term_keys(graph), {name: value[rows] for name, value in run.flat.items()})
    return {site: value for (_, site), value in terms.items()}


def storable_settings(run: Run) -> tuple[Settings, list[str]]:
    """The settings with None for those that no file can hold, and the dotted names of those."""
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


def describe(run: Run) -> dict[str, Any]:
    """All that a file keeps of a run."""
    recording, rows = run.recording, np.linspace(0, run.size - 1, _CHECKED_DRAWS).astype(int)
    kept, absent = storable_settings(run)
    return {
        "model": settings.show(run.model),
        "source": run.source,
        "draws": run.draws,
        "settings": kept,
        "absent": absent,
        "params": dict(recording.spec.params),
        "proposal": proposals.describe(run),
        "diverging": recording.diverging,
        "last_state": None if recording.last_state is None else vars(recording.last_state),
        "coupled": recording.coupled,
        "check": recording.check,
        "dims": dict(recording.dims),
        "coords": {dim: np.asarray(labels) for dim, labels in recording.coords.items()},
        "rows": rows,
        "log_density": _log_densities(run, rows),
    }


def _look_up(given: Mapping[str, Any], name: str) -> Any:
    outer, _, inner = name.partition(".")
    return given[name] if name in given or not inner else _look_up(given[outer], inner)


def _settings(stored: dict[str, Any], given: Mapping[str, Any]) -> Settings:
    values = stored["settings"]
    for name in stored["absent"]:
        try:
            values = settings.assign(values, name, _look_up(given, name))
        except (KeyError, TypeError):
            raise BiseError(
                f"No file can hold the run's setting {name!r}. "
                f"Give it back with load(path, model, settings={{{name!r}: ...}})."
            ) from None
    return values


def _changed_sites(run: Run, stored: dict[str, Any]) -> list[str]:
    saved, now = stored["log_density"], _log_densities(run, stored["rows"])
    pairs: dict[str, Any] = {repr(site): (saved[site], now[site]) for site in saved if site in now}
    # A term may be renamed or split without a change to the density.
    if others := sorted(saved.keys() ^ now.keys()):
        totals = [sum(side.get(site, 0.0) for site in others) for side in (saved, now)]
        pairs[", ".join(map(repr, others))] = totals[0], totals[1]
    return [
        sites
        for sites, (old, new) in pairs.items()
        if not np.allclose(new, old, rtol=_RTOL, atol=_ATOL, equal_nan=True)
    ]


def restore(stored: dict[str, Any], model: Model, given: Mapping[str, Any], guide: Any, pooled: bool) -> Run:
    """The run that `describe` was given, if `model` is still its model."""
    values = _settings(stored, given)
    mismatch = f"The model does not match the one that was saved ({stored['model']})"
    way_out = "Load with the model as it was, then reweight to the new one with model=."
    try:
        spec = Spec(model, settings.bind(model, (), values), stored["params"])
        last_state = None if stored["last_state"] is None else LastState(**stored["last_state"])
        same = {
            name: stored[name]
            for name in ("draws", "source", "diverging", "coupled", "check", "dims", "coords")
        }
        run = Run(Recording(spec, last_state=last_state, **same))
    except BiseError as error:
        raise BiseError(f"{mismatch}. {error} {way_out}") from error
    if lost := sorted(stored["draws"].keys() - run.draws.keys()):
        raise BiseError(f"{mismatch}: it has no latent site {lost[0]!r}. {way_out}")
    if changed := _changed_sites(run, stored):
        raise BiseError(f"{mismatch}: its log density differs at {', '.join(changed)}. {way_out}")
    return run if stored["proposal"] is None else proposals.restore(stored["proposal"], run, guide, pooled)
