"""A change applied to the runs' model: what it leaves out is inherited, and what it gets wrong is refused."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bise_ppl._errors import BiseError, UnknownName, unknown_name
from bise_ppl._model import coverage, elements, program, settings
from bise_ppl._model.execute import Spec
from bise_ppl._model.program import Program
from bise_ppl._model.settings import Model, Settings
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._targets.grid import Change


def _for_model(pooled: PooledDraws, model: Model, given: set[str]) -> Settings:
    """The runs' settings that another model takes, beside its own defaults."""
    run = pooled.runs[0]
    old, new, names = settings.defaults_of(run.model), settings.defaults_of(model), settings.names_of(model)
    inherited = {
        name: value for name, value in run.settings.items() if name in names or settings.takes_any_name(model)
    }
    bound = model.keywords if isinstance(model, functools.partial) else {}
    for name in inherited.keys() & old.keys() & new.keys() - given - bound.keys():
        if settings.same(inherited[name], old[name]) and not settings.same(inherited[name], new[name]):
            raise BiseError(
                f"The runs left {name!r} at its default, {settings.show(old[name])}, and the new model's "
                f"default is {settings.show(new[name])}. Say in the settings which you mean."
            )
    return settings.bind(model, (), dict.fromkeys(given.intersection(names)) | inherited | bound)


def _check_params(pooled: PooledDraws) -> None:
    """No change sets a `param`, so the runs must agree on them."""
    names = pooled.program.named("param")
    held = [{name: run.program.spec.params.get(name) for name in names} for run in pooled.runs]
    for name in settings.differing(held):
        raise BiseError(
            f"The runs hold the param site {name!r} at different values, so the target's is unknown. "
            "Pool only runs that agree on it, or make it an argument of the model."
        )


def _check_new_name(pooled: PooledDraws, model: Model, name: str, values: Settings) -> None:
    """Only `**kwargs` can take a setting that the runs lacked."""
    if settings.takes_any_name(model):
        return
    error = unknown_name("setting", name, dict(settings.leaves(values)))
    if name in pooled.program.named("latent"):
        raise UnknownName(f"{error} To give the site {name!r} a new prior, use priors={{{name!r}: ...}}.")
    raise error


def _settles(change: Change, name: str, row: list[Any]) -> bool:
    """Whether `change` sets all in which the runs' values of `name`, `row`, differ."""
    given = [*dict(settings.leaves(change.settings)), *getattr(change.model, "keywords", ())]
    if any(f"{name}.".startswith(f"{other}.") or other.startswith(f"{name}.") for other in given):
        return True
    for element in (other for other in given if elements.whole(other) == name):
        row = [elements.replaced(element, value, 0) for value in row]
    return all(settings.same(row[0], value) for value in row)


def spec_of(pooled: PooledDraws, change: Change, *, fill: bool = False) -> Spec:
    """The target that `change` asks for. With `fill`, a dict inherits the keys that it leaves out."""
    _check_params(pooled)
    spec, model = pooled.program.spec, change.model or pooled.program.spec.model
    values = spec.settings if change.model is None else _for_model(pooled, model, set(change.settings))
    # A dict or an array has a shorter name than its parts, and goes first so that it does not undo them.
    for name, value in sorted(change.settings.items(), key=lambda item: len(item[0])):
        nested = settings.fields(values.get(name.partition(".")[0])) is not None
        if values.keys().isdisjoint([name, elements.whole(name)]) and not nested:
            _check_new_name(pooled, model, name, values)
        values = settings.assign(values, name, settings.fill(value, values.get(name)) if fill else value)
    for name, row in pooled.differing.items():
        needed = change.model is None or name.partition(".")[0] in values
        if needed and not _settles(change, name, row):
            shown = ", ".join(list(dict.fromkeys(map(settings.show, row)))[:8])
            raise BiseError(f"The runs differ in {name!r} ({shown}), so the target must set it.")
    return Spec(model, values, spec.params, change.priors)


def _trace(pooled: PooledDraws, spec: Spec, traced: Mapping[str, Any] | None = None) -> Program:
    source = pooled.program
    return program.trace(spec, source.latents, source.graph.x64, source=source, traced=traced)


def _same_model(
    pooled: PooledDraws, spec: Spec, found: Program, traced: Mapping[str, Any] | None = None
) -> bool | None:
    """Whether `spec` computes what `found` does, or None if it cannot run."""
    try:
        return _trace(pooled, spec, traced).graph.ids == found.graph.ids
    except Exception:
        return None


def _check_whole_dicts(
    pooled: PooledDraws, change: Change, found: Program, traced: Mapping[str, Any] | None
) -> None:
    """Refuse a dict whose missing keys could mean the runs' values or the model's own, as with `.get`."""
    if not any(isinstance(value, dict) and value for value in change.settings.values()):
        return
    filled, given = spec_of(pooled, change, fill=True), dict(settings.leaves(found.spec.settings))
    emptied = tuple(f"{name}." for name, value in given.items() if isinstance(value, dict))
    missing = [
        name
        for name, _ in settings.leaves(filled.settings)
        if name not in given and not name.startswith(emptied)
    ]
    if missing and _same_model(pooled, filled, found, traced) is False:
        outer = missing[0].rpartition(".")[0]
        raise BiseError(
            f"the dict {outer!r} leaves out {missing[0]!r}, which could mean the runs' value or the model's "
            f"default. Give every key, or change single keys by their dotted names, as in '{outer}.key'"
        )


def program_of(pooled: PooledDraws, change: Change, traced: Mapping[str, Any] | None = None) -> Program:
    """The target, traced for the pool's draws. What the model raises passes through."""
    source = pooled.program
    try:
        found = _trace(pooled, spec_of(pooled, change), traced)
    except (LookupError, TypeError, AttributeError):
        # A dict may have left out keys that the model needs, or pandas data may have reached JAX.
        spec = spec_of(pooled, change, fill=True)
        found = _trace(
            pooled, replace(spec, settings=settings.unlabelled(spec.settings, frames=False)), traced
        )
    else:
        _check_whole_dicts(pooled, change, found, traced)
    if change.model is not None:
        for name in sorted(set(found.named("latent")) ^ set(source.named("latent"))):
            raise BiseError(
                f"model= needs the same latent sites as the runs, but only one of the two has {name!r}"
            )
    coverage.check_masks(found, source)
    return found


def _without(values: Settings, names: list[str], prefix: str = "") -> Settings:
    kept = {name: value for name, value in values.items() if f"{prefix}{name}" not in names}
    return {
        name: _without(value, names, f"{prefix}{name}.") if type(value) is dict else value
        for name, value in kept.items()
    }


def _is_idle(pooled: PooledDraws, target: Program, name: str) -> bool:
    """Whether the model is the same without a setting, and with a value that it could not use."""
    values = target.spec.settings
    others = _without(values, [name]), settings.assign(values, name, object())
    return all(_same_model(pooled, replace(target.spec, settings=other), target) for other in others)


def idle_names(pooled: PooledDraws, target: Program) -> list[str]:
    """Keys of `**kwargs` or of a dict that the runs lacked and the model ignores: misspellings, likely."""
    known = [name for run in pooled.runs for name, _ in settings.leaves(run.settings)]
    known += settings.names_of(target.spec.model)
    new = [name for name, _ in settings.leaves(target.spec.settings) if name not in known]
    # The fields of a dataclass or a named tuple cannot be misspelt.
    kept = dict(settings.leaves(_without(target.spec.settings, new)))
    return [name for name in new if name not in kept and _is_idle(pooled, target, name)]


def rows_left_behind(pooled: PooledDraws, change: Change) -> str:
    """Advice where the target gives some arrays a new length and inherits others of the old one."""
    old, new = (
        {
            name: value.shape[0]
            for name, value in settings.leaves(spec.settings)
            if getattr(value, "shape", ())
        }
        for spec in (pooled.program.spec, spec_of(pooled, change))
    )
    resized = {old[name] for name in old if new.get(name, old[name]) != old[name]}
    stale = [name for name in old if new.get(name) == old[name] and old[name] in resized]
    return f" Give the new rows of {', '.join(map(repr, stale))} too." if stale else ""
